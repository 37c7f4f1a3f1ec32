"""Statements that run on the broker's connection, and the history of a transaction of them.

Programs written for SQLite don't expect a transaction to vanish. So if the broker dies, or evicts
it, the transaction is replayed, and goes on if every result that the program has seen is the same.
"""

import sqlite3
from collections.abc import Callable
from functools import lru_cache, partial
from time import monotonic
from typing import Any, NamedTuple

from onewriter._protocol import wire
from onewriter._protocol.errors import Error, LimitExceeded, OutcomeUnknown, Unavailable
from onewriter._protocol.request import Request
from onewriter.sqlite3._local.counters import Counters, Inserted, Mark
from onewriter.sqlite3._local.settings import Settings
from onewriter.sqlite3._local.snapshot import too_old
from onewriter.sqlite3._statement import Statement
from onewriter.sqlite3._writing.functions import Functions
from onewriter.sqlite3._writing.link import Link, Options

BULK = 1000
"""A transaction that has made this many round trips is a bulk load."""

_NO_RESULT: tuple[Any, ...] = 0, None, (), (), (), 0, 0
_MAX_HISTORY = 16 << 20
_MAX_REPLAYS = 20
_REPLAY_PATIENCE = 30.0


class Outcome:
    """What a request did, whether or not it failed."""

    __slots__ = (
        *("error", "rowcount", "inserted", "columns", "rows", "types", "total", "changes", "need"),
        "rolled_back",
    )

    columns: tuple[str, ...]
    rows: tuple[wire.Row, ...]
    types: tuple[str | None, ...]

    def __init__(self, request: Request) -> None:
        self.error: BaseException | None = request.error
        self.need = 0
        self.rolled_back = False  # SQLite has ended the whole transaction
        results = request.results
        result = results[0] if results and request.error is None else _NO_RESULT
        if len(result) < len(_NO_RESULT):
            result += _NO_RESULT[len(result) :]
        self.rowcount, rowid, self.columns, self.rows, self.types, self.total, self.changes = result
        if results and request.error is not None:
            (self.total, self.changes, rowid, self.rolled_back), *more = results
            self.need = more[0] if more else 0
        elif isinstance(self.error, LimitExceeded) and not request.link:  # too large to send
            self.need = wire.NEED_FOR_STATEMENT
        self.inserted = Inserted(rowid)

    def agrees_with(self, other: "Outcome") -> bool:
        if self.inserted.seen and self.inserted.rowid != other.inserted.rowid:
            return False
        ours, theirs = ((each.rowcount, each.rows, str(each.error)) for each in (self, other))
        return wire.pack(ours) == wire.pack(theirs)


class Forwarded(NamedTuple):
    """What a request is made from, each time that its transaction is played."""

    op: int
    statement: Statement
    body: bytes
    flags: int
    options: Options


Step = tuple[Forwarded, Outcome]


