"""One connection's place in one broker's queue: its single writes, and its turn as the holder.

Drivers outlive connections, so that connecting costs no handshake.
"""

import gc
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onewriter import _system
from onewriter._protocol import surroundings, wire
from onewriter._protocol.errors import Busy, Unavailable, rebuild
from onewriter._protocol.request import Request
from onewriter._remote.driver import Driver

Options = dict[str, Any]
Evaluate = Callable[[bytes], bytes]

NOTHING = wire.pack(())

_LONGEST_REQUEST = 3600.0
_LEAST_PATIENCE = 1.0  # the broker's, with any one holder
_MAX_IDLE = 8

_holders: "weakref.WeakSet[Link]" = weakref.WeakSet()


class FileFacts:
    """What this process has learnt of one file and its broker."""

    def __init__(self) -> None:
        self.idle: list[Driver] = []
        self.mode = "needed"  # the broker's --borrow
        self.reason = ""  # why every write here borrows
        self.returned: dict[str, str] = {}  # statements that the broker sent back, and why
        self.reservations = 0  # for this many more deferred transactions, expect a write


facts_of = lru_cache(maxsize=16)(lambda path: FileFacts())
_system.at_fork(after_in_child=facts_of.cache_clear)


class Link:
    def __init__(self, path: str, patience: float) -> None:
        self.path = path
        self.patience = patience
        self.facts = facts_of(path)
        self.turn: Request | None = None  # the BEGIN that it holds the writer by, or last did
        self.running: Request | None = None
        self._driver: Driver | None = None
        self._interrupted = False

    @property
    def is_reserved(self) -> bool:
        return bool(self.turn and self.turn.options and "reserve" in self.turn.options)

    @property
    def lost_broker(self) -> bool:
        return bool(self.turn and self._driver and self._driver.link != self.turn.link)

    def write(
        self, op: int, flags: int, body: bytes, options: Options, evaluate: Evaluate = bytes
    ) -> Request:
        """A request that is a transaction of its own."""
        self.release()
        options["patience"] = self.patience
        try:
            if _holders:
                self._wait_for_own_thread(self.patience)
            self._connect()
            return self._send(Request(op, flags | wire.DROP_IN, 0, body, options), evaluate)
        finally:
            self.release()

    def take(self, flags: int, options: Options) -> Request:
        """Wait for the writer. A turn that it has already goes on into this one."""
        options.setdefault("patience", self.patience)
        before = self.turn
        try:
            if _holders:
                self._wait_for_own_thread(0.0 if "reserve" in options else options["patience"])
            if before and self._driver and self.facts.mode != "never":
                options["follows"], flags = before.number, flags | wire.LENDING
            else:
                self.release()
                self._connect()
            op = wire.BORROW if "borrow" in options else wire.BEGIN
            self.turn = request = Request(op, flags | wire.DROP_IN, options=options)
            if error := self._send(request, bytes).error:
                raise error
        except BaseException:
            if before and self._driver:
                self._driver.abandon(before.number)
            self.release()
            raise
        _holders.add(self)
        return request

    def step(
        self, op: int, flags: int, body: bytes, options: Options, evaluate: Evaluate
    ) -> Request:
        """A request of the open transaction."""
        request = Request(op, flags | wire.DROP_IN, 0, body, options or None)
        if self.turn is None:
            request.error = Unavailable(
                f"the transaction on {self.path} was interrupted; nothing of it was applied"
            )
            return request
        request.transaction = self.turn.number
        return self._send(request, evaluate)

    def ended(self) -> None:
        """The broker has ended the turn."""
        self.turn = None
        self.release()

    def release(self, *, reuse: bool = True) -> None:
        """Give the writer back, and undo what the broker has of the transaction. It never waits."""
        if driver := self._driver:
            if self.turn:
                driver.abandon(self.turn.number)
            self._driver = self.turn = None
            _holders.discard(self)
            if reuse and driver.usable and len(self.facts.idle) < _MAX_IDLE:
                self.facts.idle.append(driver)

    def interrupt(self) -> None:
        """From another thread."""
        if (request := self.running) and (driver := self._driver) and request.number:
            self._interrupted = True
            driver.notify((wire.CANCEL, request.number))

    def _connect(self) -> None:
        try:
            zone = surroundings.zone()
            while not (driver := self.facts.idle.pop()).usable or driver.zone != zone:
                pass  # it came through a fork, or the program has set TZ since
            self._driver = driver
        except IndexError:
            self._driver = Driver(self.path, _LONGEST_REQUEST, autostart=True)

    def _wait_for_own_thread(self, patience: float) -> None:
        """A thread can't finish on one connection while it waits on another."""
        for link in self._held_by_own_thread():
            if link.is_reserved and link.turn and link._driver:
                link._driver.abandon(link.turn.number)
                _holders.discard(link)
        if self._held_by_own_thread():
            gc.collect()  # a connection that was dropped lives on in a cycle of the module's own
        if patience < _LEAST_PATIENCE:
            give_up = time.monotonic() + patience
            while self._held_by_own_thread():
                if time.monotonic() >= give_up:
                    raise Busy(
                        "database is locked: another connection of this thread holds the writer;"
                        f" nothing was applied to {self.path}",
                        self.path,
                    )
                time.sleep(0.005)

    def _held_by_own_thread(self) -> list["Link"]:
        mine = self.path, threading.get_ident()
        others = (each for each in holders() if each is not self)
        return [each for each in others if each.turn and (each.path, each.turn.thread) == mine]

    def _send(self, request: Request, evaluate: Evaluate) -> Request:
        assert self._driver is not None
        self.running, self._interrupted = request, False
        self._driver.patience = self.patience
        try:
            if request.options and "functions" in request.options:
                self._driver.converse(request, evaluate)
            else:
                self._driver.complete(request)
        except BaseException:
            if self._driver:
                self._driver.abandon(request.number, request.transaction)
            raise
        finally:
            self.running = None
        if request.transaction == 0 and self._driver is not None:
            self.facts.mode = self._driver.borrow_mode
        if self._interrupted and isinstance(request.error, Unavailable | Busy):
            request.error = _interrupted()
        return request


def holders() -> list[Link]:
    while True:
        try:
            return list(_holders)
        except RuntimeError:  # another thread has just begun or ended one
            continue


def _interrupted() -> sqlite3.Error:
    return rebuild(("OperationalError", "interrupted", 9, "SQLITE_INTERRUPT"))
