"""What an INSERT needs for `OR IGNORE`, for `lastrowid`, and for a key that numbers itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onewriter._postgres.lexing import Edit, Token, at, items, words
from onewriter._sql import quoted

FIND_KEY = """
SELECT a.attname, pg_get_serial_sequence(c.oid::regclass::text, a.attname), c.relkind = 'r',
       (SELECT count(*) FROM pg_attribute b
         WHERE b.attrelid = c.oid AND b.attnum > 0 AND b.attnum < a.attnum AND NOT b.attisdropped)
  FROM pg_class c
  JOIN pg_index i ON i.indrelid = c.oid AND i.indisprimary AND i.indnkeyatts = 1
  JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = i.indkey[0]
 WHERE c.oid = to_regclass($1) AND a.atttypid IN (20, 21, 23)
   AND has_column_privilege(c.oid, a.attnum, 'SELECT')
"""


class RowKey(NamedTuple):
    """A table's one integer primary key, which stands for SQLite's rowid."""

    column: str
    sequence: str | None
    ordinary: bool  # a partitioned table can't say whether an upsert inserted
    position: int


class Cell(NamedTuple):
    """A NULL or a parameter in a row of VALUES."""

    position: int
    start: int
    end: int
    is_null: bool


class Insert(NamedTuple):
    table: str  # as written
    columns: tuple[str, ...] | None
    cells: tuple[Cell, ...]
    end: int
    returns: bool
    updates: bool  # it has ON CONFLICT DO UPDATE

    def position_of(self, key: RowKey) -> int | None:
        """Where the statement gives the key its value, if it does."""
        if self.columns is None:
            return key.position
        return self.columns.index(key.column) if key.column in self.columns else None

    def edits(self, key: RowKey) -> Iterator[Edit]:
        """Has it return its keys as one more column, and lets NULL ask for the next one."""
        column = quoted(key.column)
        if self.updates and key.ordinary:
            column = f"CASE WHEN xmax = 0 THEN {column} END"
        yield self.end, self.end, f"{',' if self.returns else ' RETURNING'} {column}"
        position = self.position_of(key)
        for cell in self.cells if key.sequence else ():
            if cell.position == position and cell.is_null:
                yield cell.start, cell.end, "DEFAULT"
            elif cell.position == position:
                yield cell.start, cell.start, "coalesce("
                yield cell.end, cell.end, f", nextval({literal(key.sequence or '')}))"


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def read_insert(
    sql: str, tokens: Sequence[Token], verb: int, parameters: set[tuple[int, int]]
) -> tuple[Insert | None, list[Edit]]:
    """`verb` is the index of INSERT, and `parameters` are the places of those in the text."""
    ignores = words(tokens, verb + 1, 2) == "OR IGNORE"
    first = index = verb + 2 + 2 * ignores
    if at(tokens, first - 1).word != "INTO" or not at(tokens, first).is_name:
        return None, []
    while at(tokens, index + 1).text == "." and at(tokens, index + 2).is_name:
        index += 2
    table = ".".join(token.text for token in tokens[first : index + 1 : 2])
    index += 3 if at(tokens, index + 1).word == "AS" else 1
    columns: tuple[str, ...] | None = () if at(tokens, index).word == "DEFAULT" else None
    if at(tokens, index).text == "(" and at(tokens, index + 1).word not in ("SELECT", "WITH"):
        names, index = items(tokens, index)
        columns = tuple(name[0].name for name in names)
    outer = [token for token in tokens[index:] if not token.depth]
    said = f" {words(outer, 0, len(outer))} "
    returning = next((token for token in outer if token.word == "RETURNING"), None)
    edits: list[Edit] = []
    if ignores:
        edits.append((tokens[verb + 1].start, tokens[verb + 2].end, ""))
        place = returning.start if returning else len(sql)
        if " ON CONFLICT " not in said:
            edits.append((place, place, " ON CONFLICT DO NOTHING "))
    cells = tuple(_cells(tokens, index, parameters))
    return Insert(table, columns, cells, len(sql), bool(returning), " DO UPDATE " in said), edits


def _cells(tokens: Sequence[Token], index: int, parameters: set[tuple[int, int]]) -> Iterator[Cell]:
    lead = "VALUES"
    while at(tokens, index).word == lead and at(tokens, index + 1).text == "(":
        row, index = items(tokens, index + 1)
        for position, value in enumerate(row):
            place, is_null = (value[0].start, value[-1].end), words(value, 0, 2) == "NULL"
            if is_null or place in parameters:
                yield Cell(position, *place, is_null)
        lead = ","
