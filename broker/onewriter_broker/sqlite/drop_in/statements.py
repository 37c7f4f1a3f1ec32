"""Runs a drop-in client's statements: the executor, with that client's settings and replies.

Such a client keeps what SQLite keeps of a statement that fails, and counts changes by itself. A
statement that can't give the program's own result is sent back, and the program borrows the writer.
"""

import sqlite3
from typing import Any

import apsw

from onewriter._protocol import wire
from onewriter._protocol.errors import LimitExceeded
from onewriter._protocol.scanning import RECEIPTS
from onewriter_broker.core.request import Request
from onewriter_broker.sqlite.drop_in import forwarding
from onewriter_broker.sqlite.drop_in.connection_settings import ConnectionSettings
from onewriter_broker.sqlite.drop_in.forwarding import Unforwardable
from onewriter_broker.sqlite.file.connection import Connection
from onewriter_broker.sqlite.file.errors import translate
from onewriter_broker.sqlite.sql.executor import Executor, Planned
from onewriter_broker.sqlite.sql.plans import Plan
from onewriter_broker.sqlite.sql.statements import Statements

_LARGEST_FORWARDED_RESULT = 4 << 20  # the program's own SQLite streams a larger one
_OUR_OWN_LIMITS = sqlite3.NotSupportedError, LimitExceeded, UnicodeDecodeError, apsw.TooBigError


class DropIn(Statements):
    def __init__(self, connection: Connection, executor: Executor, always_lends: bool) -> None:
        super().__init__(executor)
        self.settings = ConnectionSettings(connection, executor.forget_schema)
        self.was_used = False
        self._db = connection.db
        self._always_lends = always_lends
        self._before = 0  # the connection's total of changes

    def start(self, before: int) -> "DropIn":
        """Before each request, of any kind."""
        self.settings.called = self.settings.broken = False
        self.was_used, self._before = True, before
        self._executor.forget_last_row()
        return self

    def plan(self, request: Request, first: bool) -> Planned:
        """Raises `Unforwardable` if a statement can't give the program's own result."""
        executor, settings, options = self._executor, self.settings, request.options
        if settings.active or options.pragmas or options.functions:
            calls_back = first and options.functions
            settings.adopt(options, executor.supervisor.call_back if calls_back else None)
        if options.counters:
            executor.set_counters(*options.counters)
        steps = super().plan(request, first)
        if request.flags & wire.EXACT:
            if self._always_lends:
                raise Unforwardable("its broker has --borrow always", wire.NEED_FOR_STATEMENT)
            if executor.has_virtual_table():
                forwarding.require_same_version(request.client)
        if request.flags & wire.EXACT or settings.replacing:
            for plan, rows, _ in steps:
                self._examine(request, plan, rows, first)
        return steps

    def needs_savepoint(self, steps: Planned) -> bool:
        """Its program keeps what SQLite keeps, unless we fail in fetching a change's rows."""
        return any(plan.changes and not plan.plain for plan, _, _ in steps)

    def run(self, request: Request, steps: Planned) -> list[Any]:
        executor, db = self._executor, self._db
        executor.types = ()
        if request.flags & wire.MOVABLE:
            results = self._run_movable(request, steps)
        else:
            results = executor.run(request, steps)
        if request.options.blob:
            self._write_blob(*request.options.blob)
        last = results[-1] if results else (0, None, (), ())
        changes = db.total_changes() - self._before
        return [(*last, executor.types, changes, changes and db.changes())]

    def keeps_part(self, request: Request, error: Exception) -> bool:
        return isinstance(error, apsw.ConstraintError if request.op == wire.WRITE else apsw.Error)

    def failure(self, request: Request, error: Exception, outcome: bytes, ended: bool) -> bytes:
        """A failure's outcome, with what the request has left and why it may do better locally."""
        db = self._db
        at_commit = request.op == wire.WRITE and isinstance(error, sqlite3.IntegrityError)
        changes = 0 if at_commit else db.total_changes() - self._before
        left = changes, changes and db.changes(), self._executor.last_row(), ended
        more = (self._need(error),) if request.flags & wire.EXACT else ()
        return wire.pack((wire.FAILED, (*wire.unpack(outcome)[1], left, *more)))

    def _examine(
        self, request: Request, plan: Plan, rows: tuple[wire.Row, ...], first: bool
    ) -> None:
        executor, exact = self._executor, request.flags & wire.EXACT
        try:
            bytecode = plan.bytecode or executor.bytecode(plan, rows[0] if rows else ())
        except (apsw.SQLError, apsw.AuthError, apsw.BindingsError, UnicodeDecodeError) as error:
            if executor.authorizer.refusal or not exact:
                raise executor.authorizer.refusal or translate(error) from None
            raise Unforwardable(str(error), wire.NEED_TO_COMPILE) from None
        if exact and bytecode.virtual and plan.verb == "CREATE":
            forwarding.require_same_version(request.client)
        if exact and bytecode.made_text:
            forwarding.require_same_text(bytecode, rows, request.client)
        if request.flags & wire.MOVABLE:
            forwarding.require_portable(request, plan, bytecode, rows)
        if self.settings.replacing:
            self.settings.replace_built_ins(bytecode, first)

    def _run_movable(self, request: Request, steps: Planned) -> list[Any]:
        try:
            results = self._executor.run(request, steps, _LARGEST_FORWARDED_RESULT)
        except LimitExceeded:
            if self._executor.interrupted:
                raise
            raise Unforwardable("a statement has a large result", wire.NEED_IF_MOVABLE) from None
        for (plan, _, _), result in zip(steps, results, strict=True):
            if result[3] and plan.changes and plan.bytecode:
                forwarding.require_same_returning(plan.bytecode, result[3], request.client)
        return results

    def _write_blob(self, table: str, column: str, rowid: int, offset: int, data: bytes) -> None:
        if table.lower().startswith(("sqlite_", RECEIPTS)):
            raise sqlite3.NotSupportedError(f"{table} can't be written as a blob")
        with self._db.blob_open("main", table, column, rowid, True) as blob:
            blob.seek(offset)
            blob.write(data)

    def _need(self, error: Exception) -> int:
        """Why the program's own SQLite might succeed where this one has failed, or 0."""
        if isinstance(error, Unforwardable):
            return error.need
        if self._executor.interrupted or self.settings.called:
            return 0
        ours = self._executor.authorizer.refusal or isinstance(error, _OUR_OWN_LIMITS)
        return wire.NEED_FOR_STATEMENT if ours else 0
