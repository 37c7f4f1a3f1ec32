"""The real connection underneath. It is kept from writing, by `query_only`, until it is unlocked.

Statements of our own are hidden from the program's hooks, and don't meet its limits.
"""

import sqlite3
import sys
import weakref
from _sqlite3 import Connection, Cursor
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from onewriter._api.statements import describing
from onewriter.sqlite3._local import signals
from onewriter.sqlite3._statement import Routed, Statement

MAIN, TEMP = 0, 1
AUTHORIZER = "an authorizer"

_CHANGING = sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE
# Python 3.10 can't remove one. This allows all, and has no Python code for Ctrl-C to strike in.
_NO_AUTHORIZER = None if sys.version_info >= (3, 11) else partial(min, sqlite3.SQLITE_OK, key=bool)
_LIMIT_SQL_LENGTH = 1
_Standard: Any = Connection
_routed = lru_cache(maxsize=512)(Routed)


class Effects(NamedTuple):
    """The databases that a statement opens and writes, by number."""

    opens: frozenset[int]
    writes: frozenset[int]
    columns: int
    functions: frozenset[str]  # the scalar ones that it calls
    destroys: bool  # a table or an index


class Local:
    def __init__(self, connection: Connection) -> None:
        self.hooks: dict[str, Callable[..., Any]] = {}
        self.limits: dict[int, int] = {}  # those that the program has changed, as they were before
        self.query_only = False  # the program's own setting
        self.unlocked = True
        self.refer_to(connection)
        self._muted = False
        self.lock()

    if sys.version_info >= (3, 11):

        def refer_to(self, connection: Connection) -> None:
            self.connection = connection

    else:

        def refer_to(self, connection: Connection) -> None:
            """Weakly, since Python 3.10 frees a dropped connection at once. Later ones never do."""
            self._connection: Callable[[], Any] = weakref.ref(connection)

        @property
        def connection(self) -> Connection:
            connection: Connection = self._connection()
            return connection

    in_transaction = property(attrgetter("connection.in_transaction"))

    def lock(self) -> None:
        if self.unlocked:
            self.compile("PRAGMA query_only=ON")
            self.unlocked = False

    def unlock(self, *, even_if_query_only: bool = False) -> None:
        if not self.unlocked and (even_if_query_only or not self.query_only):
            self.unlocked = True
            self.compile("PRAGMA query_only=OFF")

    def compile(self, sql: str) -> None:
        """A pragma that sets a flag acts now. Running it would end every half-read cursor."""
        if self.hooks or self.limits:
            with self.hidden():
                _Standard.__call__(self.connection, sql)
        else:
            _Standard.__call__(self.connection, sql)

    def run(self, sql: str, parameters: Any = (), cursor: Cursor | None = None) -> list[Any]:
        connection = self.connection
        cursor = cursor or Cursor(connection)
        if type(sql) is str:
            sql = _routed(sql)
        if connection.text_factory is str and not (self.hooks or self.limits):
            return Cursor.fetchall(Cursor.execute(cursor, sql, parameters))
        with self.hidden():
            return Cursor.fetchall(Cursor.execute(cursor, sql, parameters))

    def value(self, sql: str) -> Any:
        rows = self.run(sql)
        return rows[0][0] if rows else None

    @contextmanager
    def hidden(self, text_factory: type = str) -> Iterator[None]:
        connection = self.connection
        before = self._muted, connection.text_factory
        lowered = {key: _Standard.setlimit(connection, key, n) for key, n in self.limits.items()}
        self._muted, connection.text_factory = True, text_factory
        try:
            yield
        finally:
            self._muted, connection.text_factory = before
            for key, limit in lowered.items():
                _Standard.setlimit(connection, key, limit)

    @contextmanager
    def keeping_deferral(self) -> Iterator[None]:
        """Any end of a transaction, even one of ours, turns `defer_foreign_keys` off."""
        deferring = self.value("PRAGMA defer_foreign_keys")
        try:
            yield
        finally:
            if deferring:
                self.compile("PRAGMA defer_foreign_keys=ON")

    def hook(self, name: str, callback: Any) -> Any:
        """What SQLite is given in place of the program's callback."""
        if callback is None:
            self.hooks.pop(name, None)
            return None

        @signals.interruptible
        def hook(*arguments: Any) -> Any:
            signals.deliver()
            return 0 if self._muted else callback(*arguments)

        self.hooks[name] = hook
        hook.__name__ = str(getattr(callback, "__name__", name))
        return hook

    def is_too_long(self, sql: str) -> bool:
        longest = _Standard.getlimit(self.connection, _LIMIT_SQL_LENGTH) if self.limits else 1e9
        return len(sql) > longest

    def describe(self, cursor: Cursor, columns: tuple[str, ...]) -> None:
        """Give a cursor these columns and no rows. An empty statement can raise a stale error."""
        self.run(describing(columns) if columns else "PRAGMA none", cursor=cursor)

    def refresh(self) -> None:
        """Notice a new schema or journal mode."""
        self.run("SELECT 1 FROM sqlite_master LIMIT 0")

    def compile_error(self, statement: Statement) -> sqlite3.Error | None:
        if statement.pragma:  # which would act
            return None
        try:
            self.compile(statement.sql)
        except sqlite3.Error as error:
            return error
        statement.has_compiled = True
        return None

    def effects(self, statement: Statement) -> Effects:
        """From the statement's program. Raises what compiling it raises."""
        nulls = statement.arguments((None,) * len(statement.slots))
        # A cached EXPLAIN never notices a new schema, and this text equals no other.
        program = self.run(Routed(f"EXPLAIN {statement.sql}"), nulls)
        statement.has_compiled = True
        opened = [(step[2], step[3]) for step in program if step[1] == "Transaction"]
        opened += [(step[2], not step[3]) for step in program if step[1] == "Vacuum"]
        return Effects(
            frozenset(number for number, _ in opened),
            frozenset(number for number, writes in opened if writes),
            next((step[3] for step in program if step[1] == "ResultRow"), 0),
            frozenset(_name(step[5]) for step in program if step[1] == "Function"),
            any(step[1] == "Destroy" for step in program),
        )

    def schemas_changed_by(self, statement: Statement) -> set[str]:
        """For an INSERT, UPDATE or DELETE, since explaining one would set `changes()` to 0."""
        found: set[str] = set()

        def note(action: int, table: Any, _: Any, schema: Any, *__: Any) -> int:
            if action in _CHANGING:
                found.add(schema)
            return sqlite3.SQLITE_OK

        self.compile(statement.sql)  # the first use of a virtual table is noisy
        statement.has_compiled = True
        _Standard.set_authorizer(self.connection, note)
        try:
            self.compile(statement.sql)
        finally:
            _Standard.set_authorizer(self.connection, self.hooks.get(AUTHORIZER, _NO_AUTHORIZER))
        return found

    def has_running_statement(self) -> bool:
        """SQLite refuses to replace a function while a cursor is half read, or a blob is open."""
        try:
            for _ in range(2):
                _Standard.create_function(self.connection, "onewriter probe", 0, int)
        except sqlite3.OperationalError:
            self.compile("SELECT 1")  # or the module may raise this error in place of its next
            return True
        return False


def _name(call: str) -> str:
    return call.partition("(")[0].lower()


def is_legacy(connection: Connection) -> bool:
    """Whether `isolation_level` is in charge, and not Python 3.12's `autocommit`."""
    return not isinstance(getattr(connection, "autocommit", None), bool)
