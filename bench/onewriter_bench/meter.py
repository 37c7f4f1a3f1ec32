"""The timed loops that run inside a client. Every contender is timed by the same ones.

A loop starts nothing new after its window ends, but always sees through what it has started, so a
wait that outlasts the window is recorded in full. It makes at least one attempt.
"""

import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

# The row that an acknowledged write must have left behind.
Ack = tuple[object, ...]

# One clock for all processes, on every platform, since Python 3.10.
clock = time.perf_counter


class Pending(Protocol):
    def result(self) -> object: ...


@dataclass
class Tally:
    """What one client did in one window. Times are in seconds."""

    acks: list[Ack] = field(default_factory=list)
    write_waits: "array[float]" = field(default_factory=lambda: array("d"))
    read_waits: "array[float]" = field(default_factory=lambda: array("d"))
    error_waits: "array[float]" = field(default_factory=lambda: array("d"))
    first_error: str | None = None
    writer: bool = True
    # From the window's start to the last answer.
    elapsed: float = 0.0
    acks_in_window: int = 0

    def note_error(self, error: Exception, wait: float) -> None:
        self.error_waits.append(wait)
        if self.first_error is None:
            self.first_error = f"{type(error).__name__}: {error}"


class Meter:
    """Times one client. Each write gets a sequence number that the client never uses again."""

    def __init__(self, errors: tuple[type[Exception], ...]) -> None:
        self._errors = errors
        self._sequence = count()
        self._start = self._entry = self._end = 0.0
        self.tally = Tally()

    def open_window(self, start: float, seconds: float, offset: float = 0.0) -> None:
        """Begin a new tally, and sleep until this client's entry, `offset` into the window."""
        self._start, self._entry, self._end = start, start + offset, start + seconds
        self.tally = Tally()
        time.sleep(max(0.0, self._entry - clock()))

    def repeat(self, write: Callable[[int], Ack]) -> None:
        """One write at a time, back to back."""
        tally, end = self.tally, self._end
        note_ack, note_wait = tally.acks.append, tally.write_waits.append
        # Each wait begins where the last one ended, so that no time goes unrecorded.
        began = self._entry
        for sequence in self._sequence:
            try:
                ack = write(sequence)
            except self._errors as error:
                now = clock()
                tally.note_error(error, now - began)
            else:
                now = clock()
                note_ack(ack)
                note_wait(now - began)
                tally.acks_in_window += now < end
            began = now
            if now >= end:
                break
        tally.elapsed = began - self._start

    def pipeline(self, submit: Callable[[int], tuple[Pending, Ack]], depth: int) -> None:
        """Up to `depth` writes in flight. A wait runs from submitting to reading the result."""
        tally, end = self.tally, self._end
        flying: deque[tuple[tuple[Pending, Ack], float]] = deque()

        def land() -> None:
            (pending, ack), began = flying.popleft()
            try:
                pending.result()
            except self._errors as error:
                tally.note_error(error, clock() - began)
            else:
                now = clock()
                tally.acks.append(ack)
                tally.write_waits.append(now - began)
                tally.acks_in_window += now < end

        began = self._entry
        for sequence in self._sequence:
            try:
                flying.append((submit(sequence), began))
            except self._errors as error:
                tally.note_error(error, clock() - began)
            if len(flying) >= depth:
                land()
            began = clock()
            if began >= end:
                break
        while flying:
            land()
        tally.elapsed = clock() - self._start

    def poll(self, read: Callable[[], object], interval: float) -> None:
        """One read, then a pause, as a dashboard does. The client counts as no writer."""
        tally = self.tally
        tally.writer = False
        while True:
            began = clock()
            try:
                read()
            except self._errors as error:
                tally.note_error(error, clock() - began)
            else:
                tally.read_waits.append(clock() - began)
            if clock() + interval >= self._end:
                break
            time.sleep(interval)
        tally.elapsed = clock() - self._start
