"""Runs the blocking client's session for an event loop.

Tasks add their calls, and all that one turn of the loop has added goes out in one message. A thread
does the waiting, which suits any loop: Windows's can't watch ZeroMQ's descriptors.
"""

import asyncio
import sqlite3
from contextlib import suppress
from time import monotonic

from onewriter._protocol.request import Request
from onewriter._remote.driver import LINGER, Driver, Until
from onewriter.aio._writer import LoopWriter

_Settled = list["asyncio.Future[None]"]


class LoopDriver(Driver, LoopWriter):
    def __init__(self, path: str, timeout: float, autostart: bool) -> None:
        self._futures: dict[Request, asyncio.Future[None]] = {}
        self._flushing = False
        self._room = asyncio.Lock()  # fair, so writes that wait for room keep their order
        super().__init__(path, timeout, autostart)

    async def start(self, request: Request) -> "asyncio.Future[None]":
        loop = asyncio.get_running_loop()
        if not request.transaction:  # the holder must be able to finish, whatever waits behind it
            async with self._room:
                while self._session.is_full():
                    await asyncio.sleep(0.002)
        future = loop.create_future()
        with self._thread.inside, self._mutex:
            if not self._flushing:
                self._catch_up()  # to notice a broker that has gone
            if self._closed or self._target:
                self._check_before(request)
            self._session.add(request, id(asyncio.current_task()), monotonic() + self._timeout)
            self._futures[request] = future
            if self._sender is None:
                self._start_sender()
        if not self._flushing:
            self._flushing = True
            loop.call_soon(self._flush)
        return future

    async def finish(self, request: Request) -> None:
        try:
            await (await self.start(request))
        except asyncio.CancelledError:
            with self._thread.inside, self._mutex:
                self._futures.pop(request, None)
            self.abandon(request.number, request.transaction)
            raise

    def close(self) -> sqlite3.Error | None:
        error = super().close()
        self._settle()
        return error

    def _flush(self) -> None:
        self._flushing = False
        with self._thread.inside, self._mutex:
            self._catch_up()
        self._settle()

    def _deliver(self) -> None:
        while True:
            self.complete(Until(lambda: self._at_rest() or self._has_results()))
            self._settle()
            if self._at_rest():
                self._linger()
            with self._thread.inside, self._mutex:
                if self._at_rest() and not self._has_results():
                    self._sender = None
                    return

    def _linger(self) -> None:
        """Wait a moment for the reply to a next write, which would otherwise need a new thread."""
        until = monotonic() + LINGER
        over = Until(lambda: self._has_results() or not self._channel or monotonic() >= until)
        self.complete(over, LINGER)

    def _has_results(self) -> bool:
        return any(request.done for request in self._futures)

    def _settle(self) -> None:
        with self._thread.inside, self._mutex:
            futures = [
                self._futures.pop(request) for request in list(self._futures) if request.done
            ]
        if futures:
            with suppress(RuntimeError):  # the loop has closed, and nobody waits
                futures[0].get_loop().call_soon_threadsafe(_resolve, futures)


def _resolve(futures: _Settled) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
