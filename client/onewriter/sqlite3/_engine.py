"""Runs each statement of a brokered connection: locally if it only reads, or else at the broker."""

import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from onewriter import _sql, _wire, _work
from onewriter.sqlite3 import _targets, _values
from onewriter.sqlite3._counters import Counters
from onewriter.sqlite3._deferred import Deferred
from onewriter.sqlite3._functions import Functions
from onewriter.sqlite3._kinds import Kind, Route, kind_of
from onewriter.sqlite3._link import NOTHING, Link, Options, Outcome
from onewriter.sqlite3._local import Local
from onewriter.sqlite3._pragmas import Place, Switches, place_of
from onewriter.sqlite3._presence import Presence
from onewriter.sqlite3._private import Private
from onewriter.sqlite3._transactions import Transactions

if TYPE_CHECKING:
    from onewriter.sqlite3._cursor import Cursor

_CHUNK_ROWS = 4096
_CHUNK_BYTES = 1 << 20
_natively = sqlite3.Cursor.execute


class Engine:
    """Call with `lock` held."""

    def __init__(
        self, connection: sqlite3.Connection, target: _targets.Target, scope: _targets.Scope
    ) -> None:
        self.closed = True
        self.lock = threading.RLock()
        self.target = target
        self.local = local = Local(connection)
        self.functions = Functions()
        self.link = Link(target.path, self.functions, float(target.timeout))
        self.switches = Switches(local)
        self.private = Private(local, scope)
        self.counters = Counters()
        self.base_can_write = False  # a subclass opened it, and only `query_only` stops it
        self._deferred = Deferred(local, target, self.functions, self.counters)
        self.transactions = Transactions(local, self.link, self.switches, self._deferred)
        self._streams: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._behind = False  # a half-read cursor may be pinning a snapshot from before our write
        self._altered = False  # the local connection may not have seen our own schema change
        self._counting = False
        self._unsent: list[_values.Row] = []
        self._unsent_for: tuple[Cursor, Kind] | None = None
        self._process = os.getpid()
        self.presence = Presence.enter(target.path)
        self.closed = False
        if os.path.exists(target.path + "-journal"):
            self._recover()

    def close(self) -> None:
        if not self.closed and self._process == os.getpid():
            self.closed = True
            self.link.abandon()
            self._deferred.close()
            self.presence.wrote |= self.link.used
            self.presence.leave()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close()

    def execute(self, cursor: "Cursor", kind: Kind, parameters: Any, *, implicit: bool) -> None:
        self.require_idle()
        try:
            self._route(cursor, kind, parameters, implicit)
        except sqlite3.Error:
            self.transactions.keep_in_step()
            raise

    def execute_many(self, cursor: "Cursor", kind: Kind, rows: Iterable[Any]) -> None:
        self.require_idle()
        writes = place_of(kind.pragma) is Place.WRITE if kind.pragma else kind.route is Route.WRITE
        if not writes or self._runs_locally(kind):
            self._change_many_locally(cursor, kind, rows)
            return
        rows, size, empty = iter(rows), 0, True
        began = self._begin_implicitly(kind)
        cursor._count = 0 if kind.counted else -1
        # The broker undoes the whole of a failed request of these kinds.
        singly = kind.verb not in _sql.DML or "returning" in kind.sql.lower()
        try:
            for row in rows:
                self._unsent_for = cursor, kind
                self._unsent.append(values := self._bind(kind, row, began))
                size += _work.size_of(values)
                full = len(self._unsent) >= _CHUNK_ROWS or size >= _CHUNK_BYTES
                if full or singly or not self.local.connection.in_transaction:
                    self._flush(began)
                    size, began = 0, False
                empty = False
            if empty:
                self._require_compiles(kind, began)
        finally:
            try:
                self._flush(began)
            finally:
                self._unsent_for = None
                self.transactions.keep_in_step()

    def require_idle(self) -> None:
        if self.link.running:
            raise sqlite3.NotSupportedError(
                "a function that the broker has called can't use the connection that it runs on"
            )
        if self._unsent:  # the iterator of an `executemany` is using the connection
            self._flush(began=False)
        if self._altered and not self.local.connection.in_transaction:
            self._altered = False
            self.release_snapshots()
            self.local.refresh()

    def send(self, body: bytes, options: Options) -> Outcome:
        """In the open transaction, or as one of its own."""
        link, switches = self.link, self.switches
        if not link.holding and self.local.connection.in_transaction:
            self._allow_switch_to_wal()
            self.transactions.take_writer(in_wal_mode=bool(self.presence.shm))
        self.functions.prepare()
        if self.functions.listed:
            options["functions"] = self.functions.listed
        if switches.flipped:
            options["pragmas"] = switches.flipped
        if link.holding:
            outcome = link.step(_wire.STATEMENTS, body, options or None)
            if not link.holding:
                self.local.run("ROLLBACK")
        else:
            self._allow_switch_to_wal()
            if switches.layout and not self.presence.shm:
                options["layout"] = tuple(switches.layout.values())
            outcome = link.write(switches.flags, body, options)
        self._behind = self.presence.wrote = True
        self.presence.look_at = 0.0
        if not self.presence.shm:
            self.presence.is_stale()
        self.counters.note(outcome)
        return outcome

    def release_snapshots(self) -> None:
        """Read every half-read cursor to its end."""
        for cursor in list(self._streams):
            cursor._read_ahead()
        self._streams.clear()
        self._behind = False

    def _recover(self) -> None:
        """A writer that died may have left a journal, which a read-only connection can't undo."""
        try:
            self.local.refresh()
        except sqlite3.Error as error:
            if "readonly" in str(error):
                self.link.write(0, NOTHING, {})

    def _allow_switch_to_wal(self) -> None:
        """Until the file is in WAL mode, any local reader would keep the broker out."""
        if not self.presence.shm:
            self.release_snapshots()

    def _route(self, cursor: "Cursor", kind: Kind, parameters: Any, implicit: bool) -> None:
        route = kind.route
        if route is Route.CONTROL:
            _values.bind(kind, parameters)
            if kind.locks:
                self._allow_switch_to_wal()
            elif not self.local.connection.in_transaction:
                self.release_snapshots()
            self.transactions.control(cursor, kind, in_wal_mode=bool(self.presence.shm))
            if self.private.names:
                self.private.after_change()
        elif route is Route.ATTACH:
            self.private.attach(cursor, kind, parameters)
        elif route is Route.LOCAL:
            _natively(cursor, kind.sql, parameters)
        elif kind.pragma:
            self._pragma(cursor, kind, kind.pragma, parameters)
        elif route is Route.READ:
            self._read(cursor, kind, parameters)
        elif self._runs_locally(kind):
            inside = self.local.connection.in_transaction
            self._change_locally(cursor, kind, parameters)
            if not (implicit or inside) and self.local.connection.in_transaction:
                self.local.run("COMMIT")
        elif not self._does_nothing(cursor, kind, parameters):
            began = implicit and self._begin_implicitly(kind)
            self._at_broker(cursor, kind, [self._bind(kind, parameters, began)], began)

    def _begin_implicitly(self, kind: Kind) -> bool:
        self._allow_switch_to_wal()
        return kind.counted and self.transactions.begin_implicitly()

    def _runs_locally(self, kind: Kind) -> bool:
        """Or fails there, with SQLite's own error."""
        if kind.verb == "VACUUM" and self.local.connection.in_transaction:
            return True
        return self.switches.query_only or self._is_private(kind)

    def _is_private(self, kind: Kind) -> bool:
        suspect = kind.names_temp or self.private.names
        return bool(suspect) and self.private.claims(kind, self.link.holding)

    def _read(self, cursor: "Cursor", kind: Kind, parameters: Any) -> None:
        if (self.link.holding or self.presence.is_stale()) and not self._is_private(kind):
            self._at_broker(cursor, kind, [_values.bind(kind, parameters)], began=False)
            return
        deferred = self.local.connection.in_transaction and not self.link.holding
        if self._behind or (deferred and not self._deferred.has_read):
            self.release_snapshots()
        if deferred:
            self._deferred.before_read()
        if kind.reads_counters:
            self._count_locally()
        _natively(cursor, kind.sql, parameters)
        self._streams.add(cursor)
        if deferred:
            self._deferred.note(kind, parameters, len(cursor.description or ()))
        if not self.presence.shm:
            self.presence.is_stale()  # the read may have mapped the WAL index

    def _change_locally(self, cursor: "Cursor", kind: Kind, parameters: Any) -> None:
        if self._behind:
            self.release_snapshots()
        if kind.reads_counters:
            self._count_locally()
        total, outcome = sqlite3.Connection.total_changes.__get__, Outcome()
        before = total(self.local.connection)
        try:
            _natively(cursor, kind.sql, parameters)
        finally:
            outcome.changes = total(self.local.connection) - before
            if outcome.changes and kind.verb in ("INSERT", "REPLACE"):
                probe = sqlite3.Cursor(self.local.connection)
                self.local.run("SELECT 1 WHERE 0", cursor=probe)
                outcome.rowid = probe.lastrowid
            self.counters.note(outcome)
            if kind.verb in _sql.DML:
                self.counters.changes = outcome.changes
        cursor._count = sqlite3.Cursor.rowcount.__get__(cursor)
        if kind.verb in _sql.DDL:
            self.private.after_change()

    def _change_many_locally(self, cursor: "Cursor", kind: Kind, rows: Iterable[Any]) -> None:
        if kind.pragma:  # which acts when it is compiled
            self._pragma(cursor, kind, kind.pragma, ())
        sqlite3.Cursor.executemany(cursor, kind.sql, ())  # for its errors, and its BEGIN
        count = 0
        for row in rows:
            self._change_locally(cursor, kind, row)
            count += cursor._count or 0
        cursor._count = count if kind.counted else -1

    def _does_nothing(self, cursor: "Cursor", kind: Kind, parameters: Any) -> bool:
        """Programs start with `CREATE ... IF NOT EXISTS`, which in SQLite waits for no writer."""
        busy = self.local.connection.in_transaction or self.base_can_write
        if busy or not kind.may_do_nothing or self.presence.is_stale():
            return False
        self.release_snapshots()
        try:
            self.local.run(kind.sql, parameters)
        except sqlite3.Error:
            return False
        self.local.trace(kind.sql)
        return True

    def _at_broker(self, cursor: "Cursor", kind: Kind, rows: list[Any], began: bool) -> None:
        outcome = self._statement(kind, rows, began)
        if outcome.columns:
            self.local.describe(cursor, outcome.columns)
        cursor._count = outcome.rowcount if kind.counted else -1
        cursor._rows = _values.converted(
            self.local.connection,
            self.target.detect_types,
            outcome.columns,
            outcome.types,
            outcome.rows,
        )

    def _statement(self, kind: Kind, rows: list[Any], began: bool) -> Outcome:
        self.local.announce(kind, rows)
        options: Options = {}
        if kind.reads_counters:
            options["counters"] = self.counters.rowid(), self.counters.changes, self.counters.total
        steps = [(kind.sql, rows, None)]
        if kind.verb == "VACUUM":
            self.release_snapshots()
            options["layout"] = tuple(self.switches.layout.values())
        elif self.switches.scoped and kind.route is Route.WRITE:
            steps[:0] = [(f"PRAGMA {name}=ON", [()], None) for name in self.switches.scoped]
        first = not self.link.holding
        outcome = self.send(_wire.pack(steps), options)
        if outcome.error:
            if first and self.link.holding and self._compile_locally(kind):
                self.link.rollback()  # SQLite would have taken no lock for it
                self._take_back(began)
            ran = isinstance(outcome.error, sqlite3.IntegrityError) or self.functions.error
            if ran and kind.verb in _sql.DML:
                self.counters.changes = outcome.last_changes
            raise outcome.error
        if kind.verb in _sql.DML:
            self.counters.changes = outcome.last_changes
        self._altered |= kind.verb in _sql.DDL
        return outcome

    def _flush(self, began: bool) -> None:
        rows, self._unsent = self._unsent, []
        if rows and self._unsent_for:
            cursor, kind = self._unsent_for
            outcome = self._statement(kind, rows, began)
            cursor._count = (cursor._count or 0) + outcome.rowcount * kind.counted

    def _bind(self, kind: Kind, parameters: Any, began: bool) -> _values.Row:
        try:
            return _values.bind(kind, parameters)
        except Exception:
            self._require_compiles(kind, began)
            raise

    def _require_compiles(self, kind: Kind, began: bool) -> None:
        """SQLite finds that out first, before it begins a transaction or binds anything."""
        if self.link.holding:
            explained = f"EXPLAIN {kind.sql}", [(None,) * len(kind.slots)], None
            error = self.send(_wire.pack([explained]), {}).error
        else:
            error = self._compile_locally(kind)
        if error:
            self._take_back(began)
            raise error from None

    def _compile_locally(self, kind: Kind) -> BaseException | None:
        try:
            self.local.explain(kind)
        except sqlite3.Error as error:
            return error
        return None

    def _take_back(self, began: bool) -> None:
        if began:
            self.local.run("ROLLBACK")

    def _pragma(self, cursor: "Cursor", kind: Kind, pragma: _sql.Pragma, parameters: Any) -> None:
        place, schema = place_of(pragma), kind.schema
        private = schema not in ("", "main") or (pragma.value or "").lower() in self.private.names
        if private and place is not Place.BROKER:
            _natively(cursor, kind.sql, parameters)
        elif place is Place.READ:
            self._read(cursor, kind, parameters)
        elif place is Place.WRITE and not self.switches.query_only:
            self._at_broker(cursor, kind, [_values.bind(kind, parameters)], began=False)
        elif place is Place.LAYOUT:
            self.switches.layout[pragma.name] = kind.sql
        elif place is Place.BROKER:
            self._report(cursor, pragma)
        elif place is Place.CHECKPOINT:
            self._checkpoint(cursor, (pragma.value or "passive").lower())
        else:
            _natively(cursor, kind.sql, parameters)
            if pragma.value is not None:
                self._note_setting(pragma)

    def _note_setting(self, pragma: _sql.Pragma) -> None:
        self.switches.note(pragma)
        if pragma.name == "busy_timeout":
            self.link.patience = self.local.run("PRAGMA busy_timeout")[0][0] / 1000
        elif pragma.name == "query_only" and self.base_can_write:
            self.local.run("PRAGMA query_only=ON")

    def _report(self, cursor: "Cursor", pragma: _sql.Pragma) -> None:
        """A setting of the broker's stays as it is, and is reported so."""
        if pragma.name == "journal_mode" and not self.local.connection.in_transaction:
            self.local.refresh()
            wanted = (pragma.value or "").lower() == "wal"
            if wanted and self.local.run("PRAGMA journal_mode") != [("wal",)]:
                self._statement(kind_of("PRAGMA journal_mode"), [()], began=False)
                self.local.refresh()
        if pragma.value is None or pragma.name != "synchronous":
            _natively(cursor, f"PRAGMA {pragma.name}")

    def _checkpoint(self, cursor: "Cursor", mode: str) -> None:
        if self.link.holding or self._deferred.has_read:
            raise sqlite3.OperationalError("database table is locked")
        self.release_snapshots()
        row: _values.Row = (0, -1, -1)
        if self.presence.shm:
            mode = mode if mode in ("full", "restart", "truncate") else "passive"
            outcome = self.link.write(0, b"", {"checkpoint": mode})
            row = (1, -1, -1) if outcome.error else outcome.rows[0]
        self.local.describe(cursor, ("busy", "log", "checkpointed"))
        cursor._rows = iter([row])

    def _count_locally(self) -> None:
        """The local connection makes none of the writes that these functions tell of."""
        if not self._counting:
            self.release_snapshots()  # a function can't be replaced while a statement is running
            self.counters.define_on(self.local.connection)
            self._counting = True
