"""Reaches the broker that owns a directory, for the commands that only talk to it."""

import os

from onewriter._system.spelling import real_path
from onewriter_broker.server import tree

STATUS_TIMEOUT = 10.0


def root_of(directory: str) -> str:
    """A database's path stands for its directory."""
    path = real_path(directory)
    return path if os.path.isdir(path) else os.path.dirname(path)


def status_of(directory: str) -> tree.Found | None:
    """The directory's owner and its status, or None if it has no owner."""
    return tree.ask(directory, STATUS_TIMEOUT)
