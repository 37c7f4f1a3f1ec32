"""The broker's side of one connection: its writes, and its transaction once that holds the writer.

Programs written for SQLite don't expect a transaction to vanish. So if the broker dies, the open
one is replayed on the next, and goes on if every result that the program has seen is the same.
"""

import gc
import sqlite3
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from onewriter import _wire
from onewriter._errors import Error, OutcomeUnknown, Unavailable, describe, rebuild
from onewriter._session import Call
from onewriter.sqlite3 import _pool
from onewriter.sqlite3._functions import Functions

if TYPE_CHECKING:
    from onewriter._driver import Driver

Options = dict[str, Any]
NOTHING = _wire.pack(())

_MAX_HISTORY = 16 << 20
_MAX_REPLAYS = 20
_REPLAY_PATIENCE = 30.0

holders: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Outcome:
    """What a request did, whether or not it failed."""

    def __init__(self, call: Call | None = None) -> None:
        self.error: BaseException | None = call.error if call else None
        self.rowcount = 0
        self.changes = self.last_changes = 0  # as `total_changes()` and `changes()` count
        self.rowid: int | None = None
        self.rowid_seen = False
        self.columns: tuple[str, ...] = ()
        self.types: tuple[str | None, ...] = ()
        self.rows: tuple[tuple[Any, ...], ...] = ()
        self.rolled_back = False  # SQLite has ended the whole transaction
        if call and call.results and call.error:
            self.changes, self.last_changes, self.rowid, self.rolled_back = call.results[0]
        elif call and call.results:
            self.rowcount, self.rowid, self.columns, self.rows, *details = call.results[0]
            self.types, self.changes, self.last_changes = details or ((), 0, 0)

    def agrees_with(self, other: "Outcome") -> bool:
        if self.rowid_seen and self.rowid != other.rowid:
            return False
        ours, theirs = ((each.rowcount, each.rows, str(each.error)) for each in (self, other))
        return _wire.pack(ours) == _wire.pack(theirs)


