"""A database as the scheduler sees it: groups that begin, run requests, and commit."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import apsw

from onewriter._protocol import scanning, wire
from onewriter._protocol.errors import Quarantined, Unavailable, describe
from onewriter._protocol.request import QUEUED
from onewriter_broker.core.receipts import Entry
from onewriter_broker.core.request import Client, Request
from onewriter_broker.core.store import (
    DONE,
    NEEDS_ROOM,
    SPOILED,
    CommitFailed,
    Interruption,
    Misplaced,
    Result,
    Supervisor,
    Wait,
)
from onewriter_broker.disk import filesystems
from onewriter_broker.disk.open_files import FileClaim
from onewriter_broker.settings import Settings
from onewriter_broker.sqlite.changes import Changes
from onewriter_broker.sqlite.file import freezing
from onewriter_broker.sqlite.file.connection import BUSY_TIMEOUT_MS
from onewriter_broker.sqlite.file.errors import code_of, suggests_damage, translate
from onewriter_broker.sqlite.file.identity import SAME, TOUCHED
from onewriter_broker.sqlite.lifecycle import Lifecycle, Opened
from onewriter_broker.sqlite.restoring import Restoration
from onewriter_broker.sqlite.runner import IsVacuum

_WAL_WRITE_LOCK = 120  # the byte of the WAL index that a writer locks
_REFUSED_WHEN_FROZEN = wire.WRITE, wire.BEGIN, wire.RESTORE
_FAILED_BEFORE_COMMITTING = (
    apsw.SQLITE_FULL,
    apsw.SQLITE_IOERR_WRITE,
    apsw.SQLITE_BUSY,
    apsw.SQLITE_CORRUPT,
)

_log = logging.getLogger("onewriter")


class Database:
    def __init__(
        self,
        path: str,
        settings: Settings,
        claim: FileClaim,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.ledger = b""
        self.crashed = self._frozen = False
        self.sealed = True
        self._path = path
        self._marker = os.fsencode(freezing.marker_of(path))
        self._settings = settings
        self._clock = clock
        self._lifecycle = Lifecycle(path, settings, claim, clock)
        self._direct_writers = self._lifecycle.direct_writers
        self.confirm = self._lifecycle.confirm
        self.tend = self._lifecycle.tend
        self.report = self._lifecycle.report
        self.may_close = self._lifecycle.may_close
        self.changes = Changes(self._lifecycle)
        self._opened: Opened | None = None  # while a group is open
        self._refusal: sqlite3.Error = Unavailable(f"{path} is being restored")
        self._unvetted: sqlite3.Error | None = None  # why a new schema couldn't be read

    def open(self) -> None:
        """Learn the ledger's name for the first clients. What fails here fails their requests."""
        with suppress(apsw.Error, sqlite3.Error, OSError, Wait):
            opened = self._lifecycle.current()
            self.crashed = not opened.settled and self._lifecycle.checkpoints
            if opened.ledger:
                opened.ledger.load()
                self.ledger = opened.ledger.name

    def begin(self, request: Request) -> None:
        lifecycle = self._lifecycle
        self._yield_to_direct_writers(request)
        try:
            try:
                opened = lifecycle.current()
                if not (lifecycle.health.damage and _only_rebuilds(request)):
                    lifecycle.health.require_sound()
                if not opened.file.ready:
                    lifecycle.make_ready(opened, request)
                if self.changes.wanted:
                    self.changes.follow(opened)
                lifecycle.begin(opened)
            except (apsw.Error, OSError, UnicodeDecodeError) as error:
                raise self._obstacle(error) from None
        except sqlite3.DatabaseError as error:
            damaged = isinstance(error, Quarantined) or type(error) is sqlite3.DatabaseError
            if not (damaged and request.op == wire.RESTORE):
                raise
            self.ledger, self._refusal = b"", error  # a group with no connection, for that alone
            return
        self._opened, self._frozen, self.sealed = opened, os.access(self._marker, os.F_OK), False
        self.ledger = opened.ledger.name if opened.ledger else b""
        # A foreign commit between a rollback and its replay would fail an innocent transaction.
        foreign = self._direct_writers.are_active(self._clock())
        opened.runner.sharing = not (foreign or self._settings.no_shared_commits)
        opened.file.db.set_busy_timeout(BUSY_TIMEOUT_MS)

    def run(self, request: Request, first: bool, supervisor: Supervisor) -> Result:
        opened, op = self._opened, request.op
        if self._frozen and request.state is QUEUED and op in _REFUSED_WHEN_FROZEN:
            return DONE, wire.failure(freezing.refusal(self._path)), False
        if not first and (
            op < wire.WRITE or (self._lifecycle.health.damage and request.state is QUEUED)
        ):
            return NEEDS_ROOM, b"", False  # with damage, to be refused at the next begin
        if op == wire.RESTORE:
            return self._restore(request, supervisor.interruption)
        if opened is None:
            return DONE, wire.failure(self._refusal), False
        if op < wire.WRITE:
            return self._checkpoint(opened, request)
        try:
            result = opened.runner.run(request, first, supervisor)
        except IsVacuum:
            result = self._vacuum(opened, request, supervisor)
        if opened.runner.sealed:
            self.sealed = True
        return result

    def commit(self, entries: list[Entry], keep_until: float) -> None:
        if (opened := self._opened) is None:
            return
        try:
            if self._unvetted:
                raise self._unvetted
            if entries and opened.ledger:
                opened.ledger.write(entries, keep_until)
        except (apsw.Error, sqlite3.Error) as error:
            raise self._failed_commit(opened, error, certain=True) from None
        try:
            if not opened.file.wal:  # its readers must finish first
                patience = keep_until - self._clock() - 2 * wire.GRACE - 1
                opened.file.db.set_busy_timeout(int(min(max(patience, 0) * 1000, BUSY_TIMEOUT_MS)))
            self._lifecycle.commit(opened)
        except apsw.Error as error:
            certain = code_of(error) in _FAILED_BEFORE_COMMITTING
            failure = self._failed_commit(opened, error, certain=certain)
            if certain:
                self._lifecycle.try_to_settle(opened)
            raise failure from None
        self._end(opened)
        if not entries:
            self.changes.undone()
        elif not self._is_in_place(opened):
            lost = Unavailable(f"{self._path} was replaced during a commit; nothing was applied")
            raise CommitFailed(lost, certain=False)
        else:
            opened.file.note_origin()
            if opened.drop_in.was_used:
                opened.file.keep_headroom()

    def rollback(self) -> None:
        if opened := self._opened:
            self._lifecycle.rollback(opened)
            self.changes.undone()
            self._end(opened)

    def lend(self, request: Request) -> bytes:
        """A damaged file is lent for a repair, once its copy is kept."""
        if self._settings.borrow == "never":
            raise sqlite3.NotSupportedError("its broker has --borrow never")
        if os.access(self._marker, os.F_OK):
            raise freezing.refusal(self._path)
        self._yield_to_direct_writers(request)
        lifecycle, quarantine, virtual = self._lifecycle, None, False
        try:
            try:
                opened = lifecycle.current()
                lifecycle.health.require_sound()
                if not (opened.file.ready or request.option("reading")):
                    lifecycle.make_ready(opened, request)
                lifecycle.catch_up(opened)
                virtual = opened.executor.has_virtual_table()
            except (apsw.Error, OSError, UnicodeDecodeError) as error:
                raise self._obstacle(error) from None
        except Quarantined as refusal:
            if not (request.option("repair") and lifecycle.health.has_copy()):
                raise
            quarantine = describe(refusal)[1]
        clashes = virtual and request.client.sqlite != apsw.SQLITE_VERSION_NUMBER
        return _one_row(quarantine=quarantine, virtual=clashes)

    def take_back(self, request: Request) -> None:
        self._direct_writers.released(self._clock())
        self._lifecycle.take_back(repaired=bool(request.option("repair")))

    def replayable(self) -> bool:
        return self._group().runner.replayable()

    def unseat(self) -> bool:
        return self._group().runner.unseat()

    def question(self, client: Client) -> tuple[str, Any] | None:
        if (opened := self._opened) is None or not opened.runner.schema.is_open:
            return None
        try:
            older = client.sqlite < apsw.SQLITE_VERSION_NUMBER
            rows = older and opened.runner.schema.rows_to_check()
            return ("schema", rows) if rows else None
        except UnicodeDecodeError:
            return None  # such names can't be sent, and came from a SQLite that reads them
        except apsw.Error as error:
            self._unvetted = translate(error, self._path)
            return None

    def receipts(self) -> Iterable[Entry]:
        ledger = self._opened and self._opened.ledger
        try:
            return list(ledger.entries()) if ledger else []
        except apsw.Error as error:
            raise translate(error, self._path) from None

    def close(self) -> None:
        self.rollback()
        self._lifecycle.close()

    def drop_ledger(self, told: set[bytes]) -> None:
        """Before `close`, so that the file holds nothing of ours."""
        with suppress(apsw.Error, sqlite3.Error, OSError, Wait, Misplaced, UnicodeDecodeError):
            self._lifecycle.drop_ledger(told)

    def _yield_to_direct_writers(self, request: Request) -> None:
        """Never between the two halves of what has begun already."""
        now, begun = self._clock(), request.alone or request.state is not QUEUED
        if self._direct_writers.are_active(now) and not begun:
            self._direct_writers.leave_a_gap(now)

    def _group(self) -> Opened:
        assert self._opened is not None
        return self._opened

    def _end(self, opened: Opened) -> None:
        self._opened = self._unvetted = None
        self.sealed = True
        self._direct_writers.released(self._clock())
        opened.dirty |= opened.drop_in.settings.permanent
        if opened.runner.met_damage:
            opened.runner.met_damage, self._lifecycle.met_damage = False, True
        try:
            opened.file.db.set_busy_timeout(0)  # outside a group, the scheduler does the waiting
            opened.runner.reset()
        except apsw.Error:
            opened.dirty = True

    def _failed_commit(self, opened: Opened, error: Exception, *, certain: bool) -> CommitFailed:
        opened.runner.met_damage |= suggests_damage(error)
        self.rollback()
        return CommitFailed(translate(error, self._path), certain=certain)

    def _is_in_place(self, opened: Opened) -> bool:
        try:
            return opened.file.identity.look() in (SAME, TOUCHED)
        except (apsw.Error, OSError):
            return False

    def _vacuum(self, opened: Opened, request: Request, supervisor: Supervisor) -> Result:
        """It changes no data, so it needs no receipt."""
        opened.dirty = True  # pages move, and a layout pragma would linger
        try:
            opened.file.connection.run("ROLLBACK")
            opened.file.db.set_busy_timeout(0)
            opened.file.apply_layout(request.option("layout") or ())
            opened.executor.vacuum(supervisor)
        except apsw.BusyError:
            raise Wait(self._foreign_holder()) from None
        except (apsw.Error, sqlite3.Error, MemoryError) as error:
            opened.runner.met_damage |= suggests_damage(error)
            return SPOILED, wire.failure(opened.executor.interrupted or translate(error)), False
        self._lifecycle.wrote()
        return DONE, wire.pack((wire.OK, [(0, None, (), ())])), False

    def _checkpoint(self, opened: Opened, request: Request) -> Result:
        """With CLOSE the file is closed too, since its last user may copy it next."""
        self.rollback()
        mode, frames, complete = request.option("checkpoint"), opened.file.frames, False
        if request.op == wire.CLOSE:
            with suppress(apsw.Error, OSError, Wait):
                self._lifecycle.leave_complete()
        elif self._lifecycle.checkpoints and opened.file.wal:
            if mode == "truncate":  # programs measure the file after that
                opened.file.drop_headroom()
            complete = opened.file.checkpoint(truncate=mode == "truncate")
        if not complete:
            return DONE, _one_row(busy=int(mode != "passive"), log=frames, checkpointed=0), False
        left = 0 if mode == "truncate" else frames
        return DONE, _one_row(busy=0, log=left, checkpointed=left), False

    def _restore(self, request: Request, interruption: Interruption) -> Result:
        """It leaves no receipt, but a ledger of another name, so a resend never repeats it."""
        try:
            restoration = Restoration(self._path, request.option("restore"), interruption)
            if request.option("keep") is not False or self._opened is None:
                restoration.keep_copy(self._opened)
            restoration.run(self._lifecycle, self._opened, self.rollback)
        except apsw.BusyError:
            raise Wait(self._foreign_holder()) from None
        except (apsw.Error, sqlite3.Error, OSError) as error:
            return SPOILED, wire.failure(translate(error, self._path)), False
        _log.info("%s: restored for %s", self._path, request.client)
        self.open()
        kept = restoration.kept and os.fsencode(os.path.basename(restoration.kept))
        return DONE, _one_row(kept=kept), False

    def _obstacle(self, error: Exception) -> Exception:
        """What to raise when the file can't be opened or locked."""
        if isinstance(error, apsw.BusyError):
            return Wait(self._foreign_holder())
        self._lifecycle.after_error(error)
        self._lifecycle.health.require_sound()
        return translate(error, self._path)

    def _foreign_holder(self) -> str:
        self._direct_writers.note_lock(self._clock())
        holder = filesystems.lock_holder(self._path + "-shm", _WAL_WRITE_LOCK)
        holder = holder or filesystems.lock_holder(self._path, None) or "another program"
        return f"{holder} holds a lock on the file, outside the broker"


def _one_row(**columns: object) -> bytes:
    return wire.pack((wire.OK, [(1, None, tuple(columns), [tuple(columns.values())])]))


def _only_rebuilds(request: Request) -> bool:
    try:
        steps = wire.decode_steps(request.body)
    except wire.Malformed:
        return False
    return (
        request.op == wire.WRITE
        and bool(steps)
        and all(scanning.is_rebuild(step[0]) for step in steps)
    )
