"""Tells whether a pooler gives one server session to several clients in turn.

Our settings, prepared statement and locks belong to the session. Behind such a pooler they would
reach other applications, and be missing for us. Nothing here leaves any state on a session.
"""

import sqlite3
from collections.abc import Callable
from time import monotonic
from typing import Any

import psycopg

from onewriter import _system

Connection = psycopg.Connection[Any]

PROCESS = "SELECT pg_backend_pid()"
_ROUNDS = 10  # a busy pooler may look like one in session mode for a round or two
_TIMEOUT = 0.5


def is_shared(ours: Callable[[], int], process: int, other: Connection) -> bool:
    """`ours` asks again for our server process, and `other` is a second client of the pooler.

    In session mode we keep our process and the other never gets it, even if it has to wait.
    """
    waits = False
    for _ in range(_ROUNDS):
        theirs = None if waits else _process_of(other)
        waits = theirs is None
        if theirs == process or ours() != process:
            return True
    return False


def refusal(server: str) -> sqlite3.NotSupportedError:
    return sqlite3.NotSupportedError(
        f"{server} is a pooler in transaction or statement mode, where onewriter's settings and"
        " locks would reach other applications; connect to PostgreSQL itself, or to a pool in"
        " session mode"
    )


def _process_of(other: Connection) -> int | None:
    """None if the pooler has no session to spare. A waiting query can't be cancelled there."""
    link, give_up = other.pgconn, monotonic() + _TIMEOUT
    process = None
    try:
        link.send_query(PROCESS.encode())
        while (left := give_up - monotonic()) > 0:
            if link.is_busy():
                _system.readable((link.socket,), left)
                link.consume_input()
            elif (result := link.get_result()) is None:
                return process
            elif result.ntuples:
                process = int(result.get_value(0, 0) or 0)
    except psycopg.Error:
        pass
    return None
