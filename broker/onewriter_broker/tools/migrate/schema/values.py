"""Chooses a column's type from what it holds, and converts its values to that type."""

import re
from collections.abc import Callable
from typing import Any

from onewriter._postgres.sql.columns import BLOB, INTEGER, NUMERIC, REAL, TEXT, TYPES
from onewriter._postgres.sql.values import to_decimal
from onewriter_broker.tools.migrate.findings import Findings
from onewriter_broker.tools.migrate.source import BadText, Kinds, NulText

Conversion = Callable[[Any], Any]

BOOLEAN, MOMENT, JSONB = "boolean", "timestamptz", "jsonb"
READ_AS = {BOOLEAN: "bool", MOMENT: MOMENT, JSONB: JSONB}
"""The types that SQLite lacks, with their names in pg_type. Each of their values is vetted."""

CHOICES = {
    "text": TEXT,
    "bytea": BLOB,
    "bigint": INTEGER,
    "double": REAL,
    "numeric": NUMERIC,
    **{name: name for name in READ_AS},
}

_TEXTS: set[type] = {str, NulText, BadText}
_HOLDS: dict[str, set[type]] = {
    INTEGER: {int},
    REAL: {float},
    NUMERIC: {int, float},
    TEXT: _TEXTS,
    BLOB: {bytes},
}
_ACCEPTS = {**_HOLDS, TEXT: {int, float, *_TEXTS}, BLOB: {int, float, bytes, *_TEXTS}}
_WORDS = {
    int: "an integer",
    float: "a real",
    str: "text",
    bytes: "a blob",
    NulText: "text with a NUL",
    BadText: "text that isn't UTF-8",
}
_AFFINITIES = (INTEGER, "INT"), (TEXT, "CHAR|CLOB|TEXT"), (BLOB, "BLOB"), (REAL, "REAL|FLOA|DOUB")


def declared_type(declared: str) -> str | None:
    name = " ".join(declared.upper().partition("(")[0].split())
    by_affinity = (mapped for mapped, words in _AFFINITIES if re.search(words, name))
    return TYPES.get(name) or next(by_affinity, None)


def choose_type(
    subject: str, declared: str, kinds: Kinds, chosen: str | None, findings: Findings
) -> str | None:
    """None if the column has neither a type nor a value."""
    held, usual = kinds.keys() - {type(None)}, declared_type(declared)
    if chosen in READ_AS:
        return chosen
    if chosen:
        if refused := held - _ACCEPTS[chosen]:
            findings.stops(subject, f"{chosen} can't hold {described(kinds, refused)}")
        elif converted := held - _HOLDS[chosen]:
            findings.changed(subject, f"{described(kinds, converted)} becomes {chosen}")
        return chosen
    if not held or (usual and held <= _HOLDS[usual]):
        return usual
    fitting = next((name for name, holds in _HOLDS.items() if held <= holds), None)
    if fitting and usual:
        found = described(kinds, held - _HOLDS[usual])
        findings.changed(subject, f"it is {fitting} instead of {usual}, as it holds {found}")
    elif fitting and not declared:
        findings.changed(subject, f"it has no declared type, and is {fitting} by its values")
    elif not fitting:
        way = "bytea" if held & {bytes, BadText} else "text"
        findings.stops(
            subject, f"it mixes {described(kinds, held)}; convert them with --as {subject}={way}"
        )
        return CHOICES[way]
    return fitting


def described(kinds: Kinds, which: set[type]) -> str:
    return " and ".join(
        f"{word} in {kinds[kind]}" for kind, word in _WORDS.items() if kind in which
    )


def fits(value: Any, target: str) -> bool:
    has_nul = target == TEXT and "\0" in str(value)
    return type(value) in _HOLDS.get(target, ()) and not has_nul


def conversion(target: str, kinds: Kinds, nul: str | None) -> Conversion | None:
    """None where the values go as they are."""
    held = kinds.keys() - {type(None)}
    if target == NUMERIC:
        return _to_decimal
    if target == BLOB and held - {bytes}:
        return _to_bytes
    if target == TEXT and held - {str}:
        return lambda value: _to_text(value, nul or "\0")
    return None


def _to_decimal(value: Any) -> Any:
    return to_decimal(value) if isinstance(value, int | float) else value


def _to_text(value: Any, nul: str) -> Any:
    if isinstance(value, int | float):
        return repr(value)
    return value.replace("\0", nul) if isinstance(value, NulText) else value


def _to_bytes(value: Any) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value if value is None else bytes(value)
    return (value if isinstance(value, str) else repr(value)).encode()
