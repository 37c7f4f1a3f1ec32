"""Inode numbers: in 64 bits, and asked for without the file's times.

From Linux 6.13 on, a file whose times were read gets a new time at its next write. For the WAL,
whose inode is compared around each commit, that makes the sync half as long again.
"""

import hashlib
import os
import sys
from typing import Any

from onewriter._system.os_errors import raise_if_from_handler

_FROM_HERE, _NO_FOLLOW, _INODE = -100, 0x100, 0x100  # AT_FDCWD, AT_SYMLINK_NOFOLLOW, STATX_INO

# Now, and not at first use: a child that is forked during an import would hang in the same import.
_statx: Any = None
if sys.platform == "linux":
    try:
        import ctypes

        _statx, _Answer = ctypes.CDLL(None).statx, ctypes.c_uint64 * 32  # a `struct statx`
    except Exception as error:  # the program's Python lacks it, or its audit hook forbids it
        raise_if_from_handler(error)


def in_64_bits(inode: int) -> int:
    """ReFS has 128. Either half alone is shared by many files, so a longer number is hashed."""
    if inode < 1 << 64:
        return inode
    return int.from_bytes(hashlib.blake2b(inode.to_bytes(16, "big"), digest_size=8).digest(), "big")


def inode_at(path: bytes) -> int:
    """0 if nothing is there. A symbolic link is not followed."""
    if _statx and _statx(_FROM_HERE, path, _NO_FOLLOW, _INODE, answer := _Answer()) == 0:
        inode: int = answer[4]
        return inode
    try:
        return os.lstat(path).st_ino
    except (FileNotFoundError, NotADirectoryError):
        return 0