class Forwarder:
    def __init__(
        self, link: Link, settings: Settings, counters: Counters, functions: Functions
    ) -> None:
        self.open = False
        self.aborted: sqlite3.Error | None = None
        self.history: list[Step] | None = []  # None once it is too long to keep
        self.start = Mark(Inserted(0), 0, 0)
        self.trips = 0
        self.wrote = False
        self.stays = False  # a replay on the program's own SQLite might give other results
        self.is_bulk = False
        self._link = link
        self._settings = settings
        self._counters = counters
        self._functions = functions
        self._options: Options = {}
        self._precondition: Callable[[], bool] = bool
        self._bytes = 0
        self._ticket = 0.0

    def begin(self, options: Options, precondition: Callable[[], bool]) -> None:
        """A replay goes on only if `precondition` holds once it has the writer."""
        if self._link.is_reserved and self._link.turn:
            self._link.turn.options = options
        else:
            self._link.take(self._settings.flags, dict(options))
        self._options, self._precondition = options, precondition
        self.history, self.start, self.wrote = [], self._counters.mark(), False
        self.trips = self._bytes = 0
        self._ticket, self.stays, self.is_bulk = monotonic(), False, False
        self.open = True

    def prepare(self, statement: Statement, rows: list[Any], flags: int) -> Forwarded:
        options: Options = {}
        if not flags & wire.MOVABLE:
            self._functions.prepare()
            if self._functions.listed:
                options["functions"] = self._functions.listed
        if self._settings.flipped:
            options["pragmas"] = self._settings.flipped
        if self._settings.layout and not self.open:
            options["layout"] = tuple(self._settings.layout.values())
        body = wire.pack([(statement.sql, rows, None)])
        return Forwarded(wire.STATEMENTS, statement, body, flags, options)

    def run(self, forwarded: Forwarded) -> Outcome:
        """In the open transaction, or as one of its own."""
        try:
            if not self.open:
                return self._send(forwarded)
            if (outcome := self._send(forwarded)).error is not None:
                outcome = self._replay_if_lost(outcome, partial(self._send, forwarded))
            if not (outcome.need or outcome.rolled_back or self.aborted):
                self._remember(forwarded, outcome)
            return outcome
        except BaseException:
            self._link.release()  # the history may not have it, so the broker mustn't either
            raise

    def commit(self) -> None:
        """As in SQLite, a transaction whose commit fails must still be rolled back."""
        if not self.trips:
            self._link.release()
            self.close()
            return
        if (outcome := self._send_commit()).error is not None:
            outcome = self._replay_if_lost(outcome, self._send_commit)
        if (error := outcome.error) is None:
            self._link.ended()
            self.close()
            return
        if isinstance(error, sqlite3.Error) and not isinstance(error, sqlite3.IntegrityError):
            self.abort(error)
        raise error

    def rollback(self) -> None:
        try:
            if self._link.turn and not self.aborted:
                self._link.step(wire.ROLLBACK, 0, b"", {}, bytes)
        finally:
            self._link.release()
            self.close()

    def abort(self, error: sqlite3.Error) -> None:
        self.aborted = error
        self._link.release()

    def close(self) -> None:
        self.open, self.aborted, self.history = False, None, []
        self.stays = self.is_bulk = False

    def _send_commit(self) -> Outcome:
        self.aborted = unknown = _interrupted_commit(self._link.path)
        outcome = Outcome(self._link.step(wire.COMMIT, 0, b"", {"keep": True}, bytes))
        self.aborted = unknown if outcome.error is None else None
        return outcome

    def _replay(self) -> bool | None:
        """Whether the transaction stands where it stood. None if the broker went away again."""
        link, total = self._link, self._counters.mark()
        if self.history is None:
            return False
        patience = max(link.patience, _REPLAY_PATIENCE) if self.trips else link.patience
        options = {**self._options, "patience": patience}
        if link.lost_broker:
            options["ticket"] = self._ticket
            link.release()
        try:
            link.take(self._settings.flags, options)
            if not self._precondition():
                raise too_old()
        except sqlite3.Error:
            if self.trips:
                return False
            link.release()  # it has done nothing yet, so it has merely failed to get the writer
            self.close()
            raise
        self._counters.rewind(self.start)
        try:
            for forwarded, before in self.history:
                if before.error and not self.wrote:
                    continue  # it left nothing, and its program may have forgotten to roll back
                if not before.agrees_with(outcome := self._send(forwarded)):
                    return None if link.lost_broker else False
                before.inserted.rowid = outcome.inserted.rowid
        finally:
            self._counters.rewind(total)
        return True

    def _replay_if_lost(self, outcome: Outcome, send: Callable[[], Outcome]) -> Outcome:
        for _ in range(_MAX_REPLAYS):
            if not isinstance(outcome.error, Unavailable):
                break
            if (replayed := self._replay()) is False:
                break
            if replayed:
                outcome = send()
        if isinstance(outcome.error, Unavailable) or (
            outcome.rolled_back and isinstance(outcome.error, Error)
        ):
            self.abort(outcome.error)
        return outcome

    def _send(self, forwarded: Forwarded) -> Outcome:
        op, statement, body, flags, options = forwarded
        counters, functions = self._counters, self._functions
        if op != wire.STATEMENTS:
            return Outcome(self._link.step(op, flags, body, options, bytes))
        options["counters"] = counters.values()
        if "functions" in options or functions.error is not None:
            functions.prepare()
        if self.open:
            request = self._link.step(op, flags, body, options, functions.evaluate)
        else:
            flags |= self._settings.flags
            request = self._link.write(wire.WRITE, flags, body, options, functions.evaluate)
        outcome = Outcome(request)
        if error := outcome.error:
            if functions.error and not isinstance(error, Error):
                outcome.error = functions.error
            if outcome.need or isinstance(error, Unavailable):
                return outcome
        counted = outcome.changes if statement.is_change else None
        counters.note(outcome.inserted, counted, outcome.total)
        return outcome

    def _remember(self, forwarded: Forwarded, outcome: Outcome) -> None:
        op, statement, body, _, options = forwarded
        if op == wire.STATEMENTS:
            self.trips += 1
            if not statement.only_reads and (not outcome.error or outcome.total):
                self.wrote = True
        if self.history is not None:
            self.history.append((forwarded, outcome))
            self._bytes += 500 + len(body) + (len(wire.pack(outcome.rows)) if outcome.rows else 0)
        if self.trips >= BULK or self._bytes > _MAX_HISTORY // 2:
            self.is_bulk = True
            if self._bytes > _MAX_HISTORY:
                self.history = None
        if self.history is None or "functions" in options:
            self.stays = True


@lru_cache(maxsize=16)
def _interrupted_commit(path: str) -> OutcomeUnknown:
    """Only copies of it are raised."""
    return OutcomeUnknown(f"a commit to {path} was interrupted; look before repeating it")
