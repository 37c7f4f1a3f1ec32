"""Streams a table's rows through COPY, and digests them on both sides."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

import msgpack
import psycopg
from psycopg.types.json import set_json_dumps, set_json_loads

from onewriter._postgres.sessions.session import Session
from onewriter_broker.tools.migrate.conversion.documents import Document
from onewriter_broker.tools.migrate.source import Advance

# libpq buffers whatever the server hasn't taken yet, and only the end of a COPY waits for it.
_SEGMENT_BYTES = 8 << 20
_PROGRESS_EVERY = 2000


class Stream(NamedTuple):
    subject: str  # the source's table
    relation: str  # in SQL: a table, or for reading a query in brackets
    types: list[str]
    labelled: bool = False  # each row ends in a label, which isn't digested


def _digestible(value: Any) -> tuple[str, str | bytes]:
    if isinstance(value, Document):
        return "jsonb", value.meaning
    return type(value).__name__, format(value, "f") if isinstance(value, Decimal) else str(value)


_pack = msgpack.Packer(default=_digestible).pack


@dataclass
class Digest:
    """Of a table's values and their kinds. It is a sum, so the order of the rows doesn't count."""

    rows: int = 0
    total: int = 0

    def add(self, row: Any) -> int:
        """Returns the row's size."""
        packed = _pack(row)
        self.total += int.from_bytes(hashlib.blake2b(packed, digest_size=16).digest(), "big")
        self.rows += 1
        return len(packed)


def digest_of(rows: Iterable[Any], advance: Advance) -> Digest:
    digest = Digest()
    for row in rows:
        digest.add(row)
        if not digest.rows % _PROGRESS_EVERY:
            advance(_PROGRESS_EVERY)
    advance(digest.rows % _PROGRESS_EVERY)
    return digest


def copy_in(session: Session, stream: Stream, rows: Iterator[Any], advance: Advance) -> Digest:
    digest, size = Digest(), _SEGMENT_BYTES
    while size >= _SEGMENT_BYTES:
        size, before = 0, digest.rows
        with _copying(session, stream, "FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
                size += digest.add(row[:-1] if stream.labelled else row)
                if size >= _SEGMENT_BYTES:
                    break
        advance(digest.rows - before)
    return digest


def read_back(session: Session, stream: Stream, advance: Advance) -> Digest:
    with _copying(session, stream, "TO STDOUT") as copy:
        return digest_of(copy.rows(), advance)


@contextmanager
def _copying(session: Session, stream: Stream, direction: str) -> Iterator[psycopg.Copy]:
    cursor = session.cursor()
    set_json_dumps(str, cursor)
    set_json_loads(Document, cursor)
    try:
        with cursor.copy(f"COPY {stream.relation} {direction} (FORMAT binary)") as copy:
            copy.set_types(stream.types)
            yield copy
        return
    except psycopg.Error as error:
        failure = session.failure(error)
    failure.args = (f"{failure} (table {stream.subject})",)
    raise failure
