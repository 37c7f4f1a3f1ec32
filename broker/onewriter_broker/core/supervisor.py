"""Puts a bound on every wait: in the queue, behind a holder, and inside a long statement.

The scheduler has it `review` each round. A store calls it from the middle of a request, and it then
keeps the other clients served.
"""

import itertools
import logging
import sqlite3
from collections import deque
from collections.abc import Callable

from onewriter._protocol import wire
from onewriter._protocol.errors import Busy, LimitExceeded, Unavailable
from onewriter._protocol.request import IN_DOUBT, QUEUED, UNDONE
from onewriter_broker.core import drop_in
from onewriter_broker.core.group import Group
from onewriter_broker.core.holder import Holder
from onewriter_broker.core.request import Client, Request, Transaction
from onewriter_broker.core.sessions import Sessions
from onewriter_broker.core.statistics import Statistics
from onewriter_broker.core.store import FULL, NEVER, Delivery, Port

POLL_EVERY = 0.02
"""How often a long statement lets messages in."""

_PROBE_EVERY = 0.25  # a holder's death is noticed within this
_SLOW_MEMBER = 0.1  # a request that takes longer lets the members before it commit first
_SILENCE_WHEN_LEAVING = 5.0

_log = logging.getLogger("onewriter")


class Supervisor:
    def __init__(
        self,
        path: str,
        port: Port,
        sessions: Sessions,
        group: Group,
        holder: Holder,
        queue: deque[Request],
        statistics: Statistics,
        clock: Callable[[], float],
        hold_timeout: float,
    ) -> None:
        self.charge = statistics.charge
        self.soonest = NEVER  # no queued request's deadline is earlier
        self.probe_at = 0.0
        self.leave_by = NEVER
        self.obstacle = ""  # why the store can't begin
        self._path = path
        self._port = port
        self._sessions = sessions
        self._group = group
        self._holder = holder
        self._queue = queue
        self._statistics = statistics
        self._clock = clock
        self._hold_timeout = self._patience = hold_timeout
        self._poll_at = self._obstacle_since = 0.0
        self._serials = itertools.count(1)
        self._called: tuple[Client, int] | None = None
        self._returned: bytes | None = None

    def review(self, now: float) -> None:
        """End the waits that are over, and the open transaction if it can't go on."""
        if (held := self._holder.current) is None:
            if now >= self.soonest or (self.obstacle and self._has_stalled(now)):
                self._expire(now)
            return
        if now >= self.soonest or (now - held.since >= drop_in.LEAST_PATIENCE and self._queue):
            self._expire(now)
        working = held.waiting and held.in_group and held.closing is None
        if not working or held.first.cancelled or now >= self.probe_at or now >= self.leave_by:
            self._check_holder(held, now)

    def note_obstacle(self, cause: Exception, now: float) -> None:
        if not self.obstacle:
            self._obstacle_since = now
        self.obstacle = str(cause)

    def leave(self, *, patient: bool, at_once: bool) -> None:
        limit = 0.0 if at_once else self._hold_timeout
        self.leave_by = min(self.leave_by, self._clock() + limit)
        if not patient:
            self._patience = min(self._patience, _SILENCE_WHEN_LEAVING)

    def busy(self, now: float) -> Busy:
        problem = f"database is locked: {self._blocker(now)}"
        return Busy(f"{problem}; nothing was applied to {self._path}")

    def time_out(self, request: Request, busy: Busy) -> None:
        """An aborted transaction never gets Busy, on which callers repeat just the last call."""
        aborted = f"the transaction on {self._path} was rolled back; nothing was applied"
        self._sessions.fail(request, busy if request.held is None else Unavailable(aborted))

    def interruption(self) -> sqlite3.Error | None:
        group, now = self._group, self._clock()
        request, running_for = group.running, now - group.running_since
        if request is None or running_for < POLL_EVERY or now < self._poll_at:
            return None
        self._serve_others(request, now)
        if request.state is not QUEUED and now < request.deadline + wire.GRACE:
            return None
        held = self._holder.current
        if request.cancelled or (held and held.in_group and held.first.cancelled):
            return Unavailable("the request was cancelled")
        if now >= self.leave_by:
            return Unavailable(f"the broker for {self._path} was stopped; nothing was applied")
        if now >= request.deadline:
            _log.warning("%s: interrupted at its deadline: %s", self._path, self._blocker(now))
        elif not group.members or running_for < _SLOW_MEMBER:
            return None
        return LimitExceeded(
            f"interrupted: a request to {self._path} was still running when its timeout ended;"
            " nothing was applied"
        )

    def call_back(self, call: bytes) -> bytes:
        """Raises what ends the statement: its deadline, or its client's death."""
        request, serial = self._group.running, next(self._serials)
        assert request is not None
        self._called, self._returned = (request.client, serial), None
        message = wire.CALL, request.number, serial, call
        delivery: Delivery = FULL
        give_up = self._clock() + self._hold_timeout
        while self._returned is None:
            if delivery is FULL:
                delivery = self._sessions.send(request.client, message)
            if self._clock() >= give_up:
                raise LimitExceeded("an SQL function did not return in time (--hold-timeout)")
            if error := self.interruption():
                raise error
            if self._returned is None:
                self._port.poll(POLL_EVERY)
        return self._returned

    def take_return(self, client: Client, serial: int, value: bytes) -> None:
        if self._called == (client, serial):
            self._returned = value

    def _serve_others(self, running: Request, now: float) -> None:
        self._poll_at = now + POLL_EVERY
        self._port.poll()
        if now >= self.soonest or self._has_stalled(now):
            self._expire(now)
        if now >= self.probe_at:
            self.probe_at = now + _PROBE_EVERY
            self._sessions.probe(running.client)
        self._sessions.flush()

    def _expire(self, now: float) -> None:
        """Answer the queued requests that are past their deadlines, or no longer wanted."""
        kept, busy, since = [], None, self._blocked_since(now)
        for request in list(self._queue):
            if request.held and request.op == wire.BEGIN:
                kept.append(request)  # a suspended holder has its own limits
            elif request.state is UNDONE and not self.obstacle:
                kept.append(request)  # a later member may have seen what it wrote
            elif request.cancelled or now >= drop_in.gives_up_at(
                request, since, self._holder.current
            ):
                busy = busy or self.busy(now)
                self._statistics.waits.add(now - request.arrived)
                self.time_out(request, busy)
            else:
                kept.append(request)
        self._queue.clear()
        self._queue.extend(kept)
        self._group.in_doubt = [request for request in kept if request.state is IN_DOUBT]
        soonest = min((request.deadline for request in kept), default=NEVER)
        self.soonest = max(soonest, now + POLL_EVERY)

    def _has_stalled(self, now: float) -> bool:
        return now - self._blocked_since(now) >= drop_in.LEAST_PATIENCE

    def _blocked_since(self, now: float) -> float:
        """From when one and the same holder, statement or other program has been in the way."""
        if (held := self._holder.current) is not None:
            return held.since
        if self._group.running is not None:
            return self._group.running_since
        return self._obstacle_since if self.obstacle else now

    def _blocker(self, now: float) -> str:
        if self.obstacle and not self._group.running:
            return self.obstacle
        if self._holder.current:
            return self._holder.current.describe(now)
        if request := self._group.running:
            seconds = now - self._group.running_since
            restores = request.op == wire.RESTORE
            doing = "restoring a snapshot" if restores else f"running `{request.statement()}`"
            return f"{request.client} has been {doing} for {seconds:.1f} s"
        return f"the writer was taken by the requests before it ({len(self._queue)} are waiting)"

    def _check_holder(self, held: Transaction, now: float) -> None:
        if now >= self.probe_at:
            self.probe_at = now + _PROBE_EVERY
            if now - held.heard >= _PROBE_EVERY / 2:
                self._sessions.probe(held.client)
        if reason := self._reason_to_end(held, now):
            if held.borrows and not held.first.cancelled:
                self.leave_by = now  # it may still be writing, so the rest is the next broker's
            self._holder.abort(reason, now)

    def _reason_to_end(self, held: Transaction, now: float) -> str:
        if held.first.cancelled:
            if held.client.gone:
                _log.warning("%s: rolled back, as its client died: %s", self._path, held.client)
            return "its client gave it up"
        leaving, turns = self.leave_by != NEVER, self._holder.turns
        silent = now - held.heard >= self._patience and not held.waiting
        if now >= self.leave_by or (leaving and held.reserved):
            return "its broker was stopped"
        if held.borrows:  # its writes aren't ours to undo, and SQLite's lock guards them
            return "its broker was stopped" if leaving and silent else ""
        if held.reserved and turns.must_give_way(held, now):
            return "it had not written yet, and others were waiting"
        if held.closing and held.question and now >= held.closing.deadline:
            return "its client didn't answer a question about the schema in time"
        if not held.in_group and held.waiting and now >= held.waiting[0].deadline:
            return "it could not get the writer back in time"
        if silent and (leaving or turns.is_wanted(held, now)):
            _log.warning("%s: evicted a silent holder: %s", self._path, held.describe(now))
            return f"it was silent for {now - held.heard:.1f} s while others waited"
        return ""
