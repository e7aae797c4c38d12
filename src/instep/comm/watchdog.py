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
from collections.abc import Sequence
from contextlib import suppress
from types import TracebackType
from typing import Literal

from instep.comm.diagnosis import BEAT, EXIT, Call, View, diagnose, lost, warning_time
from instep.comm.hub import Hub
from instep.comm.wire import Message, Wire
from instep.errors import WorkerError, WorkerLost, notice
from instep.tracebacks import describe, user_line

#: Who tells the user why the job ended: one worker of the job, one of each host (where each host
#: has an output of its own), or every worker (to instep's launcher, which picks one).
Voice = Literal["job", "host", "worker"]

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

    def __call__(self, name: str, patient: bool = False, shared: bool = True) -> "Calls":
        if not self._depth:
            self.current = Call(self.current.ordinal + shared, name, patient, shared)
            self._entered = time.perf_counter()
        return self

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        if isinstance(error, RuntimeError | ConnectionError):
            # Probably the echo of another worker's death. Let the watchdog name that one first.
            time.sleep(4 * BEAT)
        self.current = Call(self.current.ordinal)
        self.seconds += time.perf_counter() - self._entered


class Watchdog:
    def __init__(
        self,
        rank: int,
        hosts: Sequence[str],
        connection: socket.socket,
        token: str,
        *,
        hub: Hub | None,
        calls: Calls,
        timeout: float,
        voice: Voice,
    ) -> None:
        self._me = View(rank, hosts[rank], Call())
        self._first = View(0, hosts[0], Call())
        self._hub, self._calls, self._timeout, self._voice = hub, calls, timeout, voice
        self._watched = threading.get_ident()
        self._process = os.getpid()
        self._line = self._me.line
        self._raised = False
        self._over = threading.Event()
        self._appointments: dict[int, int] = {}
        self._boundary = 0
        self._polled = False
        self._agenda = threading.Condition()
        self._wire = Wire(connection, warning_time(timeout))
        self._wire.send(token=token, rank=rank)
        self._show_error, sys.excepthook = sys.excepthook, self._on_uncaught
        # A loader process that kept these open would hide this worker's death.
        os.register_at_fork(after_in_child=self._close_sockets)
        threading.Thread(target=self._run, name="instep-watchdog", daemon=True).start()

    def wish(self, wishes: int) -> None:
        """Ask, without waiting, that all workers meet at one step boundary soon."""
        self._wire.send(wish=wishes)

    def pass_boundary(self) -> int:
        """Count a step boundary, and return the wishes that all workers now act on."""
        with self._agenda:
            self._boundary += 1
            if self._polled:
                with self._calls("agreeing on a step", shared=False):
                    self._agenda.wait_for(lambda: not self._polled)
            return self._appointments.pop(self._boundary, 0)

    def leave(self) -> None:
        """Wait until every worker has reached its end, or one turns out to wait for this one."""
        if self._over.is_set() or os.getpid() != self._process:
            return
        with self._calls(EXIT, patient=True):
            self._report()
            self._over.wait()
        if self._hub:
            self._hub.thread.join()

    def _on_uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if self._over.is_set() or os.getpid() != self._process:
            self._show_error(kind, error, trace)
            return
        if self._voice == "worker":
            self._show_error(kind, error, trace)
        self._raised = True
        text = f"{self._me} failed:\n{describe(error)}"
        self._wire.send(failed=text)
        if not self._over.wait(4 * BEAT):
            self._say(WorkerError(text))
            self._over.set()

    def _report(self) -> None:
        frame = sys._current_frames().get(self._watched)
        call = self._calls.current
        # Once the script has ended, its last line says more than an exit handler's.
        self._line = self._line if call.name == EXIT else user_line(frame)
        self._me.hear(call, self._line)
        self._wire.send(call=call, line=self._line)

    def _run(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._wire.socket, selectors.EVENT_READ)
        ticked, warned = time.monotonic(), False
        self._answered = True
        while not self._over.is_set():
            if selector.select(max(0.0, ticked + BEAT - time.monotonic())):
                self._listen()
            elapsed = time.monotonic() - ticked
            if elapsed < BEAT or self._over.is_set():
                continue
            ticked += elapsed
            self._me.age(elapsed)
            self._first.age(elapsed)
            if self._answered:
                self._answered = warned = False
                self._report()
                continue
            # The hub is silent, so the verdict on worker 0 has to come from here.
            self._me.hear(self._calls.current, user_line(sys._current_frames().get(self._watched)))
            finding = diagnose([self._first, self._me], self._timeout)
            if finding and finding.fatal:
                self._fail(WorkerError(finding.text), first=1)
            elif finding and not warned and self._me.rank == 1:
                warned = True
                notice(finding.text)

    def _listen(self) -> None:
        try:
            messages = self._wire.receive()
        except OSError as error:
            self._fail(WorkerLost(lost(self._first, isinstance(error, ConnectionError))), first=1)
        else:
            for message in messages:
                self._handle(message)

    def _handle(self, message: Message) -> None:
        match message:
            case {"call": call, "line": line}:
                self._first.hear(Call(*call), line)
                self._answered = True
            case {"poll": _}:
                with self._agenda:
                    self._polled = True
                    self._wire.send(reached=self._boundary + 1)
            case {"at": boundary, "wishes": wishes}:
                with self._agenda:
                    self._appointments[boundary] = self._appointments.get(boundary, 0) | wishes
                    self._polled = False
                    self._agenda.notify()
            case {"done": _}:
                self._over.set()
            case {"verdict": text}:
                self._fail((WorkerLost if "lost" in message else WorkerError)(text), first=0)

    def _fail(self, verdict: WorkerError, first: int) -> None:
        """End this process. `first` is the lowest rank that is known to be able to speak."""
        if self._me.rank == first or self._voice != "job":
            self._say(verdict)
        else:
            # A launcher may kill the rest at the first exit, so let the speaker go first.
            time.sleep(BEAT)
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        if self._hub:
            self._hub.thread.join(BEAT)
        if self._raised:
            self._over.set()
            time.sleep(_EXIT_GRACE)
        os._exit(1)

    def _say(self, verdict: WorkerError) -> None:
        if self._voice == "worker":
            self._show_error(type(verdict), verdict, None)
        else:
            notice(str(verdict))

    def _close_sockets(self) -> None:
        for connection in [self._wire.socket, *(self._hub.sockets() if self._hub else [])]:
            connection.close()
