"""A table's converted rows on the server, before they go into the real table."""

from collections.abc import Iterator
from typing import Any

from onewriter._postgres.sessions.session import Session
from onewriter._postgres.sql.columns import TEXT
from onewriter_broker.tools.migrate import transfer
from onewriter_broker.tools.migrate.data_only.matching import Load
from onewriter_broker.tools.migrate.findings import NAMED_ROWS, RowSet
from onewriter_broker.tools.migrate.source import Advance, Source

LABEL = "onewriter_label"
"""The column that names each row to the user."""


class Stage:
    """Its columns have the real ones' names, and the types that COPY sends their values as."""

    def __init__(self, session: Session, load: Load, name: str) -> None:
        self.load, self.name = load, name
        self.sent = transfer.Digest()
        self.is_valid = True  # none of its values was refused
        self._session = session
        self._names = [pair.target.name for pair in load.pairs]
        self._types = [pair.converter.copy_type for pair in load.pairs]

    def fill(self, source: Source, advance: Advance) -> None:
        columns = ", ".join(map("{} {}".format, self._names, self._types))
        kind = "TEMP" if self.name.startswith("pg_temp.") else "UNLOGGED"
        self._session.run(f"CREATE {kind} TABLE {self.name} ({columns}, {LABEL} {TEXT})")
        stream = transfer.Stream(self.load.table.name, self.name, [*self._types, TEXT], True)
        rows = _with_text_labels(self.load.converted(source, labelled=True))
        self.sent = transfer.copy_in(self._session, stream, rows, advance)
        self.is_valid = not any(pair.converter.refusals for pair in self.load.pairs)

    def as_stored(self) -> str:
        """A query for its rows as the real table would have them, with their labels."""
        listed = [
            f"CAST({target.name} AS {target.type.shown}) AS {target.name}"
            for _, target, _ in self.load.pairs
        ]
        return f"(SELECT {', '.join(listed)}, {LABEL} FROM {self.name})"

    def insertion(self) -> str:
        values = ", ".join(
            target.name
            if converter.copy_type == target.unsized
            else f"CAST({target.name} AS {target.unsized})"
            for _, target, converter in self.load.pairs
        )
        return (
            f"INSERT INTO {self.load.target.name} ({', '.join(self._names)})"
            f" OVERRIDING SYSTEM VALUE SELECT {values} FROM {self.name}"
        )

    def find(self, clauses: str) -> RowSet:
        """The rows of a query whose FROM has `LABEL` as `ours`."""
        found = self._session.run(
            f"WITH found AS MATERIALIZED (SELECT ours.{LABEL} AS label FROM {clauses})"
            f" SELECT label, (SELECT count(*) FROM found) FROM found"
            f" ORDER BY length(label), label LIMIT {NAMED_ROWS}"
        )
        word = self.load.table.label()[0]
        return RowSet(found[0][1] if found else 0, [f"{word} {label}" for label, _ in found])

    def verify(self, advance: Advance) -> bool:
        """Whether the real table has the values that were sent, and no others."""
        real, pairs = self.load.target.alone, self.load.pairs
        if not all(pair.converter.is_known for pair in pairs):
            # Only the server knows what it makes of such text, so it compares the two tables.
            texts = ", ".join(f"CAST({name} AS text)" for name in self._names)
            ours, theirs = (
                f"SELECT {texts} FROM {self.as_stored()} s",
                f"SELECT {texts} FROM {real}",
            )
            differences = f"({ours} EXCEPT ALL {theirs}) UNION ALL ({theirs} EXCEPT ALL {ours})"
            if self._session.run(f"{differences} LIMIT 1"):
                return False
            real = self.name
        values = ", ".join(map("CAST({} AS {})".format, self._names, self._types))
        stream = transfer.Stream(
            self.load.table.name, f"(SELECT {values} FROM {real})", self._types
        )
        stored = transfer.read_back(self._session, stream, advance)
        return stored == self.sent and stored.rows == self.load.rows


def _with_text_labels(rows: Iterator[list[Any]]) -> Iterator[list[Any]]:
    for row in rows:
        row[-1] = str(row[-1])
        yield row
