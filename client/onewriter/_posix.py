"""What depends on the operating system: file locks, users and processes, on Linux and macOS."""

import fcntl
import os
from contextlib import suppress


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Take the lock that makes its holder a directory's owner.

    `flock` belongs to the open file, not the process: a client can take it and hand it to the
    broker that it starts, and closing another descriptor of the file doesn't drop it.
    """
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def is_locked(descriptor: int) -> bool:
    if not try_lock(descriptor, shared=True):
        return True
    unlock(descriptor)
    return False


def is_byte_locked(descriptor: int, offset: int) -> bool:
    """Whether another process has a lock of SQLite's kind on that byte."""
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
    except (BlockingIOError, PermissionError):
        return True
    fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)
    return False


def open_plain(path: str, flags: int) -> int:
    """Open without following a link or hanging on a pipe that someone left under that name."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)


def has_open(file: os.stat_result) -> bool:
    """Whether this process has a descriptor of the file."""
    for descriptor in os.listdir("/dev/fd"):
        with suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), file):
                return True
    return False


def trusted_users() -> set[int]:
    return {0, os.geteuid()}


def host_name() -> str:
    return os.uname().nodename


def is_running(pid: int) -> bool:
    """False once the process has exited, even if its parent hasn't collected it yet."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
        # A main thread that has ended shows as a zombie while other threads go on.
        return fields[0] not in (b"Z", b"X") or int(fields[17]) > 1
    except (OSError, IndexError):
        pass
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
