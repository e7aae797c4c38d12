"""A thread in each worker that reports where it is, and ends it when the job has failed.

It has connections of its own, so it works while the main thread is blocked in a collective. A step
pays only for setting `Calls.current`; the user's line is sampled from here.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from instep.comm.secret import Secret
from instep.comm.watchdog.calls import Calls
from instep.comm.watchdog.diagnosis import EXIT, HEARTBEAT, Call, warning_time
from instep.comm.watchdog.pace import Pace
from instep.comm.watchdog.relay import Relay
from instep.errors import JobFailed, Verdict, notice
from instep.tracebacks import describe, sample

#: Who tells the user why the job ended: one worker of the job, one of each host (where each host
#: has an output of its own), or every worker (to instep's launcher, which picks one).
Reporter = Literal["job", "host", "worker"]

# How long a worker that is already leaving may take over its exit handlers.
_EXIT_GRACE = 3.0


def reports_errors() -> bool:
    """Whether a watchdog will report an exception that this process leaves uncaught."""
    return isinstance(getattr(sys.excepthook, "__self__", None), Watchdog)


class Watchdog:
    def __init__(
        self, rank: int, hosts: Sequence[str], calls: Calls, timeout: float, reporter: Reporter
    ) -> None:
        self._rank, self._hosts, self._calls = rank, hosts, calls
        self._timeout, self._reporter = timeout, reporter
        self.relay = Relay(rank, hosts, timeout, self)
        #: This worker's, over its last window. The meter sets it.
        self.pace: Pace | None = None
        self._watched, self._process = threading.get_ident(), os.getpid()
        self._raised = self._polled = False
        self._over = threading.Event()
        self._scheduled: dict[int, int] = {}
        self._boundary = self._sent_requests = 0
        self._scheduling = threading.Condition()

    def start(self, store: Any, address: str, secret: Secret | None) -> None:
        """Afterwards a failure reaches every worker."""
        self._show_error, sys.excepthook = sys.excepthook, self._on_uncaught
        self.relay.start(store, address, secret)
        # A loader process that kept these open would hide this worker's death.
        os.register_at_fork(after_in_child=self.relay.close_sockets)
        if store.add("watching", 1) == len(self._hosts):
            store.set("all watching", "")
        store.wait(["all watching"])

    def schedule(self, requests: int) -> int:
        """Count a step boundary, and return the requests that all workers act on there.

        New `requests` go to the coordinator, which picks a boundary that no worker has passed.
        """
        if new := requests & ~self._sent_requests:
            self._sent_requests |= new
            self.relay.to_coordinator(requests=new)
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
        return not any(each.call.name or each.debugging for each in self.relay.statuses())

    def leave(self) -> None:
        """Wait until every worker has reached its end, or one turns out to wait for this one."""
        if self._over.is_set() or os.getpid() != self._process:
            return
        with self._calls(EXIT, unlimited=True):
            self.relay.report_exit()
            self._over.wait()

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
        rank, exception = origin or (self._rank, describe(error))
        text = f"worker {rank} on {self._hosts[rank]} failed:\n{exception}"
        verdict = Verdict(text, exception=exception)
        self.relay.to_coordinator(failed=verdict)
        if not self._over.wait(4 * HEARTBEAT):
            self._print(verdict)
            self._over.set()

    def look(self) -> tuple[Call, str, bool]:
        return self._calls.as_reported(), *sample(self._watched)

    def hold(self) -> int:
        with self._scheduling:
            self._polled = True
            return self._boundary + 1

    def release(self, boundary: int, requests: int) -> None:
        with self._scheduling:
            self._scheduled[boundary] = self._scheduled.get(boundary, 0) | requests
            self._polled = False
            self._scheduling.notify()

    def warn(self, text: str) -> None:
        notice(text)

    def end(self, verdict: Verdict | None, printer: int) -> None:
        if verdict is None:
            self._over.set()
        else:  # In a thread of its own, since the worker's may be the one that has failed.
            threading.Thread(target=self._fail, args=(verdict, printer), daemon=True).start()

    def _fail(self, verdict: Verdict, printer: int) -> None:
        """End this process."""
        if self._rank == printer or self._reporter != "job":
            self._print(verdict)
        else:
            # A launcher may kill the rest at the first exit, so let that rank print first.
            time.sleep(HEARTBEAT)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if self._raised:
            self._over.set()
            time.sleep(_EXIT_GRACE)
        os._exit(1)

    def _print(self, verdict: Verdict) -> None:
        if self._reporter == "worker":
            self._show_error(JobFailed, JobFailed(verdict), None)
        else:
            notice(verdict.text)
