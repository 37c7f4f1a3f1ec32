"""Waits in line for a file's `flock`, for a bounded time.

Trying now and then would starve behind programs that block on the lock, and a blocking call has no
time-out. So a thread makes that call, and lets go at once if nobody wants the lock any more.
"""

import threading

from onewriter import _system
from onewriter_broker.jsonl.target import Target


class LockWaiter:
    """Takes over `target`, and gives it back locked from `claim`, or else closes it."""

    def __init__(self, target: Target) -> None:
        self.ended = False
        self._target: Target | None = target
        self._wanted = True
        self._changed = threading.Condition()
        threading.Thread(target=self._wait_for_lock, name="onewriter-flock", daemon=True).start()

    def claim(self, seconds: float) -> Target | None:
        with self._changed:
            self._wanted = True
            self._changed.wait_for(lambda: self.ended, seconds)
            self._wanted = False
            return self._target if self.ended else None

    def _wait_for_lock(self) -> None:
        assert self._target is not None
        locked = False
        try:
            _system.lock(self._target.descriptor)
            locked = True
        finally:
            with self._changed:
                if not (locked and self._wanted):
                    self._target.close()
                    self._target = None
                self.ended = True
                self._changed.notify()
