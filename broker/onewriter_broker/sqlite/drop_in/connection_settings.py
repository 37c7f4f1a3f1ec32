"""Gives the shared connection the pragmas and functions of a drop-in client, for its request alone.

No code comes to the broker: each function is a stand-in that calls back into the client.
"""

import itertools
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from onewriter._protocol import wire
from onewriter_broker.core.messages import NO_OPTIONS, Options, decode_values, malformed
from onewriter_broker.sqlite.file.connection import Connection
from onewriter_broker.sqlite.sql.bytecode import Bytecode
from onewriter_broker.sqlite.sql.executor import NeedsRoom

_OWN_FUNCTIONS = (
    "SELECT name FROM pragma_function_list UNION VALUES ('binary'), ('nocase'), ('rtrim')"
)
_LEAVING_NO_TRACE = frozenset(("binary", "coalesce", "count", "glob", "ifnull", "iif", "like"))


class Function(NamedTuple):
    kind: str
    name: str
    arity: int
    deterministic: bool


class ConnectionSettings:
    def __init__(self, connection: Connection, changed: Callable[[], None]) -> None:
        self.active = False
        self.called = self.broken = False  # in the request that is running
        self.permanent = False  # SQLite can't bring back a built-in that was replaced
        self._connection = connection
        self._changed = changed
        self._pragmas: tuple[str, ...] = ()
        self._listed = b""
        self._installed: list[Function] = []
        self.replacing: list[Function] = []
        self._built_in: set[str] = set()
        self._line: Callable[[bytes], bytes] | None = None
        self._instances = itertools.count()

    def adopt(self, options: Options, line: Callable[[bytes], bytes] | None) -> None:
        """A function may give another value next time, so only a group's first has a `line`."""
        pragmas, listed = options.pragmas, options.functions
        self.active = True  # until we know better: an error may leave half of them
        self._line = line
        if pragmas != self._pragmas:
            self._switch_pragmas(pragmas)
        if listed != self._listed:
            self._switch_functions(listed)
        self.active = bool(pragmas or listed)

    def clear(self) -> None:
        """For a request that has no settings of its own."""
        self.called = self.broken = False
        self.adopt(NO_OPTIONS, None)

    def _switch_pragmas(self, flipped: tuple[str, ...]) -> None:
        if not all(name in wire.SWITCHES for name in flipped):
            raise malformed("that pragma is not a client's own")
        for name in set(flipped) ^ set(self._pragmas):
            value = wire.SWITCHES[name] != (name in flipped)
            self._connection.db.pragma(name, int(value))
        self._pragmas = flipped
        self._changed()

    def _switch_functions(self, listed: bytes) -> None:
        wanted = [Function(*fields) for fields in decode_values(listed)] if listed else []
        self._listed, self.replacing = b"?", []
        while self._installed:
            self._define(self._installed.pop(), None)
        self._built_in = self._built_in or {
            name for (name,) in self._connection.run(_OWN_FUNCTIONS)
        }
        for function in wanted:
            if function.name.lower() in self._built_in:
                self.replacing.append(function)
            else:
                self._define(function, self._stand_in(function))
                self._installed.append(function)
        self._listed = listed
        self._changed()

    def replace_built_ins(self, bytecode: Bytecode, first: bool) -> None:
        """Only those that a statement uses, since the connection is then of no use to others."""
        used = bytecode.functions | bytecode.collations | _LEAVING_NO_TRACE
        for function in [each for each in self.replacing if each.name.lower() in used]:
            if not first:
                raise NeedsRoom
            self.permanent = True
            self._define(function, self._stand_in(function))
            self.replacing.remove(function)
            self._changed()

    def _define(self, function: Function, body: Any) -> None:
        db, (kind, name, arity, deterministic) = self._connection.db, function
        if kind == "collation":
            db.create_collation(name, body)
        elif kind == "scalar" or body is None:
            db.create_scalar_function(name, body, arity, deterministic=bool(deterministic))
        elif kind == "aggregate":
            db.create_aggregate_function(name, body, arity)
        else:
            db.create_window_function(name, body, arity)

    def _stand_in(self, function: Function) -> Callable[..., Any]:
        if function.kind in ("scalar", "collation"):
            return partial(self._call, function, function.kind, 0)
        methods = ("step", "finalize") + (("value", "inverse") if function.kind == "window" else ())

        def start() -> tuple[Any, ...]:
            return next(self._instances), *(partial(self._call, function, m) for m in methods)

        return start

    def _call(self, function: Function, method: str, instance: int, *arguments: Any) -> Any:
        try:
            if self._line is None or self.broken:
                raise NeedsRoom
            self.called = True
            call = wire.pack((method, function.name, function.arity, instance, arguments))
            [returned] = decode_values(self._line(call))
        except Exception:
            self.broken = True  # a collation has no way to stop its statement
            raise
        if not returned:
            raise sqlite3.OperationalError("user-defined function raised exception")
        return returned[0]
