"""Links to brokers outlive connections, so that connecting costs no handshake."""

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from onewriter import _system

if TYPE_CHECKING:
    from onewriter._driver import Driver

LONGEST_REQUEST = 3600.0
_MAX_IDLE = 8


@lru_cache(maxsize=16)
def _idle(path: str) -> "list[Driver]":
    return []


_system.at_fork(after_in_child=_idle.cache_clear)


def borrow(path: str) -> "Driver":
    with suppress(IndexError):
        return _idle(path).pop()
    from onewriter._driver import Driver  # a process that only reads never loads it

    return Driver(path, LONGEST_REQUEST, autostart=True)


def give_back(path: str, driver: "Driver") -> None:
    if driver.usable and len(idle := _idle(path)) < _MAX_IDLE:
        idle.append(driver)
