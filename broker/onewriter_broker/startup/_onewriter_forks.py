"""Keeps a fork from falling into the time in which another thread loads onewriter.

The child would inherit that thread's import locks, and hang when it opened a covered file.
"""

import os
from _thread import get_ident
from time import monotonic, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PATIENCE = 5.0  # the other thread may be waiting for a lock that this one has

# Threads. These are no locks, since two threads that load may each need a module of the other's.
_loading: "set[int]" = set()
_forking: "set[int]" = set()


def between_forks(load: "Callable[[], Any]") -> "Any":
    """A fork that has waited goes first, since SQLite takes locks of its own in opening a file."""
    try:
        _loading.add(get_ident())
        return load()
    finally:
        _loading.discard(get_ident())
        _wait_for(_forking)


def _wait_for(threads: "set[int]") -> None:
    give_up = monotonic() + _PATIENCE
    while threads - {get_ident()} and monotonic() < give_up:
        sleep(0.001)


def _before_fork() -> None:
    _forking.add(get_ident())
    _wait_for(_loading)


def _in_child() -> None:
    _forking.clear()
    _loading.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _forking.discard(get_ident()),
        after_in_child=_in_child,
    )
