"""All that stands behind a brokered connection, and the way in for each of its statements."""

import os
import sqlite3
import sys
from _sqlite3 import Connection
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from onewriter._protocol import scanning, wire
from onewriter._system import mutexes
from onewriter.sqlite3 import _targets
from onewriter.sqlite3._cursor import Cursor, Standard, columns_of, require_idle, shown_by
from onewriter.sqlite3._executor import ONLY_MAIN, Executor
from onewriter.sqlite3._local import signals
from onewriter.sqlite3._local.settings import Need, Settings
from onewriter.sqlite3._local.sqlite import Local, is_legacy
from onewriter.sqlite3._pragmas import Pragmas
from onewriter.sqlite3._statement import (
    ATTACH,
    CONTROL,
    PRAGMA,
    READ,
    WRITE,
    Routed,
    Statement,
    statement_of,
)
from onewriter.sqlite3._writing import open_file, values
from onewriter.sqlite3._writing.databases import Brokered, Databases
from onewriter.sqlite3._writing.forecast import BULK_LOAD
from onewriter.sqlite3._writing.forwarding import BULK
from onewriter.sqlite3._writing.functions import Functions
from onewriter.sqlite3._writing.transaction import Transaction

_ROWS_FROM_AN_ITERATOR = 32  # after this many, each a round trip, the rest is a bulk load
_END = object()
_ISOLATION_LEVEL: Any = vars(Connection)["isolation_level"]
_rowcount: Callable[[Cursor], int] = Standard.rowcount.__get__
_OWN_STATISTICS = Need("it runs ANALYZE, whose results differ between builds", strict=False)
_OWN_PROGRAM = Need("it runs EXPLAIN", strict=False)


