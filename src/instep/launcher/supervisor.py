"""Runs a job of a fixed size on this host, restarts it, and passes signals on."""

import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from instep.comm import network
from instep.errors import UsageError, notice
from instep.launcher.server import STOP_SIGNALS, Server, kill_with_children
from instep.launcher.worker import serve_store
from instep.launcher.worker_group import Outcome, Placement, WorkerGroup
from instep.topology.variables import Address


@dataclass(frozen=True)
class Plan:
    workers: int
    hosts: int = 1
    #: Above `hosts` where hosts may leave and join.
    most_hosts: int = 1
    host_index: int | None = 0
    master: Address | None = None
    max_restarts: int = 0

    @property
    def is_elastic(self) -> bool:
        return self.hosts < self.most_hosts or self.host_index is None


class Signals:
    """The first signal asks the workers to save and exit. A second Ctrl-C kills them."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.workers: WorkerGroup | None = None

    @contextmanager
    def caught(self) -> Iterator["Signals"]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        previous = {n: signal.signal(n, self._handle) for n in STOP_SIGNALS if on_main_thread}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @property
    def status(self) -> int:
        return 130 if self.received == signal.SIGINT else 143

    def _handle(self, number: int, _: object) -> None:
        again, self.received = self.received is not None, number
        if self.workers is None:
            raise Interrupted
        if again and number == signal.SIGINT:
            self.workers.kill()
        else:
            self.workers.stop(number)


class Interrupted(BaseException):
    """A signal came while there were no workers to pass it to."""


def supervise(server: Server, plan: Plan, target: bytes, path: list[str] | None = None) -> Outcome:
    with Signals().caught() as signals, ExitStack() as stores:
        try:
            for attempt in range(plan.max_restarts + 1):
                # Several hosts restart at their own pace, so they keep the store that they know.
                if server.start_if_ended() or attempt == 0 or plan.hosts == 1:
                    stores.close()
                    master = stores.enter_context(_store(server, plan))
                first = (plan.host_index or 0) * plan.workers
                ranks, size = range(first, first + plan.workers), plan.hosts * plan.workers
                placement = Placement(ranks, size, plan.host_index or 0, master, "")
                signals.workers = WorkerGroup(server, target, placement, path)
                outcome = signals.workers.wait()
                assert outcome is not None
                if not may_restart(outcome) or signals.received or attempt == plan.max_restarts:
                    return outcome
                signals.workers = None
                notice(f"{outcome.error}\ninstep: restart {attempt + 1} of {plan.max_restarts}.")
        except Interrupted:
            server.close()  # It may be halfway through a request.
    return Outcome(signals.status)


def may_restart(outcome: Outcome) -> bool:
    return outcome.error is not None and not isinstance(outcome.error, UsageError)


@contextmanager
def _store(server: Server, plan: Plan) -> Iterator[Address]:
    if plan.host_index:
        assert plan.master is not None
        yield plan.master
        return
    with listen_for(plan) as listener:
        host, port = listener.getsockname()[:2]
        pid, status = server.fork(
            partial(serve_store, plan.hosts * plan.workers), [listener.fileno()]
        )
    try:
        yield Address(network.local_address(host), port)
    finally:
        with status:
            if not status.poll():  # Otherwise it has ended, and its id may be another's.
                kill_with_children(pid)
            status.poll(2)


def listen_for(plan: Plan) -> socket.socket:
    if plan.master is None:
        return network.listen(network.LOOPBACK)
    host = plan.master.host if plan.most_hosts > 1 else network.LOOPBACK
    return network.listen_as_master(host, plan.master.port)
