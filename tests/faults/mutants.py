"""Brokers with one safeguard taken out, to show that each harness can fail.

As a program, it runs the command line with the mutation that its first argument names.
"""

import sys
import time

from onewriter_broker.core import scheduler
from onewriter_broker.core.group import Group
from onewriter_broker.core.holder import Holder
from onewriter_broker.sqlite.file import connection
from onewriter_broker.sqlite.ledger import Ledger
from onewriter_broker.sqlite.lifecycle import Lifecycle


def synchronous_normal(patch):
    patch(connection, "_PRAGMAS", (*connection._PRAGMAS, "synchronous=NORMAL"))


def reply_before_commit(patch):
    commit = Group.commit

    def hasty(group):
        for request in group.members:
            group._sessions.answer(request, request.outcome)
        group._sessions.flush()
        time.sleep(0.003)  # as long as a slow disk would take
        commit(group)

    patch(Group, "commit", hasty)


def members_wait_for_the_holder(patch):
    patch(scheduler, "_MEMBERS_PATIENCE", 3600.0)


def lends_to_two(patch):
    lend = Holder.lend

    def forgetful(holder, request, now):
        lend(holder, request, now)
        holder.current = None

    patch(Holder, "lend", forgetful)


def no_receipts(patch):
    """Unlike `--no-receipts`, this one doesn't admit it."""
    patch(Ledger, "entries", lambda ledger: [])


def no_sync_before_trusting_receipts(patch):
    patch(Lifecycle, "_settle", lambda lifecycle, opened: None)


if __name__ == "__main__":
    from onewriter_broker.cli import main

    globals()[sys.argv.pop(1)](setattr)
    main()