class Engine:
    """Call with `lock` held."""

    def __init__(
        self, connection: Connection, target: _targets.Target, scope: _targets.Scope
    ) -> None:
        self.closed = True
        self.direct = False  # it has borrowed all that a change of rows can need
        self.lock = mutexes.RLock()
        self.local = local = Local(connection)
        self.settings = settings = Settings(local)
        self.functions = Functions()
        self.main = Brokered(target.path, float(target.timeout))
        self.databases = databases = Databases(local, self.main, scope)
        types = target.detect_types
        self.transaction = Transaction(local, databases, settings, self.functions, types)
        self.executor = Executor(local, databases, settings, self.transaction, types)
        self._pragmas = Pragmas(local, databases, settings, self.transaction, self.executor)
        self._process = os.getpid()
        self.closed = False
        if target.shares_cache:
            settings.keep_borrowing(Need("it has cache=shared", strict=False))

    @signals.uninterrupted
    def close(self, natively: Callable[[], None]) -> None:
        files = self.databases.files() if self._process == os.getpid() else []
        for cursor in self.transaction.snapshot.cursors():  # each would keep the real one open
            shown_by(cursor).rowcount = cursor.rowcount
            with suppress(sqlite3.ProgrammingError):  # it was closed as a standard cursor
                self.local.describe(cursor, columns_of(cursor))
        for each in files:
            each.file.before_closing()
        natively()
        self.closed, self.direct = True, False
        self.functions.clear()
        self.transaction.forwarder.close()
        for each in files:
            each.link.release()
            each.file.leave(closed=True)
        open_file.close_lingering()

    def __del__(self) -> None:
        """Another finalizer may yet use the connection, and its transaction is then replayed."""
        if not (self.closed or sys.is_finalizing()) and self._process == os.getpid():
            for each in self.databases.files():
                each.link.release(reuse=False)  # the collector may be finalizing its driver too
                each.file.before_closing()
                each.file.leave()
            self._process = 0

    @signals.uninterrupted
    def execute(self, cursor: Cursor, sql: str, parameters: Any) -> None:
        if self.local.is_too_long(sql):
            Standard.execute(cursor, Routed(sql), parameters)
        self._start(cursor)
        try:
            statement = statement_of(sql)
            if self.executor.altered:
                self.executor.read_schema(statement)
            if self.transaction.forwarder.aborted is not None:
                self.transaction.require_alive(statement)
            if (route := statement.route) is READ and statement.verb == "EXPLAIN":
                # A cached one would never notice a new schema.
                self.executor.read(cursor, Statement(str.__str__(sql)), parameters, _OWN_PROGRAM)
            elif route is READ:
                self.executor.read(cursor, statement, parameters)
            elif route is WRITE:
                self._write(cursor, statement, parameters)
            elif route is CONTROL:
                self._control(cursor, statement, parameters)
            elif route is PRAGMA:
                self._pragmas.run(cursor, statement, parameters)
            else:
                self._attach(cursor, statement, parameters)
        finally:
            self.settle()

    @signals.uninterrupted
    def execute_many(self, cursor: Cursor, sql: str, rows: Iterable[Any]) -> None:
        if self.local.is_too_long(sql):
            Standard.executemany(cursor, Routed(sql), rows)
        self._start(cursor)
        rows = rows if type(rows) in (list, tuple) else self._unlocked(iter(rows))
        statement, shown = statement_of(sql), shown_by(cursor)
        self.executor.read_schema()
        inserted, shown.running, count = shown.inserted, True, -1
        try:
            changed = self._run_many(cursor, statement, rows)
            count = changed if statement.counted else -1
        finally:
            shown.inserted, shown.rowcount, shown.running = inserted, count, False
            cursor._onewriter_shown = shown
            self.settle()

    @signals.uninterrupted
    def execute_script(self, cursor: Cursor, script: str) -> None:
        connection = self.local.connection
        if self.local.is_too_long(script):
            Standard.executescript(cursor, script)
        script.encode()  # all of it must be text before any of it runs
        Standard.fetchmany(Cursor(connection), 1)  # for its errors: closed, or another thread
        if not cursor._onewriter_reading:
            with suppress(sqlite3.InterfaceError):  # Python 3.10's, after a rollback
                Standard.fetchone(cursor)
        if is_legacy(connection):
            self.end(partial(Connection.commit, connection), commit=True)
        with self._beginning_nothing():
            inner = Cursor(connection)
            for sql in scanning.split(script):
                statement = statement_of(sql)
                inner.execute(sql, statement.arguments((None,) * len(statement.slots)))
                if inner.description or statement.pragma:
                    factory, connection.text_factory = connection.text_factory, bytes
                    try:
                        deque(iter(partial(Standard.fetchone, inner), None), maxlen=0)
                    finally:
                        connection.text_factory = factory

    @signals.uninterrupted
    def end(self, natively: Callable[[], object], *, commit: bool) -> None:
        self.require_idle()
        self.direct = False
        try:
            self.transaction.end(natively, commit=commit)
        finally:
            self.settle()

    def settle(self) -> None:
        self.direct = False
        if self.closed:
            return
        transaction = self.transaction
        transaction.settle()
        if transaction.wrote_locally and self.local.unlocked and self.local.in_transaction:
            borrower = transaction.borrower
            complete = len(borrower.loans) == len(self.databases.brokered)
            self.direct = complete and not (borrower.quarantine or transaction.counters.ahead)

    def deserialize(self, schema: str, natively: Callable[[], None]) -> None:
        """That parts a database from its file. Without the main one, there is no broker to have."""
        self.transaction.before_change(Need("it deserializes a database"))
        if scanning.folded(schema) != "main":
            self.databases.attach(natively)
            return
        self.transaction.counters.catch_up()
        self.close(natively)
        self.local.unlock()

    def before_standard_cursor(self, sql: str) -> None:
        """A standard cursor, which we can't follow, is about to use the connection."""
        statement = statement_of(sql)
        if statement.route in (CONTROL, ATTACH) or (
            statement.pragma and not statement.pragma.only_reads
        ):
            raise sqlite3.NotSupportedError(
                f"under onewriter, {statement.verb} needs a cursor from connection.cursor()"
            )
        need = Need("it has a cursor that was made with sqlite3.Cursor()")
        self.transaction.before_change(need)
        self.settings.keep_borrowing(need)
        self.transaction.snapshot.lose_track()

    def require_idle(self) -> None:
        if self.main.link.running:
            raise sqlite3.NotSupportedError(
                "with onewriter's --borrow never, an SQL function can't use the connection that it"
                " runs on; use --borrow needed"
            )

    def _start(self, cursor: Cursor) -> None:
        """End the cursor's last statement."""
        local, shown = self.local, cursor._onewriter_shown
        if self.main.link.running is not None or (shown is not None and shown.running):
            require_idle(cursor)
            self.require_idle()
        if cursor._onewriter_reading is not None or cursor.description or self.direct:
            shown = shown_by(cursor)
            local.describe(cursor, ())
            cursor._onewriter_reading = None
        else:
            try:
                Standard.fetchone(cursor)  # for its errors: closed, or another thread
            except sqlite3.InterfaceError:  # Python 3.10's after a rollback, until it runs anew
                local.describe(cursor, ())
            if shown is not None or _rowcount(cursor) != -1:
                shown = shown_by(cursor)
        if shown is not None:
            shown.rowcount = -1
            if shown.fetched is not None:
                shown.drop_rows()

    def _attach(self, cursor: Cursor, statement: Statement, parameters: Any) -> None:
        if statement.verb == "ATTACH":
            self.transaction.before_change(Need("it has an attached database"))
        self.databases.attach(partial(self.executor.natively, cursor, statement, parameters))
        self.settings.attached()

    def _write(self, cursor: Cursor, statement: Statement, parameters: Any) -> None:
        transaction, executor = self.transaction, self.executor
        if statement.is_about_receipts:
            executor.do_nothing(cursor)
            return
        if statement.verb == "VACUUM" and (
            self.local.in_transaction or transaction.snapshot.is_half_read()
        ):
            executor.natively(cursor, statement, parameters)  # for SQLite's own refusal
            return
        if not self.local.in_transaction:
            self._begin_implicitly(cursor, statement)
        wish = _OWN_STATISTICS if statement.verb == "ANALYZE" else None
        executor.write(cursor, statement, parameters, wish)
        if statement.verb == "VACUUM":
            transaction.settle()
            for each in self.databases.files():  # programs measure what it has reclaimed
                with suppress(sqlite3.Error):
                    each.link.write(wire.CHECKPOINT, 0, b"", {"checkpoint": "truncate"})

    def _begin_implicitly(self, cursor: Cursor, statement: Statement) -> None:
        """As the module does before INSERT, UPDATE, DELETE and REPLACE, once they have compiled."""
        connection = self.local.connection
        level = _ISOLATION_LEVEL.__get__(connection)
        if connection.in_transaction or level is None or not statement.counted:
            return
        if not is_legacy(connection):
            return
        self.transaction.before_beginning()
        begin = statement_of(f"BEGIN {level}")
        if begin.locks or self.main.file.is_stale():
            self.executor.require_compiles(statement)
            self._control(Cursor(connection), begin, ())
        else:
            Standard.executemany(Standard(connection), statement.routed, ())
            statement.has_compiled = True
        self.transaction.implicit = True

    def _control(self, cursor: Cursor, statement: Statement, parameters: Any) -> None:
        transaction, executor, local = self.transaction, self.executor, self.local
        natively = partial(executor.natively, cursor, statement, parameters)
        if parameters != ():
            values.bind(statement, parameters)
        if statement.savepoint is not None:
            transaction.savepoint(statement, natively)
        elif statement.verb != "BEGIN":
            self.direct = False
            transaction.end(natively, commit=statement.verb != "ROLLBACK")
        elif statement.locks and local.in_transaction:
            local.run("BEGIN")  # for its error
        elif not statement.locks or local.query_only:
            transaction.before_beginning()
            natively()
        else:
            transaction.before_beginning()
            written, need = self.databases.writable(), executor.need(statement)
            executor.dispatch(
                cursor, statement, [parameters], written, need, executor.write_locally
            )

    def _run_many(self, cursor: Cursor, statement: Statement, rows: Any) -> int:
        """Returns how many rows it changed."""
        executor, transaction = self.executor, self.transaction
        transaction.require_alive(statement)
        if statement.pragma and not statement.pragma.only_reads:
            self._pragmas.run(cursor, statement, ())
        if statement.route is not WRITE:
            if not (
                statement.pragma and statement.pragma.name in ("user_version", "application_id")
            ):
                refused = statement_of("SELECT 1") if statement.pragma else statement
                Standard.executemany(cursor, refused.routed, ())
            return 0
        if statement.is_about_receipts:
            return 0
        executor.require_compiles(statement)
        self._begin_implicitly(cursor, statement)
        listed = type(rows) in (list, tuple) and statement.is_plain_change
        if listed and self.local.in_transaction and not self.local.query_only:
            return self._run_listed(cursor, statement, rows) if rows else 0
        count, rows = 0, iter(rows)
        for number, row in enumerate(rows):
            odd = not statement.is_plain_change
            bulk = number >= _ROWS_FROM_AN_ITERATOR and self.local.in_transaction
            with self._beginning_nothing():
                executor.write(cursor, statement, row, BULK_LOAD if bulk else None)
                if odd:
                    deque(iter(partial(Standard.fetchone, cursor), None), maxlen=0)
            count += max(cursor.rowcount, 0)
            self.settle()
            if self.direct and not odd:
                return count + self._run_many_locally(cursor, statement, rows)
        return count

    def _run_listed(self, cursor: Cursor, statement: Statement, rows: Any) -> int:
        executor = self.executor
        written = executor.written_by(statement) or ONLY_MAIN
        need = executor.need(statement, BULK_LOAD if len(rows) > BULK else None)
        executor.dispatch(
            cursor,
            statement,
            rows,
            written,
            need,
            lambda *_: self._run_many_locally(cursor, statement, rows),
        )
        return cursor.rowcount

    def _run_many_locally(self, cursor: Cursor, statement: Statement, rows: Any) -> int:
        shown_by(cursor).rowcount = None
        self.executor.unlocked(statement, Standard.executemany, cursor, statement.routed, rows)
        return cursor.rowcount

    @signals.interruptible
    def _unlocked(self, rows: Iterator[Any]) -> Iterator[Any]:
        """The program's iterator may wait for a thread that uses this connection, or for Ctrl-C."""
        while True:
            if signals.held:
                signals.deliver()
            try:
                self.lock.release()
                row = next(rows, _END)
            finally:
                self.lock.acquire()
            if row is _END:
                return
            yield row

    @contextmanager
    def _beginning_nothing(self) -> Iterator[None]:
        """Neither a script nor the middle of an `executemany` begins a transaction by itself."""
        connection = self.local.connection
        level = _ISOLATION_LEVEL.__get__(connection)
        if level is None or connection.in_transaction or not is_legacy(connection):
            yield
            return
        _ISOLATION_LEVEL.__set__(connection, None)
        try:
            yield
        finally:
            _ISOLATION_LEVEL.__set__(connection, level)
