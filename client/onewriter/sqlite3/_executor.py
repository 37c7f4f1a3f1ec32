"""Runs one read or write: locally, or at the broker, or locally with the writer borrowed."""

import sqlite3
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from onewriter._protocol import scanning, wire
from onewriter._protocol.errors import Quarantined, rebuild
from onewriter.sqlite3._cursor import Cursor, Fetched, Shown, Standard, read_ahead, shown_by
from onewriter.sqlite3._local.settings import Need, Settings
from onewriter.sqlite3._local.snapshot import Reading
from onewriter.sqlite3._local.sqlite import MAIN, TEMP, Local
from onewriter.sqlite3._statement import READ, WRITE, Statement
from onewriter.sqlite3._writing import values
from onewriter.sqlite3._writing.databases import Databases
from onewriter.sqlite3._writing.forecast import BULK_LOAD
from onewriter.sqlite3._writing.forwarding import Outcome
from onewriter.sqlite3._writing.transaction import HALF_READ, Transaction

ONLY_MAIN = frozenset((MAIN,))

_OWN_DECIMALS = Need("versions of SQLite read one of its numbers differently", strict=False)
_NOTHING, _BEGIN = Statement("PRAGMA none"), Statement("BEGIN")
_LOCKED = "database is locked"
_LARGE_REQUEST = 4 << 20
_MOST_VARIABLES = 32_766  # in the broker's SQLite
_MAX_RETURNED = 256
_SYNTAX = ("syntax error", "unrecognized token", "incomplete input")


class SentBack(Exception):
    """Nothing of the statement was applied, and it may do better on the program's own SQLite."""

    def __init__(self, need: Need) -> None:
        self.need = need


