"""The wire format, shared by both ends. docs/internals/protocol.md describes it in full.

A message is one ZeroMQ frame holding one msgpack array, whose first element is its type.
Nothing here does I/O.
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
MAX_KEY = 1024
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


def spelling(op: int, options: dict[str, Any] | None) -> tuple[int, dict[str, Any] | None]:
    """The op and options on the wire, for an operation that has no number there."""
    if op == CLOSE:
        options = {**(options or {}), "checkpoint": "close"}
    return BEGIN if op == BORROW else WRITE, options
