"""File objects that append through the broker, and are plain ones in every other way.

The program has the file open as usual, so its errors, mode, descriptor and locks are its own. Only
the bytes take another way:

- What `flush`, `close` or an unbuffered write would put in the file is sent at once, as it is.
- When the buffer fills, its whole lines are sent, and an unfinished line waits for its end.
- What the broker certainly hasn't written is written directly, in one call, as it would be plainly.
"""

import _io
import atexit
import codecs
import errno
import io
import os
import sqlite3
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from onewriter import _system
from onewriter._api.appending import append_verbatim
from onewriter._protocol.errors import OutcomeUnknown, Unavailable
from onewriter._system import mutexes
from onewriter.adoption._signals import hold_back_handlers
from onewriter.sqlite3._local import signals

_LONGEST_LINE = 64 << 20  # a longer one goes out in parts
_RETRY_AFTER = 10.0  # seconds, after no broker could be had
_NEED_A_FLUSH = {"read", "read1", "readinto", "readinto1", "readline", "peek", "seek", "truncate"}

_unavailable_until: dict[str, float] = {}
_buffers: "weakref.WeakSet[_Buffered]" = weakref.WeakSet()
_texts: "weakref.WeakSet[io.TextIOWrapper]" = weakref.WeakSet()


def open_to_append(
    path: str,
    /,
    file: Any,
    mode: str,
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    """As `open`, for a mode with "a" in it. `path` is the file's real path."""
    hold_back_handlers()
    if "b" in mode and (buffering, encoding, errors, newline) == (0, None, None, None):
        raw = _Unbuffered(file if isinstance(file, int) else os.fspath(file), mode, closefd, opener)
        raw._path = path
        return raw
    plain: Any = _io.open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    kind = _Random if "+" in mode else _Writer
    size = buffering if buffering > 1 else io.DEFAULT_BUFFER_SIZE
    if "b" in mode:
        return kind(plain.detach(), size, path, b"\n")
    encoding, errors, by_line = plain.encoding, plain.errors, plain.line_buffering
    buffer = kind(plain.detach().detach(), size, path, _line_end(encoding, newline))
    text: Any = io.TextIOWrapper(buffer, encoding, errors, newline, by_line)
    text.mode = mode
    _texts.add(text)
    return text


def _line_end(encoding: Any, newline: str | None) -> bytes:
    encoder = codecs.getincrementalencoder(encoding)()
    encoder.encode("")  # the BOM
    return encoder.encode("\r" if newline == "\r" else "\n")


def _through_broker(path: str, descriptor: int, data: bytes | bytearray) -> int | None:
    """The offset at which the bytes end, or None if they are left to the caller to write."""
    try:
        opened = os.fstat(descriptor)
        if not os.path.samestat(opened, os.stat(path)):
            return None  # renamed or deleted, and the bytes belong to the file that is open
    except OSError:
        return None
    if time.monotonic() < _unavailable_until.get(path, 0.0):
        return None
    try:
        return append_verbatim(path, _system.file_id(descriptor, opened), data)
    except OutcomeUnknown as error:
        raise OSError(errno.EIO, str(error), path) from None
    except Unavailable as error:
        if path not in _unavailable_until and sys.stderr:
            _unavailable_until[path] = 0.0
            with suppress(OSError, ValueError, RuntimeError):
                print(f"onewriter: appending to {path!r} directly: {str(error)!r}", file=sys.stderr)
        _unavailable_until[path] = time.monotonic() + _RETRY_AFTER
    except sqlite3.Error:
        pass  # if the cause is a full disk, say, the direct write raises the usual error
    return None


@signals.interruptible
def _run_handlers() -> None:
    signals.deliver()


class _Unbuffered(io.FileIO):
    _path = ""
    _exiting = staticmethod(sys.is_finalizing)  # by then, this module's globals may be gone

    @signals.uninterrupted
    def write(self, data: Any, /) -> int:
        if self._exiting() or self.closed or not isinstance(data, bytes | bytearray | memoryview):
            return super().write(data)
        try:
            data = bytes(data)
            if not data or (end := _through_broker(self._path, self.fileno(), data)) is None:
                return super().write(data)
            self.seek(end)
            return len(data)
        finally:
            if signals.held:
                _run_handlers()


class _Buffered:
    """Comes before a standard buffered class, whose own buffer then serves only direct writes."""

    _exiting = staticmethod(sys.is_finalizing)
    _standard: Any
    closed: Any

    def __init__(self, raw: io.FileIO, size: int, path: str, line_end: bytes) -> None:
        self._size, self._path, self._line_end = size, path, line_end
        self._pending = bytearray()
        self._searched = 0  # so much of what is pending has no line's end in it
        self._newline_first: bool | None = None  # the program writes the newline before each record
        self._sending = mutexes.RLock()
        self._standard.__init__(self, raw, size)
        _buffers.add(self)

    @signals.uninterrupted
    def write(self, data: Any, /) -> int:
        if self.closed or not isinstance(data, bytes):
            self._standard.write(self, b"" if _is_buffer(data) else data)  # for its errors
            data = bytes(data)
        self._pending += data
        if self._exiting():
            return len(data)
        try:
            if self._newline_first is None and data:
                self._newline_first = data.startswith(self._line_end)
            if len(self._pending) >= self._size:
                with self._sending:
                    self._send(self._whole_lines())
            return len(data)
        finally:
            if signals.held:
                _run_handlers()

    @signals.uninterrupted
    def flush(self) -> None:
        try:
            with self._sending:
                self._send(len(self._pending))
        finally:
            if not self._exiting() and signals.held:
                _run_handlers()

    def tell(self) -> int:
        return int(self._standard.tell(self)) + len(self._pending)

    def _whole_lines(self) -> int:
        """How many of the pending bytes can go without parting a record from its newline."""
        pending, end, size = self._pending, self._line_end, len(self._pending)
        last = pending.rfind(end, max(self._searched - len(end), 0), size)
        self._searched = size
        if last < 0:
            return size if size >= _LONGEST_LINE else 0
        return last if self._newline_first and last + len(end) < size else last + len(end)

    def _send(self, count: int) -> None:
        standard = self._standard
        standard.flush(self)  # what a direct write has failed to write comes first
        if not count:
            return
        data = self._pending[:count]
        del self._pending[:count]
        self._searched = 0
        end = None if self._exiting() else _through_broker(self._path, standard.fileno(self), data)
        if end is None:
            standard.write(self, data)
            standard.flush(self)
        else:
            standard.seek(self, end)


class _Writer(_Buffered, io.BufferedWriter):
    _standard = io.BufferedWriter


class _Random(_Buffered, io.BufferedRandom):
    _standard = io.BufferedRandom


def _is_buffer(data: Any) -> bool:
    try:
        return memoryview(data).c_contiguous
    except TypeError:
        return False


def _after_a_flush(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: _Buffered, /, *arguments: Any) -> Any:
        if self._pending:
            self.flush()
        return method(self, *arguments)

    return call


def _flush_all() -> None:
    """Files that are never closed go through the broker too, while Python still works."""
    files: list[Any] = [*_texts, *_buffers]
    for file in files:
        with suppress(OSError, ValueError):
            file.flush()


def _after_fork() -> None:
    for buffer in _buffers:
        buffer._sending = mutexes.RLock()


for _kind in _Writer, _Random:
    for _name in _NEED_A_FLUSH & vars(_kind._standard).keys():
        setattr(_kind, _name, _after_a_flush(getattr(_kind, _name)))
for _class in _Unbuffered, _Writer, _Random:
    _class.__name__ = _class.__bases__[-1].__name__  # for messages and reprs
atexit.register(_flush_all)
_system.at_fork(after_in_child=_after_fork)
