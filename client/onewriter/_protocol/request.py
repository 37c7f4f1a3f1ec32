"""One request, at either end, and every state that it passes through.

The client makes a request, numbers it and keeps it until it is `done`. Until then it is unsent
(`link` is 0), sent (`link` is the present link) or in doubt (`link` is an earlier one).

At the broker a request has a `state`, and `CHANGES` lists each way in which that changes. The usual
course is QUEUED, MEMBER, ANSWERED. A statement of an open transaction is answered at once, and the
transaction's COMMIT becomes the member.
"""

import sqlite3
from typing import Any

QUEUED = "queued"  # it waits for its turn, and has not been applied
IN_DOUBT = "in doubt"  # an earlier broker, or a commit that failed, may have applied it
ASKING = "asking"  # it has changed the schema, and its client must agree before the commit
MEMBER = "member"  # it has run in the open group, and is answered once that is durable
UNDONE = "undone"  # its group was rolled back through no fault of its own, and it runs again
ANSWERED = "answered"

CHANGES = {
    (QUEUED, MEMBER): "it has run",
    (QUEUED, ASKING): "it has run, and changed the schema",
    (QUEUED, ANSWERED): "it has failed, timed out, or run in an open transaction",
    (IN_DOUBT, QUEUED): "the receipts prove that it was not applied",
    (IN_DOUBT, ANSWERED): "it has a receipt, or there is no way to tell",
    (ASKING, MEMBER): "its client has agreed",
    (ASKING, ANSWERED): "its client has objected, or has not answered",
    (MEMBER, ANSWERED): "the commit is durable, or has certainly failed",
    (MEMBER, UNDONE): "another request has spoiled the group",
    (MEMBER, QUEUED): "the commit has certainly failed, and the members try again one by one",
    (MEMBER, IN_DOUBT): "the commit has failed, and may have been applied all the same",
    (UNDONE, MEMBER): "it has run again",
    (UNDONE, ASKING): "it has run again, and changed the schema",
    (UNDONE, QUEUED): "it now needs a group of its own",
    (UNDONE, ANSWERED): "it could not run again, or has begun a transaction",
}


class Request:
    """Its first nine fields are those on the wire, as docs/internals/protocol.md has them."""

    __slots__ = (
        *("number", "op", "flags", "deadline", "thread", "transaction", "doubt", "options", "body"),
        *("link", "done", "error", "results"),
    )

    def __init__(
        self,
        op: int,
        flags: int = 0,
        transaction: int = 0,
        body: Any = b"",
        options: dict[str, Any] | None = None,
    ) -> None:
        self.number = self.thread = 0
        self.op = op
        self.flags = flags
        self.deadline = 0.0
        self.transaction = transaction  # the number of its BEGIN, or 0
        self.doubt: bytes | None = None  # the ledger under which it may have been applied
        self.options: Any = options  # the broker gives them a type
        self.body = body  # packed statements or JSON lines; for PostgreSQL, plain statements

        self.link = 0  # the first link on which it may have been applied
        self.done = False
        self.error: sqlite3.Error | None = None
        self.results: tuple[Any, ...] = ()
