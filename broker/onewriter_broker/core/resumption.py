"""Lets the transactions that died with an earlier broker go first, in the order that they had.

A drop-in client replays such a transaction, and goes on only if it gets the same results. That
needs the same data, so after a crash the queue waits a moment for them to come back.
"""

from collections import deque

from onewriter import _wire
from onewriter_broker.core.jobs import Job

_MOMENT = 0.5


class Resumption:
    def __init__(self, queue: deque[Job]) -> None:
        self.wait_until = 0.0
        self._queue = queue
        self._possible_until = 0.0

    def after_crash(self, now: float) -> None:
        self._possible_until = now + _MOMENT

    def enqueue(self, job: Job) -> None:
        """Queue a drop-in client's request."""
        self.wait_until = self._possible_until
        if (ticket := _ticket(job)) is None:
            self._queue.append(job)
            return
        place = 0
        for other in self._queue:
            begun = other.ran or other.state is not None or other.alone
            if not (begun or ((theirs := _ticket(other)) is not None and theirs <= ticket)):
                break
            place += 1
        self._queue.insert(place, job)


def _ticket(job: Job) -> float | None:
    return job.option("ticket") if job.op == _wire.BEGIN else None
