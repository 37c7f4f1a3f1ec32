"""What the scheduler keeps of a client, a request and an interactive transaction."""

from collections import deque
from typing import Any

from onewriter._protocol import request, wire
from onewriter._protocol.request import IN_DOUBT, QUEUED
from onewriter_broker.core.statistics import without_literals


class Client:
    """One link from one client. A client that links again is a new `Client` with the same id."""

    def __init__(self, peer: bytes, details: dict[str, Any]) -> None:
        self.peer = peer
        self.id: bytes = details["client"]
        self.process: bytes = details["process"]
        self.pid: int = details["pid"]
        self.program: str = details["program"]
        self.sqlite: int = details["sqlite"]
        self.rowid: int = details["rowid"]  # what last_insert_rowid() gives this client
        self.zone: bytes | None = details.get("zone")
        self.umask: int | None = details.get("umask")
        self.takes_hints = "hints" in details
        self.floor = 0
        self.last = 0  # the highest number accepted
        self.unanswered: dict[int, Request] = {}
        self.replies: dict[int, bytes] = {}  # given, and not confirmed
        self.reply_bytes = 0
        self.outbox: list[wire.Reply] = []
        self.resend_at = self.resend_gap = 0.0
        self.aborted: tuple[int, str] = (0, "")  # its last aborted transaction, and why
        self.solitary = 0  # this many of its next transactions start a group of their own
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

    def __init__(self, client: Client, fields: wire.Fields, now: float) -> None:
        (
            self.number,
            op,
            self.flags,
            self.deadline,
            self.thread,
            self.transaction,
            self.doubt,
            options,
            self.body,
        ) = fields
        self.op = op = op if options is None else wire.operation(op, options)
        self.options, self.client, self.arrived = options or None, client, now
        self.state = QUEUED if self.doubt is None or op in wire.BEGINNING else IN_DOUBT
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

    def option(self, name: str) -> Any:
        return self.options.get(name) if self.options else None

    @property
    def ends_transaction(self) -> bool:
        """Once it has run. With `keep`, a COMMIT that a foreign key refuses leaves it open."""
        if self.op == wire.COMMIT:
            return self.succeeded or not self.option("keep")
        return self.op == wire.ROLLBACK

    def statement(self) -> str:
        """Its first statement, for people, with every literal hidden."""
        try:
            sql = wire.decode_steps(self.body)[0][0]
        except (wire.Malformed, IndexError):
            return ""
        return without_literals(sql)


class Transaction:
    """The writer, held across round trips: by a BEGIN, a BORROW, or a write that is ASKING."""

    def __init__(self, first: Request, now: float) -> None:
        self.first = first
        self.client = first.client
        self.since = self.heard = self.seated_at = now
        self.borrows = first.op == wire.BORROW
        self.reserved = bool(first.options and first.options.get("reserve"))  # until it is used
        self.seated = False  # what it has done so far is in the store's open transaction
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
        return self.first.option("borrow")[:200] if self.borrows else None

    def describe(self, now: float) -> str:
        statement = self.latest.statement()
        text = f"{self.client} has held the writer for {now - self.since:.1f} s"
        if self.borrows:
            return f"{text}, writing with its own SQLite because {self.reason}"
        return f"{text}, last with `{statement}`" if statement else text
