"""`watch`, on LISTEN. Writers send the names of their tables as they commit."""

import sqlite3
from time import sleep

import psycopg

from onewriter import _system
from onewriter._api import watch
from onewriter._postgres.committing import CHANNEL
from onewriter._postgres.locks import COMMITTING, WATCHED
from onewriter._postgres.reads import Readers
from onewriter._postgres.sessions.errors import Lost
from onewriter._postgres.sessions.session import Deadline, Session
from onewriter._protocol.errors import Unavailable

_LISTEN = f"""
BEGIN; LISTEN {CHANNEL}; SELECT pg_advisory_lock_shared({WATCHED}); COMMIT;
SELECT pg_advisory_xact_lock({COMMITTING})
"""


class Watch(watch.Watch):
    _ALL_TABLES = "SELECT tablename FROM pg_tables WHERE schemaname = ANY (current_schemas(false))"

    _readers: Readers
    _session: Session | None = None

    def _listen(self, seconds: float) -> str | None:
        if self._session is None or self._session.inherited:
            try:
                self._session = self._subscribe()
            except (Lost, sqlite3.Error) as obstacle:
                if not self._started:
                    raise Unavailable(f"can't watch {self._readers.path}: {obstacle}") from None
                sleep(seconds)
                return str(obstacle)
            self._anything, self._started = self._started, True  # there was a gap
            return None
        try:
            if not self._take_notices(self._session):
                _system.readable((self._session.pgconn.socket,), seconds)
                self._take_notices(self._session)
        except psycopg.Error:
            self._hang_up()
        return None

    def _subscribe(self) -> Session:
        session = Session.open(self._readers.pool.address, Deadline(self._patience))
        try:
            session.run(_LISTEN)
        except BaseException:
            session.close()
            raise
        return session

    def _take_notices(self, session: Session) -> bool:
        session.pgconn.consume_input()
        tables = []
        while notice := session.pgconn.notifies():
            tables.append(notice.extra.decode(errors="replace"))
        self._anything |= "" in tables
        self._note([table for table in tables if table])
        return bool(tables)

    def _hang_up(self) -> None:
        session, self._session = self._session, None
        if session:
            session.close()
