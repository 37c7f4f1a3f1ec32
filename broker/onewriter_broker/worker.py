"""One file's thread: its socket, its scheduler and its store. No message crosses a thread."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

from onewriter_broker.core.scheduler import Scheduler
from onewriter_broker.core.store import Misplaced, Store
from onewriter_broker.port import Port
from onewriter_broker.settings import Settings

_log = logging.getLogger("onewriter")


class KeptStore(Store, Protocol):
    """A store, and what its worker does with it between groups."""

    def open(self) -> None:
        """Called once, before any client is welcomed. Raises only `Misplaced`."""

    def tend(self, idle_for: float) -> float:
        """Housekeeping. Returns when to be called again, if nothing happens before."""

    def report(self) -> dict[str, Any]:
        """For `status`, from another thread."""

    def may_close(self) -> bool:
        """Whether being unused is enough to close it."""

    def close(self) -> None: ...


class Worker:
    def __init__(
        self, path: str, port: Port, store: KeptStore, settings: Settings, ended: Callable[[], None]
    ) -> None:
        self.path = path
        self.port = port
        self.leaving = self.done = False
        self._store = store
        self._ended = ended
        self._scheduler = Scheduler(path, store, port, settings, time.monotonic)
        port.on_message = self._scheduler.receive
        port.on_malformed = self._scheduler.roster.refuse
        self._thread = threading.Thread(target=self._run, name="onewriter-worker")
        self._thread.start()

    def leave(self, *, patient: bool = False, at_once: bool = False) -> None:
        """From the main thread: finish what was accepted, close the file and say goodbye."""
        self.leaving = True
        self._scheduler.leave(patient=patient, at_once=at_once)  # it only lowers two numbers
        self.port.ring()

    def unused_for(self, now: float) -> float:
        if self._scheduler.idle and self._store.may_close():
            return now - self._scheduler.last_active
        return 0.0

    def report(self) -> dict[str, Any]:
        """From the main thread, so that it answers whatever the writer is doing."""
        scheduler, now = self._scheduler, time.monotonic()
        state, running, totals = scheduler.holder.current, scheduler.running, scheduler.group.totals
        holder = None
        if job := running or (state and state.latest):
            holder = {
                "pid": job.client.pid,
                "program": job.client.program,
                "seconds": now - (state.since if state else scheduler.running_since),
                "statement": job.statement(),
            }
        return {
            "path": self.path,
            "clients": [{"pid": c.pid, "program": c.program} for c in scheduler.roster.present()],
            "queued": len(scheduler.queue),
            "holder": holder,
            "waiting_for": scheduler.obstacle or None,
            "requests": totals.requests,
            "commits": totals.groups,
            "commit_seconds": totals.commit_seconds,
            "reruns": totals.reruns,
            **self._store.report(),
        }

    def _run(self) -> None:
        try:
            try:
                self._store.open()
                if self._store.crashed:
                    self._scheduler.resumption.after_crash(time.monotonic())
                self._serve()
            except Misplaced:
                _log.warning("%s: it is no longer in this broker's directory", self.path)
            finally:
                self.leaving = True
                self._store.close()
            self._scheduler.say_goodbye()
        except Exception:
            # With no goodbye, clients resend to the next worker, and receipts sort it out.
            _log.exception("%s: its worker failed, and will be started again", self.path)
        finally:
            self.port.close()
            self.done = True
            self._ended()

    def _serve(self) -> None:
        scheduler, port, store, clock = self._scheduler, self.port, self._store, time.monotonic
        wake = 0.0
        while not scheduler.finished:
            if not port.poll() and wake > (now := clock()):
                port.wait(wake - now)
                port.poll()
            now = clock()
            for peer in port.suspects(now):
                self._check_on(peer)
            wake = scheduler.advance()
            if not scheduler.group.open:
                wake = min(wake, store.tend(now - scheduler.last_active))

    def _check_on(self, peer: bytes) -> None:
        roster = self._scheduler.roster
        if client := roster.by_peer.get(peer):
            roster.probe(client)
        if peer not in roster.by_peer:
            self.port.forget(peer)
