"""Keeps the right file open and in order between groups: follows its path, settles its WAL after a
crash, checkpoints, and prunes receipts.
"""

import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import apsw

from onewriter_broker.core.request import Request
from onewriter_broker.core.store import NEVER, Wait
from onewriter_broker.disk import openers
from onewriter_broker.disk.open_files import FileClaim
from onewriter_broker.settings import Settings
from onewriter_broker.sqlite.authorizer import Authorizer
from onewriter_broker.sqlite.drop_in.statements import DropIn
from onewriter_broker.sqlite.executor import Executor
from onewriter_broker.sqlite.file import forensics
from onewriter_broker.sqlite.file.connection import CHECKPOINT_PAGES
from onewriter_broker.sqlite.file.direct_writers import DirectWriters
from onewriter_broker.sqlite.file.errors import suggests_damage
from onewriter_broker.sqlite.file.identity import SAME, TOUCHED, Signature, signature
from onewriter_broker.sqlite.file.open_file import LARGE_WAL, File
from onewriter_broker.sqlite.file.quarantine import Quarantine
from onewriter_broker.sqlite.ledger import Ledger
from onewriter_broker.sqlite.plans import Plans
from onewriter_broker.sqlite.runner import Runner

_REST_AFTER = 1.0  # an idle database is tidied, and its WAL emptied, after this long
_LOOK_EVERY = 0.1  # at the path, while the WAL could be laid over another file
_WATCH_EVERY = 0.5  # for direct writers, while nobody writes through us
_QUIET = 0.025  # a new file is left alone until it has not changed for this long
_CLOSING_PATIENCE = 1.0
_LONGEST_VALUE = 1_000_000_000
_KEPT_IN_WAL = (
    "it stays in WAL mode despite --journal-mode delete, because a program has it open; to switch"
    " it, end all such programs, run `onewriter stop`, and write to it again"
)

_log = logging.getLogger("onewriter")


class Opened:
    """All that belongs to one connection."""

    def __init__(
        self,
        file: File,
        plans: Plans,
        settings: Settings,
        clock: Callable[[], float],
        direct_writers: DirectWriters,
    ) -> None:
        self.file = file
        self.ledger = None
        if not settings.no_receipts:
            inode = file.identity.inode
            self.ledger = Ledger(file.connection, file.path, inode, settings.key_ttl, clock)
        pages = 0 if settings.external_checkpoints else CHECKPOINT_PAGES
        authorizer = Authorizer(not settings.no_receipts, pages, settings.journal_mode)
        self.executor = Executor(file.connection, authorizer, plans, settings.max_result)
        self.drop_in = DropIn(file.connection, self.executor, settings.borrow == "always")
        self.runner = Runner(
            file,
            self.executor,
            self.drop_in,
            self.ledger,
            lambda: direct_writers.locked_out(clock()),
        )
        longest = 2 * max(settings.max_message, settings.max_result, 128 << 20)
        file.db.limit(apsw.SQLITE_LIMIT_LENGTH, min(longest, _LONGEST_VALUE))
        self.settled = not file.wal_size()
        self.dirty = False  # the connection is to be replaced
        self.data_version: int | None = None
        self.schema_version: int | None = None
        self.ledger_is_stale = True


