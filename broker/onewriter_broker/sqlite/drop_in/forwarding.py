"""Whether an unmodified program's statement gives, on this SQLite, what it would on its own.

Where it doesn't, the statement is sent back unapplied, and the program borrows the writer.
"""

import sqlite3
from collections.abc import Sequence

import apsw

from onewriter._protocol import wire
from onewriter_broker.core.request import Client, Request
from onewriter_broker.sqlite.sql.bytecode import LITERAL, Bytecode
from onewriter_broker.sqlite.sql.plans import Plan

_FLOAT_TEXT = "a statement may turn a float into text, which versions of SQLite do differently"
_MENDED_RETURNING = 3_042_000
_NEW_FLOAT_TEXT = 3_052_000  # the version from which a float's text has 17 digits, and not 15


class Unforwardable(sqlite3.NotSupportedError):
    """The text is the reason, and `need` is one of the wire's `NEED_` values."""

    def __init__(self, reason: str, need: int) -> None:
        super().__init__(reason)
        self.need = need


def require_same_version(client: Client) -> None:
    """For a file that has a virtual table. Two versions can disagree on what its index holds."""
    if client.sqlite != apsw.SQLITE_VERSION_NUMBER:
        raise Unforwardable(
            "the file has a virtual table, which only one version of SQLite should write",
            wire.NEED_FOR_FILE,
        )


def require_same_text(bytecode: Bytecode, rows: Sequence[wire.Row], client: Client) -> None:
    if _meets_float(bytecode.made_text, rows, client):
        raise Unforwardable(_FLOAT_TEXT, wire.NEED_FOR_STATEMENT)


def require_portable(
    request: Request, plan: Plan, bytecode: Bytecode, rows: Sequence[wire.Row]
) -> None:
    """What passes in a transaction also gives the same again, if the transaction has to move."""
    if bytecode.virtual:
        reason = "a statement uses a virtual table"
    elif bytecode.unportable:
        reason = (
            f"a statement calls {bytecode.unportable}(), which may differ in the broker's SQLite"
        )
    elif bytecode.varies and request.op == wire.STATEMENTS:
        reason = "its transaction uses the clock or random numbers, and so couldn't be replayed"
    elif plan.verb == "CREATE" and bytecode.has_coroutine:
        reason = "it makes a table from a query, whose types differ between versions of SQLite"
    elif bytecode.maybe_made_text and _meets_float(bytecode.maybe_made_text, rows, request.client):
        reason = _FLOAT_TEXT
    else:
        return
    raise Unforwardable(reason, wire.NEED_IF_MOVABLE)


def require_same_returning(bytecode: Bytecode, rows: Sequence[wire.Row], client: Client) -> None:
    """An older RETURNING gives every column the type of the table's first, if either is REAL."""
    if client.sqlite < _MENDED_RETURNING and rows:
        floats = (value for row in rows for value in row if type(value) is float)
        if bytecode.starts_with_real or any(value.is_integer() for value in floats):
            reason = "a statement returns a whole float, which versions of SQLite do differently"
            raise Unforwardable(reason, wire.NEED_IF_MOVABLE)


def _meets_float(sources: set[int], rows: Sequence[wire.Row], client: Client) -> bool:
    if (client.sqlite < _NEW_FLOAT_TEXT) == (apsw.SQLITE_VERSION_NUMBER < _NEW_FLOAT_TEXT):
        return False
    return LITERAL in sources or float in {type(row[at - 1]) for at in sources for row in rows}
