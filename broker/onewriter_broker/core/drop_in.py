"""How an unmodified program's requests wait for their turns, where that differs from the library's.

- Patience counts only the wait behind one holder, as SQLite's busy time-out does.
- A silent holder stays until a waiter is about to fail, since its program expects no eviction.
- A reservation is a turn taken by a transaction that may never write. It gives way quickly, both as
  a holder and as a waiter. Two `joint` requests are the exception: their connections write several
  files, and take those turns in one order, so that giving way is what would let them deadlock.
- A transaction that died with an earlier broker is replayed by its client, and goes on only if it
  gets the same results. That needs the same data, so after a crash such transactions go first.
"""

import logging
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from onewriter._protocol import wire
from onewriter._protocol.request import IN_DOUBT, UNDONE
from onewriter_broker.core.request import Request, Transaction

LEAST_PATIENCE = 0.3
"""Nobody gives up on a holder that is younger than this."""

_LEAST_FOR_A_WRITE = 1.0
_RESERVED_DELAY = 0.2  # all the unused reservations before a waiter, together
_LAST_MOMENT = 0.5
_RESUMING = 0.5  # how long the queue waits, after a crash, for transactions to come back
_RETURNING = 5.0  # and how long any client may take to come back
_REMEMBERED_BORROWERS = 32

_log = logging.getLogger("onewriter")


class Turns:
    def __init__(self, path: str, queue: deque[Request]) -> None:
        self.resuming_until = 0.0
        self.loans = 0
        self._path = path
        self._queue = queue
        self._crashed_at = float("-inf")
        self._borrowers: Counter[tuple[int, str, str | None]] = Counter()

    def after_crash(self, now: float) -> None:
        self._crashed_at = now

    def has_just_crashed(self, now: float) -> bool:
        return now < self._crashed_at + _RETURNING

    def enqueue(self, request: Request, holder: Transaction | None) -> None:
        if holder and holder.client is request.client and _follows(request, holder):
            holder.first.cancelled = request.alone = True
            self._queue.appendleft(request)
            return
        if request.flags & wire.DROP_IN:
            self.resuming_until = self._crashed_at + _RESUMING
        if (ticket := _ticket(request)) is None:
            self._queue.append(request)
            return
        place = 0
        for other in self._queue:
            begun = other.state is UNDONE or other.held is not None or other.alone
            if not (begun or ((theirs := _ticket(other)) is not None and theirs <= ticket)):
                break
            place += 1
        self._queue.insert(place, request)

    def is_wanted(self, holder: Transaction, now: float) -> bool:
        """Whether to evict a holder that has been silent for too long."""
        own = holder.client.process, holder.first.thread
        others = (each for each in self._waiters() if (each.client.process, each.thread) != own)
        if holder.first.flags & wire.DROP_IN:
            return any(
                not each.options.reserve and _is_failing(each, holder, now) for each in others
            )
        return any(others)

    def must_give_way(self, reserved: Transaction, now: float) -> bool:
        return any(
            _is_failing(each, reserved, now)
            if _are_joint(each, reserved)
            else _delay(each, reserved, now) >= _RESERVED_DELAY
            for each in self._waiters()
        )

    def lapsed(self, reserved: Transaction, now: float) -> None:
        """A reservation has ended unused."""
        for each in self._queue:
            each.delayed = _delay(each, reserved, now)

    def lent(self, holder: Transaction) -> None:
        recent, client = self._borrowers, holder.client
        borrower = client.pid, client.program, holder.reason
        if borrower not in recent:
            _log.info("%s: %s borrows the writer: %s", self._path, client, holder.reason)
            if len(recent) >= _REMEMBERED_BORROWERS:
                del recent[next(iter(recent))]
        recent[borrower] = recent.pop(borrower, 0) + 1
        self.loans += 1

    def borrowers(self) -> list[dict[str, Any]]:
        """Safe to call from another thread."""
        return [
            {"pid": pid, "program": program, "reason": reason, "times": times}
            for (pid, program, reason), times in dict(self._borrowers).items()
        ]

    def _waiters(self) -> Iterator[Request]:
        return (each for each in self._queue if not each.cancelled)


def gives_up_at(request: Request, blocked_since: float, holder: Transaction | None) -> float:
    patience = request.options.patience
    if patience is None or request.state is IN_DOUBT:
        return request.deadline
    if request.options.reserve and not (holder and _are_joint(request, holder)):
        return blocked_since + LEAST_PATIENCE
    return min(
        request.deadline, max(blocked_since, request.arrived) + max(patience, _LEAST_FOR_A_WRITE)
    )


def is_same_outcome(request: Request, outcome: bytes) -> bool:
    """A drop-in's counts of changes don't count: FTS5's depend on when it last flushed."""
    if request.outcome == outcome or not request.flags & wire.DROP_IN:
        return request.outcome == outcome
    return _essence(request.outcome) == _essence(outcome)


def _essence(outcome: bytes) -> bytes:
    status, value = wire.unpack(outcome)
    return wire.pack([result[:4] for result in value] if status == wire.OK else value[:4])


def _follows(request: Request, holder: Transaction) -> bool:
    """Whether it takes over the holder's turn."""
    return request.options.follows == holder.first.number


def _ticket(request: Request) -> float | None:
    return request.options.ticket if request.op in wire.BEGINNING else None


def _delay(request: Request, reserved: Transaction, now: float) -> float:
    return request.delayed + now - max(reserved.since, request.arrived)


def _is_failing(request: Request, holder: Transaction, now: float) -> bool:
    return now >= gives_up_at(request, holder.since, holder) - _LAST_MOMENT


def _are_joint(request: Request, holder: Transaction) -> bool:
    return request.options.joint and holder.first.options.joint
