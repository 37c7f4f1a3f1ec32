"""How a socket is reached from its path: directly, or on loopback TCP with CURVE.

For TCP, the path is a private file with the port and the socket's public key. That key is new for
each socket and never sent, and no handshake succeeds without it. So it keeps out other users, and
keeps a message from reaching a later broker that gets the same port.
"""

import json
import os
import stat

import zmq

from onewriter import _system

_LOOPBACK = "tcp://127.0.0.1"


def new_context(most_sockets: int) -> "zmq.Context[zmq.Socket[bytes]]":
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, min(most_sockets, int(context.get(zmq.SOCKET_LIMIT))))
    return context


def bind(socket: "zmq.Socket[bytes]", path: str, *, tcp: bool) -> None:
    if not (tcp or _system.WINDOWS):
        socket.bind(f"ipc://{path}")
        return
    public, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    socket.bind(f"{_LOOPBACK}:*")
    port = int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
    with open(_system.open_plain(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump({"format": 1, "port": port, "key": public.decode()}, file)


def connect(socket: "zmq.Socket[bytes]", path: str) -> bool:
    """False if the socket is gone."""
    try:
        if stat.S_ISSOCK(os.stat(path).st_mode):
            socket.connect(f"ipc://{path}")
            return True
        with open(_system.open_plain(path, os.O_RDONLY)) as file:
            address = json.load(file)
    except (OSError, ValueError):
        return False
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = address["key"].encode()
    socket.connect(f"{_LOOPBACK}:{int(address['port'])}")
    return True
