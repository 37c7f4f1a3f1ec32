"""What depends on the operating system: file locks, descriptors, users and processes."""

import sys

if sys.platform == "win32":
    from onewriter._system.windows import *  # noqa: F403
    from onewriter._system.windows import try_lock, unlock
else:
    from onewriter._system.posix import *  # noqa: F403
    from onewriter._system.posix import try_lock as try_lock
    from onewriter._system.posix import unlock as unlock

WINDOWS = sys.platform == "win32"


def is_locked(descriptor: int) -> bool:
    if not try_lock(descriptor, shared=True):
        return True
    unlock(descriptor)
    return False
