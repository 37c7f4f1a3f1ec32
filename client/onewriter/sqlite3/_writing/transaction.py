"""A connection's transaction. It is always open locally, and has the writer in one of two ways.

    no writer ──▶ forwarding ──▶ borrowing
        └───────────────────────────▲

While it forwards, the local transaction holds no lock. It gives `in_transaction`, and SQLite's own
errors for misplaced statements. Going from there to borrowing is a move: the transaction keeps its
turn, the broker undoes its part, and that part is replayed locally.
"""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from onewriter._protocol import scanning, wire
from onewriter._protocol.errors import Unavailable, describe, rebuild
from onewriter.sqlite3._local.counters import Counters, Inserted, Mark
from onewriter.sqlite3._local.settings import Need, Settings
from onewriter.sqlite3._local.snapshot import Reading, Snapshot, too_old
from onewriter.sqlite3._local.sqlite import Local
from onewriter.sqlite3._statement import Statement
from onewriter.sqlite3._writing import values
from onewriter.sqlite3._writing.borrowing import Borrower, replaced
from onewriter.sqlite3._writing.databases import Brokered, Databases
from onewriter.sqlite3._writing.fetched import FetchedQueries
from onewriter.sqlite3._writing.forecast import Forecast
from onewriter.sqlite3._writing.forwarding import BULK, Forwarded, Forwarder
from onewriter.sqlite3._writing.functions import Functions

_RESERVATIONS = 100  # after a deferred transaction has read and then written
_FORGOTTEN_AFTER = 2.0  # an aborted transaction that the program hasn't rolled back by then