class Executor:
    def __init__(
        self,
        local: Local,
        databases: Databases,
        settings: Settings,
        transaction: Transaction,
        detect_types: int,
    ) -> None:
        self.altered = False  # the local connection may not have seen our own schema change
        self._local = local
        self._databases = databases
        self._settings = settings
        self._transaction = transaction
        self._forwarder = transaction.forwarder
        self._main = databases.main
        self._detect_types = detect_types

    def read(
        self, cursor: Cursor, statement: Statement, parameters: Any, wish: Need | None = None
    ) -> None:
        transaction = self._transaction
        if self._forwarder.open:
            need = wish or (BULK_LOAD if self._forwarder.is_bulk else None)
        elif self._main.file.is_stale() and not (transaction.borrower.loans or self._is_own()):
            need = None
        else:
            self.read_locally(cursor, statement, parameters)
            return
        self.dispatch(cursor, statement, [parameters], ONLY_MAIN, need, self.read_locally)

    def read_locally(self, cursor: Cursor, statement: Statement, parameters: Any) -> None:
        """A statement that turns out to write, through a function or a pragma, borrows."""
        transaction, local = self._transaction, self._local
        if statement.may_read_counters or statement.is_change:
            transaction.counters.catch_up()
        kept = parameters if type(parameters) not in (list, dict) else copy(parameters)
        transaction.before_read(statement, kept)
        reading = cursor._onewriter_reading = Reading(cursor, statement, kept)
        transaction.snapshot.watch(reading)
        try:
            self.natively(cursor, statement, parameters)
        except sqlite3.OperationalError as error:
            cursor._onewriter_reading = None
            if "readonly" not in str(error) or local.unlocked or local.query_only:
                raise
            del reading
            schema, numbers = statement.schema, self._databases.numbers
            written = {numbers.get(schema, TEMP)} if schema else numbers.values()
            self.write(cursor, statement, parameters, _writes_indirectly(statement), {*written})
        if not self._main.file.shm:
            self._main.file.is_stale()  # the read may have mapped the WAL index

    def write(
        self,
        cursor: Cursor,
        statement: Statement,
        parameters: Any,
        wish: Need | None = None,
        written: Set[int] | None = None,
    ) -> None:
        if written is None:
            written = self.written_by(statement)
        if not written and self._forwarder.open:
            self._transaction.failed_to_start(statement)
            self.natively(cursor, statement, parameters)  # which `query_only` refuses
            return
        if not written and statement.verb != "VACUUM":  # it fails, or it has nothing to do
            self.read_locally(cursor, statement, parameters)
            return
        need = self.need(statement, wish)
        self.dispatch(cursor, statement, [parameters], written, need, self.write_locally)

    def written_by(self, statement: Statement) -> frozenset[int]:
        if self._local.query_only:
            return frozenset()
        if self._forwarder.open or (statement.is_change and not self._databases.need()):
            return ONLY_MAIN
        if self._main.file.is_stale() and not self._databases.need():
            return ONLY_MAIN
        try:
            return self._databases.written_by(statement)
        except sqlite3.Error:
            return frozenset()

    def need(self, statement: Statement, wish: Need | None = None) -> Need | None:
        """Why this write shouldn't be forwarded, as far as is known before it is sent."""
        transaction, facts = self._transaction, self._main.link.facts
        own = self._databases.need() or self._settings.need()
        if own and own.strict:
            return own
        if transaction.wrote_locally:
            return Need("its transaction has written with its own SQLite")
        if transaction.mode == "always":
            return Need("it has --borrow always")
        if len(statement.sql) > _MOST_VARIABLES and len(statement.slots) > _MOST_VARIABLES:
            return Need("a statement has more variables than the broker's SQLite takes")
        if need := wish or own:
            return need
        if reason := facts.reason or facts.returned.get(statement.sql):
            return Need(reason, strict=False)
        if self._forwarder.open:
            return (
                BULK_LOAD if self._forwarder.is_bulk else HALF_READ if transaction.fetched else None
            )
        if transaction.forecast.need and (statement.locks or self._local.in_transaction):
            return transaction.forecast.need
        snapshot = transaction.snapshot
        if snapshot.is_half_read() or snapshot.is_undated or transaction.would_block_broker():
            return HALF_READ
        return None

    def dispatch(
        self,
        cursor: Cursor,
        statement: Statement,
        parameters: Sequence[Any],
        written: Set[int],
        need: Need | None,
        locally: Callable[[Cursor, Statement, Any], object],
    ) -> None:
        """Run the statement with each of the `parameters`, wherever it gives its own result."""
        transaction, files = self._transaction, self._databases.files(written)
        loans = transaction.borrower.loans
        try:
            if not files or (loans and all(each in loans for each in files)):
                locally(cursor, statement, parameters[0])
                return
            while not (need and transaction.borrow(need, files, statement)):
                try:
                    if statement.locks:
                        self._begin_at_broker(cursor)
                    else:
                        self._forward(cursor, statement, parameters)
                    return
                except SentBack as sent_back:
                    need = sent_back.need
                except Quarantined:
                    never = transaction.mode == "never"
                    if not statement.may_repair or never or self._forwarder.open:
                        raise
                    need = Need("it may be repairing the file")
            locally(cursor, statement, parameters[0])
        except sqlite3.OperationalError as error:
            if not (str(error).startswith(_LOCKED) and statement.route is WRITE):
                raise
            if not self._do_without_the_lock(cursor, statement, parameters[0]):
                transaction.failed_to_start(statement)
                raise

    def natively(self, cursor: Cursor, statement: Statement, parameters: Any) -> None:
        counters, shown = self._transaction.counters, cursor._onewriter_shown
        if shown:
            shown.rowcount = None
        Standard.execute(cursor, statement.routed, parameters)
        if counters.ahead:
            shown_by(cursor).inserted = counters.inserted
        elif shown and shown.running:
            shown.inserted = None
        else:
            cursor._onewriter_shown = None

    def do_nothing(self, cursor: Cursor, statement: Statement = _NOTHING) -> None:
        """The cursor then shows what it does after any statement with no rows."""
        if self._local.hooks or self._local.limits:
            with self._local.hidden():
                self.natively(cursor, statement, ())
        else:
            self.natively(cursor, statement, ())

    def write_locally(self, cursor: Cursor, statement: Statement, parameters: Any) -> None:
        self.unlocked(statement, self.natively, cursor, statement, parameters)

    def unlocked(self, statement: Statement, run: Callable[..., Any], *arguments: Any) -> None:
        """Call `run`, whose first argument is the cursor, with the connection able to write."""
        transaction, local = self._transaction, self._local
        transaction.borrower.allow(statement)
        transaction.before_beginning()
        if not statement.is_change:
            self._databases.schema_may_change()
        first = not transaction.wrote_locally
        fresh = (first or transaction.borrower.unused) and not transaction.writing
        # A statement that compiles may take the lock, even if it then finds the schema changed.
        invalid = local.compile_error(statement) if fresh and local.in_transaction else None
        transaction.writing += 1
        try:
            if invalid:
                raise invalid
            transaction.counters.catch_up()
            local.unlock()
            transaction.wrote_locally = True
            try:
                run(*arguments)
            except sqlite3.OperationalError as error:
                if not (first and str(error) == _LOCKED and transaction.renew_half_read()):
                    raise
                run(*arguments)
            if not local.in_transaction:
                read_ahead(arguments[0])  # it commits only after its last row
                transaction.renew_fetched()
        except sqlite3.Error as error:
            unbound = isinstance(error, sqlite3.ProgrammingError | sqlite3.InterfaceError)
            if fresh and (invalid or unbound or str(error) == _LOCKED):  # so it took no lock
                transaction.wrote_locally = not first
                transaction.borrower.give_back_unused()
            raise
        finally:
            transaction.writing -= 1
            transaction.borrower.unused = 0

    def _do_without_the_lock(self, cursor: Cursor, statement: Statement, parameters: Any) -> bool:
        """What SQLite does before it waits: it compiles and binds. True if that was all to do."""
        self.read_schema()
        if statement.verb == "CREATE" and not self.written_by(statement):
            # Compiled anew, since the cached one may still want to write, and come back here.
            self.read_locally(cursor, Statement(statement.sql), parameters)
            return True
        self.require_compiles(statement)
        if parameters is not None:
            values.bind(statement, parameters)
        return False

    def _begin_at_broker(self, cursor: Cursor) -> None:
        try:
            self.do_nothing(cursor, _BEGIN)
            self._transaction.forward()
        except BaseException:
            if self._local.in_transaction:
                self._local.run("ROLLBACK")
            raise

    def _forward(self, cursor: Cursor, statement: Statement, parameters: Sequence[Any]) -> None:
        transaction, local = self._transaction, self._local
        if not statement.has_compiled:
            self.require_compiles(statement)
        rows: list[values.Row] = []
        unbound: Exception | None = None
        try:
            for each in parameters:
                rows.append(values.bind(statement, each))
        except Exception as error:
            unbound = error
            self.require_compiles(statement)
        if rows:
            if statement.verb == "DROP" and self._destroys_beside_a_reader(statement):
                raise rebuild(("OperationalError", "database table is locked", 6, "SQLITE_LOCKED"))
            shown, alone = shown_by(cursor), not (self._forwarder.open or local.in_transaction)
            if alone and (transaction.snapshot.is_half_read() or transaction.fetched):
                outcome = self._in_a_transaction(partial(self._send, shown, statement, rows))
            else:
                outcome = self._send(shown, statement, rows)
            shown.inserted = transaction.counters.inserted
            shown.rowcount = outcome.rowcount if statement.counted else -1
            if outcome.columns:
                self._show_rows(cursor, shown, statement, rows[0], outcome)
        if unbound:
            raise unbound

    def read_schema(self, before: Statement | None = None) -> None:
        """After our own change to it. A CREATE that compiles goes to the broker without that.

        Each reading parses all of the schema, so making many tables would take quadratic time.
        """
        if not self.altered or self._local.in_transaction:
            return
        if not (before and before.verb == "CREATE" and self.written_by(before) == ONLY_MAIN):
            self.altered = False
            self._local.refresh()

    def require_compiles(self, statement: Statement) -> None:
        """The broker's SQLite may take what the program's own refuses."""
        if error := self._local.compile_error(statement):
            behind = (self.altered and self._forwarder.open) or self._main.file.is_stale()
            if not behind or any(sign in str(error) for sign in _SYNTAX):
                raise error

    def _is_own(self) -> bool:
        need = self._databases.need() or self._settings.need()
        return bool(need and need.strict)

    def _destroys_beside_a_reader(self, statement: Statement) -> bool:
        """SQLite refuses that, but the broker's can't see this connection's half-read cursors."""
        with suppress(sqlite3.Error):
            if self._transaction.fetched or self._transaction.snapshot.is_half_read():
                return self._local.effects(statement).destroys
        return False

    def _in_a_transaction(self, send: Callable[[], Outcome]) -> Outcome:
        """What half-read cursors have shown is checked, and the write made, in one turn."""
        transaction, local = self._transaction, self._local
        local.run("BEGIN")
        try:
            try:
                return send()
            finally:
                if local.in_transaction and not self._forwarder.aborted:
                    transaction.commit(lambda: local.run("COMMIT"))
        finally:
            if local.in_transaction:
                self._forwarder.rollback()
                local.run("ROLLBACK")
            transaction.settle()

    def _send(self, shown: Shown, statement: Statement, rows: list[values.Row]) -> Outcome:
        transaction, forwarder, file = self._transaction, self._forwarder, self._main.file
        # A read that is here only since the file was replaced has nowhere else to go.
        if movable := transaction.is_movable():
            flags = wire.EXACT | wire.MOVABLE
        else:
            flags = 0 if file.is_stale() and statement.only_reads else wire.EXACT
        forwarded = forwarder.prepare(statement, rows, flags)
        if movable and len(forwarded.body) > _LARGE_REQUEST:
            raise SentBack(BULK_LOAD)
        if movable and values.reads_a_number_inexactly(statement, rows):
            raise SentBack(_OWN_DECIMALS)
        begins = not forwarder.open and self._local.in_transaction
        running, shown.running = shown.running, True
        try:
            if begins:
                transaction.forward()
            outcome = forwarder.run(forwarded)
        finally:
            shown.running = running
        file.wrote = True
        if not (forwarder.open and file.shm):
            file.look_at = 0.0  # the broker may have met a new file
        if not file.shm:
            file.is_stale()
        if outcome.error:
            raise self._failure(statement, outcome, movable=movable, first=begins)
        self.altered |= not statement.is_change and statement.route is not READ
        return outcome

    def _failure(
        self, statement: Statement, outcome: Outcome, *, movable: bool, first: bool
    ) -> BaseException:
        assert outcome.error is not None
        forwarder, facts = self._forwarder, self._main.link.facts
        reason = str(outcome.error)
        if forwarder.open and outcome.rolled_back and not (forwarder.aborted or outcome.need):
            forwarder.rollback()
            self._local.run("ROLLBACK")
        if outcome.need == wire.NEED_TO_COMPILE:
            self.read_schema()
            own = self._local.compile_error(statement)
            if own and (str(own) == reason or not self._transaction.is_movable()):
                if first:
                    forwarder.rollback()  # SQLite would have taken no lock for it
                behind = self.altered and str(own) != reason
                return sqlite3.OperationalError(reason) if behind else own
            reason = f"the broker's SQLite can't compile a statement ({reason})"
        if not outcome.need:
            return outcome.error
        if outcome.need == wire.NEED_FOR_FILE:
            facts.reason = reason
        elif movable and statement.is_change and not self.altered:
            if len(facts.returned) >= _MAX_RETURNED:
                facts.returned.clear()
            facts.returned[statement.sql] = reason
        optional = movable and outcome.need in (wire.NEED_IF_MOVABLE, wire.NEED_TO_COMPILE)
        return SentBack(Need(reason, strict=not optional))

    def _show_rows(
        self, cursor: Cursor, shown: Shown, statement: Statement, row: values.Row, outcome: Outcome
    ) -> None:
        self._local.describe(cursor, outcome.columns)
        if outcome.rows:
            connection = self._local.connection
            convert = values.conversion(
                connection, self._detect_types, outcome.columns, outcome.types
            )
            shown.fetched = fetched = Fetched(outcome.rows, convert)
            if statement.verb in scanning.QUERIES:
                fetched.reading = Reading(cursor, statement, statement.arguments(row))
                self._transaction.fetched.add(fetched)


def _writes_indirectly(statement: Statement) -> Need:
    if statement.pragma:
        return Need(f"it runs PRAGMA {statement.pragma.name}")
    return Need("one of its queries writes")
