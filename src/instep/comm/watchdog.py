"""A thread in each worker that reports where it is, and ends it when the job has failed.

It has a connection of its own to worker 0, so it works while the main thread is blocked in a
collective. A step pays only for setting `Calls.current`; the user's line is sampled from here.
"""

import os
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from instep.comm.coordinator import Connection, Coordinator, Message
from instep.comm.diagnosis import EXIT, HEARTBEAT, Call, WorkerStatus, diagnose, lost, warning_time
from instep.errors import JobFailed, Verdict, notice
from instep.tracebacks import describe, is_debugging, user_line

#: Who tells the user why the job ended: one worker of the job, one of each host (where each host
#: has an output of its own), or every worker (to instep's launcher, which picks one).
Reporter = Literal["job", "host", "worker"]

# How long a worker that is already leaving may take over its exit handlers.
_EXIT_GRACE = 3.0


class Calls:
    """Marks the calls that every worker must make: `with calls("barrier"): ...`.

    Only the outermost of nested calls counts.
    """

    def __init__(self) -> None:
        self.current = Call()
        self.seconds = 0.0
        self._depth = 0

    def __call__(self, name: str, unlimited: bool = False, shared: bool = True) -> "Calls":
        if not self._depth:
            self.current = Call(self.current.ordinal + shared, name, unlimited, shared)
            self._entered = time.perf_counter()
        return self

    def count_as(self, seconds: float) -> None:
        """Have the current call count as having waited this long so far."""
        self._entered = time.perf_counter() - seconds

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        if isinstance(error, RuntimeError | ConnectionError):
            # Probably caused by another worker's death. Let the watchdog name that one first.
            time.sleep(4 * HEARTBEAT)
        self.current = Call(self.current.ordinal)
        self.seconds += time.perf_counter() - self._entered


def reports_errors() -> bool:
    """Whether a watchdog will report an exception that this process leaves uncaught."""
    return isinstance(getattr(sys.excepthook, "__self__", None), Watchdog)


