"""The wire format, shared by both ends. docs/internals/protocol.md describes it in full.

A message is one ZeroMQ frame holding one msgpack array, whose first element is its type.
Nothing here does I/O. `decode` checks everything that the broker relies on, so that code behind
it can trust the shapes; it raises `Malformed` and nothing else.
"""

import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any

import msgpack

from onewriter._protocol.errors import describe

PROTOCOL = 1

# Client to broker, on a database's socket.
HELLO, REQUESTS, POKE, CONFIRM, CANCEL, ANSWER, RETURN, WATCH = range(1, 9)
# Client to broker, on the control socket.
OPEN, STATUS, STOP, OPEN_LOG, PING = range(16, 21)
# Broker to client.
WELCOME, REPLIES, WANT, QUESTION, GOODBYE, REFUSED, PROBE, DONE, CALL, CHANGED = range(32, 42)

# What a request asks for. Those from STATEMENTS on belong to an open transaction.
WRITE, BEGIN, STATEMENTS, SAVEPOINT, RELEASE, ROLLBACK_TO, COMMIT, ROLLBACK = range(8)

# Protocol 1 has no numbers for these. It spells each as a WRITE or a BEGIN with an option.
BORROW, RESTORE, CHECKPOINT, CLOSE = range(-4, 0)

BEGINNING = BEGIN, BORROW
"""These take the writer, and apply nothing."""

COMMITTING = WRITE, COMMIT, RESTORE, CHECKPOINT, CLOSE
"""These may have been applied, if they were sent and got no answer."""

# A request's flags.
FOREIGN_KEYS, PIPELINED, SCRIPT, DROP_IN = 1, 2, 4, 8
EXACT = 16  # send back a statement that can't give the program's own result
MOVABLE = 32  # and one that merely might not, since the transaction can move at no risk
LENDING = 64  # it has options that only a broker which lends the writer knows

# Why a statement was sent back.
NEED_IF_MOVABLE, NEED_TO_COMPILE, NEED_FOR_STATEMENT, NEED_FOR_FILE = range(1, 5)

BORROW_MODES = "needed", "always", "never"

SWITCHES = {
    "case_sensitive_like": False,
    "ignore_check_constraints": False,
    "legacy_alter_table": False,
    "recursive_triggers": False,
    "reverse_unordered_selects": False,
    "trusted_schema": True,
}
"""The pragmas that a request can flip for itself, and their values when it doesn't."""

# The first element of an outcome.
OK, FAILED = 0, 1

GRACE = 2.0
"""Seconds past its deadline for which a client still waits for a request's reply."""

LOOK_EVERY = 0.002
"""A reader in a tight loop looks at the path this often. A broker waits longer than this before it
writes to a file that it has just opened, so every write that has returned is still seen."""

DROP_IN_MARK = "onewriter-1-{inode}"
"""On Linux, a process keeps an anonymous file of this name while the drop-in has that one open."""

MAX_ARRAY = 65_536
MAX_ELEMENTS = 2_000_000
MAX_KEY = 1024
_MAX_MAP = 32
_SMALL = 65_536

Options = dict[str, Any]
Frame = bytes | bytearray
Message = tuple[Any, ...]
Value = int | float | str | bytes | None
Row = tuple[Value, ...]

Step = tuple[str, tuple[Row, ...], int | None]
"""A statement, the rows of parameters to run it with, and the row count to expect."""

Reply = tuple[int, bytes]
"""A request's number and its packed outcome."""

Fields = tuple[int, int, int, float, int, int, bytes | None, dict[str, Any] | None, bytes]
"""A request's number, op, flags, deadline and thread; the number of its BEGIN, or 0; on a resend,
the ledger under which an earlier broker got it; its options and its body."""


class Malformed(Exception):
    """The peer sent something that isn't the protocol."""


_packers: list[msgpack.Packer] = []  # making one costs more than using it


