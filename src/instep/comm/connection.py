"""The watchdog's own connection: lines of JSON, apart from the tensors' sockets."""

import json
import socket
import threading
from contextlib import suppress
from typing import Any

from instep.hardware import LINUX

Message = dict[str, Any]


class Connection:
    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel of a stopped worker still answers these probes; a dead host's does not.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if LINUX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout * 1e3))
        self.socket = connection
        self._unread = b""
        self._sending = threading.Lock()

    def send(self, **message: Any) -> None:
        # A broken connection shows on the reading side, which reports it.
        with self._sending, suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """The whole messages that have arrived.

        Raises ConnectionError if the peer closed, and another OSError if it cannot be reached.
        """
        received = self.socket.recv(1 << 16)
        if not received:
            raise ConnectionResetError
        *lines, self._unread = (self._unread + received).split(b"\n")
        return [json.loads(line) for line in lines]
