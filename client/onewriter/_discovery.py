"""Finds the broker for a file, starting one where there is none."""

import os
import subprocess
import sys
import threading
import time

from onewriter import _lockfile, _wire
from onewriter._channel import exchange
from onewriter._errors import Unavailable

# The broker must come from where this package came from, not from the working directory.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]];"
    " from onewriter_broker.autostart import main; main(sys.argv[2], int(sys.argv[3]))"
)

# A child forked while we hold a directory's lock would keep it for life, with no broker behind it.
_handing_over = threading.RLock()
os.register_at_fork(
    before=_handing_over.acquire,
    after_in_parent=_handing_over.release,
    after_in_child=_handing_over._at_fork_reinit,  # type: ignore[attr-defined]
)


class NotYet(Exception):
    """No broker could take the file just now; the text says why."""


class NoBroker(NotYet):
    """Nobody owns the directory, and starting a broker isn't allowed."""


def locate(path: str, autostart: bool, deadline: float, opener: int = _wire.OPEN) -> str:
    """The socket of the thread that writes a real path. Raises an `sqlite3.Error` if none can."""
    directory = os.path.dirname(path)
    held = _lockfile.find(directory, path)
    if held is None:
        if not autostart:
            raise NoBroker(f"no broker owns {directory}; start one with `onewriter serve`")
        start(directory, deadline)
        held = _lockfile.find(directory, path)
    if held is None:
        raise NotYet(f"no broker owns {directory}")
    control = held.socket()
    if control is None or held.owner is None:
        raise NotYet(f"{held} is not listening")
    name = os.path.join(held.owner.below, os.path.relpath(path, held.directory))
    patience = min(5.0, max(0.05, deadline - time.monotonic()))
    socket = exchange(control, (opener, _wire.PROTOCOL, os.fsencode(name)), patience)
    if socket is None:
        raise NotYet(f"{held} does not answer")
    return os.path.join(os.path.dirname(control), socket)


def start(directory: str, deadline: float) -> None:
    """Take the lock and pass it to a new broker, so that of many clients only one starts any."""
    try:
        with _handing_over:
            lock = _lockfile.acquire(directory)
            if lock is None:
                return
            try:
                starter = _spawn(directory, lock)
            finally:
                os.close(lock)
    except OSError as error:
        raise Unavailable(f"can't start a broker for {directory}: {error}") from None
    # The starter exits once its detached child listens, or has said why it can't.
    try:
        _, complaint = starter.communicate(timeout=max(0.0, deadline - time.monotonic()))
    except BaseException as error:
        threading.Thread(target=starter.communicate, daemon=True).start()
        if isinstance(error, subprocess.TimeoutExpired):
            raise NotYet("its broker is still starting") from None
        raise
    # One that was killed says nothing, and is simply started again.
    if starter.returncode > 0 and (lines := complaint.decode(errors="replace").splitlines()):
        raise Unavailable(f"can't start a broker for {directory}: {lines[-1]}")


def _spawn(directory: str, lock: int) -> "subprocess.Popen[bytes]":
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    return subprocess.Popen(
        [
            os.environ.get("ONEWRITER_PYTHON") or sys.executable,
            "-c",
            _BOOTSTRAP,
            packages,
            directory,
            str(lock),
        ],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=(lock,),
        start_new_session=True,
    )
