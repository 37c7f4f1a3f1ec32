"""The detached broker that a client starts. The client has taken the lock, and passes it on.

The process that the client started exits with 0 once the broker listens, or else with 1 and the
reason on standard error. The broker is its child, and so nobody's that has to collect it.
"""

import os
import sys
from contextlib import suppress

from onewriter_broker import logs, ownership, settings
from onewriter_broker.process import Process, hold_signals
from onewriter_broker.runtime import Runtime
from onewriter_broker.server import Server

_LISTENING = b"\0"


def main(directory: str, lock: int) -> None:
    from_broker, to_starter = os.pipe()
    if os.fork():
        os.close(lock)
        os.close(to_starter)
        with open(from_broker, "rb") as pipe:
            word = pipe.read()
        if word != _LISTENING:
            os.write(2, word)
        os._exit(word != _LISTENING)
    os.close(from_broker)
    os.set_inheritable(lock, False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _serve(directory, lock, to_starter)


def _serve(directory: str, lock: int, to_starter: int) -> None:
    try:
        signals = hold_signals()
        chosen = settings.load()
        runtime = Runtime(directory, chosen.socket_dir)
        logs.start(chosen.log_level, runtime.log)
        server = Server(directory, lock, runtime, chosen, automatic=True)
    except Exception as error:
        ownership.release(directory, lock)
        os.write(to_starter, str(error).encode(errors="replace"))
        os._exit(1)
    os.chdir("/")  # so that it keeps no directory from being unmounted
    os.environ.pop("NOTIFY_SOCKET", None)  # that is the client's line to systemd
    with suppress(BrokenPipeError):  # the starter was killed; clients may be waiting all the same
        os.write(to_starter, _LISTENING)
    os.close(to_starter)
    sys.exit(Process(server, signals).run())
