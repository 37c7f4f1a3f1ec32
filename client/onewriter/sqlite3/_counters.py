"""`last_insert_rowid()`, `changes()` and `total_changes()` of a brokered connection."""

import sqlite3

from onewriter.sqlite3._link import Outcome


class Counters:
    def __init__(self) -> None:
        self.last_insert = Outcome()
        self.changes = self.total = 0

    def rowid(self) -> int:
        self.last_insert.rowid_seen = True
        return self.last_insert.rowid or 0

    def note(self, outcome: Outcome) -> None:
        self.total += outcome.changes
        if outcome.rowid is not None:
            self.last_insert = outcome

    def define_on(self, connection: sqlite3.Connection) -> None:
        define = sqlite3.Connection.create_function
        define(connection, "last_insert_rowid", 0, self.rowid)
        define(connection, "changes", 0, lambda: self.changes)
        define(connection, "total_changes", 0, lambda: self.total)
