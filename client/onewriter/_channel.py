"""One ZeroMQ connection to one socket of one broker.

A broker never uses an address twice, so a queued message can't reach its successor, and a channel
that was disconnected stays so.
"""

import itertools
import os
import time
from contextlib import suppress
from typing import Any

import zmq

from onewriter import _system, _transport, _wire
from onewriter._errors import rebuild

# Plain integers: pyzmq's enums cost more than the calls they are passed to.
_EVENTS, _POLLIN, _NOBLOCK = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)
_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_NEVER = 2**30
_MOMENT_MS = 25
_send: Any = zmq.backend.Socket.send

_serial = itertools.count()
_contexts: dict[int, "zmq.Context[zmq.Socket[bytes]]"] = {}


def _context() -> "zmq.Context[zmq.Socket[bytes]]":
    """This process's own: a context that came through fork hangs."""
    pid = os.getpid()
    if pid not in _contexts:
        _contexts.setdefault(pid, _transport.new_context(16384))
    return _contexts[pid]


class Channel:
    """Not thread-safe. `descriptors` are edge-triggered: wait only after `receive` gave None."""

    def __init__(self, path: str) -> None:
        context = _context()
        self._socket = context.socket(zmq.DEALER)
        self._monitor = context.socket(zmq.PAIR)
        self._socket.linger = self._monitor.linger = 0
        self._socket.sndhwm = self._socket.rcvhwm = 0  # the session's window is the bound
        self._socket.rcvtimeo = _MOMENT_MS
        self._socket.reconnect_ivl = _NEVER
        watch = f"inproc://onewriter-{next(_serial)}"
        self._socket.monitor(watch, _ENDED)
        self._monitor.connect(watch)
        self._connected = _transport.connect(self._socket, path)
        self.descriptors = self._socket.fileno(), self._monitor.fileno()

    def send(self, message: _wire.Message) -> None:
        with suppress(zmq.Again):  # it never connected, and `ended` says so
            _send(self._socket, _wire.pack(message), _NOBLOCK)

    def ask(self, message: _wire.Message) -> _wire.Message | None:
        """Send, and wait a moment for any message, without leaving ZeroMQ in between."""
        socket = self._socket
        _send(socket, _wire.pack(message), _NOBLOCK)
        try:
            reply: _wire.Message = _wire.unpack(socket.recv())
        except zmq.Again:
            return None
        return reply

    def receive(self) -> _wire.Message | None:
        events: Any = self._socket.get(_EVENTS)
        return _wire.unpack(self._socket.recv()) if events & _POLLIN else None

    def ended(self) -> bool:
        """Whether the broker is gone. What it sent before that can still be received."""
        events: Any = self._monitor.get(_EVENTS)
        return bool(events & _POLLIN) or not self._connected

    def wait(self, seconds: float) -> None:
        """Sleep until something may have come. Call only after `receive` gave None."""
        _system.readable(self.descriptors, seconds)

    def close(self, linger_ms: int = 0) -> None:
        if not self._socket.closed:
            self._socket.monitor(None, 0)  # an event for a closed monitor would block ZeroMQ
        self._monitor.close()
        self._socket.close(linger_ms)


def exchange(path: str, message: _wire.Message, timeout: float) -> Any:
    """Ask a control socket one thing. None if the broker is gone, leaving or silent."""
    channel = Channel(path)
    try:
        channel.send(message)
        deadline = time.monotonic() + timeout
        while True:
            ended = channel.ended()
            if reply := channel.receive():
                if reply[0] == _wire.REFUSED:
                    raise rebuild(reply[1])
                return reply[1]
            left = deadline - time.monotonic()
            if ended or left <= 0:
                return None
            channel.wait(left)
    finally:
        channel.close()
