"""Gives each client's statements its own time zone, for the 'localtime' and 'utc' modifiers.

SQLite asks the C library, which has one zone for the whole process. While every client has the
broker's own, nothing is done. From the first that hasn't, statements that call a date function take
turns across all files, and the zone is set for each turn.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable

from onewriter._protocol import surroundings

_OWN = surroundings.zone()
_LOOK_EVERY = 0.02

common: bytes | bool = _OWN
"""The zone of every client so far, or False."""

_turn = threading.Lock()
_all: list["weakref.ref[Zone]"] = []


class Zone:
    """One connection's part in this. Set `unexamined` before looking at `common`."""

    def __init__(self) -> None:
        self.unexamined = False  # it runs a statement that may rely on the broker's own zone
        self.held: bytes | None = None
        _all.append(weakref.ref(self, _all.remove))

    def enter(
        self, zone: bytes | None, uses_dates: Callable[[], bool], interrupted: Callable[[], bool]
    ) -> bool:
        """Before a statement whose client's zone isn't `common`. False if it was interrupted."""
        global common
        if common and zone is None:
            return True
        common = self.unexamined = False
        if self.held is not None or not uses_dates():
            return True
        while not _turn.acquire(timeout=_LOOK_EVERY):
            if interrupted():
                return False
        self.held = _OWN
        if zone is not None and zone != _OWN:
            while any((other := each()) and other.unexamined for each in list(_all)):
                if interrupted():
                    return False
                time.sleep(_LOOK_EVERY / 20)
            self.held = zone
            _set(zone)
        return True

    def leave(self) -> None:
        """After the request, if a zone is `held`."""
        if self.held != _OWN:
            _set(_OWN)
        self.held = None
        _turn.release()


def _set(zone: bytes) -> None:
    if sys.platform != "win32":
        os.environb[b"TZ"] = zone
        time.tzset()
