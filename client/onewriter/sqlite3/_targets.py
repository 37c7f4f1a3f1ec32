"""Which file, if any, the arguments of `connect` name, and whether it is the broker's to write."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from onewriter import _system

Scope = Callable[[str], bool]

PARAMETERS = (
    "timeout",
    "detect_types",
    "isolation_level",
    "check_same_thread",
    "factory",
    "cached_statements",
    "uri",
)

installed: frozenset[str] = frozenset()


class Target(NamedTuple):
    path: str
    may_create: bool
    timeout: float
    detect_types: int

    @property
    def read_only(self) -> str:
        return read_only_uri(self.path)

    def create(self) -> None:
        """As SQLite does. Closing a file that was there before would drop this process's locks."""
        if self.may_create and not os.access(self.path, os.F_OK):
            with suppress(OSError):  # opening it then gives the usual error
                os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644))


@lru_cache(maxsize=64)
def read_only_uri(path: str) -> str:
    return f"{Path(path).as_uri()}?mode=ro"


def everywhere(path: str) -> bool:
    return True


def is_installed(path: str) -> bool:
    return any(path.startswith(os.path.join(directory, "")) for directory in installed)


def by_name(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    if len(arguments) > len(PARAMETERS):
        raise TypeError(f"connect() takes at most {len(PARAMETERS) + 1} positional arguments")
    return dict(**dict(zip(PARAMETERS, arguments, strict=False)), **keywords)


def parse(database: Any, given: dict[str, Any], scope: Scope) -> Target | None:
    """None for what plain `sqlite3` should open: memory, a temporary file, or one only read."""
    name = os.fsdecode(database)
    options: dict[str, str] = {}
    if name.startswith("file:") and (given.get("uri") or _always_takes_uris()):
        name, options = _split_uri(name)
    if name in ("", ":memory:") or "\0" in name or options.get("vfs") == "memdb":
        return None
    mode = options.get("mode", "rwc")
    if mode not in ("rw", "rwc") or options.get("immutable", "").lower() in (
        "1",
        "true",
        "yes",
        "on",
    ):
        return None
    if not scope(path := os.path.realpath(name)) or os.path.isdir(path):
        return None
    if "vfs" in options:
        raise sqlite3.NotSupportedError(f"{path} is written by its broker, which has its own VFS")
    return Target(path, mode == "rwc", given.get("timeout", 5.0), given.get("detect_types", 0))


def _split_uri(uri: str) -> tuple[str, dict[str, str]]:
    def decoded(text: str) -> str:
        return os.fsdecode(unquote_to_bytes(os.fsencode(text))).partition("\0")[0]

    name, _, query = uri.removeprefix("file:").partition("#")[0].partition("?")
    if name.startswith("//"):
        host, slash, rest = name[2:].partition("/")
        name = slash + rest if host in ("", "localhost") else ""  # SQLite refuses any other
    if _system.WINDOWS and name[:1] + name[2:3] == "/:":
        name = name[1:]
    pairs = (pair.partition("=") for pair in query.split("&"))
    return decoded(name), {decoded(key): decoded(value) for key, _, value in pairs}


@cache
def _always_takes_uris() -> bool:
    with closing(sqlite3.Connection(":memory:")) as scratch:
        return bool(scratch.execute("SELECT sqlite_compileoption_used('USE_URI')").fetchone()[0])
