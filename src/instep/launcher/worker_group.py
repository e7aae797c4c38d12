"""One attempt's workers on this host, and the one message that says how they ended."""

import codecs
import os
import secrets
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TextIO

from instep.comm import network
from instep.comm.secret import VARIABLE
from instep.errors import InstepError, JobFailed, UsageError, WorkerError
from instep.launcher.server import Server, kill_with_children, signal_name
from instep.launcher.worker import Failure, Worker
from instep.topology.variables import Address

STOPPED = (130, 143)
# After one worker has failed, how long the others get to report and clean up.
_GRACE_SECONDS = 3.0
_SECRET = secrets.token_hex()


@dataclass
class Member:
    rank: int
    pid: int
    status: int | None = None
    failures: list[Failure] = field(default_factory=list)
    killed_by_us: bool = False


class Placement(NamedTuple):
    """This host's part of the job."""

    ranks: Sequence[int]
    size: int
    host_index: int
    master: Address
    attempt: str

    def environment(self, local_rank: int) -> dict[str, str]:
        """torchrun's variables, so that a script may also call init_process_group itself."""
        values = {
            "RANK": self.ranks[local_rank],
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": len(self.ranks),
            "GROUP_RANK": self.host_index,
            "MASTER_ADDR": self.master.host,
            "MASTER_PORT": self.master.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "INSTEP_ATTEMPT": self.attempt,
        }
        defaults = {VARIABLE: _SECRET} if len(self.ranks) == self.size else {}
        if network.is_loopback(self.master.host) and len(self.ranks) == self.size:
            defaults["GLOO_SOCKET_IFNAME"] = network.interface_of(network.LOOPBACK)
        return {**defaults, **os.environ, **{name: str(value) for name, value in values.items()}}


@dataclass(frozen=True)
class Outcome:
    #: 0 done, 1 failed, 2 wrong usage, 130 or 143 stopped by a signal.
    status: int
    error: InstepError | None = None
    #: Worker 0's return value, pickled.
    result: bytes | None = None