class Lifecycle:
    def __init__(
        self, path: str, settings: Settings, claim: FileClaim, clock: Callable[[], float]
    ) -> None:
        self.health = Quarantine(path)
        self.met_damage = False  # SQLite has called it corrupt, which `tend` looks into
        self.direct_writers = DirectWriters(path)
        self.history = 0  # rises whenever the data may have changed in ways that we have not seen
        self.checkpoints = not settings.external_checkpoints
        self._path = path
        self._settings = settings
        self._claim = claim
        self._clock = clock
        self._wants_wal = settings.journal_mode == "wal"
        self._kept_in_wal = False  # though that isn't wanted
        self._opened: Opened | None = None
        self._plans = Plans()
        self._replaced = False
        self._last_left: Signature | None = None
        self._floors: dict[bytes, int] = {}  # confirmed before the ledger was read
        self._is_kept = False  # open, for the sake of a direct writer
        self._has_ledger = False  # as the file was last left
        self._look_at = self._rest_at = self._watch_at = self._keep_until = 0.0

    def current(self) -> Opened:
        """The connection to what is at the path now."""
        self._follow_path()
        if self._opened and self._opened.dirty:
            self.close()
        if self._opened is None:
            self._opened = self._open()
            self._rest_at = 0.0
            self.health.opened(changed=self._replaced)
            self._replaced = False
        return self._opened

    def current_if_changed(self, *, look: bool) -> Opened | None:
        """`current`, but a file that was closed stays so, unless something has happened to it."""
        if self._opened is None and (self._is_as_left() or not signature(self._path)[0]):
            return None
        if not look and self._opened and not self._opened.dirty:
            return self._opened
        self._follow_path()
        return self.current() if signature(self._path)[0] else None

    def make_ready(self, opened: Opened, request: Request) -> None:
        interrupted = self.health.probing
        if interrupted:
            self.health.cancel()  # its read lock would keep us out, without WAL or on leaving it
        self._leave_unwanted_wal(opened)
        opened.file.make_ready(request.options.layout, request.client.umask)
        if interrupted and opened.file.wal:
            self.health.resume()
        warned, self._kept_in_wal = self._kept_in_wal, opened.file.wal and not self._wants_wal
        if self._kept_in_wal and not warned:
            _log.warning("%s: %s", self._path, _KEPT_IN_WAL)

    def begin(self, opened: Opened) -> None:
        connection = opened.file.connection
        try:
            if not opened.settled:
                self._settle(opened)
            connection.run("BEGIN IMMEDIATE")
            self.catch_up(opened)
            if opened.ledger_is_stale and opened.ledger:
                opened.ledger.load()
                opened.ledger.retention.confirm(self._floors)
                self._floors = {}
                opened.ledger_is_stale = False
        except BaseException:
            self.rollback(opened)
            raise

    def catch_up(self, opened: Opened, *, lent: bool = False) -> None:
        """Notice what other connections have committed: a borrower's, or another program's."""
        connection = opened.file.connection
        version = connection.value("PRAGMA data_version")
        if version == opened.data_version:
            return
        commits = opened.file.take_others_commits()
        if not lent and (commits or opened.data_version is not None):
            self._note_direct_commits(commits)
        cookie = connection.value("PRAGMA schema_version")
        if not lent or cookie != opened.schema_version:
            opened.executor.check_schema(usual_settings=not opened.drop_in.settings.active)
        self.history += lent
        opened.data_version, opened.schema_version, opened.ledger_is_stale = version, cookie, True

    def take_back(self, *, repaired: bool) -> None:
        """A borrower has finished. It leaves the checkpoints to us."""
        if opened := self._opened:
            opened.dirty |= repaired  # an edited schema shows only to a new connection
            try:
                self.catch_up(opened, lent=True)
                opened.file.count_borrowed_frames()
                opened.file.note_origin()
                opened.file.keep_headroom()
            except (apsw.Error, OSError, UnicodeDecodeError):
                opened.dirty = True
        if repaired:
            self.health.check_again()
        self._rest_at = 0.0

    def commit(self, opened: Opened) -> None:
        if opened.file.db.in_transaction:
            opened.settled = False
            opened.file.connection.run("COMMIT")
            opened.settled = True
        if opened.ledger:
            opened.ledger.committed()
            opened.file.identity.page_to_sample = opened.ledger.root_page
        self._rest_at = 0.0

    def rollback(self, opened: Opened) -> None:
        try:
            if opened.file.db.in_transaction:
                opened.file.connection.run("ROLLBACK")
        except apsw.Error:
            opened.dirty = True
        if opened.ledger:
            opened.ledger.rolled_back()
        if not opened.settled:
            opened.data_version = None
            if opened.ledger:
                opened.ledger.name = b""  # the commit that failed may have left a row: read it all

    def try_to_settle(self, opened: Opened) -> None:
        try:
            self._settle(opened)
        except apsw.Error:
            self.rollback(opened)

    def after_error(self, error: BaseException) -> None:
        if suggests_damage(error):
            self.health.suspect()
        elif self._opened and isinstance(error, apsw.ReadOnlyError):
            self._opened.dirty = True  # its permissions may be mended

    def confirm(self, floors: dict[bytes, int]) -> None:
        if self._opened and self._opened.ledger:
            self._opened.ledger.retention.confirm(floors)
            self._rest_at = 0.0
        elif len(self._floors) < self._settings.max_clients:
            self._floors.update(floors)

    def tend(self, idle_for: float) -> float:
        """Housekeeping, between groups. Returns when to be called again."""
        if self.met_damage:
            self.met_damage = False
            self.health.suspect()
        now = self._clock()
        try:
            if now >= self._watch_at:
                self._watch(now, idle_for)
            return min(self._tend(now, idle_for), self.health.tend(now), self._watch_at)
        except (apsw.Error, sqlite3.Error, OSError, Wait) as error:
            _log.debug("%s: housekeeping is put off: %s", self._path, error)
            self._rest_at = now + _REST_AFTER
            return self._rest_at

    def start_over(self) -> None:
        """The file was restored, and nothing that was known of it still holds."""
        self.close()
        forensics.close_case(self._path)
        self.health = Quarantine(self._path)
        self.history += 1

    def may_close(self) -> bool:
        """A large WAL is seen through, so that it shrinks once its reader has gone."""
        return not self._is_kept and (not self.checkpoints or self._wal_size() < LARGE_WAL)

    def report(self) -> dict[str, Any]:
        """Safe to call from another thread."""
        opened, health = self._opened, self.health
        index = opened.file.identity.seen if opened else None
        wal_bytes = signature(self._path + "-wal")[1]
        unnoticed = opened is None and self.direct_writers.have_written_since()
        warnings = [*health.warnings, *filter(None, [self.direct_writers.refusal])]
        if self._kept_in_wal:
            warnings.append(_KEPT_IN_WAL)
        if wal_bytes >= LARGE_WAL and index and index.frames > index.copied:
            waits_for = "a reader" if self.checkpoints else "an outside checkpoint"
            warnings.append(f"the WAL has grown to {wal_bytes >> 20} MiB, waiting for {waits_for}")
        return {
            "journal": opened and opened.file.ready and ("wal" if opened.file.wal else "rollback"),
            "wal_bytes": wal_bytes,
            "checkpoint_lag": max(index.frames - index.copied, 0) if index else 0,
            "foreign_commits": self.direct_writers.commits or int(unnoticed),
            "direct_writers": self.direct_writers.report(),
            "health": "quarantined" if health.damage else "ok",
            "damage": health.damage[:5],
            "warnings": warnings,
        }

    def leave_complete(self) -> None:
        """The last unmodified program has closed the file, and may copy it or move it next."""
        self._follow_path()
        if self._opened and self._must_keep():
            self._put_to_rest(self._opened, 0.0)
        else:
            self.close(patience=0.0)

    def drop_ledger(self, told: set[bytes]) -> None:
        """Unless it has a key, or a receipt for any but the clients that are `told` otherwise."""
        if self._opened is None and not (self._has_ledger and self.direct_writers.is_same_file()):
            return
        self._follow_path()
        if (self._opened or signature(self._path)[1]) and (opened := self.current()).ledger:
            opened.ledger.load()
            self._change_ledger(opened, lambda ledger: ledger.drop_unless_needed(told))

    def close(self, patience: float = _CLOSING_PATIENCE) -> None:
        self.health.cancel()
        with suppress(apsw.Error, OSError, Wait):
            self._follow_path()
        if opened := self._opened:
            try:
                with suppress(apsw.Error, sqlite3.Error, OSError):
                    self._put_to_rest(opened, patience)
                    if opened.file.ready and not (opened.file.closed or self.health.damage):
                        self._leave_unwanted_wal(opened)
            finally:
                self._opened = None
                opened.file.close()
                self._last_left = signature(self._path)
                self._has_ledger = bool(opened.ledger and opened.ledger.root_page)
                self.direct_writers.note_left()
                self._claim.let_go()

    def _put_to_rest(self, opened: Opened, patience: float) -> None:
        if (verdict := opened.file.identity.look()) not in (SAME, TOUCHED):
            opened.file.abandon(verdict, at_once=True)
            return
        opened.file.drop_headroom()
        with suppress(apsw.Error, sqlite3.Error):
            self._change_ledger(opened, lambda ledger: ledger.tidy(closing=True))
        give_up = time.monotonic() + patience
        while opened.file.wal_size() and self.checkpoints:
            if opened.file.checkpoint(truncate=True) or time.monotonic() > give_up:
                break
            time.sleep(0.02)
        self.history += opened.file.connection.value("PRAGMA data_version") != opened.data_version

    def _leave_unwanted_wal(self, opened: Opened) -> None:
        """Tried before the first write, and again on closing, when its users may have gone."""
        if self._wants_wal or not opened.file.wal:
            return
        dirty, opened.dirty = opened.dirty, True  # a failure may leave it between the two modes
        opened.file.leave_wal()
        opened.dirty = dirty
        if not opened.file.wal:
            _log.info("%s: switched from WAL to a rollback journal", self._path)
            self._kept_in_wal, opened.data_version = False, None
            self.history += 1

    def _open(self) -> Opened:
        if self._replaced:
            before = signature(self._path)
            time.sleep(_QUIET)
            if signature(self._path) != before:
                raise Wait("another program is replacing the file")
        as_left = self._is_as_left()
        direct = self.direct_writers
        written, suspect = direct.have_written_since(), direct.may_be_stranded()
        self._claim.take(self._path)
        with ExitStack() as undo:
            undo.callback(self._claim.let_go)
            file = File(self._path, self._last_left, wants_wal=self._wants_wal)
            undo.callback(file.close)
            self._claim.take(self._path)
            if suspect or direct.refusal:
                direct.require_none_stranded()
            opened = Opened(file, self._plans, self._settings, self._clock, direct)
            undo.pop_all()
        direct.note_opened()
        if written:
            self._note_direct_commits(file.identity.commits_in_wal())
        self.history += not as_left
        return opened

    def _is_as_left(self) -> bool:
        return signature(self._path) == self._last_left and not signature(self._path + "-wal")[1]

    def _follow_path(self) -> None:
        if (opened := self._opened) is None:
            return
        verdict = opened.file.identity.look()
        if verdict is TOUCHED:
            opened.file.db.release_memory()
        elif verdict is not SAME:
            self.health.cancel()
            try:
                opened.file.abandon(verdict)
            finally:
                if opened.file.closed:
                    _log.warning("%s: opening it afresh: %s", self._path, verdict)
                    self._opened, self._replaced = None, True
                    self.history += 1
                    self._claim.let_go()

    def _settle(self, opened: Opened) -> None:
        """Commit one synced change, before anything in the WAL is believed.

        A commit that was written but not synced may yet appear in a recovery, or vanish in a power
        cut. This one overwrites its frames if it is unseen, and syncs them if it is seen.
        """
        connection = opened.file.connection
        connection.run("BEGIN IMMEDIATE")
        connection.run(f"PRAGMA user_version={connection.value('PRAGMA user_version')}")
        connection.run("COMMIT")
        opened.settled = True
        self.history += 1

    def _note_direct_commits(self, count: int) -> None:
        now = self._clock()
        self.direct_writers.note_commits(max(count, 1), now)
        self.history += 1
        self._rest_at = now + _REST_AFTER  # while we have the file open, they don't empty its WAL

    def _watch(self, now: float, idle_for: float) -> None:
        direct = self.direct_writers
        half_way = min(self._settings.close_after, self._settings.idle_exit) / 2  # to being closed
        self._watch_at = now + min(_WATCH_EVERY, half_way / 2)
        if self._opened is None and direct.have_written_since():
            if direct.look():
                direct.note_opened()  # so that a refusal is not tried again and again
                self._note_direct_commits(self.current().file.identity.commits_in_wal())
            else:
                self._note_direct_commits(1)
                direct.note_left()
        if self._opened and self._opened.file.has_others_commits():
            self._follow_path()
            if self._opened:
                self.catch_up(self._opened)
        if idle_for >= half_way and now >= self._keep_until:
            self._keep_until, self._is_kept = now + half_way, self._must_keep()

    def _must_keep(self) -> bool:
        """Where it can't be told who else has the file open, any of them may be a direct writer."""
        shared = self._opened is not None and self._opened.file.identity.is_open_elsewhere()
        return shared and (not openers.KNOWN or self.direct_writers.look())

    def _wal_size(self) -> int:
        return self._opened.file.wal_size() if self._opened else 0

    def _tend(self, now: float, idle_for: float) -> float:
        if self._opened is None:
            return NEVER
        due = self.checkpoints and self._opened.file.checkpoint_due
        resting = idle_for >= _REST_AFTER and now >= self._rest_at
        if (
            due
            or resting
            or (idle_for >= _LOOK_EVERY and now >= self._look_at)
            or self._claim.asked
        ):
            self._look_at = now + _LOOK_EVERY
            self._claim.asked = False
            self._follow_path()
        if (opened := self._opened) is None:
            return NEVER
        if resting:
            self._rest(opened, now)
        elif due:
            self._checkpoint(opened.file, truncate=opened.file.wal_size() >= LARGE_WAL)
        if idle_for < _REST_AFTER:
            return now + _LOOK_EVERY
        return min(self._rest_at, self._look_at) if opened.file.wal_size() else self._rest_at

    def _rest(self, opened: Opened, now: float) -> None:
        untidy_in = opened.ledger.untidy_in() if opened.ledger else NEVER
        if untidy_in <= 0:
            untidy_in = _REST_AFTER
            tidied = self._change_ledger(opened, lambda ledger: ledger.tidy(closing=False))
            if tidied and opened.ledger:
                untidy_in = opened.ledger.untidy_in()
        self._rest_at = now + untidy_in
        if not self.checkpoints or not opened.file.wal_size():
            return
        if self.health.probing or not self._checkpoint(opened.file, truncate=True):
            self._rest_at = min(self._rest_at, now + _REST_AFTER)

    def _checkpoint(self, file: File, *, truncate: bool) -> bool:
        if not file.checkpoint():
            return False
        if file.identity.is_short():
            self.health.suspect()
        return not truncate or file.checkpoint(truncate=True)

    def _change_ledger(self, opened: Opened, change: Callable[[Ledger], None]) -> bool:
        ledger = opened.ledger
        if not (ledger and ledger.root_page and opened.file.ready) or self.health.damage:
            return False
        if opened.file.has_drop_in_connections():
            return False  # our commit would make their snapshots too old to write on
        self.begin(opened)
        try:
            if ledger.root_page:
                change(ledger)
            self.commit(opened)
        except BaseException:
            self.rollback(opened)
            raise
        return True
