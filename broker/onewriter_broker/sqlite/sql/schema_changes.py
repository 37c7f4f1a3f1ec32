"""What the open group has done to the schema, and which of it an older SQLite must be shown."""

from collections.abc import Callable
from typing import Any

from onewriter_broker.sqlite.file.connection import Connection
from onewriter_broker.sqlite.sql.executor import Planned

_ROWS = "SELECT type, name, tbl_name, rootpage > 0, sql FROM sqlite_schema"
_OF_NEW_TABLES = "tbl_name COLLATE NOCASE IN (SELECT tbl_name FROM sqlite_schema WHERE rowid > ?)"


class SchemaChanges:
    def __init__(self, connection: Connection, forget_plans: Callable[[], None]) -> None:
        self.is_open = False  # the group has a statement that may change the schema
        self._connection = connection
        self._forget_plans = forget_plans
        self._cookie = 0
        self._last_old_row: int | None = None  # while the group has only created things
        self._unlocked = False  # by `writable_schema`

    def before(self, steps: Planned) -> None:
        if not self.is_open:
            self._cookie = self._connection.value("PRAGMA schema_version")
            self._last_old_row = self._connection.value("SELECT max(rowid) FROM sqlite_schema")
            self.is_open = True
        for plan, _, _ in steps:
            self._unlocked |= plan.unlocks_schema
            if plan.special and plan.verb != "CREATE":
                self._last_old_row = None

    def acted(self, steps: Planned) -> bool:
        """`CREATE ... IF NOT EXISTS` at each start of a program should cost no sync."""
        acting = any(plan.special and plan.verb not in ("CREATE", "DROP") for plan, _, _ in steps)
        return acting or self._has_changed()

    def rows_to_check(self) -> list[Any]:
        """The rows of `sqlite_schema` that may be new, with those of the tables they belong to."""
        if not self._has_changed():
            return []
        if self._last_old_row is None:
            return self._connection.run(f"{_ROWS} ORDER BY rowid")
        query = f"{_ROWS} WHERE {_OF_NEW_TABLES} ORDER BY rowid"
        return self._connection.run(query, (self._last_old_row,))

    def lock(self) -> None:
        """End `writable_schema`. Every connection must read the schema anew, and be able to."""
        if self._unlocked:
            cookie = self._connection.value("PRAGMA schema_version")
            self._connection.run(f"PRAGMA schema_version={cookie + 1}")
            self._connection.run("PRAGMA writable_schema=RESET")
            self._connection.run("SELECT count(*) FROM sqlite_schema")

    def rolled_back(self) -> None:
        if self.is_open:
            self._forget_plans()

    def close(self) -> None:
        """The group has ended."""
        unlocked, self._unlocked, self.is_open = self._unlocked, False, False
        self._forget_plans()
        if unlocked:
            self._connection.run("PRAGMA writable_schema=RESET")

    def _has_changed(self) -> bool:
        if not (self.is_open and self._connection.db.in_transaction):
            return False
        return bool(self._connection.value("PRAGMA schema_version") != self._cookie)
