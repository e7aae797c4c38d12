"""The watchdogs' tree. Each passes a summary of its branch's reports on to its parent.

The first, in worker 0, is the coordinator: it decides when the job has failed or ended. Nothing
here touches the process, so that a simulation can run a thousand of them.
"""

import json
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from typing import Any, Protocol

from instep.comm import network
from instep.comm.secret import Secret
from instep.comm.spanning import node_of
from instep.comm.watchdog import pace
from instep.comm.watchdog.diagnosis import (
    EXIT,
    HEARTBEAT,
    Call,
    WorkerStatus,
    diagnose,
    lost,
    summarise,
    warning_time,
)
from instep.comm.watchdog.pace import Pace, Paces
from instep.errors import Verdict
from instep.topology.hardware import LINUX

Message = dict[str, Any]


class Watched(Protocol):
    """The worker that a relay reports on."""

    pace: Pace | None

    def look(self) -> tuple[Call, str, bool]:
        """Its call, the user's line, and whether it is in a debugger."""

    def hold(self) -> int:
        """Keep it from passing its next step boundary until `release`, and return that one."""

    def release(self, boundary: int, requests: int) -> None: ...

    def warn(self, text: str) -> None: ...

    def end(self, verdict: Verdict | None, printer: int) -> None:
        """The job is over. `printer` is the lowest rank that is known to be able to print."""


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


@dataclass
class _Branch:
    """What a child last reported. The first status is its own."""

    statuses: list[WorkerStatus]
    paces: Paces = field(default_factory=Paces)


