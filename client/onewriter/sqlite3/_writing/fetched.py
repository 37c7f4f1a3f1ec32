"""Half-read queries whose rows are in hand: they came from the broker, or were read ahead.

Plainly each would be a snapshot, on which SQLite refuses to write once another has committed. Here
its query is run again as each transaction ends and as the next begins, and the two must agree.
Other reads that are made meanwhile have nothing to be compared with, so after one of those any
commit refuses the write.
"""

import sqlite3
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from onewriter.sqlite3._cursor import Fetched, Standard, columns_of, read_ahead
from onewriter.sqlite3._local.snapshot import Reading, Snapshot, unconverted
from onewriter.sqlite3._local.sqlite import Local
from onewriter.sqlite3._writing.borrowing import same_rows

Query = Callable[[Reading], Sequence[Any]]

_UNKNOWN: Sequence[Any] = ("not run again yet",)


class FetchedQueries:
    def __init__(self, local: Local, snapshot: Snapshot, version: Callable[[], int]) -> None:
        self._version = version
        self._read_at: int | None = None  # the file's version at the first of those other reads
        self._local = local
        self._snapshot = snapshot
        self._all: list[weakref.ref[Fetched]] = []

    def add(self, fetched: Fetched) -> None:
        if self._all:
            self._all = [*map(weakref.ref, self.half_read())]
        self._all.append(weakref.ref(fetched))

    def half_read(self) -> list[Fetched]:
        found = []
        for ref in self._all:
            if (each := ref()) and each.taken < len(each.rows):
                found.append(each)
        if not found:
            self._all, self._read_at = [], None
        return found

    def __bool__(self) -> bool:
        return bool(self._all and self.half_read())

    def note_other_read(self) -> None:
        if self._all and self._read_at is None and self.half_read():
            self._read_at = self._version()

    def committed(self, renewed: list[tuple[Fetched, Sequence[Any]]]) -> None:
        """With what `run_again` gave just before the commit."""
        self._read_at = None
        for fetched, rows in renewed:
            fetched.expected = rows

    def read_ahead(self) -> None:
        """Let go of the local snapshot."""
        for cursor in self._snapshot.cursors():
            fetched = read_ahead(cursor)
            fetched.expected = _UNKNOWN
            self.add(fetched)

    def still_hold(self, query: Query) -> bool:
        half_read = self.half_read() if self._all else ()
        if self._read_at is not None and self._read_at != self._version():
            return False
        for each in half_read:
            assert each.reading is not None
            rows = query(each.reading)
            if each.expected is not _UNKNOWN and not same_rows(rows, each.expected):
                return False
            each.expected = rows
        return True

    def run_again(self, query: Query) -> list[tuple[Fetched, Sequence[Any]]]:
        if not self._all:
            return []
        return [(each, query(each.reading)) for each in self.half_read() if each.reading]

    def query_locally(self, reading: Reading) -> Sequence[Any]:
        statement, local = reading.statement, self._local
        try:
            columns = 0 if statement.pragma else local.effects(statement).columns
            return local.run(unconverted(statement, columns), reading.parameters)
        except sqlite3.Error as error:
            return (str(error),)

    def resume_locally(self) -> None:
        """After a move, make each a half-read statement of the program's own SQLite."""
        for each in self.half_read():
            reading = each.reading
            cursor: Any = reading and reading.cursor()
            if reading and each.convert and list(each.rows) == self.query_locally(reading):
                factory, cursor.row_factory = cursor.row_factory, None
                columns = columns_of(cursor)
                try:
                    with self._local.hidden():
                        Standard.execute(cursor, reading.statement.routed, reading.parameters)
                        for _ in range(each.taken):
                            Standard.fetchone(cursor)
                except Exception:  # a converter's, which Python 3.10 calls one row ahead
                    self._local.describe(cursor, columns)
                    continue
                finally:
                    cursor.row_factory = factory
                cursor._onewriter_shown.drop_rows()
                cursor._onewriter_reading = reading
                self._snapshot.watch(reading)
