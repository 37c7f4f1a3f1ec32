"""This process's connections to one file, taken together.

Once the last connection anywhere has closed, programs copy, rename or delete the main file alone. A
process with connections keeps a shared `flock` on the WAL, which SQLite doesn't lock, so the last
to leave can tell. It has the broker checkpoint and close the file.

A writable connection that believes it is the last would itself checkpoint, and delete the WAL by
name, whoever's WAL that is by now. So a read-only one, the observer, always closes after it.
"""

import atexit
import os
import sqlite3
import sys
import weakref
from _sqlite3 import Connection
from contextlib import closing, suppress
from functools import cache, lru_cache
from io import FileIO
from time import perf_counter, sleep

from onewriter import _system
from onewriter._protocol import lockfile, wire
from onewriter._protocol.request import Request
from onewriter._remote import discovery, stray_wal
from onewriter._remote.driver import Driver
from onewriter._system import mutexes
from onewriter._system.first_read import read_first
from onewriter._system.inodes import inode_at
from onewriter._system.os_errors import ignoring_os_errors
from onewriter._system.uris import file_uri
from onewriter.sqlite3._local.snapshot import Snapshot
from onewriter.sqlite3._writing.link import Link, holders

_READERS_PATIENCE = 0.2  # a process that has only read waits no longer for that checkpoint
_PATIENCE = 1.0
_CLOSE_ON_EXEC = 1

_lock = mutexes.RLock()  # a finalizer may run inside it
_open: dict[tuple[str, int], "OpenFile"] = {}
_lingering: list[Connection | FileIO] = []  # for connections that were dropped, and not closed


class OpenFile:
    def __init__(self, path: str, inode: int) -> None:
        self.wrote = False
        self.shm = 0  # the inode of the WAL index that SQLite has mapped for this process
        self.look_at = 0.0
        self.snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self._path = path
        self._inode = inode
        self._stale = False
        self._connections = 0
        self._wal = -1
        self._wal_inode = 0
        self._marked = False
        self._observer: Connection | None = None
        self._cover = _cover(inode)

    @classmethod
    def enter(cls, path: str) -> "OpenFile":
        key = path, _inode(path)
        if key not in _open:
            stray_wal.have_it_checked(path, autostart=True)
            if "multiprocessing.util" in sys.modules:
                _watch_for_workers_exit(os.getpid())
        with _lock:
            close_lingering()
            if (file := _open.get(key)) is None:
                renamed = [each for (_, inode), each in _open.items() if inode == key[1] != 0]
                file = _open.setdefault(key, cls(*key))
                file.shm = renamed[0].shm if renamed else 0  # SQLite maps one for each inode
            file._connections += 1
        file.is_stale()
        return file

    def is_stale(self) -> bool:
        """Whether local reads would miss writes, since the file or its sidecars were replaced."""
        if self._stale or (now := perf_counter()) < self.look_at:
            return self._stale
        database, shm = _inode(self._path), _inode(self._path + "-shm")
        if shm and not self.shm and database == self._inode and self._map_index():
            self.shm = shm = _inode(self._path + "-shm")
        self._stale = bool(database) and (database != self._inode or self.shm not in (0, shm))
        if self.shm and (self._marked or self._mark()):
            self.look_at = now + wire.LOOK_EVERY
        return self._stale

    def is_in_place(self) -> bool:
        """Whether what this process has open is, just now, what is at the path."""
        self.look_at = 0.0
        if self.is_stale() or _inode(self._path) != self._inode:
            return False
        with ignoring_os_errors():
            return self._wal_inode in (0, inode_at(os.fsencode(self._path + "-wal")))
        return False

    def open_read_only(self) -> Connection:
        return Connection(_read_only_uri(self._path), uri=True, check_same_thread=False)

    def version(self) -> int:
        """It changes with every commit."""
        with _lock:
            observer = self._observer = self._observer or self.open_read_only()
        return int(read_first(observer, self._path, "PRAGMA data_version")[0][0])

    def before_closing(self) -> None:
        """See that the observer is there."""
        self.look_at = 0.0
        self.is_stale()

    def leave(self, *, closed: bool = False) -> None:
        """Unless the connection is `closed` already, the observer must outlast this call."""
        with _lock:
            self._connections -= 1
            if self._connections or _open.get((self._path, self._inode)) is not self:
                return
            del _open[self._path, self._inode]
            self._unmark()
            if self._observer:
                _lingering.append(self._observer)
                self._observer = None
            _lingering.extend(self._cover)
        if closed:
            close_lingering()
        if not self._was_last():
            return
        with suppress(sqlite3.Error):  # then someone is still writing, or the disk is failing
            if os.path.exists(self._path):
                self._have_it_closed()
            elif closed:
                self._await_checkpoint_elsewhere()

    def have_it_checkpointed(self) -> None:
        """Its connections stay as they are."""
        if self.wrote and self.is_in_place() and all(each.path != self._path for each in holders()):
            with suppress(sqlite3.Error):
                Link(self._path, _PATIENCE).write(
                    wire.CHECKPOINT, 0, b"", {"checkpoint": "passive"}
                )

    def _have_it_closed(self) -> None:
        if self.wrote or not lockfile.find(os.path.dirname(self._path)):
            Link(self._path, _PATIENCE).write(wire.CLOSE, 0, b"", {})
            return
        with closing(Driver(self._path, _READERS_PATIENCE, autostart=False)) as driver:
            driver.call(Request(wire.CLOSE, wire.DROP_IN))

    def _await_checkpoint_elsewhere(self) -> None:
        """The file was renamed, which its broker soon notices. To ask would make a new one here."""
        give_up = perf_counter() + _PATIENCE
        with ignoring_os_errors():  # the broker deletes the WAL once it has emptied it
            while os.path.getsize(self._path + "-wal") and perf_counter() < give_up:
                if not lockfile.find(os.path.dirname(self._path)):
                    return
                sleep(0.005)

    def _map_index(self) -> bool:
        """The index may be left from an earlier file. SQLite deletes the WAL that goes with it."""
        try:
            self.version()
            return os.path.exists(self._path + "-wal")
        except sqlite3.Error:
            return False

    def _mark(self) -> bool:
        with _lock, suppress(OSError):
            if self._wal < 0:
                self._wal = _system.open_plain(self._path + "-wal", os.O_RDONLY)
                self._wal_inode = os.fstat(self._wal).st_ino
            self._marked = _system.try_lock(self._wal, shared=True)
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
            return needed and _system.try_lock(wal)
        finally:
            os.close(wal)


