"""The least that a broker of this design could do: one loop, with group commit and a receipt row.

It checks nothing, and survives no error. As a program, it takes the path of the database.
"""

import os
import select
import socket
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

import msgpack

from onewriter_bench.contenders.direct import PRAGMAS

WRITE, BEGIN, STATEMENT, COMMIT = range(4)

_SPIN = 0.0002
_LONGEST_GROUP = 0.02


@contextmanager
def socket_in(directory: Path) -> Iterator[str]:
    """A path that is short enough, however long the directory's is."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/bare.sock"
    finally:
        os.close(descriptor)


def receive_soon(peer: socket.socket) -> Any:
    """One small message, which is spun for first."""
    give_up = monotonic() + _SPIN
    while monotonic() < give_up:
        try:
            return msgpack.unpackb(peer.recv(1 << 16, socket.MSG_DONTWAIT), use_list=False)
        except BlockingIOError:
            pass
    return msgpack.unpackb(peer.recv(1 << 16), use_list=False)


class _Server:
    def __init__(self, database: Path) -> None:
        import apsw  # never in the benchmark's own process, which has the standard SQLite

        self._db = apsw.Connection(str(database))
        self._run = self._db.cursor().execute
        for name, value in PRAGMAS.items():
            self._run(f"PRAGMA {name}={value}").fetchall()
        self._run("CREATE TABLE receipts(id INTEGER PRIMARY KEY, body)")
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_in(database.parent) as path:
            self._listener.bind(path)
        self._listener.listen(1024)
        self._poller = select.epoll()
        self._poller.register(self._listener, select.EPOLLIN)
        self._peers: dict[int, tuple[socket.socket, msgpack.Unpacker]] = {}
        self._queue: deque[tuple[socket.socket, Any]] = deque()
        self._pack = msgpack.Packer().pack

    def serve(self) -> None:
        members = 0
        while True:
            spin_until = monotonic() + (_SPIN if members == 1 else 0)
            while not self._queue:
                self._take(0 if monotonic() < spin_until else -1)
            members = self._commit_a_group()

    def _take(self, seconds: float) -> None:
        for descriptor, _ in self._poller.poll(seconds):
            if descriptor not in self._peers:
                peer = self._listener.accept()[0]
                self._peers[peer.fileno()] = peer, msgpack.Unpacker(use_list=False)
                self._poller.register(peer, select.EPOLLIN)
                continue
            peer, messages = self._peers[descriptor]
            if data := peer.recv(1 << 16):
                messages.feed(data)
                for message in messages:
                    self._queue.append((peer, message))
            else:
                self._poller.unregister(peer)

    def _commit_a_group(self) -> int:
        run, queue, full_at = self._run, self._queue, monotonic() + _LONGEST_GROUP
        replies: dict[socket.socket, list[bytes]] = {}
        receipts = []
        run("BEGIN IMMEDIATE")
        while queue and monotonic() < full_at:
            peer, (op, number, statements) = queue.popleft()
            if savepoint := op == BEGIN or len(statements) > 1:
                run("SAVEPOINT member")
            reply = self._pack([run(sql, values).fetchall() for sql, values in statements])
            if op == BEGIN:
                self._converse(peer)
            if savepoint:
                run("RELEASE member")
            receipts.append((number, reply))
            replies.setdefault(peer, []).append(reply)
            if not queue:
                self._take(0)
        run("REPLACE INTO receipts VALUES (1, ?)", (self._pack(receipts),))
        run("COMMIT")
        for peer, its_own in replies.items():
            peer.sendall(b"".join(its_own))
        return len(receipts)

    def _converse(self, peer: socket.socket) -> None:
        peer.send(self._pack(None))
        while (message := receive_soon(peer))[0] != COMMIT:
            cursor, columns, rows = self._run(*message[2]), None, []
            for row in cursor:
                columns = columns or cursor.get_description()
                rows.append(row)
            peer.send(self._pack((rows, columns, self._db.changes(), self._db.last_insert_rowid())))


if __name__ == "__main__":
    server = _Server(Path(sys.argv[1]))
    print("ready", flush=True)
    server.serve()
