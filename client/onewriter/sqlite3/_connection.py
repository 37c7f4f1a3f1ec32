"""A real `sqlite3.Connection`, which can write only while it has borrowed the writer."""

import _sqlite3
import re
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Literal

from onewriter._protocol import scanning
from onewriter.sqlite3 import _targets
from onewriter.sqlite3._backup import back_up_into
from onewriter.sqlite3._blob import open_blob
from onewriter.sqlite3._cursor import Cursor, ReadOnly, Unbrokered, mixed
from onewriter.sqlite3._engine import Engine
from onewriter.sqlite3._local import signals
from onewriter.sqlite3._local.settings import Need
from onewriter.sqlite3._local.sqlite import AUTHORIZER
from onewriter.sqlite3._statement import HEAD, Routed, changes_rows, statement_of

_Standard: Any = _sqlite3.Connection
_new_cursor = _Standard.cursor
_RECEIPTS = re.compile(r"""(CREATE TABLE|INSERT INTO) "?_onewriter"?[ (]""")
_READ_ONLY_URI = re.compile(r"file:.*[?&](mode=ro|immutable=)", re.DOTALL)
_BUILT_IN = scanning.PORTABLE_FUNCTIONS | {"binary", "nocase", "rtrim"}


class _Block(partial[Literal[False]]):
    """The `__exit__` of one `with`. If Ctrl-C keeps it from running, it rolls back as it goes."""

    def __del__(self) -> None:
        connection, unfinished = self.args
        if unfinished:
            with suppress(sqlite3.Error):
                Connection.rollback(connection)


class _Exit:
    def __get__(self, connection: "Connection | None", owner: type) -> Any:
        if connection is None:
            return lambda connection, *error: _leave(connection, [], *error)
        unfinished: list[bool] = []
        connection._onewriter_block = unfinished
        return _Block(_leave, connection, unfinished)


def _leave(connection: "Connection", unfinished: list[bool], *error: Any) -> Literal[False]:
    try:
        if error[0] is None:
            connection._onewriter_finish(_Standard.commit, commit=True)
    except sqlite3.Error:
        Connection.rollback(connection)
        unfinished.clear()
        raise
    if error[0] is not None:
        Connection.rollback(connection)
    unfinished.clear()
    return False


