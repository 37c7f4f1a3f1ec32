"""Windows has no signals to pass on: Ctrl-C reaches every process of the console by itself."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onewriter._protocol import lockfile
from onewriter._system import windows_commands

if TYPE_CHECKING:
    from onewriter_broker.server.control import Server

assert sys.platform == "win32"

_LOCK_TIMEOUT = 30.0

_log = logging.getLogger("onewriter")


def hold_signals(*, with_command: bool = False) -> set[signal.Signals]:
    return {signal.SIGINT, signal.SIGTERM, signal.SIGBREAK}


def detach(directory: str, lock: int) -> int | None:
    """Take the lock that our starter now lets go of. None if another broker got it first."""
    os.write(1, b"\n")
    give_up = time.monotonic() + _LOCK_TIMEOUT
    while (taken := lockfile.acquire(directory)) is None:
        held = lockfile.inspect(directory)
        if (held and held.owner) or time.monotonic() > give_up:
            return None
        time.sleep(0.002)
    return taken


class Process:
    def __init__(self, server: "Server", signals: set[signal.Signals]) -> None:
        self._server = server
        self._child: subprocess.Popen[bytes] | None = None
        self._status: int | None = None
        self._asked = False
        server.on_stop = self._stop
        for number in signals:
            signal.signal(number, lambda *_: server.call_soon(self._leave))

    def start_command(self, command: Sequence[str]) -> None:
        try:
            self._child = windows_commands.start(command, dict(os.environ))
        except (OSError, ValueError) as error:
            self._status = 127 if isinstance(error, FileNotFoundError) else 126
            _log.error("can't run %s: %s", command[0], getattr(error, "strerror", error))
            self._server.leave()
        else:
            threading.Thread(target=self._leave_after, args=(self._child,), daemon=True).start()

    def run(self) -> int:
        self._server.run()
        if self._child:
            return windows_commands.status_of(self._child)
        return int(self._server.lost_directory) if self._status is None else self._status

    def _leave_after(self, child: "subprocess.Popen[bytes]") -> None:
        child.wait()
        self._server.call_soon(self._server.leave)

    def _stop(self) -> None:
        if self._child:
            self._child.terminate()
        else:
            self._server.leave()

    def _leave(self) -> None:
        if self._child is None:
            self._server.leave(at_once=self._asked)
            self._asked = True
