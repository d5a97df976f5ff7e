"""The listening socket."""

import socket
import sys
from typing import Any

from refllm.errors import InvalidInputError

# On Windows, `select` raises an error beyond 512 sockets, which would end the event loop.
MAX_CONNECTIONS = 500 if sys.platform == "win32" else None


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return _BoundedListener(listener, MAX_CONNECTIONS) if MAX_CONNECTIONS else listener


class _BoundedListener(socket.socket):
    """Closes a new connection while `limit` others are open."""

    def __init__(self, listener: socket.socket, limit: int) -> None:
        super().__init__(listener.family, listener.type, listener.proto, listener.detach())
        self._limit = limit
        self._connections: list[socket.socket] = []

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._connections = [other for other in self._connections if other.fileno() != -1]
        if len(self._connections) >= self._limit:
            connection.close()
            raise ConnectionAbortedError  # asyncio takes it for a client that left
        self._connections.append(connection)
        return connection, address
