"""The ROUTER that JSON clients connect to. It never waits, and keeps replies until they can go."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import zmq

from onewriter._protocol import libzmq
from onewriter_broker.server.json_socket.path import SocketPath
from onewriter_broker.server.ports.interface import HIGH_WATER, LINGER

_MOST_AT_ONCE = 64
_MORE = int(zmq.SNDMORE) | libzmq.NOBLOCK

_log = logging.getLogger("onewriter")


class Received(NamedTuple):
    envelope: list[bytes]  # the peer, and its frames up to the first empty one
    frames: list[Any]
    size: int

    @property
    def peer(self) -> bytes:
        return self.envelope[0]

    def pid(self) -> int:
        """As the kernel gives it on Linux, and otherwise 0."""
        with suppress(zmq.ZMQError, ValueError):
            _, _, _, pid = self.frames[-1].get("Peer-Address").split(":")
            return int(pid)
        return 0


class Router:
    def __init__(self, context: libzmq.Context, path: str, new_name: Callable[[], str]) -> None:
        self.path = SocketPath(path)
        self.unsent: dict[bytes, deque[tuple[list[bytes], Callable[[], None]]]] = {}
        self._new_name = new_name
        self._logged_error = ""
        descriptor = self.path.listen()
        # With no MAXMSGSIZE: libzmq would hang up on a long message, and its sender learn nothing.
        self._socket = context.socket(zmq.ROUTER)
        self._socket.router_mandatory = True
        self._socket.sndhwm = self._socket.rcvhwm = HIGH_WATER
        self._socket.linger = int(1000 * LINGER)
        self._adopt(descriptor)
        self.descriptor = self._socket.fileno()

    def has_message(self) -> bool:
        """Sleep on `descriptor` only once this is false."""
        events: Any = self._socket.get(libzmq.EVENTS)
        return bool(events & libzmq.POLLIN)

    def receive(self) -> Iterator[Received]:
        for _ in range(_MOST_AT_ONCE):
            if not self.has_message():
                return
            frames: list[Any] = [self._socket.recv(copy=False)]
            while frames[-1].more:
                frames.append(self._socket.recv(copy=False))
            sizes = [len(frame) for frame in frames]
            start = sizes.index(0) + 1 if 0 in sizes[:-1] else 1
            envelope = [frame.bytes for frame in frames[:start]]
            yield Received(envelope, frames[start:], sum(sizes[1:]))

    def send(self, envelope: list[bytes], reply: bytes, done: Callable[[], None]) -> None:
        """`done` is called once the reply has gone, or its client has."""
        self.unsent.setdefault(envelope[0], deque()).append(([*envelope[1:], reply], done))

    def flush(self) -> None:
        for peer, replies in list(self.unsent.items()):
            while replies and self._try_send(peer, replies[0][0]):
                replies.popleft()[1]()
            if not replies:
                del self.unsent[peer]

    def repair(self) -> None:
        """Listen again, if the socket's file was deleted."""
        if not self.path.is_ours():
            try:
                self._adopt(self.path.listen())
                self._logged_error = ""
                _log.warning("%s was deleted; listening there again", self.path.path)
            except OSError as error:
                if self._logged_error != str(error):
                    _log.error("%s", error)
                self._logged_error = str(error)

    def close(self) -> None:
        self.flush()
        self.path.remove()
        self._socket.close()

    def _adopt(self, descriptor: int) -> None:
        self._socket.set(zmq.USE_FD, descriptor)
        self._socket.bind(f"ipc://{self._new_name()}")  # with USE_FD, this is only a name

    def _try_send(self, peer: bytes, frames: list[bytes]) -> bool:
        """False if the client has too much to read already."""
        try:
            libzmq.send(self._socket, peer, _MORE)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return True
        for frame in frames[:-1]:
            libzmq.send(self._socket, frame, _MORE)
        libzmq.send(self._socket, frames[-1], libzmq.NOBLOCK)
        return True
