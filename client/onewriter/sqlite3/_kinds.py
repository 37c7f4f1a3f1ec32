"""What a statement is, as far as the choice between this process and the broker goes."""

import enum
import re
import sqlite3
import sys
from functools import cached_property, lru_cache

from onewriter import _sql
from onewriter._statements import LONGEST_CACHED

_BEGIN = re.compile(r"BEGIN( DEFERRED| (IMMEDIATE|EXCLUSIVE))?( TRANSACTION( \S+)?)?")
_END = re.compile(r"(COMMIT|END|ROLLBACK)( TRANSACTION( (?!TO\b)\S+)?)?")
_SAVEPOINT = re.compile(
    r"(SAVEPOINT|RELEASE|ROLLBACK)(( TRANSACTION( \S+)?)? TO)?( SAVEPOINT)? \S+"
)
_COUNTERS = re.compile(r"last_insert_rowid|changes\s*\(", re.IGNORECASE)
_TEMPORARY = re.compile(r"\btemp(orary)?\b|sqlite_temp_", re.IGNORECASE)


class Route(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    PRAGMA = enum.auto()
    CONTROL = enum.auto()
    ATTACH = enum.auto()
    LOCAL = enum.auto()  # empty, a syntax error, or VACUUM INTO


class Kind:
    def __init__(self, text: str) -> None:
        if "\0" in text:
            raise _NUL("the query contains a null character")
        statements = _sql.split(text)
        self.sql = sql = next(statements, "")
        if next(statements, None):
            raise _SEVERAL("You can only execute one statement at a time.")
        self.verb = verb = _sql.verb(sql)
        self.pragma = _sql.pragma(sql)
        self.schema = _sql.pragma_schema(sql) if self.pragma else ""
        self.counted = next(_sql.tokens(sql), "").upper() in _sql.DML  # so not after a WITH
        self.reads_counters = bool(_COUNTERS.search(sql))
        self.names_temp = bool(_TEMPORARY.search(sql))
        self.locks = False  # BEGIN IMMEDIATE or EXCLUSIVE
        self.savepoint: str | None = None
        if self.pragma:
            self.route = Route.PRAGMA
        elif verb in _sql.CONTROL:
            self.route = Route.CONTROL if self._parse_control() else Route.LOCAL
        elif verb in ("ATTACH", "DETACH"):
            self.route = Route.ATTACH
        elif verb in _sql.QUERIES or verb == "EXPLAIN":
            self.route = Route.READ
        elif _sql.only_reads(sql) or (verb == "VACUUM" and "into" in self.words):
            self.route = Route.LOCAL
        else:
            self.route = Route.WRITE

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(_sql.unquote(token).lower() for token in _sql.tokens(self.sql))

    @cached_property
    def slots(self) -> tuple[str | None, ...]:
        return _sql.parameter_names(self.sql)

    @cached_property
    def may_do_nothing(self) -> bool:
        return self.verb in ("CREATE", "DROP") and {"if", "exists"} <= self.words

    def _parse_control(self) -> bool:
        tokens = [token for token in _sql.tokens(self.sql) if token != ";"]
        shape = " ".join(token.upper() if token.isalpha() else "name" for token in tokens)
        if begin := _BEGIN.fullmatch(shape):
            self.locks = bool(begin[2])
        elif not _END.fullmatch(shape):
            if not _SAVEPOINT.fullmatch(shape):
                return False
            self.savepoint = _sql.unquote(tokens[-1]).lower()
        return True


_NUL, _SEVERAL = (
    (sqlite3.ProgrammingError, sqlite3.ProgrammingError)
    if sys.version_info >= (3, 11)
    else (ValueError, sqlite3.Warning)
)
_cached = lru_cache(maxsize=1024)(Kind)


def kind_of(sql: str) -> Kind:
    return (
        _cached(sql) if type(sql) is str and len(sql) <= LONGEST_CACHED else Kind(str.__str__(sql))
    )
