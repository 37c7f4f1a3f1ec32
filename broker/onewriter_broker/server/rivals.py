"""Keeps a directory to one broker on a shared filesystem, where two can both get its lock.

A host and its virtual machine, for one, each keep locks of their own. What they do share is the
lock file's content, so that decides:

- Whoever takes the lock marks the content as void. A broker that lives writes it again in a second.
- So a new broker first waits for that, if the file names an earlier one. It then writes its own
  name, and goes on only if that is still there a moment later.
- A broker that finds another's name in its file was too slow to answer, and leaves.

Where neither broker sees a shared filesystem, the lock alone decides, and nobody waits.
"""

import os
import time
from collections.abc import Callable

from onewriter import _system
from onewriter._protocol import lockfile
from onewriter._protocol.errors import Unavailable

_ANSWER_WITHIN = 3.0
_SETTLED_AFTER = 0.2
_ADVICE = (
    "use its databases from one host or one container, or move them to a local disk or a named"
    " volume"
)


def require_none(
    directory: str, lock: int, ours: lockfile.Owner, meanwhile: Callable[[], None]
) -> None:
    """Call with a newly taken lock. `meanwhile` is called often, for as long as this waits."""
    path = os.path.join(directory, lockfile.NAME)
    if lockfile.read_locked(directory) is None and lockfile.is_at(lock, path):
        raise Unavailable(
            f"locks don't hold on the filesystem of {directory}, so two brokers could write there"
            " at once; move its databases to a local disk or a named volume"
        )
    content = lockfile.content_of(lock)
    if doubted := names_a_rival(content, ours):
        _system.write_at(lock, lockfile.VOID, 0)
        _require_unchanged(directory, lock, lockfile.voided(content), _ANSWER_WITHIN, meanwhile)
    if doubted or ours.shared:
        content = lockfile.voided(lockfile.encode(ours))
        lockfile.write(lock, content)
        _require_unchanged(directory, lock, content, _SETTLED_AFTER, meanwhile)


def names_a_rival(content: bytes, ours: lockfile.Owner) -> bool:
    """Whether it names another broker, which our lock may not keep out."""
    other = lockfile.named_in(content)
    return bool(other and (other.shared or ours.shared) and not is_this_process(other))


def is_this_process(owner: lockfile.Owner) -> bool:
    here = os.getpid(), _system.host_name(), lockfile.own_mounts()
    return (owner.pid, owner.host, owner.mounts) == here


def _require_unchanged(
    directory: str, lock: int, content: bytes, seconds: float, meanwhile: Callable[[], None]
) -> None:
    give_up = time.monotonic() + seconds
    while (found := lockfile.content_of(lock)) == content:
        if time.monotonic() >= give_up:
            return
        meanwhile()
        time.sleep(0.02)
    rival = lockfile.Held(directory, _system.user(), lockfile.named_in(found))
    raise Unavailable(
        f"{directory} is already owned by {rival}, which shares this filesystem but not its locks;"
        f" {_ADVICE}"
    )