def close_lingering() -> None:
    with _lock:
        while _lingering:
            _lingering.pop().close()


def _cover(inode: int) -> list[FileIO]:
    """It tells the broker that this process is no direct writer, though it has the file open."""
    if sys.platform == "linux":
        with suppress(AttributeError, ImportError, OSError, ValueError):
            return [_Mark(_anonymous_file(wire.DROP_IN_MARK.format(inode=inode)))]
    return []


def _anonymous_file(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    from ctypes import CDLL  # conda's and uv's Pythons are built for a C library that lacks it

    return int(CDLL(None).memfd_create(name.encode(), _CLOSE_ON_EXEC))


class _Mark(FileIO):
    def __del__(self) -> None:
        self.close()  # with no warning, as when the interpreter exits


@lru_cache(maxsize=64)
def _read_only_uri(path: str) -> str:
    return f"{file_uri(path)}?mode=ro&cache=private"


def _inode(path: str) -> int:
    try:
        status = os.stat(path)
        return status.st_ino or _system.file_id(path, status)  # Wine gives 0 for a mapped file
    except OSError:
        return 0


def _at_exit() -> None:
    for link in holders():
        link.release()
    for file in list(_open.values()):
        discovery.starter()  # a finalizer may still write, and can import nothing
        file.before_closing()
        file._connections = 1
        file.leave()


@cache
def _watch_for_workers_exit(pid: int) -> None:
    """A worker of `multiprocessing` may skip `atexit`, and its parent copy a file right after."""
    from multiprocessing import parent_process, util

    def checkpoint() -> None:
        for file in list(_open.values()) if parent_process() else ():
            file.have_it_checkpointed()

    util.Finalize(None, checkpoint, exitpriority=-100)


def _after_fork() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    while _open:
        _open.popitem()[1]._unmark()


atexit.register(_at_exit)
# The interpreter drops its fork hooks last, so this one keeps observers open as it exits.
_system.at_fork(after_in_child=_after_fork, before=_lingering.__len__)
