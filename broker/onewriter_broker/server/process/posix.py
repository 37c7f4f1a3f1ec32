"""Linux and macOS."""

import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onewriter_broker.server.control import Server

_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_FORWARDED = {signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT}
_DESCRIPTORS = 65536, 24576, 10240, 4096, 1024  # macOS has a limit below its hard one

_log = logging.getLogger("onewriter")


def hold_signals(*, with_command: bool = False) -> set[signal.Signals]:
    """Call before any thread is started, so that only `Process` is given these."""
    held = _ENDING | (_FORWARDED | {signal.SIGCHLD} if with_command else set())
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        held.remove(signal.SIGHUP)  # under nohup
    # macOS discards a SIGCHLD that has no handler, even while it is blocked.
    signal.signal(signal.SIGCHLD, (lambda *_: None) if with_command else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, held)
    return held


def detach(directory: str, lock: int) -> int | None:
    """Go on in a child, which nobody has to collect. Returns the directory's lock."""
    if os.fork():
        os._exit(0)
    os.set_inheritable(lock, False)
    return lock


class Process:
    def __init__(self, server: "Server", signals: set[signal.Signals]) -> None:
        self._server = server
        self._signals = signals
        self._child = 0
        self._status: int | None = None
        self._asked = False
        self._ended = threading.Event()
        self._mutex = threading.Lock()
        server.on_stop = self._stop

    def start_command(self, command: Sequence[str]) -> None:
        """If it can't be started, the broker leaves with the status that a shell would give."""
        try:
            self._child = os.posix_spawnp(
                command[0],
                list(command),
                os.environ,
                setsigmask=(),
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except (OSError, ValueError) as error:
            self._status = 127 if isinstance(error, FileNotFoundError) else 126
            _log.error("can't run %s: %s", command[0], getattr(error, "strerror", error))
            self._server.leave()

    def run(self) -> int:
        """Serve until told to stop or the command ends, and return the exit status."""
        _allow_many_descriptors()
        threading.Thread(
            target=self._wait_for_signals, name="onewriter-signals", daemon=True
        ).start()
        _tell_systemd_ready()
        self._server.run()
        if self._child:
            self._ended.wait()
        return int(self._server.lost_directory) if self._status is None else self._status

    def _stop(self) -> None:
        if not self._forward(signal.SIGTERM):
            self._server.leave()

    def _wait_for_signals(self) -> None:
        while True:
            number, sent_by_process = _next_signal(self._signals)
            if number == signal.SIGCHLD:
                self._reap_child()
            elif self._child and number in _FROM_TERMINAL and not sent_by_process:
                pass  # the terminal has sent it to the command as well
            elif not self._forward(number) and number in _ENDING:
                self._server.call_soon(self._leave)

    def _leave(self) -> None:
        _log.info("stopping at once" if self._asked else "stopping")
        self._server.leave(at_once=self._asked)
        self._asked = True

    def _forward(self, number: int) -> bool:
        with self._mutex:
            if self._child:
                os.kill(self._child, number)
            return bool(self._child)

    def _reap_child(self) -> None:
        with self._mutex:
            pid, status = os.waitpid(self._child, os.WNOHANG) if self._child else (0, 0)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._status, self._child = code if code >= 0 else 128 - code, 0
                self._server.call_soon(self._server.leave)
                self._ended.set()


def _next_signal(signals: set[signal.Signals]) -> tuple[int, bool]:
    if hasattr(signal, "sigwaitinfo"):
        details = signal.sigwaitinfo(signals)
        return details.si_signo, details.si_code <= 0
    return signal.sigwait(signals), not _is_in_the_foreground()  # macOS doesn't name the sender


def _is_in_the_foreground() -> bool:
    """Whether a terminal's Ctrl-C comes to this process, wherever its standard input leads."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _allow_many_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in _DESCRIPTORS:
        wanted = most if hard == resource.RLIM_INFINITY else min(hard, most)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


def _tell_systemd_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
            notifier.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
