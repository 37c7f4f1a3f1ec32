"""Where each pragma belongs: to this connection, to the file, or to the broker."""

import enum
import sqlite3
from functools import lru_cache

from onewriter import _sql, _wire
from onewriter.sqlite3._local import Local

_OF_THE_FILE = _sql.INSPECTING_PRAGMAS | {
    "application_id",
    "auto_vacuum",
    "freelist_count",
    "page_count",
    "schema_version",
    "user_version",
}
_WRITING = frozenset(("application_id", "incremental_vacuum", "optimize", "user_version"))
_THE_BROKERS = frozenset(("journal_mode", "locking_mode", "synchronous"))
_SCOPED = ("defer_foreign_keys", "writable_schema")
_UNSUPPORTED = frozenset(("default_cache_size", "max_page_count", "schema_version"))


class Place(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    CONNECTION = enum.auto()
    BROKER = enum.auto()
    LAYOUT = enum.auto()
    CHECKPOINT = enum.auto()


@lru_cache(maxsize=256)
def place_of(pragma: _sql.Pragma) -> Place:
    name = pragma.name
    if name == "wal_checkpoint":
        return Place.CHECKPOINT
    if name in _THE_BROKERS:
        return Place.BROKER
    if pragma.only_reads:
        return Place.READ if name in _OF_THE_FILE else Place.CONNECTION
    if name in _UNSUPPORTED or (name == "count_changes" and pragma.switches_on):
        raise sqlite3.NotSupportedError(f"PRAGMA {name} can't be set through the broker")
    if name in _sql.LAYOUT_PRAGMAS:
        return Place.LAYOUT
    return Place.WRITE if name in _WRITING else Place.CONNECTION


class Switches:
    """The connection's settings that the broker must apply to its writes."""

    def __init__(self, local: Local) -> None:
        self.flags = _wire.FOREIGN_KEYS * local.run("PRAGMA foreign_keys")[0][0]
        self.flipped: tuple[str, ...] = ()
        self.scoped: set[str] = set()
        self.layout: dict[str, str] = {}
        self.query_only = False
        self._local = local

    def note(self, pragma: _sql.Pragma) -> None:
        """After the local connection has run it."""
        name, on = pragma.name, pragma.switches_on
        if name == "foreign_keys":  # which does nothing inside a transaction
            self.flags = _wire.FOREIGN_KEYS * self._local.run("PRAGMA foreign_keys")[0][0]
        elif name == "query_only":
            self.query_only = on
        elif name in _SCOPED:
            self.scoped = self.scoped | {name} if on else self.scoped - {name}
        elif name in _wire.SWITCHES:
            others = tuple(each for each in self.flipped if each != name)
            self.flipped = others if on == _wire.SWITCHES[name] else (*others, name)

    def transaction_ended(self) -> None:
        self.scoped.discard("defer_foreign_keys")
