"""TEMP objects and attached databases, which live in the local connection alone."""

import sqlite3
from typing import Any

from onewriter import _sql
from onewriter.sqlite3 import _targets
from onewriter.sqlite3._kinds import Kind
from onewriter.sqlite3._local import Local


class Private:
    def __init__(self, local: Local, scope: _targets.Scope) -> None:
        self.names: set[str] = set()
        self._views: set[str] = set()
        self._read_only: set[int] = set()
        self._local = local
        self._scope = scope

    def claims(self, kind: Kind, holding: bool) -> bool:
        """Whether the statement must run locally. Raises if it needs both sides."""
        if not (kind.names_temp or self.names & kind.words):
            return False
        try:
            written = self._databases(kind)
        except sqlite3.Error:
            if holding and self.names & kind.words:
                raise _mixing() from None
            return not holding  # for its own error
        queries = kind.verb not in _sql.DDL or {"create", "table"} <= kind.words
        if queries and self._views & kind.words:  # a view leaves no mark in the program
            written.setdefault(1, False)
        if set(written) <= {0}:
            return False
        if written.get(0) or (holding and 0 in written and kind.verb not in ("CREATE", "DROP")):
            raise _mixing()
        if holding and kind.verb == "CREATE" and 0 in written and "select" in kind.words:
            raise _mixing()
        if any(written.get(number) for number in self._read_only):
            raise sqlite3.NotSupportedError(
                "an attached file that has a broker is read-only; write it on its own connection"
            )
        return True

    def after_change(self) -> None:
        run = self._local.run
        self.names, self._views, self._read_only = set(), set(), set()
        for number, schema, path in run("PRAGMA database_list")[1:]:
            objects = run(f"SELECT type, lower(name) FROM {_sql.quoted(schema)}.sqlite_master")
            self.names |= {name for _, name in objects} | ({schema.lower()} - {"temp"})
            self._views |= {name for kind, name in objects if kind == "view"}
            if path and self._scope(path):
                self._read_only.add(number)
        stray = "SELECT name FROM sqlite_temp_master WHERE type = 'trigger' AND tbl_name COLLATE"
        for (name,) in run(f"{stray} NOCASE NOT IN (SELECT name FROM sqlite_temp_master)"):
            run(f"DROP TRIGGER temp.{_sql.quoted(name)}")
            raise sqlite3.NotSupportedError("a TEMP trigger would never see the broker's writes")

    def attach(self, cursor: sqlite3.Cursor, kind: Kind, parameters: Any) -> None:
        """A file that has a broker is attached again, read-only."""
        before = self._local.run("PRAGMA database_list")
        sqlite3.Cursor.execute(cursor, kind.sql, parameters)
        for _, schema, path in set(self._local.run("PRAGMA database_list")) - set(before):
            if kind.verb == "ATTACH" and path and self._scope(path):
                self._reattach(schema, path)
        self.after_change()

    def _reattach(self, schema: str, path: str) -> None:
        self._local.run("DETACH ?", (schema,))
        self._local.run("ATTACH ? AS ?", (_targets.read_only_uri(path), schema))

    def _databases(self, kind: Kind) -> dict[int, bool]:
        """Each database that the statement opens, by number, and whether it writes there."""
        program = self._local.explain(kind)
        return {step[2]: bool(step[3]) for step in program if step[1] == "Transaction"}


def _mixing() -> sqlite3.Error:
    return sqlite3.NotSupportedError(
        "TEMP objects and attached databases live in this process, so a statement can't use them"
        " with the main database in a write, or in a transaction that has written"
    )
