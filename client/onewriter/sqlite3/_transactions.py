"""A connection's transaction. It is always open locally, and at the broker from its first write.

The local one holds no lock. It gives `in_transaction`, the snapshot, SQLite's own errors for
misplaced statements, and the undoing of TEMP tables.
"""

import sqlite3
from collections.abc import Callable

from onewriter import _sql, _wire
from onewriter._errors import rebuild
from onewriter.sqlite3._deferred import Deferred
from onewriter.sqlite3._kinds import Kind
from onewriter.sqlite3._link import Link, Options
from onewriter.sqlite3._local import Local
from onewriter.sqlite3._pragmas import Switches

_STALE_SNAPSHOT = "OperationalError", "database is locked", 517, "SQLITE_BUSY_SNAPSHOT"


class Transactions:
    def __init__(self, local: Local, link: Link, switches: Switches, deferred: Deferred) -> None:
        self._local = local
        self._link = link
        self._switches = switches
        self._deferred = deferred
        self._savepoints: list[str] = []
        self._begun_by_savepoint = False

    def begin_implicitly(self) -> bool:
        """As the module does before INSERT, UPDATE, DELETE and REPLACE."""
        connection = self._local.connection
        level = connection.isolation_level
        if connection.in_transaction or level is None or not is_legacy(connection):
            return False
        self._local.trace(f"BEGIN {level}")
        self._local.run("BEGIN")
        self._deferred.may_be_old = True
        return True

    def take_writer(self, *, in_wal_mode: bool) -> None:
        deferred, layout = self._deferred, tuple(self._switches.layout.values())
        options: Options = {"layout": layout} if layout and not in_wal_mode else {}
        if deferred.has_read:
            options["alone"] = True
            if not in_wal_mode:
                self._give_up_snapshot()
        self._link.begin(self._switches.flags, options, deferred.still_holds)
        try:
            if not deferred.still_holds():
                raise rebuild(_STALE_SNAPSHOT)
            for depth in range(1, len(self._savepoints) + 1):
                self._at_broker(_wire.SAVEPOINT, depth)
        except sqlite3.Error:
            self._link.rollback()
            raise
        except BaseException:
            self._link.abandon()
            raise

    def control(self, cursor: sqlite3.Cursor, kind: Kind, *, in_wal_mode: bool) -> None:
        def natively() -> None:
            sqlite3.Cursor.execute(cursor, kind.sql)

        inside = self._local.connection.in_transaction
        if kind.savepoint is not None:
            self._savepoint(kind, inside, natively)
        elif kind.verb != "BEGIN":
            self.end(natively, commit=kind.verb != "ROLLBACK")
        elif not kind.locks:
            natively()
        else:
            self._local.trace(kind.sql)
            self._local.run("BEGIN")
            try:
                self.take_writer(in_wal_mode=in_wal_mode)
            except BaseException:
                self._local.run("ROLLBACK")
                raise

    def end(self, natively: Callable[[], object], *, commit: bool) -> None:
        if self._link.holding:
            self._link.commit() if commit else self._link.rollback()
        natively()
        self._forget()

    def keep_in_step(self) -> None:
        """After an error, with which SQLite may have rolled back either side."""
        if not self._local.connection.in_transaction:
            if self._link.holding:
                self._link.rollback()
            self._forget()

    def _savepoint(self, kind: Kind, inside: bool, natively: Callable[[], None]) -> None:
        names = self._savepoints
        if kind.verb == "SAVEPOINT":
            self._at_broker(_wire.SAVEPOINT, len(names) + 1)
            natively()
            names.append(kind.savepoint or "")
            self._begun_by_savepoint |= not inside
            return
        depth = max((at for at, name in enumerate(names, 1) if name == kind.savepoint), default=0)
        if not depth:
            natively()
        elif kind.verb == "RELEASE" and depth == 1 and self._begun_by_savepoint:
            self.end(natively, commit=True)
        else:
            # At the broker, making a savepoint of the same depth again goes back to it.
            self._at_broker(_wire.RELEASE if kind.verb == "RELEASE" else _wire.SAVEPOINT, depth)
            natively()
            del names[depth - (kind.verb == "RELEASE") :]

    def _at_broker(self, op: int, depth: int) -> None:
        if self._link.holding and (error := self._link.step(op, options={"depth": depth}).error):
            raise error

    def _give_up_snapshot(self) -> None:
        """Without WAL its lock would keep the broker out."""
        self._deferred.freeze()
        self._local.run("COMMIT")
        if not self._begun_by_savepoint:
            self._local.run("BEGIN")
        for name in self._savepoints:
            self._local.run(f"SAVEPOINT {_sql.quoted(name)}")

    def _forget(self) -> None:
        self._savepoints, self._begun_by_savepoint = [], False
        self._deferred.reset()
        self._switches.transaction_ended()


def is_legacy(connection: sqlite3.Connection) -> bool:
    """Whether `isolation_level` is in charge, and not Python 3.12's `autocommit`."""
    return not isinstance(getattr(connection, "autocommit", None), bool)
