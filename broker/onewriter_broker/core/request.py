"""What the scheduler keeps of a client, a request and an interactive transaction."""

import sqlite3
from collections import deque

from onewriter._protocol import request, wire
from onewriter._protocol.request import IN_DOUBT, QUEUED
from onewriter_broker.core.messages import NO_OPTIONS, Fields, Identity, Options, decode_steps
from onewriter_broker.core.statistics import without_literals


class Client:
    """One link from one client. A client that links again is a new `Client` with the same id."""

    def __init__(self, peer: bytes, identity: Identity) -> None:
        self.peer = peer
        self.id = identity.client
        self.process = identity.process
        self.pid = identity.pid
        self.program = identity.program
        self.sqlite = identity.sqlite
        self.rowid = identity.rowid  # what last_insert_rowid() gives this client
        self.zone = identity.zone
        self.umask = identity.umask
        self.takes_hints = identity.hints
        self.floor = 0
        self.last = 0  # the highest number accepted
        self.unanswered: dict[int, Request] = {}
        self.replies: dict[int, bytes] = {}  # given, and not confirmed
        self.reply_bytes = 0
        self.outbox: list[wire.Reply] = []
        self.resend_at = self.resend_gap = 0.0
        self.aborted: tuple[int, str] = (0, "")  # its last aborted transaction, and why
        self.unshared = 0  # this many of its next transactions start a group of their own
        self.answered = float("-inf")  # when it last had a member in a slow commit
        self.gone = False

    def __str__(self) -> str:
        return f"pid {self.pid} ({self.program})"


class Request(request.Request):
    """A request at the broker, from when it is accepted until it is answered."""

    __slots__ = (
        *("client", "arrived", "state", "outcome", "wrote", "rowid", "held", "alone", "late"),
        *("cancelled", "failure", "delayed"),
    )

    options: Options

    def __init__(self, client: Client, fields: Fields, now: float) -> None:
        (
            self.number,
            self.op,
            self.flags,
            self.deadline,
            self.thread,
            self.transaction,
            self.doubt,
            options,
            self.body,
        ) = fields
        if options is None:
            self.options = NO_OPTIONS
        else:
            self.options, self.op = options, options.operation(self.op)
        self.client, self.arrived = client, now
        self.state = QUEUED if self.doubt is None or self.op in wire.BEGINNING else IN_DOUBT
        self.outcome = b""
        self.wrote = False  # it needs a receipt
        self.rowid = 0  # the client's, before it ran
        self.held: Transaction | None = None  # the transaction that it begins or ends
        self.alone = False  # it must be the first of its group
        self.late = False  # it was queued after the broker began to leave
        self.cancelled = False
        self.failure = b""  # the answer if a failed commit turns out not to have applied it
        self.delayed = 0.0  # by turns that were reserved and not used

    @property
    def succeeded(self) -> bool:
        return self.outcome[1] == wire.OK

    @property
    def ends_transaction(self) -> bool:
        """Once it has run. With `keep`, a COMMIT that a foreign key refuses leaves it open."""
        if self.op == wire.COMMIT:
            return self.succeeded or not self.options.keep
        return self.op == wire.ROLLBACK

    def statement(self) -> str:
        """Its first statement, for people, with every literal hidden."""
        try:
            sql = decode_steps(self.body)[0][0]
        except (sqlite3.InterfaceError, IndexError):
            return ""
        return without_literals(sql)


class Transaction:
    """The writer, held across round trips: by a BEGIN, a BORROW, or a write that is ASKING."""

    def __init__(self, first: Request, now: float) -> None:
        self.first = first
        self.client = first.client
        self.since = self.heard = self.in_group_since = now
        self.borrows = first.op == wire.BORROW
        self.reserved = first.options.reserve  # until it is used
        self.in_group = False  # what it has done so far is in the store's open transaction
        self.waiting: deque[Request] = deque()
        self.latest = first
        self.previous: dict[int, int] = {}  # each thread's last request
        self.history: list[Request] | None = []  # what a replay runs; None once that is too long
        self.history_bytes = 0
        self.wrote = False
        self.closing: Request | None = None  # its last request, while that is ASKING
        self.question: wire.Message | None = None
        self.objection: str | None = None

    @property
    def reason(self) -> str | None:
        """Why it borrows the writer, if it does."""
        return (self.first.options.borrow or "")[:200] if self.borrows else None

    def describe(self, now: float) -> str:
        statement = self.latest.statement()
        text = f"{self.client} has held the writer for {now - self.since:.1f} s"
        if self.borrows:
            return f"{text}, writing with its own SQLite because {self.reason}"
        return f"{text}, last with `{statement}`" if statement else text
