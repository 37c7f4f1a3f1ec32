"""Waiting without sleeping. Waking an idle core takes longer than most statements do.

On a busy machine a spinner keeps its peer from running, or loses a whole time slice. So it keeps an
account of the time that it has saved and lost, and pauses, for longer and longer, while that is
negative.

It doesn't yield its core. Linux schedules each session as a group, and a broker has a session of
its own, so a yield would not let the peer run.
"""

import os
from collections.abc import Callable
from time import perf_counter

Events = list[tuple[int, int]]

LONGEST_SPIN = 0.00025
"""An answered spin counts as saving this much, so a spinner goes on while most are answered."""

LONGEST_FOR_A_COMMIT = 3 * LONGEST_SPIN
"""For a client that the broker has to itself, on a disk that syncs in well under this."""

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_FIRST_SAVED, _MOST_SAVED = 0.002, 0.008
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 5.0


class Spinner:
    def __init__(
        self, clock: Callable[[], float] = perf_counter, cores: int = _CORES, *, skips: int = 0
    ) -> None:
        """After a spin in vain, it sleeps through the next `skips` waits."""
        self._skips, self._to_skip = skips, 0
        self._clock = clock
        self._saved = _FIRST_SAVED
        self._pause = _SHORTEST_PAUSE
        self._resume_at = 0.0 if cores > 1 else float("inf")

    def spin(self, poll: Callable[[int], Events], longest: float = LONGEST_SPIN) -> Events:
        """What `poll` has found, or nothing if the caller should sleep."""
        if self._to_skip:
            self._to_skip -= 1
            return []
        clock = self._clock
        began = now = clock()
        if now < self._resume_at:
            return []
        give_up = now + longest
        while not (events := poll(0)) and (now := clock()) < give_up:
            pass
        if not events:
            self._lose(now - began, now)
        elif self._saved < _MOST_SAVED:
            self._saved += LONGEST_SPIN
        else:
            self._pause = _SHORTEST_PAUSE
        return events

    def _lose(self, seconds: float, now: float) -> None:
        self._saved -= seconds
        self._to_skip = self._skips
        if self._saved < 0:
            self._saved, self._resume_at = _FIRST_SAVED, now + self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
