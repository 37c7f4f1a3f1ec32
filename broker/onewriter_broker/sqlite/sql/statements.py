"""How the statements of a library client's request are planned and run: all of them, or none.

`drop_in/statements.py` overrides each step in which an unmodified program's differ.
"""

from typing import Any

from onewriter_broker.core.messages import decode_steps
from onewriter_broker.core.request import Request
from onewriter_broker.sqlite.sql.executor import Executor, Planned


class Statements:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def plan(self, request: Request, first: bool) -> Planned:
        """Nothing has been done yet if this raises an `sqlite3.Error`."""
        executor, steps = self._executor, []
        for sql, rows, expect in decode_steps(request.body):
            steps.append((executor.plans.by_text.get(sql) or executor.new_plan(sql), rows, expect))
        return steps

    def needs_savepoint(self, steps: Planned) -> bool:
        """In a transaction, which must go on without them if they fail."""
        return any(plan.changes for plan, _, _ in steps)

    def run(self, request: Request, steps: Planned) -> list[Any]:
        return self._executor.run(request, steps)

    def keeps_part(self, request: Request, error: Exception) -> bool:
        """Whether what SQLite has kept of the failed statement stays, as with OR FAIL."""
        return False

    def failure(self, request: Request, error: Exception, outcome: bytes, ended: bool) -> bytes:
        """The outcome to send. `ended` says that the failure has ended the transaction."""
        return outcome
