"""Refuses bytes that a write would turn into text. PostgreSQL would store their hex digits.

The server is asked, by preparing the statement without running it. A parameter becomes hex text if
the server infers text for it, and would take a value of any type there. The second question clears
`length(?)`, which prefers text but has a meaning of its own for bytes.
"""

import sqlite3
from collections.abc import Collection, Sequence
from typing import Any

from onewriter._postgres.sessions.errors import state_of
from onewriter._postgres.sessions.session import Session
from onewriter._postgres.sql import lexing
from onewriter._postgres.sql.dialect import DML, QUERIES, Parsed

_BLOB, _INFERRED, _UNRELATED = "bytea", "unknown", "point"
_SYNTAX = "42601"
_BLOBS = frozenset((bytes, bytearray, memoryview))
_ASK = """
SAVEPOINT onewriter_blobs; PREPARE onewriter_blobs({types}) AS {sql}
;SELECT (SELECT typcategory = 'S' FROM pg_type WHERE oid = kind)
   FROM pg_prepared_statements, unnest(parameter_types) WITH ORDINALITY AS each(kind, place)
  WHERE name = 'onewriter_blobs' ORDER BY place;
DEALLOCATE onewriter_blobs; RELEASE onewriter_blobs
"""


def need_checking(parsed: Parsed) -> bool:
    """In a write that PREPARE takes. A query can write through its WITH."""
    return parsed.verb in DML or (parsed.verb in QUERIES and not parsed.only_reads)


def types_of(rows: Sequence[tuple[Any, ...]]) -> tuple[str, ...] | None:
    """The parameters' types for PREPARE, or None if no row has bytes."""
    if all(_BLOBS.isdisjoint(map(type, row)) for row in rows):
        return None
    return tuple(_type_for(set(map(type, column))) for column in zip(*rows, strict=True))


def _type_for(kinds: set[type]) -> str:
    if kinds & _BLOBS:
        return _BLOB
    return "float8" if float in kinds else "integer" if int in kinds else _INFERRED


def require_kept(session: Session, sql: str, types: tuple[str, ...]) -> None:
    """In a transaction. Where all bytes go to `bytea` columns, this takes one round trip."""
    places = [place for place, kind in enumerate(types) if kind == _BLOB]
    texts = _taken_for_text(session, sql, types, places, _INFERRED)
    if texts is None:  # one of them has no type that can be inferred
        texts = [n for n in places if _taken_for_text(session, sql, types, [n], _INFERRED)]
    if not texts:
        return
    outer = (token for token in lexing.tokenize(sql) if not token.depth)
    stored = sql[: next((token.start for token in outer if token.word == "RETURNING"), None)]
    # Two that meet, as in `coalesce(?, ?)`, must change their type together.
    for group in [*([place] for place in texts), *[texts] * (len(texts) > 1)]:
        used = _taken_for_text(session, stored, types, group, _INFERRED)
        if used and _taken_for_text(session, stored, types, group, _UNRELATED) is not None:
            raise sqlite3.DataError(
                f"parameter {used[0] + 1} is bytes where {session.server} expects text, and would"
                " become hex digits; decode it, or declare the column BLOB"
            )


def _taken_for_text(
    session: Session, sql: str, types: tuple[str, ...], places: Collection[int], instead: str
) -> list[int] | None:
    """Which of `places` are text when declared `instead`. None if the server refuses that."""
    declared = ", ".join(instead if n in places else kind for n, kind in enumerate(types))
    dirty, session.dirty = session.dirty, True  # if this is cut short, the statement stays prepared
    texts = None
    try:
        cursor = session.send(_ASK.format(types=declared, sql=sql))
    except sqlite3.Error as error:
        # A syntax error is the statement's own, and keeps even the savepoint from being made.
        if state_of(error) == _SYNTAX or state_of(error)[:2] not in ("42", "22", "0A"):
            raise
        session.run("ROLLBACK TO onewriter_blobs; RELEASE onewriter_blobs")
    else:
        while cursor.description is None and cursor.nextset():
            pass
        texts = [n for n, (is_text,) in enumerate(cursor.fetchall()) if is_text and n in places]
    session.dirty = dirty or not session.deadline.left
    return texts