def pack(value: object) -> bytes:
    try:
        packer = _packers.pop()
    except IndexError:
        packer = msgpack.Packer()
    data = packer.pack(value)
    if len(data) <= _SMALL:  # its buffer never shrinks
        _packers.append(packer)
    return data


unpack: Callable[[Frame], Any] = partial(msgpack.unpackb, use_list=False)
"""Unpack what the broker made: a message to a client, an outcome or a receipt."""


def failure(error: sqlite3.Error) -> bytes:
    return pack((FAILED, describe(error)))


EMPTY_SUCCESS = pack((OK, ()))

_NONE = type(None)
_FIELDS: dict[int, tuple[type | tuple[type, ...], ...]] = {
    HELLO: (int, dict),
    REQUESTS: (int, int, tuple),
    POKE: (int, int),
    CONFIRM: (int,),
    CANCEL: (int,),
    ANSWER: (int, (str, _NONE)),
    RETURN: (int, bytes),
    WATCH: (int,),
    OPEN: (int, bytes),
    OPEN_LOG: (int, bytes),
    STATUS: (int,),
    PING: (int,),
    STOP: (int, bool),
}
_HELLO = {
    "client": bytes,
    "process": bytes,
    "pid": int,
    "program": str,
    "sqlite": int,
    "floor": int,
    "rowid": int,
}
_OPTIONS = {
    "key": str,
    "digest": bytes,
    "layout": tuple,
    "result": bytes,
    "depth": int,
    "restore": bytes,
    "alone": bool,
    "blob": tuple,
    "checkpoint": str,
    "counters": tuple,
    "functions": bytes,
    "keep": bool,
    "patience": float,
    "pragmas": tuple,
    "ticket": float,
    "borrow": str,
    "follows": int,
    "joint": bool,
    "reading": bool,
    "repair": bool,
    "reserve": bool,
}
_VALUES = frozenset((int, float, str, bytes, _NONE))


def spelling(op: int, options: dict[str, Any] | None) -> tuple[int, dict[str, Any] | None]:
    """The op and options on the wire, for an operation that has no number there."""
    if op == CLOSE:
        options = {**(options or {}), "checkpoint": "close"}
    return BEGIN if op == BORROW else WRITE, options


def operation(op: int, options: dict[str, Any]) -> int:
    """The reverse of `spelling`."""
    if op == BEGIN and "borrow" in options:
        return BORROW
    if op == WRITE and options.get("restore"):
        return RESTORE
    if op == WRITE and options.get("checkpoint"):
        return CLOSE if options["checkpoint"] == "close" else CHECKPOINT
    return op


def decode(frame: Frame) -> Message:
    """A client's message. In REQUESTS, each request is its `Fields`."""
    message = _unpack_bounded(frame)
    if type(message) is not tuple or not message or type(message[0]) is not int:
        raise Malformed("a message is an array that starts with its type")
    kind = message[0]
    if kind == REQUESTS and _has_requests(message):
        return message
    fields = _FIELDS.get(kind)
    if fields is None:
        raise Malformed(f"there is no message type {kind}")
    if kind in (HELLO, WATCH, OPEN, OPEN_LOG) and message[1:2] != (PROTOCOL,):
        raise Malformed(
            f"this broker speaks protocol {PROTOCOL} and the client another;"
            " upgrade the older of the two, then run `onewriter stop` on the directory"
        )
    if (
        kind == REQUESTS
        or len(message) <= len(fields)
        or not all(map(isinstance, message[1:], fields))
    ):
        raise Malformed(f"the fields of message type {kind} are wrong")
    if kind == HELLO:
        _check_hello(message[2])
    return message[: len(fields) + 1]


