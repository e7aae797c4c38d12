"""The thread in worker 0 that gets the watchdogs' reports, and decides when the job has failed."""

import json
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from instep.comm import network
from instep.comm.diagnosis import EXIT, HEARTBEAT, Call, WorkerStatus, diagnose, lost, warning_time
from instep.errors import Verdict, notice
from instep.hardware import LINUX

Message = dict[str, Any]


class Connection:
    """A watchdog's own connection: lines of JSON, apart from the tensors' sockets."""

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


class Coordinator:
    def __init__(self, address: str, hosts: Sequence[str], timeout: float) -> None:
        self._token, self._timeout = secrets.token_hex(16), timeout
        self._listener = listener = network.listen(address)
        #: What a watchdog needs in order to connect.
        self.contact = f"{address} {listener.getsockname()[1]} {self._token}"
        self._workers = [WorkerStatus(rank, host, Call()) for rank, host in enumerate(hosts)]
        self._ranks: dict[Connection, int] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._over = False
        # The stop and save requests being scheduled, and the boundary that each worker is before.
        self._requests = 0
        self._reached: list[int] = []
        self.thread = threading.Thread(target=self._run, name="instep-coordinator", daemon=True)
        self.thread.start()

    def nobody_waits(self) -> bool:
        return not any(worker.call.name or worker.debugging for worker in self._workers)

    def close_sockets(self) -> None:
        for each in [self._listener, *(connection.socket for connection in self._ranks)]:
            each.close()

    def _run(self) -> None:
        warned_of, judged = None, time.monotonic()
        while not self._over:
            for key, _ in self._selector.select(HEARTBEAT / 2):
                if key.data is None:
                    connection = Connection(self._listener.accept()[0], warning_time(self._timeout))
                    self._selector.register(connection.socket, selectors.EVENT_READ, connection)
                elif not self._over:
                    self._read(key.data)
            elapsed = time.monotonic() - judged
            if elapsed < HEARTBEAT / 2 or self._over:
                continue
            judged += elapsed
            if any(worker.debugging for worker in self._workers):
                continue  # The clock stands still at a breakpoint.
            for worker in self._workers:
                worker.age(elapsed)
            finding = diagnose(self._workers, self._timeout)
            if finding and finding.fatal:
                self._end(verdict=Verdict(finding.text))
            elif finding and finding.ordinal != warned_of:
                warned_of = finding.ordinal
                notice(finding.text)

    def _read(self, connection: Connection) -> None:
        if connection not in self._ranks:
            self._admit(connection)
            return
        worker = self._workers[self._ranks[connection]]
        try:
            messages = connection.receive()
        except OSError as error:
            self._end(verdict=lost(worker, closed=isinstance(error, ConnectionError)))
            return
        for message in messages:
            self._handle(connection, worker, message)

    def _admit(self, connection: Connection) -> None:
        """Take a worker's greeting. Anything else that found the port is dropped."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            greeting, *rest = connection.receive()
            if secrets.compare_digest(greeting["token"], self._token):
                rank = self._ranks[connection] = greeting["rank"]
                if len(self._ranks) == len(self._workers):
                    self._selector.unregister(self._listener)
                    self._listener.close()
                for message in rest:
                    self._handle(connection, self._workers[rank], message)
                return
        self._selector.unregister(connection.socket)
        connection.socket.close()

    def _handle(self, connection: Connection, worker: WorkerStatus, message: Message) -> None:
        match message:
            case {"call": call, "line": line, "debugging": debugging}:
                worker.debugging = debugging
                worker.update(Call(*call), line)
                # Only ever in answer, so that nothing piles up before a stopped worker.
                connection.send(call=self._workers[0].call, line=self._workers[0].line)
                if worker.call.name == EXIT and all(w.call.name == EXIT for w in self._workers):
                    self._end(done=True)
            case {"failed": verdict}:
                self._end(verdict=verdict)
            case {"requests": requests}:
                if not self._requests:
                    self._tell_all(poll=True)
                self._requests |= requests
            case {"reached": boundary}:
                self._reached.append(boundary)
                if len(self._reached) == len(self._workers):
                    self._tell_all(at=max(self._reached), requests=self._requests)
                    self._requests, self._reached = 0, []

    def _tell_all(self, **message: object) -> None:
        for connection in self._ranks:
            connection.send(**message)

    def _end(self, **message: object) -> None:
        if not self._over:
            self._over = True
            self._tell_all(**message)
