"""Borrowing the writer: the broker stands still, and the program's own SQLite does the writing.

A connection that can write several files takes their turns in the order of their paths, and
reserves those that it doesn't need yet. So two such connections never wait for each other.
"""

import sqlite3
from _sqlite3 import Cursor
from collections import Counter
from contextlib import suppress
from typing import Any

from onewriter._protocol import scanning, wire
from onewriter._protocol.errors import Quarantined, Unavailable
from onewriter.sqlite3._local.settings import Settings
from onewriter.sqlite3._local.snapshot import unconverted
from onewriter.sqlite3._local.sqlite import Local
from onewriter.sqlite3._statement import Routed, Statement
from onewriter.sqlite3._writing import values
from onewriter.sqlite3._writing.databases import Brokered, Databases
from onewriter.sqlite3._writing.forwarding import Outcome, Step
from onewriter.sqlite3._writing.link import Options

VIRTUAL = "the file has a virtual table, which only one version of SQLite should write"


class Borrower:
    def __init__(self, local: Local, databases: Databases, settings: Settings) -> None:
        self.loans: list[Brokered] = []
        self.unused = 0  # how many of the last loans no statement has run on yet
        self.quarantine: str | None = None  # why it may only repair
        self._local = local
        self._databases = databases
        self._settings = settings
        self._reason = ""

    def take(
        self,
        reason: str,
        files: list[Brokered],
        *,
        repairs: bool,
        reading: bool,
        lasting: bool,
        beside_a_reader: bool = False,
    ) -> None:
        """`reading` is for a connection with a snapshot, and `lasting` for a transaction."""
        databases, self._reason = self._databases, reason
        spare = databases.files(databases.writable()) if lasting and not self.loans else []
        joint = len(databases.brokered) > 1
        for each in databases.files():
            options: Options = {"joint": True} if joint else {}
            if each in files and each not in self.loans:
                if (reading or beside_a_reader) and not databases.is_in_wal_mode(each):
                    options["reading"] = True  # a read lock is in the way of WAL
                    if reading:  # and of the holder's commit, for as long as we would wait
                        options["patience"] = 0.0
                self._borrow(each, options, repairs)
            elif each in spare and each.link.turn is None:
                with suppress(sqlite3.Error):
                    each.link.take(wire.LENDING, {**options, "reserve": True, "alone": True})
        self._settings.harden()

    def allow(self, statement: Statement) -> None:
        """A damaged file takes a repair, and whatever follows that in its transaction."""
        if self.quarantine and not statement.locks:
            if not (statement.may_repair or self._settings.edits_schema):
                raise Quarantined(self.quarantine, self._databases.main.path)
            self.quarantine = None

    def start_repairing(self) -> None:
        """The broker has to read the schema anew afterwards."""
        for each in list(self.loans):
            each.link.take(wire.LENDING, {"borrow": self._reason, "repair": True, "reading": True})

    def require_in_place(self) -> None:
        for each in self.loans:
            if not each.file.is_in_place():
                raise replaced(each.path, self._reason)

    def give_back(self, keeping: int = 0) -> None:
        try:
            if not keeping:
                self.quarantine = None
                self._local.lock()
        except sqlite3.OperationalError:
            pass  # it was interrupted, and the next statement locks it
        finally:
            del self.loans[keeping:]
            self.unused = 0
            for each in self._databases.brokered.values():
                if each not in self.loans:
                    each.link.release()

    def give_back_unused(self) -> None:
        """SQLite took no lock for the statement that they were for."""
        if self.unused:
            self.give_back(len(self.loans) - self.unused)

    def replay(self, history: list[Step], detect_types: int) -> bool:
        """Whether a forwarded transaction gives here all that the program saw of it."""
        with self._local.hidden():
            texts: dict[Statement, Routed] = {}
            for step in history:
                (_, statement, *_), outcome = step
                if statement not in texts:
                    columns = len(outcome.columns) if detect_types else 0
                    texts[statement] = unconverted(statement, columns)
                if not self._repeat(step, texts[statement], detect_types):
                    return False
        return True

    def _borrow(self, each: Brokered, options: Options, repairs: bool) -> None:
        options["borrow"] = self._reason
        if each is self._databases.main and self._settings.layout:
            options["layout"] = tuple(self._settings.layout.values())
        if self._settings.edits_schema:
            options["repair"] = True
        try:
            request = each.link.take(wire.LENDING, dict(options))
        except Quarantined:
            if not repairs:
                raise
            request = each.link.take(wire.LENDING, {**options, "repair": True})
        [(quarantine, virtual)] = Outcome(request).rows
        facts, each.file.wrote = each.link.facts, True
        if virtual or facts.reason == VIRTUAL:
            facts.reason = VIRTUAL if virtual else ""
        if not each.file.is_in_place():
            each.link.release()
            raise replaced(each.path, self._reason)
        self.loans.append(each)
        self.unused += 1
        self.quarantine = self.quarantine or (quarantine and str(quarantine)) or None

    def _repeat(self, step: Step, text: Routed, detect_types: int) -> bool:
        (_, statement, body, _, _), before = step
        connection = self._local.connection
        cursor, rowcount = Cursor(connection), 0
        found: list[Any] = []
        try:
            for row in wire.unpack(body)[0][1] if body else [()]:
                found += cursor.execute(text, statement.arguments(row))
                rowcount += cursor.rowcount
        except sqlite3.Error as error:
            return type(error) is type(before.error) and connection.in_transaction
        if before.error or (statement.counted and not found and rowcount != before.rowcount):
            return False
        if before.inserted.rowid is not None:
            if before.inserted.seen and before.inserted.rowid != cursor.lastrowid:
                return False
            before.inserted.rowid = cursor.lastrowid
        expected: Any = before.rows
        if expected and statement.verb not in scanning.QUERIES:
            convert = values.conversion(connection, detect_types, before.columns, before.types)
            expected = map(convert, expected)
        return same_rows(found, expected)


def same_rows(ours: Any, theirs: Any) -> bool:
    """In any order, since two versions of SQLite may plan a query differently."""
    return Counter(map(repr, ours)) == Counter(map(repr, theirs))


def replaced(path: str, reason: str) -> sqlite3.Error:
    return Unavailable(
        f"{path} or its WAL was replaced since this process opened it, and this connection writes"
        f" with its own SQLite because {reason}; nothing was applied. Close the process's"
        " connections to it, and connect again",
        path,
    )
