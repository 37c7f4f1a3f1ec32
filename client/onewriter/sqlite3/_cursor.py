"""A real `sqlite3.Cursor`, whose rows come from the local connection or from the broker."""

import itertools
import sqlite3
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from onewriter import _sql
from onewriter.sqlite3._engine import Engine
from onewriter.sqlite3._kinds import kind_of
from onewriter.sqlite3._link import Outcome
from onewriter.sqlite3._transactions import is_legacy

_END = object()

_mixed: dict[type, type] = {}


def mixed(theirs: Any, ours: Any) -> Any:
    """A program's subclass of a standard class, with ours between the two."""
    if issubclass(theirs, ours):
        return theirs
    if theirs not in _mixed:
        names = {"__module__": theirs.__module__}
        _mixed[theirs] = types.new_class(
            theirs.__name__, (theirs, ours), {}, lambda n: n.update(names)
        )
    return _mixed[theirs]


class Cursor(sqlite3.Cursor):
    _rows: Iterator[Any] | None = None  # None while they come from the local statement
    _finished = False  # `_rows` has been through the row factory
    _count: int | None = None
    _insert: Outcome | None = None
    _running = False

    @property
    def rowcount(self) -> int:
        return super().rowcount if self._count is None else self._count

    @property
    def lastrowid(self) -> int | None:
        if self._insert is None:
            return None if self._count is not None else super().lastrowid
        self._insert.rowid_seen = True
        return self._insert.rowid or 0

    def execute(self, sql: str, parameters: Any = (), /) -> "Cursor":
        if (engine := self._start(sql)) is None:
            return super().execute(sql, parameters)
        with engine.lock:
            self._running = True
            try:
                engine.execute(self, kind_of(sql), parameters, implicit=True)
            finally:
                self._running = False
            self._insert = engine.counters.last_insert
        return self

    def executemany(self, sql: str, rows: Iterable[Any], /) -> "Cursor":
        if (engine := self._start(sql)) is None:
            return super().executemany(sql, rows)
        with engine.lock:
            self._running = True
            try:
                engine.execute_many(self, kind_of(sql), rows)
            except BaseException:
                self._count = -1
                raise
            finally:
                self._running = False
        return self

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        if not isinstance(script, str) or "\0" in script or not (engine := self._start(script)):
            return super().executescript(script)
        script.encode()  # all of it must be text before any of it runs
        with engine.lock:
            if is_legacy(self.connection):
                self.connection._commit()  # type: ignore[attr-defined]
            cursor = Cursor(self.connection)
            for sql in _sql.split(script):
                cursor._start("")
                engine.execute(
                    cursor, kind_of(sql), [None] * len(kind_of(sql).slots), implicit=False
                )
                with engine.local.unobserved(self.connection, bytes):
                    deque(iter(super(Cursor, cursor).fetchone, None), maxlen=0)
        return self

    def __next__(self) -> Any:
        if self._rows is None:
            return super().__next__()
        super().fetchone()  # for its errors: a closed cursor or connection, or another thread
        row = next(self._rows)
        factory = self.row_factory
        return row if factory is None or self._finished else factory(self, row)

    def fetchone(self) -> Any:
        if self._rows is None:
            return super().fetchone()
        try:
            return Cursor.__next__(self)
        except StopIteration:
            return None

    def fetchmany(self, size: Any = _END) -> list[Any]:
        size = self.arraysize if size is _END else size
        if self._rows is None:
            return super().fetchmany(size)
        super().fetchmany(size)
        return list(itertools.islice(self._remaining(), size if size > 0 else None))

    def fetchall(self) -> list[Any]:
        return super().fetchall() if self._rows is None else list(self._remaining())

    def _remaining(self) -> Iterator[Any]:
        while True:
            try:
                yield Cursor.__next__(self)
            except StopIteration:
                return

    def _start(self, sql: object) -> Engine | None:
        """End the last statement. None if the standard cursor can do this one, or refuse it."""
        if self._running:
            raise sqlite3.ProgrammingError("Recursive use of cursors not allowed.")
        engine: Engine | None = getattr(self.connection, "_onewriter", None)
        if engine is None or not isinstance(sql, str) or engine.local.is_too_long(sql):
            return None
        if self._count is None:
            super().fetchone()  # for its errors: a closed cursor or connection, or another thread
        else:
            engine.local.describe(self, ())
        self._rows, self._finished, self._count = None, False, -1
        return engine

    def _read_ahead(self) -> None:
        """Take the rest of the local statement's rows now. An error keeps its place among them."""
        if self._rows is not None or self._running:
            return
        rows: list[Any] = []
        try:
            rows.extend(iter(super().__next__, _END))
        except Exception as error:
            self._rows = itertools.chain(rows, _raising(error))
        else:
            self._rows = iter(rows)
        self._finished = True


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
