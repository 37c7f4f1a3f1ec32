"""An interactive transaction: one session, which has the writer to itself."""

import sqlite3
from contextlib import suppress

from onewriter._postgres import keys
from onewriter._postgres.committing import commit
from onewriter._postgres.sessions.errors import Lost, rolled_back
from onewriter._postgres.sessions.pool import Pool
from onewriter._postgres.sessions.session import Deadline, Session
from onewriter._postgres.steps import Steps
from onewriter._protocol import wire
from onewriter._protocol.request import Request
from onewriter._remote.writer import Results
from onewriter._system import mutexes

# An error would doom PostgreSQL's whole transaction, so each call starts at a savepoint.
_MARK = "SAVEPOINT onewriter"
_CONTROL = {
    wire.SAVEPOINT: "SAVEPOINT onewriter_{0}",
    wire.RELEASE: "RELEASE onewriter_{0}",
    wire.ROLLBACK_TO: "ROLLBACK TO onewriter_{0}; RELEASE onewriter_{0}",
}


class OpenTransaction:
    def __init__(self, pool: Pool, session: Session, begin: Request) -> None:
        self.mutex = mutexes.Lock()  # threads may share a transaction
        self.ended = False
        self._pool, self._session = pool, session
        self._steps = Steps(session)
        self._key = begin.options.get("key") if begin.options else None
        self._marked = False

    def run(self, request: Request, deadline: Deadline) -> Results:
        """With `mutex` held."""
        self._session.deadline = deadline
        try:
            if request.op == wire.STATEMENTS:
                return self._statements(request)
            if request.op in _CONTROL:
                self._control(_CONTROL[request.op].format((request.options or {})["depth"]))
            elif request.op == wire.COMMIT:
                self._commit(request)
            else:
                self.end()
        except Lost as lost:
            self.end()
            raise rolled_back(self._pool.server, f"its connection was lost ({lost})") from None
        return ()

    def end(self, *, at_once: bool = False) -> None:
        """Roll back whatever is still open."""
        if not self.ended:
            self.ended = True
            self._session.dirty |= at_once
            self._pool.roll_back(self._session)

    def _statements(self, request: Request) -> Results:
        session = self._session
        self._control(_MARK)
        self._marked = True
        try:
            return self._steps.run(request.body, bool(request.flags & wire.SCRIPT))
        except sqlite3.Error:
            session.deadline = Deadline(wire.GRACE)
            with suppress(Lost):
                self._control("ROLLBACK TO onewriter", release=False)
            raise

    def _control(self, sql: str, *, release: bool = True) -> None:
        if release and self._marked:
            sql, self._marked = f"RELEASE onewriter; {sql}", False
        if "ROLLBACK" in sql:
            self._steps.forget()
        try:
            self._session.run(sql)
        except sqlite3.Error as error:
            self._session.close()
            raise Lost(str(error)) from None

    def _commit(self, request: Request) -> None:
        try:
            if self._key is not None and request.options:
                keys.store(self._session, self._key, request.options["result"])
            commit(self._pool, self._session, renames=self._steps.renames)
        finally:
            self.end()