class Watchdog:
    def __init__(
        self, rank: int, hosts: Sequence[str], calls: Calls, timeout: float, reporter: Reporter
    ) -> None:
        self._me = WorkerStatus(rank, hosts[rank], Call())
        self._first = WorkerStatus(0, hosts[0], Call())
        self._hosts, self._calls, self._timeout, self._reporter = hosts, calls, timeout, reporter
        self._coordinator: Coordinator | None = None
        self._watched, self._process = threading.get_ident(), os.getpid()
        self._raised = self._polled = False
        self._over = threading.Event()
        self._scheduled: dict[int, int] = {}
        self._boundary = self._sent_requests = 0
        self._scheduling = threading.Condition()

    def start(self, store: Any, address: str) -> None:
        """Connect to worker 0's coordinator. Afterwards a failure reaches every worker."""
        if self._me.rank == 0:
            self._coordinator = Coordinator(address, self._hosts, self._timeout)
            store.set("coordinator", self._coordinator.contact)
        host, port, token = store.get("coordinator").decode().split()
        connected = socket.create_connection((host, int(port)), self._timeout)
        self._connection = Connection(connected, warning_time(self._timeout))
        self._connection.send(token=token, rank=self._me.rank)
        self._show_error, sys.excepthook = sys.excepthook, self._on_uncaught
        # A loader process that kept these open would hide this worker's death.
        os.register_at_fork(after_in_child=self._close_sockets)
        threading.Thread(target=self._run, name="instep-watchdog", daemon=True).start()
        if store.add("watching", 1) == len(self._hosts):
            store.set("all watching", "")
        store.wait(["all watching"])

    def schedule(self, requests: int) -> int:
        """Count a step boundary, and return the requests that all workers act on there.

        New `requests` go to the coordinator, which picks a boundary that no worker has passed.
        """
        if new := requests & ~self._sent_requests:
            self._sent_requests |= new
            self._connection.send(requests=new)
        with self._scheduling:
            self._boundary += 1
            if self._polled:
                with self._calls("agreeing on a step", shared=False):
                    self._scheduling.wait_for(lambda: not self._polled)
            due = self._scheduled.pop(self._boundary, 0)
        self._sent_requests &= ~due
        return due

    @contextmanager
    def failing_unless_done(self, error: Exception) -> Iterator[None]:
        """End the job with `error` as its cause, if the block outlasts the usual delay."""
        report = (type(error), error, error.__traceback__)
        timer = threading.Timer(warning_time(self._timeout) * 0.8, self._on_uncaught, report)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def nobody_waits(self) -> bool:
        """On worker 0: no worker is in a call that needs the others."""
        return self._coordinator is not None and self._coordinator.nobody_waits()

    def leave(self) -> None:
        """Wait until every worker has reached its end, or one turns out to wait for this one."""
        if self._over.is_set() or os.getpid() != self._process:
            return
        with self._calls(EXIT, unlimited=True):
            self._report()
            self._over.wait()
        if self._coordinator:
            self._coordinator.thread.join()

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if self._over.is_set() or os.getpid() != self._process:
            self._show_error(kind, error, trace)
            return
        self._raised, origin = True, getattr(error, "instep_origin", None)
        if origin:  # A copy of another worker's. That one reports it, unless it has caught it.
            if self._over.wait(4 * HEARTBEAT):
                return
        elif self._reporter == "worker":
            self._show_error(kind, error, trace)
        rank, exception = origin or (self._me.rank, describe(error))
        text = f"worker {rank} on {self._hosts[rank]} failed:\n{exception}"
        verdict = Verdict(text, exception=exception)
        self._connection.send(failed=verdict)
        if not self._over.wait(4 * HEARTBEAT):
            self._print(verdict)
            self._over.set()

    def _look(self) -> None:
        call, frame = self._calls.current, sys._current_frames().get(self._watched)
        # Once the script has ended, its last line says more than an exit handler's.
        self._me.update(call, self._me.line if call.name == EXIT else user_line(frame))
        self._me.debugging = is_debugging(frame)

    def _report(self) -> None:
        self._look()
        self._connection.send(call=self._me.call, line=self._me.line, debugging=self._me.debugging)

    def _run(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._connection.socket, selectors.EVENT_READ)
        ticked, warned = time.monotonic(), False
        self._answered = True
        while not self._over.is_set():
            if selector.select(max(0.0, ticked + HEARTBEAT - time.monotonic())):
                self._listen()
            elapsed = time.monotonic() - ticked
            if elapsed < HEARTBEAT or self._over.is_set():
                continue
            ticked += elapsed
            self._me.age(elapsed)
            self._first.age(elapsed)
            if self._answered:
                self._answered = warned = False
                self._report()
                continue
            # The coordinator is silent, so the verdict on worker 0 has to come from here.
            self._look()
            finding = diagnose([self._first, self._me], self._timeout)
            if finding and finding.fatal:
                self._fail(Verdict(finding.text), first=1)
            elif finding and not warned and self._me.rank == 1:
                warned = True
                notice(finding.text)

    def _listen(self) -> None:
        try:
            messages = self._connection.receive()
        except OSError as error:
            self._fail(lost(self._first, isinstance(error, ConnectionError)), first=1)
        else:
            for message in messages:
                self._handle(message)

    def _handle(self, message: Message) -> None:
        match message:
            case {"call": call, "line": line}:
                self._first.update(Call(*call), line)
                self._answered = True
            case {"poll": _}:
                with self._scheduling:
                    self._polled = True
                    self._connection.send(reached=self._boundary + 1)
            case {"at": boundary, "requests": requests}:
                with self._scheduling:
                    self._scheduled[boundary] = self._scheduled.get(boundary, 0) | requests
                    self._polled = False
                    self._scheduling.notify()
            case {"done": _}:
                self._over.set()
            case {"verdict": verdict}:
                self._fail(Verdict(*verdict), first=0)

    def _fail(self, verdict: Verdict, first: int) -> None:
        """End this process. `first` is the lowest rank that is known to be able to print."""
        if self._me.rank == first or self._reporter != "job":
            self._print(verdict)
        else:
            # A launcher may kill the rest at the first exit, so let that rank print first.
            time.sleep(HEARTBEAT)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if self._coordinator:
            self._coordinator.thread.join(HEARTBEAT)
        if self._raised:
            self._over.set()
            time.sleep(_EXIT_GRACE)
        os._exit(1)

    def _print(self, verdict: Verdict) -> None:
        if self._reporter == "worker":
            self._show_error(JobFailed, JobFailed(verdict), None)
        else:
            notice(verdict.text)

    def _close_sockets(self) -> None:
        self._connection.socket.close()
        if self._coordinator:
            self._coordinator.close_sockets()
