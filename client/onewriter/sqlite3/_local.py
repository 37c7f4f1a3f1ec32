"""The real, read-only connection underneath, and the program's hooks on it."""

import itertools
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from onewriter._statements import describing
from onewriter.sqlite3 import _values
from onewriter.sqlite3._functions import as_sqlite_would
from onewriter.sqlite3._kinds import Kind

_LIMIT_SQL_LENGTH = 1
_limit: Any = getattr(sqlite3.Connection, "getlimit", None)
_serials = itertools.count()
_execute, _fetch_all = sqlite3.Cursor.execute, sqlite3.Cursor.fetchall


class Local:
    """Statements of our own are hidden from the hooks, and the broker's are shown to them."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.tracer: Callable[[str], object] | None = None
        self.authorizer: Callable[..., Any] | None = None
        self.progress: Callable[[], Any] | None = None
        self._connection = weakref.ref(connection)
        self._muted = self._ignored = False

    @property
    def connection(self) -> sqlite3.Connection:
        connection = self._connection()
        assert connection is not None
        return connection

    def run(
        self, sql: str, parameters: Any = (), cursor: sqlite3.Cursor | None = None
    ) -> list[Any]:
        connection = self.connection
        cursor = cursor or sqlite3.Cursor(connection)
        if connection.text_factory is str and not (self.tracer or self.authorizer or self.progress):
            return _fetch_all(_execute(cursor, sql, parameters))
        with self.unobserved(connection, str):
            return _fetch_all(_execute(cursor, sql, parameters))

    @contextmanager
    def unobserved(self, connection: sqlite3.Connection, text_factory: type) -> Iterator[None]:
        before = self._muted, connection.text_factory
        self._muted, connection.text_factory = True, text_factory
        try:
            yield
        finally:
            self._muted, connection.text_factory = before

    def is_too_long(self, sql: str) -> bool:
        return _limit is not None and len(sql) > _limit(self._connection(), _LIMIT_SQL_LENGTH)

    def describe(self, cursor: sqlite3.Cursor, columns: tuple[str, ...]) -> None:
        """Give a cursor these columns and no rows. An empty statement can raise a stale error."""
        self.run(describing(columns) if columns else "PRAGMA none", cursor=cursor)

    def refresh(self) -> None:
        """Notice a new schema or journal mode."""
        self.run("SELECT 1 FROM sqlite_master LIMIT 0")

    def explain(self, kind: Kind) -> list[Any]:
        """The statement's program. A cached EXPLAIN never notices a new schema, so none is used."""
        prefix = "" if kind.verb == "EXPLAIN" else "EXPLAIN "
        return self.run(f"/*{next(_serials)}*/{prefix}{kind.sql}", (None,) * len(kind.slots))

    def hook(self, name: str) -> Callable[..., Any]:
        """What SQLite is given in place of the program's callback."""
        callback = getattr(self, name)

        def hook(*arguments: Any) -> Any:
            if self._muted:
                return 0
            verdict = callback(*arguments)
            self._ignored |= name == "authorizer" and verdict == sqlite3.SQLITE_IGNORE
            return verdict

        hook.__name__ = str(getattr(callback, "__name__", name))
        return hook

    def trace(self, sql: str) -> None:
        if self.tracer:
            with suppress(Exception):
                self.tracer(sql)

    def announce(self, kind: Kind, rows: list[_values.Row]) -> None:
        """Give the hooks their say on a statement that is about to go to the broker."""
        if self.authorizer:
            self._authorize(kind)
        if self.progress and self._wants_to_stop():
            raise sqlite3.OperationalError("interrupted")
        for row in rows if self.tracer else ():
            self.trace(_values.expanded(kind, row))

    def _wants_to_stop(self) -> bool:
        handler: Any = self.progress
        try:
            return bool(as_sqlite_would(handler, lambda: bool(handler())))
        except sqlite3.Error:
            return True

    def _authorize(self, kind: Kind) -> None:
        """Compiling it here asks the authorizer. The broker can honour a refusal, and no more."""
        self._ignored, tracer = False, sqlite3.Cursor(self.connection)
        prefix = "" if kind.verb == "EXPLAIN" else "EXPLAIN "
        try:
            tracer.execute(f"{prefix}{kind.sql}", (None,) * len(kind.slots))
        except sqlite3.OperationalError as error:
            if not str(error).startswith("no such"):
                raise
            raise sqlite3.NotSupportedError(
                f"an authorizer can't be asked about a schema that isn't committed ({error})"
            ) from None
        finally:
            tracer.close()
        if self._ignored:
            sqlite3.Connection.set_authorizer(self.connection, self.hook("authorizer"))  # uncaches
            raise sqlite3.NotSupportedError("SQLITE_IGNORE can't be applied through the broker")