def decode_steps(body: bytes) -> tuple[Step, ...]:
    """The body of a WRITE or STATEMENTS request."""
    steps = _unpack_bounded(body)
    if type(steps) is not tuple:
        raise Malformed("a body is an array of steps")
    for step in steps:
        if type(step) is not tuple or len(step) != 3:
            raise Malformed("a step is a statement, its rows of parameters and a count to expect")
        sql, rows, expect = step
        if type(sql) is not str or type(rows) is not tuple or type(expect) not in (int, _NONE):
            raise Malformed("a step's fields have the wrong types")
        for row in rows:
            if type(row) is not tuple:
                raise Malformed("a row of parameters is an array")
            for value in row:
                if type(value) not in _VALUES:
                    raise Malformed("a parameter is nil, an integer, a float, text or bytes")
    return steps


def decode_values(packed: bytes) -> tuple[tuple[Any, ...], ...]:
    """An array of arrays of SQL values and booleans: a list of functions, or what one returned."""
    rows = _unpack_bounded(packed)
    if type(rows) is not tuple or not all(
        type(row) is tuple and set(map(type, row)) <= {bool, *_VALUES} for row in rows
    ):
        raise Malformed("an array of arrays of values was expected")
    return rows


def _has_requests(message: Message) -> bool:
    if len(message) < 4 or type(message[3]) is not tuple:
        return False
    for request in message[3]:
        if type(request) is not tuple or len(request) != 9:
            raise Malformed("a request's fields are wrong")
        number, op, flags, deadline, thread, transaction, doubt, options, body = request
        if not (
            type(number) is type(op) is type(flags) is type(thread) is type(transaction) is int
            and number > 0
            and WRITE <= op <= ROLLBACK
            and type(deadline) is float
            and -1e12 < deadline < 1e12
            and (doubt is None or type(doubt) is bytes)
            and (options is None or type(options) is dict)
            and type(body) is bytes
        ):
            raise Malformed("a request's fields are wrong")
        if options is not None:
            _check_options(options)
    return type(message[1]) is type(message[2]) is int


def _check_options(options: Options) -> None:
    for name, value in options.items():
        # An option changes what a request means, so an unknown one can't be skipped.
        if type(value) is not _OPTIONS.get(name):
            raise Malformed("a request has an unknown option, or one of the wrong type")
    if ("key" in options) != ("digest" in options) or len(options.get("key", "")) > MAX_KEY:
        raise Malformed(f"a key comes with a digest, and has at most {MAX_KEY} characters")
    if "layout" in options and {*map(type, options["layout"])} - {str}:
        raise Malformed("a layout is an array of PRAGMA statements")


def _check_hello(details: dict[str, Any]) -> None:
    for name, kind in _HELLO.items():
        value = details.get(name)
        if type(value) is not kind or (isinstance(value, str | bytes) and len(value) > 256):
            raise Malformed(f"HELLO lacks a valid {name}")
    if not -(2**63) <= details["rowid"] < 2**63:
        raise Malformed("HELLO lacks a valid rowid")
    zone, limits = details.get("zone", b""), details.get("limits", ())
    if not (
        type(zone) is bytes
        and b"\0" not in zone
        and type(details.get("umask", 0)) is int
        and type(limits) is tuple
        and {*map(type, limits)} <= {int}
    ):
        raise Malformed("HELLO has an invalid zone, umask or limits")


def _unpack_bounded(data: Frame) -> Any:
    """Unpack with a bound on the objects made: a byte of input can become 70 in memory."""
    try:
        if len(data) <= _SMALL:
            return msgpack.unpackb(data, use_list=False, max_map_len=_MAX_MAP, max_ext_len=0)
        left = MAX_ELEMENTS

        def count(container: Any) -> Any:
            nonlocal left
            left -= len(container) + 4
            if left < 0:
                raise Malformed(f"a message has at most {MAX_ELEMENTS} elements")
            return container

        return msgpack.unpackb(
            data,
            use_list=False,
            max_array_len=MAX_ARRAY,
            max_map_len=_MAX_MAP,
            max_ext_len=0,
            list_hook=count,
            object_hook=count,
        )
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        # The exception's text can quote the input, which may hold parameter values.
        raise Malformed(f"not msgpack within the limits ({type(error).__name__})") from None
