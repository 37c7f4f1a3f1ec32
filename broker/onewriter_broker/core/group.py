"""The group: requests that share one commit. No member is answered before that commit is durable.

A member is a write, or the last request of a transaction. Members that are undone through another's
fault go back to the front of the queue, and run again.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from onewriter import _wire
from onewriter_broker.core.jobs import Client, Job
from onewriter_broker.core.receipts import KEEP_PAST_DEADLINE, Entry
from onewriter_broker.core.roster import Roster
from onewriter_broker.core.store import CommitFailed, Store
from onewriter_broker.core.stragglers import Stragglers

MAX_MEMBERS = 2048
MAX_BYTES = 8 << 20
MAX_SECONDS = 0.02

_log = logging.getLogger("onewriter")


@dataclass
class Totals:
    requests: int = 0
    groups: int = 0
    commit_seconds: float = 0.0
    reruns: int = 0


class Group:
    def __init__(
        self,
        path: str,
        store: Store,
        roster: Roster,
        queue: deque[Job],
        clock: Callable[[], float],
    ) -> None:
        self.open = False
        self.full_at = 0.0  # from this time on it takes no more members
        self.members: list[Job] = []
        self.doubted: list[Job] = []  # queued jobs that may have been applied already
        self.totals = Totals()
        self.commit_took = 0.0  # a moving average
        self.last_size = 0
        self.stragglers = Stragglers()
        self._bytes = 0
        self._path = path
        self._store = store
        self._roster = roster
        self._queue = queue
        self._clock = clock

    def begin(self, job: Job) -> None:
        self._store.begin(job)
        self.open = True
        self.full_at = self._clock() + MAX_SECONDS
        self._bytes = 0

    def add(self, job: Job) -> None:
        self.members.append(job)
        self._bytes += len(job.body) + len(job.outcome)
        if len(self.members) >= MAX_MEMBERS or self._bytes >= MAX_BYTES:
            self.full_at = 0.0

    def commit(self) -> None:
        members, self.members, self.open = self.members, [], False
        entries, self.last_size = _entries(members), len(members)
        keep_until = max([job.deadline for job in members], default=0.0) + KEEP_PAST_DEADLINE
        ledger, began = self._store.ledger, self._clock()
        try:
            self._store.commit(entries, keep_until)
        except CommitFailed as failure:
            self._recover(members, failure, ledger)
            return
        now = self._clock()
        took = now - began
        if entries:
            self.commit_took += (took - self.commit_took) / 8
            self.totals.commit_seconds += took
            self.totals.groups += 1
            self.totals.requests += len(members)
        answer = self._roster.answer
        for job in members:
            answer(job, job.outcome)
        self.stragglers.committed(members, now, min(took, self.commit_took))

    def undo(self) -> None:
        """Roll back, and have the members run again."""
        self._store.rollback()
        members, self.members, self.open = self.members, [], False
        self.totals.reruns += len(members)
        for job in reversed(members):
            job.ran = True
            self._requeue(job)

    def _requeue(self, job: Job) -> None:
        job.client.rowid = job.rowid
        self._queue.appendleft(job)

    def _recover(self, members: list[Job], failure: CommitFailed, ledger: bytes) -> None:
        """Members try again one by one, so that a large one can't fail the small ones."""
        _log.warning("%s: a commit failed: %s", self._path, failure.error)
        outcome = _wire.failure(failure.error)
        for job in reversed(members):
            retry = len(members) > 1 and (job.state is None or job.state.history is not None)
            if failure.certain and not retry:
                job.client.rowid = job.rowid
                self._roster.answer(job, outcome)
                continue
            job.alone, job.ran = True, False
            if not failure.certain:
                job.doubt = ledger
                job.failure = b"" if retry and job.state is None else outcome
                self.doubted.append(job)
            self._requeue(job)


def _entries(members: list[Job]) -> list[Entry]:
    """The group's receipts. A request that changed nothing can simply run again, and needs none.

    A pipelined one can't, once a later one was applied.
    """
    replies: dict[Client, list[_wire.Reply]] = {}
    last_write: dict[Client, int] = {}
    needed = False
    for job in members:
        if job.wrote or job.flags & _wire.PIPELINED:
            needed = needed or job.wrote or job.succeeded
            client = job.client
            if client in replies:
                replies[client].append((job.number, job.outcome))
            else:
                replies[client] = [(job.number, job.outcome)]
            if job.op == _wire.WRITE:
                last_write[client] = job.number
    if not needed:
        return []
    return [Entry(client.id, held, last_write.get(client, 0)) for client, held in replies.items()]