class Link:
    def __init__(self, path: str, functions: Functions, patience: float) -> None:
        self.path = path
        self.patience = patience
        self.holding = False  # from `begin` until `commit` succeeds, or `rollback`
        self.used = False
        self.running: Call | None = None
        self._functions = functions
        self._driver: Driver | None = None
        self._begin = Call(_wire.BEGIN)
        self._ticket = 0.0
        self._precondition: Callable[[], bool] = bool
        self._history: list[tuple[int, bytes, Options | None, Outcome]] | None = None
        self._history_bytes = 0
        self._aborted: BaseException | None = None
        self._interrupted = False

    def write(self, flags: int, body: bytes, options: Options) -> Outcome:
        """One statement as a transaction of its own."""
        self._borrow()
        try:
            options["patience"] = self.patience
            return self._send(Call(_wire.WRITE, flags | _wire.DROP_IN, 0, body, options))
        finally:
            self._give_back()

    def begin(self, flags: int, options: Options, precondition: Callable[[], bool]) -> None:
        """A replay goes on only if `precondition` holds once it has the writer."""
        self._borrow()
        options["patience"] = self.patience
        self._begin = Call(_wire.BEGIN, flags | _wire.DROP_IN, options=options)
        try:
            error = self._send(self._begin).error
        except BaseException:
            self.abandon()
            raise
        if error:
            self._end()
            raise error
        self._ticket, self._history, self._history_bytes = monotonic(), [], 0
        self._precondition = precondition
        self.holding, self._aborted = True, None
        holders.add(self)

    def step(self, op: int, body: bytes = b"", options: Options | None = None) -> Outcome:
        """A request of the open transaction."""
        if isinstance(self._aborted, sqlite3.Error):
            raise rebuild(describe(self._aborted), self.path)
        outcome = self._within(op, body, options)
        for _ in range(_MAX_REPLAYS if outcome.error else 0):
            if not (self._lost_broker(outcome) and self._history is not None):
                break
            if (failure := self._replay()) is None:
                outcome = self._within(op, body, options)
            elif not self._lost_broker(failure):
                self._history = None
        if outcome.rolled_back and not isinstance(outcome.error, Error):
            self._end()
        elif outcome.rolled_back or isinstance(outcome.error, Unavailable):
            self._aborted = outcome.error
        elif self._history is not None and op != _wire.COMMIT:
            self._remember(op, body, options, outcome)
        return outcome

    def commit(self) -> None:
        """As in SQLite, a transaction whose commit fails must still be rolled back."""
        error = self.step(_wire.COMMIT, options={"keep": True}).error
        if error is None:
            self._end()
            return
        if not isinstance(error, sqlite3.IntegrityError):
            self._aborted = error
        raise error

    def rollback(self) -> None:
        try:
            self._within(_wire.ROLLBACK, b"", None)  # it fails only if there is nothing to undo
        finally:
            self._end()

    def abandon(self) -> None:
        """`rollback` without waiting, which is safe in a finalizer."""
        if self._driver is not None:
            self._driver.abandon(self._begin.number)
        # Not back to the pool: the collector may be about to finalize it as well.
        self._driver, self._begin = None, Call(_wire.BEGIN)
        self._end()

    def interrupt(self) -> None:
        """From another thread."""
        if (call := self.running) and (driver := self._driver) and call.number:
            self._interrupted = True
            driver.notify((_wire.CANCEL, call.number))

    def _within(self, op: int, body: bytes, options: Options | None) -> Outcome:
        return self._send(Call(op, _wire.DROP_IN, self._begin.number, body, options))

    def _send(self, call: Call) -> Outcome:
        assert self._driver is not None
        self.running, self._interrupted = call, False
        try:
            self._driver.converse(call, self._functions.evaluate)
        except BaseException:
            if call.transaction:  # the driver has given it up, though a COMMIT may have got through
                self._aborted = _cut_short(call, self.path)
            raise
        finally:
            self.running = None
        outcome = Outcome(call)
        if call.error and self._interrupted and isinstance(call.error, Unavailable):
            outcome.error = rebuild(("OperationalError", "interrupted", 9, "SQLITE_INTERRUPT"))
        elif call.error and self._functions.error and not isinstance(call.error, Error):
            outcome.error = self._functions.error
        return outcome

    def _lost_broker(self, outcome: Outcome) -> bool:
        if not isinstance(outcome.error, Unavailable) or self._driver is None:
            return False
        return self._driver.link != self._begin.link

    def _replay(self) -> Outcome | None:
        """None if the transaction stands where it stood, or else the outcome that differed."""
        assert self._history is not None
        patience = max(self.patience, _REPLAY_PATIENCE)
        options = {**(self._begin.options or {}), "ticket": self._ticket, "patience": patience}
        self._begin = Call(_wire.BEGIN, self._begin.flags, options=options)
        if self._send(self._begin).error:
            return Outcome()
        if not self._precondition():
            self._within(_wire.ROLLBACK, b"", None)
            return Outcome()
        for op, body, its_options, before in self._history:
            if not before.agrees_with(outcome := self._within(op, body, its_options)):
                if not self._lost_broker(outcome):
                    self._within(_wire.ROLLBACK, b"", None)
                return outcome
            before.rowid = outcome.rowid
        return None

    def _remember(self, op: int, body: bytes, options: Options | None, outcome: Outcome) -> None:
        assert self._history is not None
        self._history.append((op, body, options, outcome))
        self._history_bytes += 500 + len(body)
        if outcome.rows:
            self._history_bytes += len(_wire.pack(outcome.rows))
        if self._history_bytes > _MAX_HISTORY:
            self._history = None

    def _borrow(self) -> None:
        if holders and self._own_thread_holds():
            gc.collect()  # a connection that was dropped lives on in a cycle of the module's own
        self.used = True
        self._driver = _pool.borrow(self.path)

    def _own_thread_holds(self) -> bool:
        mine = self.path, threading.get_ident()
        return any((ref.path, ref._begin.thread) == mine for ref in snapshot_of_holders())

    def _give_back(self) -> None:
        driver, self._driver = self._driver, None
        if driver is not None:
            _pool.give_back(self.path, driver)

    def _end(self) -> None:
        self.holding, self._history = False, None
        holders.discard(self)
        self._give_back()


def _cut_short(call: Call, path: str) -> Error:
    if call.op == _wire.COMMIT:
        return OutcomeUnknown(f"a commit to {path} was interrupted; look before repeating it")
    return Unavailable(f"the transaction on {path} was interrupted; nothing of it was applied")


def snapshot_of_holders() -> list[Link]:
    while True:
        try:
            return list(holders)
        except RuntimeError:  # another thread has just begun or ended one
            continue