class Connection(_sqlite3.Connection):
    """With no engine, for a database that has no broker, it is the standard class."""

    _onewriter_scope: _targets.Scope = staticmethod(_targets.everywhere)
    _onewriter_target: _targets.Target | None = None
    _onewriter_block: list[bool] | None = None
    _onewriter_only_reads = False

    def __init__(self, database: Any, *arguments: Any, **keywords: Any) -> None:
        if (engine := vars(self).get("_onewriter")) and not engine.closed:
            engine.close(super().close)
        self._onewriter = None
        target = _targets.parse(
            database, _targets.by_name(arguments, keywords), self._onewriter_scope
        )
        super().__init__(database, *arguments, **keywords)
        if target:
            self._onewriter = Engine(self, target, self._onewriter_scope)
        self._onewriter_only_reads = bool(_READ_ONLY_URI.match(str(database)))

    @cached_property
    def _onewriter(self) -> Engine | None:
        """Reached only if a subclass went past our `__init__`."""
        if self._onewriter_target is None:
            return None
        _new_cursor(self)  # raises if no `__init__` has run at all
        return Engine(self, self._onewriter_target, self._onewriter_scope)

    @property
    def total_changes(self) -> int:
        standard = super().total_changes
        return (
            standard + self._onewriter.transaction.counters.missing if self._onewriter else standard
        )

    @property
    def isolation_level(self) -> Any:
        return _Standard.isolation_level.__get__(self)

    @isolation_level.setter
    def isolation_level(self, level: Any) -> None:
        if level is None:
            self._onewriter_finish(_Standard.commit, commit=True)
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
            if value is True and self.in_transaction and self._onewriter:
                with self._onewriter_used() as engine:
                    engine.end(lambda: _Standard.autocommit.__set__(self, value), commit=True)
            _Standard.autocommit.__set__(self, value)

        def setconfig(self, op: int, enable: bool = True, /) -> None:
            if self._onewriter and self.getconfig(op) != bool(enable):
                travels = op == sqlite3.SQLITE_DBCONFIG_ENABLE_FKEY
                need = Need("it has changed its configuration", strict=not travels)
                self._onewriter_change(need, lasting=not travels)
                self._onewriter.settings.foreign_keys_changed()
            super().setconfig(op, enable)

    def __call__(self, sql: Any = None, /) -> Any:
        """The module compiles through this whatever its statement cache doesn't have."""
        ours = type(sql) is Routed or not isinstance(sql, str) or changes_rows(sql[:HEAD])
        if not ours and self._onewriter:
            with self._onewriter_used() as engine:
                engine.before_standard_cursor(sql)
        return super().__call__(sql)

    def cursor(self, factory: Any = _sqlite3.Cursor) -> Any:
        if factory is _sqlite3.Cursor:
            return _new_cursor(self, Cursor if self._onewriter else _unbrokered(self))
        if self._onewriter is None:
            return _new_cursor(self, factory)
        if isinstance(factory, type) and issubclass(factory, _sqlite3.Cursor):
            return _new_cursor(self, mixed(factory, Cursor))
        made = _new_cursor(self, factory)
        if type(made) is _sqlite3.Cursor:
            return _new_cursor(self, Cursor)
        made.__class__ = mixed(type(made), Cursor)
        return made

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        cursor = _new_cursor(self, Cursor if self._onewriter else _unbrokered(self))
        return cursor.execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Any:
        return Connection.cursor(self).executemany(sql, rows)

    def executescript(self, script: str, /) -> Any:
        return Connection.cursor(self).executescript(script)

    if sys.version_info < (3, 11):  # the standard ones then call `cursor`, and the cursor's own
        del execute, executemany, executescript

        def __getattribute__(self, name: str) -> Any:
            """The collector clears weak references before finalizers have had their last use."""
            found = super().__getattribute__(name)
            if name == "_onewriter" and found:
                found.local.refer_to(self)
            return found

    def commit(self) -> None:
        self._onewriter_finish(_Standard.commit, commit=True)

    def rollback(self) -> None:
        self._onewriter_finish(_Standard.rollback, commit=False)

    def __enter__(self) -> Any:
        super().__enter__()
        if self._onewriter_block is not None:
            self._onewriter_block.append(True)
        return self

    __exit__ = _Exit()

    def close(self) -> None:
        if self._onewriter is None or self._onewriter.closed:
            super().close()
            return
        with self._onewriter_used() as engine:
            engine.close(super().close)

    def interrupt(self) -> None:
        super().interrupt()
        for each in self._onewriter.databases.files() if self._onewriter else ():
            each.link.interrupt()

    def create_function(
        self, name: str, narg: int, func: Any, *, deterministic: bool = False
    ) -> None:
        with self._onewriter_defining("scalar", name, narg, func, bool(deterministic)):
            super().create_function(name, narg, func, deterministic=deterministic)

    def create_aggregate(self, name: str, n_arg: int, aggregate_class: Any) -> None:
        with self._onewriter_defining("aggregate", name, n_arg, aggregate_class):
            super().create_aggregate(name, n_arg, aggregate_class)

    def create_collation(self, name: str, callback: Any, /) -> None:
        with self._onewriter_defining("collation", name, 2, callback):
            super().create_collation(name, callback)

    def set_trace_callback(self, trace_callback: Any) -> None:
        super().set_trace_callback(self._onewriter_hook("a trace callback", trace_callback))

    def set_authorizer(self, authorizer_callback: Any) -> None:
        super().set_authorizer(self._onewriter_hook(AUTHORIZER, authorizer_callback))

    def set_progress_handler(self, progress_handler: Any, n: int) -> None:
        handler = progress_handler if n else None
        super().set_progress_handler(self._onewriter_hook("a progress handler", handler), n)

    if hasattr(_Standard, "load_extension"):

        def enable_load_extension(self, enable: bool, /) -> None:
            if enable:  # from now on SQL can load one too
                self._onewriter_change(Need("it can load extensions", strict=False), lasting=True)
            super().enable_load_extension(enable)

        def load_extension(self, *arguments: Any, **keywords: Any) -> None:
            self._onewriter_change(Need("it has loaded an extension"), lasting=True)
            super().load_extension(*arguments, **keywords)

    def backup(self, target: _sqlite3.Connection, **options: Any) -> None:
        self._onewriter_require_current("backup()")
        if self._onewriter and self._onewriter.transaction.forwarder.open:
            self._onewriter_change(Need("it is making a backup"), lasting=False)
        self._onewriter_read_all(pins=False)
        if getattr(target, "_onewriter", None) is None or target is self:
            super().backup(target, **options)
            return
        standard, engine = super().backup, target._onewriter  # type: ignore[attr-defined]
        if engine.closed:
            standard(target, **options)  # for its error
        try:
            with engine.lock:  # the module lets any thread back up into a connection
                back_up_into(engine, lambda staged: standard(staged, **options))
        finally:
            signals.deliver()

    def iterdump(self, **options: Any) -> Any:
        lines: Iterator[str] = super().iterdump(**options)
        return (line for line in lines if not _RECEIPTS.match(line))

    if sys.version_info >= (3, 11):

        def create_window_function(self, name: str, count: int, aggregate_class: Any, /) -> None:
            with self._onewriter_defining("window", name, count, aggregate_class):
                super().create_window_function(name, count, aggregate_class)

        def setlimit(self, category: int, limit: int, /) -> int:
            before = self.getlimit(category)
            if self._onewriter and limit not in (before, -1):
                self._onewriter_change(Need("it has changed one of SQLite's limits"), lasting=False)
            super().setlimit(category, limit)
            if self._onewriter:
                limits = self._onewriter.local.limits
                if limits.setdefault(category, before) == self.getlimit(category):
                    del limits[category]
            return before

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
            natively = partial(super().blobopen, table, column, row, readonly=readonly, name=name)
            if self._onewriter is None:
                return natively()
            with self._onewriter_used() as engine:
                return open_blob(engine, natively, (name, table, column, row), readonly)

        def serialize(self, *, name: str = "main") -> bytes:
            self._onewriter_require_current("serialize()")
            self._onewriter_change(Need("it serializes its transaction"), lasting=False)
            self._onewriter_read_all(pins=True)
            data = super().serialize(name=name)
            # SQLite can't open in memory what is marked as WAL.
            marked = self._onewriter and data[18:20] == b"\2\2"
            return data[:18] + b"\1\1" + data[20:] if marked else data

        def deserialize(self, data: Any, /, *, name: str = "main") -> None:
            natively = partial(super().deserialize, data, name=name)
            if self._onewriter is None:
                natively()
                return
            with self._onewriter_used() as engine:
                engine.deserialize(name, natively)
            if engine.closed:
                self._onewriter = None

    def _onewriter_finish(self, natively: Callable[[Any], None], *, commit: bool) -> None:
        if self._onewriter is None or getattr(self, "autocommit", None) is True:
            natively(self)
            return
        _new_cursor(self)  # for its errors: a closed connection, or another thread
        try:
            with self._onewriter.lock:
                try:
                    self._onewriter.end(partial(natively, self), commit=commit)
                except BaseException:
                    self._onewriter.settle()  # Ctrl-C may have struck in the engine's own
                    raise
        finally:
            signals.deliver()

    @contextmanager
    def _onewriter_used(self) -> Iterator[Engine]:
        engine = self._onewriter
        assert engine is not None
        _new_cursor(self)  # for its errors: a closed connection, or another thread
        with engine.lock:
            engine.require_idle()
            try:
                yield engine
            finally:
                engine.settle()
                signals.deliver()

    def _onewriter_change(self, need: Need, *, lasting: bool) -> None:
        """The program is about to give its connection something that the broker's lacks."""
        if self._onewriter:
            with self._onewriter_used() as engine:
                engine.transaction.before_change(need)
                if lasting:
                    engine.settings.keep_borrowing(need)

    @contextmanager
    def _onewriter_defining(
        self, kind: str, name: str, arity: int, body: Any, pure: bool = False
    ) -> Iterator[None]:
        if isinstance(name, str) and scanning.folded(name) in _BUILT_IN:
            self._onewriter_change(Need(f"it has its own {name}", strict=False), lasting=True)
        yield
        if self._onewriter:
            self._onewriter.functions.define(kind, str.__str__(name), arity, body, pure)

    def _onewriter_hook(self, name: str, callback: Any) -> Any:
        if self._onewriter is None:
            return callback
        if callback is not None:
            self._onewriter_change(Need(f"it has {name}"), lasting=False)
        return self._onewriter.local.hook(name, callback)

    def _onewriter_read_all(self, *, pins: bool) -> None:
        """The program is about to read in a way that can't be run again."""
        if self._onewriter and not self._onewriter.closed:
            with self._onewriter_used() as engine:
                if pins and not engine.transaction.forwarder.open:
                    engine.transaction.before_read(statement_of("PRAGMA page_count"), ())
                engine.transaction.snapshot.forget_reads()

    def _onewriter_require_current(self, call: str) -> None:
        if self._onewriter and not self._onewriter.closed and self._onewriter.main.file.is_stale():
            raise sqlite3.NotSupportedError(
                f"onewriter refuses {call}: the file that this connection opened has been replaced"
                " since; connect again first"
            )


def _unbrokered(connection: Connection) -> type:
    """Programs expect an instance of `sqlite3.Cursor`, whichever class that is."""
    if connection._onewriter_only_reads:
        return ReadOnly
    return Unbrokered if sqlite3.Cursor is Cursor else _sqlite3.Cursor