class WorkerGroup:
    def __init__(
        self, server: Server, target: bytes, placement: Placement, path: list[str] | None = None
    ) -> None:
        self._server, self._has_lost_server = server, False
        self._members: list[Member] = []
        self._reports: dict[Any, Member] = {}
        self._statuses: dict[Any, Member] = {}
        self._relays: dict[Any, tuple[TextIO, codecs.IncrementalDecoder]] = {}
        self._result: bytes | None = None
        self._deadline: float | None = None
        self._signalled: int | None = None
        with ExitStack() as ends:
            nothing = ends.enter_context(open(os.devnull)).fileno()
            terminal = 0 if sys.__stdin__ else nothing
            turns = ends.enter_context(tempfile.TemporaryFile()).fileno()  # For the debugger.
            outputs = [self._output(stream, ends) for stream in ("stdout", "stderr")]
            for local_rank, rank in enumerate(placement.ranks):
                reading, writing = os.pipe()
                stdin = terminal if local_rank == 0 else nothing
                worker = Worker(target, placement.environment(local_rank), path=path)
                try:
                    pid, status = server.fork(worker, [stdin, *outputs, writing, terminal, turns])
                except WorkerError:
                    self.kill()
                    raise
                finally:
                    os.close(writing)
                self._members.append(member := Member(rank, pid))
                self._reports[Connection(reading, writable=False)] = member
                self._statuses[status] = member

    def _output(self, name: str, ends: ExitStack) -> int:
        """Where a notebook has replaced a stream, the workers' output has to pass through it."""
        stream = getattr(sys, name)
        stream.flush()
        if stream is getattr(sys, f"__{name}__"):
            return int(stream.fileno())
        reading, writing = os.pipe()
        ends.callback(os.close, writing)
        self._relays[reading] = stream, codecs.getincrementaldecoder("utf-8")("replace")
        return writing

    def stop(self, number: int) -> None:
        """Pass a signal on, which makes a trainer save and exit."""
        self._signalled = number
        for member in self._running():
            with suppress(ProcessLookupError):
                os.kill(member.pid, number)

    def kill(self) -> None:
        for member in self._running():
            member.killed_by_us = True
            kill_with_children(member.pid)

    def wait(self, seconds: float = float("inf")) -> Outcome | None:
        """How the workers ended, or None if they have not within `seconds`."""
        until = time.monotonic() + seconds
        while self._running():
            if self._deadline is not None and time.monotonic() > self._deadline:
                self.kill()
            self._receive(min(0.1, max(0.0, until - time.monotonic())))
            if time.monotonic() >= until and self._running():
                return None
        while self._receive(0):
            pass
        for connection in self._reports:
            connection.close()
        for pipe in self._relays:
            os.close(pipe)
        self._reports, self._relays = {}, {}
        return self._outcome()

    def _running(self) -> list[Member]:
        return [member for member in self._members if member.status is None]

    def _receive(self, seconds: float) -> bool:
        ready: list[Any] = wait([*self._reports, *self._statuses, *self._relays], seconds)
        for source in ready:
            if source in self._relays:
                self._relay(source)
            elif source in self._reports:
                self._take_report(source)
            else:
                member = self._statuses.pop(source)
                try:
                    with source:
                        member.status = source.recv()
                except EOFError:
                    member.status, self._has_lost_server = -signal.SIGKILL, True
                    kill_with_children(member.pid)
                if member.status not in (0, *STOPPED):
                    self._end_within(_GRACE_SECONDS)
        return bool(ready)

    def _relay(self, pipe: int) -> None:
        stream, decoder = self._relays[pipe]
        if data := os.read(pipe, 1 << 16):
            stream.write(decoder.decode(data))
            stream.flush()
        else:
            del self._relays[pipe]
            os.close(pipe)

    def _take_report(self, connection: Connection) -> None:
        try:
            report = connection.recv()
        except (EOFError, OSError):
            del self._reports[connection]
            connection.close()
            return
        if isinstance(report, Failure):
            self._reports[connection].failures.append(report)
            self._end_within(_GRACE_SECONDS)
        else:
            self._result = report

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline or float("inf"), time.monotonic() + seconds)

    def _outcome(self) -> Outcome:
        statuses = [member.status or 0 for member in self._members]
        if not any(statuses):
            return Outcome(0, result=self._result)
        if all(status in (0, *STOPPED) for status in statuses):
            return Outcome(max(statuses))
        if self._signalled and min(statuses) < 0:  # It was not training yet, or was told twice.
            return Outcome(130 if self._signalled == signal.SIGINT else 143)
        if self._has_lost_server:
            return Outcome(
                1, WorkerError(f"{self._server.describe_end()}, and they ended with it.")
            )
        error = first_cause(self._members, socket.gethostname())
        return Outcome(2 if isinstance(error, UsageError) else 1, error)


def first_cause(members: Sequence[Member], host: str) -> InstepError:
    """Most of the workers' failures follow from one of them."""
    reported = [(member, failure) for member in members for failure in member.failures]
    verdict = next((failure.verdict for _, failure in reported if failure.verdict), None)
    for member in members:
        if (member.status or 0) < 0 and not member.killed_by_us and not member.failures:
            name = signal_name(-(member.status or 0))
            hint = " (out of memory?)" if name == "SIGKILL" else ""
            where = f", last seen at {verdict.died_at}" if verdict and verdict.died_at else ""
            return WorkerError(f"worker {member.rank} on {host} was killed by {name}{hint}{where}.")
    for member, failure in reported:
        # Where the watchdog gave a verdict, only the exception that it names came first.
        if not failure.verdict and (not verdict or failure.text == verdict.exception):
            on_all = all(failure in each.failures for each in members)
            if failure.kind is WorkerError or (failure.kind and on_all):
                return failure.kind(failure.text)
            text = f"worker {member.rank} on {host} failed:\n{failure.text}"
            return (failure.kind or WorkerError)(text)
    if verdict:
        return JobFailed(verdict)
    member = next(member for member in members if member.status and not member.killed_by_us)
    return WorkerError(f"worker {member.rank} on {host} exited with status {member.status}.")