class Transaction:
    def __init__(
        self,
        local: Local,
        databases: Databases,
        settings: Settings,
        functions: Functions,
        detect_types: int,
    ) -> None:
        self._main = main = databases.main
        self.counters = Counters(local)
        self.snapshot = Snapshot(local, main.file.version, lambda: _newest(main, functions))
        main.file.snapshots.add(self.snapshot)
        self.fetched = FetchedQueries(local, self.snapshot, main.file.version)
        self.forwarder = Forwarder(main.link, settings, self.counters, functions)
        self.borrower = Borrower(local, databases, settings)
        self.active = False  # there may be something for `settle` to end
        self.implicit = False  # the module began it
        self.wrote_locally = False
        self.forecast = Forecast()
        self.writing = 0  # local writes that are running, and writable blobs that are open
        self._local = local
        self._databases = databases
        self._settings = settings
        self._detect_types = detect_types
        self._savepoints: list[Statement] = []
        self._begun_by_savepoint = self._given_up = self._restarted = False
        self._total_at_start = 0
        self._refused_since = 0.0
        self._doomed: sqlite3.Error | None = None

    @property
    def mode(self) -> str:
        """The broker's `--borrow`, if it insists on one, or else the program's."""
        brokers = self._main.link.facts.mode
        return self._settings.mode if brokers == "needed" else brokers

    def is_movable(self) -> bool:
        return not (self.forwarder.stays or self.mode == "never" or self._main.file.is_stale())

    def before_beginning(self) -> None:
        self.active = True
        if not self._local.in_transaction:
            self._settings.require_syncs(wal=bool(self._main.file.shm))
            self.snapshot.pinned = self.snapshot.is_half_read()  # a transaction keeps its snapshot

    def before_read(self, statement: Statement, parameters: Any) -> None:
        """A local one. Where reads have led to writes, a transaction's first takes a turn."""
        assert not self.forwarder.open
        link, snapshot = self._main.link, self.snapshot
        pins = self._local.in_transaction and not self.borrower.loans
        if pins and not snapshot.pinned:
            self.active = True
            expects_write = link.facts.reservations and not snapshot.is_open()
            if expects_write and not self._is_beside_a_reader():
                link.facts.reservations -= 1
                with suppress(sqlite3.Error):
                    flags = self._settings.flags | wire.LENDING
                    link.take(flags, {"reserve": True, "alone": True})
        if not self.borrower.loans:
            self.fetched.note_other_read()
        snapshot.note(statement, parameters, pins=pins, dated=pins or self.mode == "never")

    def require_alive(self, statement: Statement) -> None:
        """An aborted transaction fails everything until it is rolled back, or clearly forgotten.

        Then what follows may belong to it still, so the next commit fails too.
        """
        if (error := self.forwarder.aborted) is None:
            return
        if statement.verb == "ROLLBACK" and statement.savepoint is None:
            return
        self._refused_since = self._refused_since or monotonic()
        loses_nothing = not self.forwarder.wrote or self._doomed is error
        forgotten = loses_nothing or monotonic() > self._refused_since + _FORGOTTEN_AFTER
        if statement.verb == "BEGIN":
            self.end(lambda: self._local.run("ROLLBACK"), commit=False)
        elif self.implicit and forgotten and statement.verb not in scanning.CONTROL:
            self.end(lambda: self._local.run("ROLLBACK"), commit=False)
            self._doomed = None if loses_nothing else error
        else:
            raise self._again(error)

    def forward(self) -> None:
        """Take the writer, for the broker to run the local transaction's statements."""
        forwarder, self.active = self.forwarder, True
        has_read = self._prepare_snapshot()
        options: dict[str, Any] = {"alone": True} if has_read or self.fetched else {}
        if self._settings.layout and not self._main.file.shm:
            options["layout"] = tuple(self._settings.layout.values())
        holds = self.snapshot.still_holds if has_read else _always
        forwarder.begin(options, holds)
        self._main.file.look_at = 0.0  # the broker may have met a new file
        try:
            if not holds():
                raise too_old()
            if has_read and self.snapshot.is_half_read():
                self.snapshot.matches_newest()
                self.fetched.read_ahead()
                if self.snapshot.is_half_read():
                    raise _refusal(self._main.path, "it has an open blob, or a foreign cursor")
            for depth, statement in enumerate(self._savepoints, 1):
                self._forward_savepoint(wire.SAVEPOINT, statement, depth)
            if not self.fetched.still_hold(self._query_at_broker):
                raise too_old()
        except BaseException:
            self._main.link.release()
            forwarder.close()
            raise

    def borrow(self, need: Need, files: list[Brokered], statement: Statement | None) -> bool:
        """Take the writers of these files. False if forwarding has to do instead."""
        if not (need.strict or self.is_movable()):
            return False
        knows = self.forwarder.open or self._main.link.facts.mode == "needed"
        if self.mode == "never" and knows:
            raise _refusal(self._main.path, need.reason)
        self.before_beginning()
        try:
            if self.forwarder.open:
                return self._move(need, statement)
            self._take(need, files, statement)
        except sqlite3.NotSupportedError:
            if self.mode != "never":
                raise
            if need.strict:
                raise _refusal(self._main.path, need.reason) from None
            return False
        return True

    def before_change(self, need: Need) -> None:
        """A replay would run with the changed setting, so a move has to come first."""
        if self.forwarder.open and not self.forwarder.aborted:
            self.borrow(need, [self._main], None)
        elif self._main.link.is_reserved:
            self._main.link.release()

    def savepoint(self, statement: Statement, natively: Callable[[], object]) -> None:
        made, inside = self._savepoints, self._local.in_transaction
        if statement.verb == "SAVEPOINT":
            self.before_beginning()
            op, depth, kept = wire.SAVEPOINT, len(made) + 1, [*made, statement]
        else:
            places = (
                at for at, each in enumerate(made, 1) if each.savepoint == statement.savepoint
            )
            depth, releases = max(places, default=0), statement.verb == "RELEASE"
            if releases and depth == 1 and self._begun_by_savepoint:
                self.end(natively, commit=True)
                return
            # At the broker, making a savepoint of the same depth again goes back to it.
            op = wire.RELEASE if releases else wire.SAVEPOINT
            kept = made[: depth - releases] if depth else made
            self._databases.may_roll_back()
        if depth and self.forwarder.open and op != wire.RELEASE and self.fetched:
            self.borrow(HALF_READ, [self._main], None)
        if depth and self.forwarder.open:
            self._forward_savepoint(op, statement, depth)
            self.forwarder.aborted = _cut_short(self._main.path)
        natively()
        self._savepoints, self.forwarder.aborted = kept, None
        self._begun_by_savepoint |= not inside

    def end(self, natively: Callable[[], object], *, commit: bool) -> None:
        forwarder, doomed = self.forwarder, self._doomed
        try:
            if commit and forwarder.aborted:
                self._doomed = forwarder.aborted
                raise self._again(forwarder.aborted)
            if commit and doomed:
                forwarder.rollback()
                if self._local.in_transaction:
                    self._local.run("ROLLBACK")
                self._doomed = None
                raise self._again(doomed)
            if forwarder.open and self.fetched and not forwarder.aborted:
                with suppress(sqlite3.Error):  # an aborted one can still be rolled back
                    self.borrow(HALF_READ, [self._main], None)
                if commit and forwarder.aborted:
                    raise self._again(forwarder.aborted)
            if commit:
                self.commit(natively)
            else:
                self._doomed = None
                if forwarder.open:
                    forwarder.rollback()
                natively()
            if not self.writing:
                self._finish()  # with `autocommit=False`, the next one has begun already
        finally:
            self.active |= bool(self.borrower.loans or forwarder.open or self._main.link.turn)
            self.settle()

    def settle(self) -> None:
        """After anything at all: let go of what the local connection no longer needs."""
        if self.writing or not (self.active or self._local.unlocked):
            return
        if not self._local.in_transaction:
            self._finish()
        elif self._local.unlocked and not self.borrower.loans:
            self._local.lock()

    def _finish(self) -> None:
        if self.forwarder.open and self.forwarder.wrote:  # SQLite has ended the local one alone
            self._doomed = _cut_short(self._main.path)
        if self.borrower.loans:
            changes = self.counters.total - self._total_at_start
            self.forecast.ended_borrowing(was_bulk=changes >= BULK)
            self.snapshot.forget_date()
        self.forwarder.close()
        self.borrower.give_back()
        self._databases.may_roll_back()
        self._savepoints, self._refused_since = [], 0.0
        self.snapshot.pinned = self._local.in_transaction and self.snapshot.is_half_read()
        self.implicit = self.wrote_locally = False
        self._begun_by_savepoint = self._given_up = self._restarted = self.active = False

    def commit(self, natively: Callable[[], object]) -> None:
        forwarder, renewed = self.forwarder, []
        if forwarder.open:
            renewed = self.fetched.run_again(self._query_at_broker)
            forwarder.commit()
            self.forecast.ended_forwarded()
            self._main.file.look_at = 0.0
        elif self.borrower.loans:
            self.borrower.require_in_place()
            renewed = self.fetched.run_again(self.fetched.query_locally)
        natively()
        self.fetched.committed(renewed)

    def renew_half_read(self) -> bool:
        """SQLite has refused a write. If what its cursors show still holds, they are read ahead."""
        snapshot = self.snapshot
        alone = len(self._databases.numbers) == 1 and self.borrower.loans
        if not (alone and snapshot.is_half_read() and snapshot.matches_newest()):
            return False
        self.fetched.read_ahead()
        if snapshot.is_half_read():
            return False
        self._restart()
        return self.fetched.still_hold(self.fetched.query_locally)

    def renew_fetched(self) -> None:
        """After a local write that was a transaction of its own."""
        if self.borrower.loans:
            self.fetched.committed(self.fetched.run_again(self.fetched.query_locally))

    def failed_to_start(self, statement: Statement) -> None:
        """SQLite counts a statement that couldn't get its lock as one that changed nothing."""
        if statement.is_change and self.counters.values()[1]:
            self.counters.note(Inserted(None), 0, 0)

    def _prepare_snapshot(self) -> bool:
        """Before the writer is taken. Returns whether there are local reads to answer for."""
        snapshot = self.snapshot
        if not snapshot.is_open():
            return False
        if snapshot.pinned and not self.implicit:
            self._main.link.facts.reservations = _RESERVATIONS
        # Without WAL, our read lock would keep the broker out.
        stuck = self._given_up or self.wrote_locally or len(self._databases.numbers) > 1
        if not (stuck or self._databases.is_in_wal_mode(self._main)) and (
            snapshot.matches_newest() or not self.is_movable()
        ):
            self.fetched.read_ahead()
            self._given_up = snapshot.pinned = True
            self._restart()
        return True

    def would_block_broker(self) -> bool:
        """Whether this process has a snapshot without WAL, which it can't give up."""
        if self._is_beside_a_reader():
            return True
        if self._given_up or not self.snapshot.is_open():
            return False
        return not (self._databases.is_in_wal_mode(self._main) or self.snapshot.matches_newest())

    def _is_beside_a_reader(self) -> bool:
        if (file := self._main.file).shm:
            return False
        return any(each.may_be_open() for each in list(file.snapshots) if each is not self.snapshot)

    def _take(self, need: Need, files: list[Brokered], statement: Statement | None) -> None:
        snapshot, borrower, held = self.snapshot, self.borrower, len(self.borrower.loans)
        first = self._main in files and self._main not in borrower.loans
        has_read = self._prepare_snapshot() if first else snapshot.is_open()
        reading = has_read and (not self._given_up or snapshot.is_half_read())
        if not held:
            self._total_at_start = self.counters.total
        try:
            borrower.take(
                need.reason,
                files,
                repairs=statement is None or statement.may_repair,
                reading=reading,
                beside_a_reader=self._is_beside_a_reader(),
                lasting=self._local.in_transaction or bool(statement and statement.locks),
            )
            if first and has_read and (self._given_up or self._can_restart()):
                self._renew_snapshot()
            if first and not self.fetched.still_hold(self.fetched.query_locally):
                raise too_old()
        except BaseException:
            borrower.give_back(keeping=held)
            raise

    def _can_restart(self) -> bool:
        alone = len(self._databases.numbers) == 1 and not self.wrote_locally
        return alone and not self.snapshot.is_half_read()

    def _renew_snapshot(self) -> None:
        """SQLite would refuse to write on an old snapshot, though what it showed still holds."""
        if not self.snapshot.is_newest():
            if self.snapshot.still_holds():
                self._restart()
            elif self._restarted:  # otherwise SQLite has the snapshot, and can judge
                raise too_old()

    def _restart(self, begin: str = "BEGIN", *, savepoints: bool = True) -> None:
        """The same local transaction, with no snapshot. It must have written nothing here."""
        local = self._local
        self.snapshot.given_up()
        self._restarted = True
        if local.in_transaction or self.forwarder.open:
            with local.keeping_deferral():
                if local.in_transaction:
                    local.run("ROLLBACK")
                if not self._begun_by_savepoint:
                    local.run(begin)
            for statement in self._savepoints if savepoints else ():
                local.run(statement.sql)

    def _move(self, need: Need, statement: Statement | None) -> bool:
        forwarder, main, counters = self.forwarder, self._main, self.counters
        if forwarder.history is None:
            raise _refusal(main.path, need.reason, "its transaction is too long to move by now")
        if not main.file.is_in_place():
            if need.strict:
                raise replaced(main.path, need.reason)
            return False
        now, self._total_at_start = counters.mark(), forwarder.start.total
        forwarder.aborted = _cut_short(main.path)
        try:
            moved = self._replay_locally(need)
        except BaseException as error:
            self._undo_move(now)
            if not isinstance(error, sqlite3.Error):
                raise
            forwarder.stays = True
            if need.strict:
                raise
            return False
        if moved:
            forwarder.close()
            self.forecast.moved(need)
            self.wrote_locally = True
            if self._local.query_only:
                self._local.lock()
            self.fetched.resume_locally()
            return True
        self._undo_move(now)
        forwarder.stays = True
        if need.strict:
            main.link.facts.reason = need.reason
            self._settings.keep_borrowing(Need(need.reason, strict=False))
            forwarder.abort(_came_out_differently(main.path, need.reason))
            raise self._again(_came_out_differently(main.path, need.reason))
        return False

    def _replay_locally(self, need: Need) -> bool:
        forwarder, history = self.forwarder, self.forwarder.history or []
        self.borrower.take(need.reason, [self._main], repairs=False, reading=False, lasting=True)
        self.borrower.unused = 0
        if self.snapshot.pinned and not self.snapshot.still_holds():
            return False
        self._local.unlock(even_if_query_only=True)
        self._restart("BEGIN IMMEDIATE", savepoints=False)
        self.counters.rewind(forwarder.start)
        self.counters.catch_up()
        self._databases.schema_may_change()
        return self.borrower.replay(history, self._detect_types)

    def _undo_move(self, counters: Mark) -> None:
        """The next forwarded request finds its transaction gone, and replays it."""
        try:
            if self._local.unlocked:
                self._restart()
                self.counters.rewind(counters)
            self._local.lock()
            self.forwarder.aborted = None
        finally:
            self.borrower.loans.clear()  # the turn goes on, into that replay

    def _forward_savepoint(self, op: int, statement: Statement, depth: int) -> None:
        if error := self.forwarder.run(Forwarded(op, statement, b"", 0, {"depth": depth})).error:
            raise error

    def _query_at_broker(self, reading: Reading) -> Sequence[Any]:
        row = values.bind(reading.statement, reading.parameters)
        outcome = self.forwarder.run(self.forwarder.prepare(reading.statement, [row], 0))
        if self.forwarder.aborted:
            raise self._again(self.forwarder.aborted)
        return (str(outcome.error),) if outcome.error else outcome.rows

    def _again(self, error: sqlite3.Error) -> sqlite3.Error:
        return rebuild(describe(error), self._main.path)


HALF_READ = Need("it writes while one of its cursors is half read", strict=False)


def _always() -> bool:
    return True


def _newest(main: Brokered, functions: Functions) -> Any:
    connection = main.file.open_read_only()
    functions.copy_to(connection)
    return connection


def _refusal(path: str, reason: str, obstacle: str = "") -> sqlite3.Error:
    obstacle = obstacle or (
        "onewriter's --borrow never forbids that, as does a broker of its first release; use"
        " --borrow needed, and run `onewriter stop`"
    )
    return sqlite3.NotSupportedError(
        f"this connection must write to {path} with its own SQLite, because {reason}, but"
        f" {obstacle}; nothing was applied"
    )


def _cut_short(path: str) -> sqlite3.Error:
    return Unavailable(f"the transaction on {path} was interrupted; nothing of it was applied")


def _came_out_differently(path: str, reason: str) -> sqlite3.Error:
    return Unavailable(
        f"the transaction on {path} was rolled back: it had to move to the program's own SQLite,"
        f" because {reason}, and its results came out differently there. Nothing of it was applied,"
        " so run it again"
    )