class Relay:
    def __init__(self, rank: int, hosts: Sequence[str], timeout: float, worker: Watched) -> None:
        self._worker, self._timeout, node = worker, timeout, node_of(rank, len(hosts))
        self._me = WorkerStatus(rank, hosts[rank], Call())
        self._parent = None
        if node.parent is not None:
            self._parent = WorkerStatus(node.parent, hosts[node.parent], Call())
        self._expected = {
            each.start: _Branch([WorkerStatus(each.start, hosts[each.start], Call())])
            for each in node.branches
        }
        self._branches = list(self._expected.values())
        self._size = 1 + sum(map(len, node.branches))
        self._below: dict[Connection, _Branch] = {}
        self._above: Connection | None = None
        self._listener: socket.socket | None = None
        self._token, self._selector = "", selectors.PollSelector()
        # The worker's own thread sends too.
        self._lock = threading.RLock()
        self._is_over = self._has_left = False
        self._is_answered, self._warned_of = True, -1
        self._is_paused_above = False
        # The stop and save requests being scheduled, and the boundaries that workers are before.
        self._requests = 0
        self._reached: list[int] = []

    def start(self, store: Any, address: str, secret: Secret | None = None) -> None:
        """Connect to the parent. Once all have returned, a failure reaches every worker."""
        self._token = (secret or Secret(b"")).only_for("watchdog").key.hex()
        if self._expected:
            self._listener = network.listen(address)
            self._selector.register(self._listener, selectors.EVENT_READ)
            store.set(f"watchdog/{self._me.rank}", f"{address} {self._listener.getsockname()[1]}")
        if self._parent:
            host, port = store.get(f"watchdog/{self._parent.rank}").decode().split()
            self._above = self._watch(socket.create_connection((host, int(port)), self._timeout))
            self._above.send(token=self._token, rank=self._me.rank)
        threading.Thread(target=self._run, name="instep-watchdog", daemon=True).start()

    def statuses(self) -> list[WorkerStatus]:
        """Of this worker and all under it."""
        return [self._me, *(each for branch in self._branches for each in branch.statuses)]

    def paces(self) -> Paces:
        return pace.merged([Paces.of(self._worker.pace), *(b.paces for b in self._branches)])

    def to_coordinator(self, **message: Any) -> None:
        with self._lock:
            if self._above:
                self._above.send(**message)
            elif "failed" in message:
                self._from_above({"verdict": message["failed"], "printer": 0})
            else:
                polls, self._requests = not self._requests, self._requests | message["requests"]
                if polls:
                    self._from_above({"poll": True})

    def report_exit(self) -> None:
        with self._lock:
            self._look()
            self._pass_on_exit()

    def close_sockets(self) -> None:
        for each in (self._above, *self._below):
            if each:
                each.socket.close()
        if self._listener:
            self._listener.close()

    def _watch(self, connected: socket.socket) -> Connection:
        connection = Connection(connected, warning_time(self._timeout))
        self._selector.register(connected, selectors.EVENT_READ, connection)
        return connection

    def _run(self) -> None:
        ticked = time.monotonic()
        while not self._is_over:
            ready = self._selector.select(max(0.0, ticked + HEARTBEAT - time.monotonic()))
            with self._lock:
                for key, _ in ready:
                    if not self._is_over:
                        self._read(key.data)
                if (elapsed := time.monotonic() - ticked) >= HEARTBEAT and not self._is_over:
                    ticked += elapsed
                    self._tick(elapsed)

    def _look(self) -> None:
        call, line, self._me.debugging = self._worker.look()
        # Once the script has ended, its last line says more than an exit handler's.
        self._me.update(call, self._me.line if call.name == EXIT else line)

    def _is_paused(self) -> bool:
        """Every worker's clock stands still while any is at a breakpoint."""
        return self._is_paused_above or any(each.debugging for each in self.statuses())

    def _tick(self, elapsed: float) -> None:
        statuses = self.statuses()
        if not self._is_paused():
            self._me.age(elapsed)
            for branch in self._branches:
                for each in branch.statuses:
                    each.age(elapsed, is_neighbour=each is branch.statuses[0])
        self._look()
        if self._parent is None:
            self._judge(statuses, warns=True, printer=0)
            return
        self._parent.age(elapsed)
        if self._is_answered:
            self._is_answered, self._warned_of = False, -1
            self._report()
        elif self._parent.rank == 0:  # The verdict on the coordinator has to come from here.
            if self._parent.unheard > min(6 * HEARTBEAT, self._timeout / 3):
                self._judge([self._parent, *statuses], warns=self._me.rank == 1, printer=1)
        elif self._parent.unheard > self._timeout + 8 * HEARTBEAT:  # The coordinator has spoken.
            self._judge([self._parent, *statuses], warns=False, printer=0)

    def _judge(self, statuses: list[WorkerStatus], warns: bool, printer: int) -> None:
        finding = None if any(s.debugging for s in statuses) else diagnose(statuses, self._timeout)
        if finding and finding.fatal:
            self._from_above({"verdict": Verdict(finding.text), "printer": printer})
        elif finding and warns and finding.ordinal != self._warned_of:
            self._warned_of = finding.ordinal
            self._worker.warn(finding.text)

    def _report(self) -> None:
        assert self._above is not None
        statuses = [self._me, *summarise(self.statuses()[1:])]
        self._above.send(statuses=list(map(astuple, statuses)), paces=self.paces())

    def _pass_on_exit(self) -> None:
        if self._has_left or self._size > sum(
            s.count for s in self.statuses() if s.call.name == EXIT
        ):
            return
        self._has_left = True
        if self._above:
            self._report()
        else:
            self._from_above({"verdict": None, "printer": 0})

    def _read(self, connection: Connection | None) -> None:
        if connection is None:
            assert self._listener is not None
            self._watch(self._listener.accept()[0])
            return
        branch = self._below.get(connection)
        if branch is None and connection is not self._above:
            self._admit(connection)
            return
        try:
            messages = connection.receive()
        except OSError as error:
            self._selector.unregister(connection.socket)
            self._lose(branch, closed=isinstance(error, ConnectionError))
            return
        for message in messages:
            if branch:
                self._from_below(connection, message)
            else:
                self._from_above(message)

    def _lose(self, branch: _Branch | None, closed: bool) -> None:
        if branch:
            self.to_coordinator(failed=lost(branch.statuses[0], closed))
            return
        assert self._parent is not None
        printer = int(self._parent.rank == 0)
        self._from_above({"verdict": lost(self._parent, closed), "printer": printer})

    def _admit(self, connection: Connection) -> None:
        """Take a child's greeting. Anything else that found the port is dropped."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            greeting, *rest = connection.receive()
            if secrets.compare_digest(greeting["token"], self._token):
                self._below[connection] = self._expected.pop(greeting["rank"])
                if not self._expected and self._listener:
                    self._selector.unregister(self._listener)
                    self._listener.close()
                for message in rest:
                    self._from_below(connection, message)
                return
        self._selector.unregister(connection.socket)
        connection.socket.close()

    def _from_below(self, connection: Connection, message: Message) -> None:
        match message:
            case {"statuses": statuses, "paces": paces}:
                branch = self._below[connection]
                branch.statuses = list(map(WorkerStatus.from_json, statuses))
                branch.paces = Paces.from_json(paces)
                # Only ever in answer, so that nothing piles up before a stopped worker.
                connection.send(call=self._me.call, line=self._me.line, paused=self._is_paused())
                self._pass_on_exit()
            case {"reached": boundary}:
                self._add_reached(boundary)
            case _:
                self.to_coordinator(**message)

    def _add_reached(self, boundary: int) -> None:
        self._reached.append(boundary)
        if len(self._reached) <= len(self._branches):
            return
        latest, self._reached = max(self._reached), []
        if self._above:
            self._above.send(reached=latest)
        else:
            requests, self._requests = self._requests, 0
            self._from_above({"at": latest, "requests": requests})

    def _from_above(self, message: Message) -> None:
        if "call" in message and self._parent:
            self._parent.update(Call(*message["call"]), message["line"])
            self._is_answered, self._is_paused_above = True, message["paused"]
            return
        if self._is_over:
            return
        for connection in self._below:
            connection.send(**message)
        match message:
            case {"poll": _}:
                self._add_reached(self._worker.hold())
            case {"at": boundary, "requests": requests}:
                self._worker.release(boundary, requests)
            case {"verdict": verdict, "printer": printer}:
                self._is_over = True
                self._worker.end(verdict and Verdict(*verdict), printer)
