"""Just enough of SQLite's lexical rules to split a script and to tell what a statement is.

This is no parser: whether a statement is valid is for SQLite to say.
"""

import itertools
import re
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

_COMMENT = r"--[^\n]*|/\*.*?(?:\*/|\Z)"
_QUOTED = r"""'[^']*'?|"[^"]*"?|`[^`]*`?|\[[^\]]*\]?"""
_NAME = r"[^\x00-\x23\x25-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]+"
_TOKEN = re.compile(
    rf"[ \t\n\f\r\ufeff]+|{_COMMENT}|({_QUOTED}|\?[0-9]*|[:@]?{_NAME}|.)", re.DOTALL
)
_SEMICOLON = re.compile(rf"{_COMMENT}|{_QUOTED}|(;)", re.DOTALL)

DML = frozenset(("INSERT", "REPLACE", "UPDATE", "DELETE"))
DDL = frozenset(("CREATE", "ALTER", "DROP"))
QUERIES = frozenset(("SELECT", "VALUES"))
CONTROL = frozenset(("BEGIN", "COMMIT", "END", "ROLLBACK", "SAVEPOINT", "RELEASE"))
# What starts with any other word is a query, a pragma or a syntax error.
_CHANGING = DML | DDL | CONTROL | {"ANALYZE", "ATTACH", "DETACH", "REINDEX", "VACUUM"}
_EXPLAIN = ("EXPLAIN", "QUERY", "PLAN")

INSPECTING_PRAGMAS = frozenset(
    (
        "foreign_key_check",
        "foreign_key_list",
        "index_info",
        "index_list",
        "index_xinfo",
        "integrity_check",
        "quick_check",
        "table_info",
        "table_list",
        "table_xinfo",
    )
)
"""Pragmas whose argument says what to look at, and sets nothing."""

_ACTING_PRAGMAS = frozenset(("incremental_vacuum", "optimize", "shrink_memory", "wal_checkpoint"))

LAYOUT_PRAGMAS = frozenset(("auto_vacuum", "encoding", "page_size"))
"""Pragmas that a database's first write fixes for good."""


class Pragma(NamedTuple):
    name: str
    value: str | None

    @property
    def only_reads(self) -> bool:
        if self.value is None:
            return self.name not in _ACTING_PRAGMAS
        return self.name in INSPECTING_PRAGMAS

    @property
    def switches_on(self) -> bool:
        value = (self.value or "").lower()
        return value in ("on", "yes", "true") or (value.isdecimal() and int(value) != 0)


def tokens(sql: str) -> Iterator[str]:
    """The tokens, without white space and comments."""
    return (match[1] for match in _TOKEN.finditer(sql) if match[1])


def placed_tokens(sql: str) -> Iterator[tuple[int, str]]:
    return ((match.start(), match[1]) for match in _TOKEN.finditer(sql) if match[1])


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def unquote(token: str) -> str:
    return token[1:-1] if token[:1] in "'\"`[" else token


def split(script: str) -> Iterator[str]:
    """The statements of a script, leaving out empty ones."""
    if "\0" in script:
        raise sqlite3.ProgrammingError("the SQL contains a NUL character; pass it as a parameter")
    start = 0
    for match in _SEMICOLON.finditer(script):
        # A trigger's body has semicolons of its own.
        if match[1] and sqlite3.complete_statement(statement := script[start : match.end()]):
            start = match.end()
            if next(tokens(statement)) != ";":
                yield statement
    if any(tokens(rest := script[start:])):
        yield rest


def single(sql: str) -> str:
    """The one statement in `sql`, or "" if there is none."""
    statements = split(sql)
    first = next(statements, "")
    if next(statements, None):
        raise sqlite3.ProgrammingError(
            "You can only execute one statement at a time; use script() or batch() for several"
        )
    return first


def verb(sql: str) -> str:
    """The statement's keyword in capitals, looking past a WITH clause."""
    stream = tokens(sql)
    first = next(stream, "").upper()
    if first != "WITH":
        return first
    depth, previous = 0, ""
    for token in stream:
        if depth == 0 and previous == ")" and token.upper() in DML | QUERIES:
            return token.upper()
        depth += (token == "(") - (token == ")")
        previous = token
    return first


def pragma(sql: str) -> Pragma | None:
    """The pragma that the statement runs. Some act when prepared, so EXPLAIN doesn't hide them."""
    stream = tokens(sql)
    if next((t for t in map(str.upper, stream) if t not in _EXPLAIN), "") != "PRAGMA":
        return None
    rest = [unquote(token) for token in stream if token != ";"]
    if rest[1:2] == ["."]:
        del rest[:2]
    if not rest:
        return None
    return Pragma(rest[0].lower(), "".join(rest[2:]).removesuffix(")") if rest[1:] else None)


def pragma_schema(sql: str) -> str:
    """The database that a pragma names, or ""."""
    head = list(itertools.islice(tokens(sql), 3))
    return unquote(head[1]).lower() if head[2:] == ["."] else ""


def only_reads(sql: str) -> bool:
    """False for any statement that could change the database or the connection."""
    if found := pragma(sql):
        return found.only_reads
    return verb(sql) not in _CHANGING


def parameter_names(sql: str) -> tuple[str | None, ...]:
    """One entry for each parameter that SQLite will count: its name, or None for a `?`."""
    slots: list[str | None] = []
    named: set[str] = set()
    for token in tokens(sql):
        if token == "?":
            slots.append(None)
        elif token[0] == "?" and len(token) <= 7:  # SQLite refuses higher numbers
            slots.extend([None] * (int(token[1:]) - len(slots)))
        elif token[0] in ":@$" and len(token) > 1 and token not in named:
            named.add(token)
            slots.append(token[1:])
    return tuple(slots)
