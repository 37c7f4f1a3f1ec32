"""A real `sqlite3.Connection`. What it inherits is read-only, so nothing can write around it."""

import re
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

from onewriter import _sql
from onewriter.sqlite3 import _targets
from onewriter.sqlite3._backup import back_up_into
from onewriter.sqlite3._cursor import Cursor, mixed
from onewriter.sqlite3._engine import Engine

_Standard: Any = sqlite3.Connection
_RECEIPTS = re.compile(r"""(CREATE TABLE|INSERT INTO) "?_onewriter"?[ (]""")


class Connection(sqlite3.Connection):
    """With no engine, for a database that has no broker, it is the standard class."""

    _onewriter_scope: _targets.Scope = staticmethod(_targets.everywhere)
    _onewriter_target: _targets.Target | None = None

    def __init__(self, database: Any, *arguments: Any, **keywords: Any) -> None:
        if engine := vars(self).get("_onewriter"):
            engine.close()
        self._onewriter = None
        given = _targets.by_name(arguments, keywords)
        target = _targets.parse(database, given, self._onewriter_scope)
        if target is None:
            super().__init__(database, *arguments, **keywords)
        else:
            self._onewriter_open(target, given)

    def _onewriter_open(self, target: _targets.Target, given: dict[str, Any]) -> None:
        self._onewriter = None
        target.create()
        super().__init__(target.read_only, **{**given, "uri": True})
        self._onewriter = Engine(self, target, self._onewriter_scope)

    @cached_property
    def _onewriter(self) -> Engine | None:
        """Reached only if a subclass went past our `__init__`, and opened the file for writing."""
        if self._onewriter_target is None:
            return None
        super().cursor()  # raises if no `__init__` has run at all
        engine = Engine(self, self._onewriter_target, self._onewriter_scope)
        engine.local.run("PRAGMA query_only=ON")
        engine.base_can_write = True
        return engine

    @property
    def total_changes(self) -> int:
        standard = super().total_changes
        return self._onewriter.counters.total if self._onewriter else standard

    @property
    def isolation_level(self) -> Any:
        return _Standard.isolation_level.__get__(self)

    @isolation_level.setter
    def isolation_level(self, level: Any) -> None:
        if level is None:
            self._commit()
        _Standard.isolation_level.__set__(self, level)

    @isolation_level.deleter
    def isolation_level(self) -> None:
        _Standard.isolation_level.__delete__(self)

    if sys.version_info >= (3, 12):

        @property
        def autocommit(self) -> Any:
            return _Standard.autocommit.__get__(self)

        @autocommit.setter
        def autocommit(self, value: Any) -> None:
            if value is True and self.in_transaction:
                self._end(lambda: _Standard.autocommit.__set__(self, value), commit=True)
            _Standard.autocommit.__set__(self, value)

        def setconfig(self, op: int, enable: bool = True, /) -> None:
            engine = self._onewriter
            if (
                engine
                and op != sqlite3.SQLITE_DBCONFIG_ENABLE_FKEY
                and self.getconfig(op) != bool(enable)
            ):
                raise sqlite3.NotSupportedError(
                    "the broker's connection keeps its own configuration"
                )
            super().setconfig(op, enable)
            if engine:
                engine.switches.note(_sql.Pragma("foreign_keys", None))

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        if self._onewriter is None:
            return super().cursor(factory)
        if isinstance(factory, type) and issubclass(factory, sqlite3.Cursor):
            return super().cursor(Cursor if factory is sqlite3.Cursor else mixed(factory, Cursor))
        made = super().cursor(factory)
        if type(made) is sqlite3.Cursor:
            return super().cursor(Cursor)
        made.__class__ = mixed(type(made), Cursor)
        return made

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return (
            super().cursor(Cursor if self._onewriter else sqlite3.Cursor).execute(sql, parameters)
        )

    def executemany(self, sql: str, rows: Iterable[Any], /) -> sqlite3.Cursor:
        return self._new_cursor().executemany(sql, rows)

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        return self._new_cursor().executescript(script)

    def commit(self) -> None:
        self._commit()

    def rollback(self) -> None:
        self._finish(super().rollback, commit=False)

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Literal[False]:
        if kind is None:
            try:
                self._commit()
                return False
            except sqlite3.Error:
                Connection.rollback(self)
                raise
        Connection.rollback(self)
        return False

    def close(self) -> None:
        if (engine := self._onewriter) is None or engine.closed:
            super().close()
            return
        with self._using(engine):
            if engine.link.holding:
                engine.link.rollback()
            super().close()
            engine.close()

    def interrupt(self) -> None:
        super().interrupt()
        if self._onewriter:
            self._onewriter.link.interrupt()

    def create_function(
        self, name: str, narg: int, func: Any, *, deterministic: bool = False
    ) -> None:
        super().create_function(name, narg, func, deterministic=deterministic)
        self._define("scalar", name, narg, func, bool(deterministic))

    def create_aggregate(self, name: str, n_arg: int, aggregate_class: Any) -> None:
        super().create_aggregate(name, n_arg, aggregate_class)
        self._define("aggregate", name, n_arg, aggregate_class)

    def create_collation(self, name: str, callback: Any, /) -> None:
        super().create_collation(name, callback)
        self._define("collation", str.__str__(name), 2, callback)

    def set_trace_callback(self, trace_callback: Any) -> None:
        super().set_trace_callback(self._hook("tracer", trace_callback))

    def set_authorizer(self, authorizer_callback: Any) -> None:
        super().set_authorizer(self._hook("authorizer", authorizer_callback))

    def set_progress_handler(self, progress_handler: Any, n: int) -> None:
        super().set_progress_handler(self._hook("progress", progress_handler if n else None), n)

    def backup(self, target: sqlite3.Connection, **options: Any) -> None:
        self._require_committed("backup()")
        engine = getattr(target, "_onewriter", None)
        if engine is None or target is self:
            super().backup(target, **options)
            return
        standard = super().backup
        with target._using(engine):  # type: ignore[attr-defined]
            back_up_into(engine, lambda staged: standard(staged, **options))

    def iterdump(self, **options: Any) -> Any:
        lines: Iterator[str] = super().iterdump(**options)
        return (line for line in lines if not _RECEIPTS.match(line))

    if sys.version_info >= (3, 11):

        def create_window_function(self, name: str, count: int, aggregate_class: Any, /) -> None:
            super().create_window_function(name, count, aggregate_class)
            self._define("window", name, count, aggregate_class)

        def blobopen(
            self,
            table: str,
            column: str,
            row: int,
            /,
            *,
            readonly: bool = False,
            name: str = "main",
        ) -> Any:
            from onewriter.sqlite3._blob import Blob

            engine = self._onewriter
            if engine is None or name != "main" or (readonly and not engine.link.holding):
                return super().blobopen(table, column, row, readonly=readonly, name=name)
            with self._using(engine):
                return Blob(self, engine, (table, column, row), readonly)

        def serialize(self, *, name: str = "main") -> bytes:
            self._require_committed("serialize()")
            data = super().serialize(name=name)
            # SQLite can't open in memory what is marked as WAL.
            marked = self._onewriter and data[18:20] == b"\2\2"
            return data[:18] + b"\1\1" + data[20:] if marked else data

        def deserialize(self, data: Any, /, *, name: str = "main") -> None:
            if self._onewriter and name == "main":
                super().cursor()  # for its errors: a closed connection, or another thread
                raise sqlite3.NotSupportedError(
                    "deserialize() would part this connection from its file; use ':memory:'"
                )
            super().deserialize(data, name=name)

    def _new_cursor(self) -> sqlite3.Cursor:
        return super().cursor(Cursor if self._onewriter else sqlite3.Cursor)

    def _commit(self) -> None:
        self._finish(super().commit, commit=True)

    def _finish(self, natively: Callable[[], None], *, commit: bool) -> None:
        if getattr(self, "autocommit", None) is not True:
            self._end(natively, commit=commit)

    def _end(self, natively: Callable[[], None], *, commit: bool) -> None:
        if (engine := self._onewriter) is None:
            natively()
            return
        with self._using(engine):
            engine.transactions.end(natively, commit=commit)
            if engine.private.names:
                engine.private.after_change()

    @contextmanager
    def _using(self, engine: Engine) -> Iterator[None]:
        super().cursor()  # for its errors: a closed connection, or another thread
        with engine.lock:
            engine.require_idle()
            yield

    def _define(self, kind: str, name: str, arity: int, body: Any, pure: bool = False) -> None:
        if self._onewriter:
            self._onewriter.functions.define(kind, name, arity, body, pure)

    def _hook(self, name: str, callback: Any) -> Any:
        if self._onewriter is None:
            return callback
        setattr(self._onewriter.local, name, callback)
        return callback and self._onewriter.local.hook(name)

    def _require_committed(self, call: str) -> None:
        if (engine := self._onewriter) is None or engine.closed:
            return
        super().cursor()  # for its errors: a closed connection, or another thread
        if engine.link.holding or engine.presence.is_stale():
            raise sqlite3.NotSupportedError(
                f"{call} reads the file that this connection opened, so it would miss an open"
                " transaction's writes, or a replacement of the file; commit or reconnect first"
            )
        engine.release_snapshots()
