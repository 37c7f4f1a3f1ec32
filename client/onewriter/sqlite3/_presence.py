"""This process's connections to one file, taken together.

Once the last connection anywhere has closed, programs copy, rename or delete the main file alone. A
process with connections keeps a shared `flock` on the WAL, which SQLite doesn't lock, so the last
to leave can tell. It has the broker checkpoint and close the file.
"""

import atexit
import os
import sqlite3
import threading
from contextlib import suppress
from time import perf_counter

from onewriter import _system
from onewriter._reader import LOOK_EVERY
from onewriter.sqlite3 import _link
from onewriter.sqlite3._functions import Functions

_lock = threading.RLock()  # a finalizer may run inside it
_present: dict[tuple[str, int], "Presence"] = {}


class Presence:
    def __init__(self, path: str, inode: int) -> None:
        self.wrote = False
        self.shm = 0  # the inode of the WAL index that SQLite has mapped for this process
        self.look_at = 0.0
        self._path = path
        self._inode = inode
        self._stale = False
        self._connections = 0
        self._wal = -1
        self._marked = False

    @classmethod
    def enter(cls, path: str) -> "Presence":
        key = path, _inode(path)
        with _lock:
            presence = _present.get(key) or _present.setdefault(key, cls(*key))
            presence._connections += 1
        presence.is_stale()
        return presence

    def is_stale(self) -> bool:
        """Whether local reads would miss writes, since the file or its sidecars were replaced."""
        if self._stale or (now := perf_counter()) < self.look_at:
            return self._stale
        database, shm = _inode(self._path), _inode(self._path + "-shm")
        self.shm = self.shm or shm
        self._stale = bool(database) and (database, shm) != (self._inode, self.shm)
        if shm and self._mark():
            self.look_at = now + LOOK_EVERY
        return self._stale

    def leave(self) -> None:
        with _lock:
            self._connections -= 1
            if self._connections or _present.get((self._path, self._inode)) is not self:
                return
            del _present[self._path, self._inode]
            self._unmark()
        if self._was_last():
            with suppress(sqlite3.Error):  # then someone is still writing, or the disk is failing
                _link.Link(self._path, Functions(), 1.0).write(0, b"", {"checkpoint": "close"})

    def _mark(self) -> bool:
        with _lock, suppress(OSError):
            if self._wal < 0:
                self._wal = _system.open_plain(self._path + "-wal", os.O_RDONLY)
            self._marked = self._marked or _system.try_lock(self._wal, shared=True)
            return self._marked
        return False

    def _unmark(self) -> None:
        if self._wal >= 0:
            os.close(self._wal)
            self._wal = -1

    def _was_last(self) -> bool:
        try:
            wal = _system.open_plain(self._path + "-wal", os.O_RDONLY)
        except OSError:
            return False
        try:
            needed = self.wrote or os.fstat(wal).st_size > 0
            return needed and _system.try_lock(wal) and os.path.exists(self._path)
        finally:
            os.close(wal)


def _inode(path: str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def _at_exit() -> None:
    for link in _link.snapshot_of_holders():
        link.abandon()
    for presence in list(_present.values()):
        presence._connections = 1
        presence.leave()


def _after_fork() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    while _present:
        _present.popitem()[1]._unmark()


atexit.register(_at_exit)
_system.at_fork(after_in_child=_after_fork)
