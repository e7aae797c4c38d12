"""The thread in worker 0 that hears from every watchdog and decides for all of them."""

import secrets
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from instep.comm.diagnosis import BEAT, EXIT, Call, View, diagnose, lost, warning_time
from instep.comm.wire import Message, Wire
from instep.errors import notice


class Hub:
    def __init__(self, listener: socket.socket, hosts: Sequence[str], timeout: float) -> None:
        self.token = secrets.token_hex(16)
        self._listener = listener
        self._timeout = timeout
        self._views = [View(rank, host, Call()) for rank, host in enumerate(hosts)]
        self._ranks: dict[Wire, int] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._over = False
        # The appointment being made: what was asked for, and how far each worker may have got.
        self._wishes = 0
        self._reached: list[int] = []
        self.thread = threading.Thread(target=self._run, name="instep-hub", daemon=True)
        self.thread.start()

    def sockets(self) -> list[socket.socket]:
        return [self._listener, *(wire.socket for wire in self._ranks)]

    def _run(self) -> None:
        warned_of, judged = None, time.monotonic()
        while not self._over:
            for key, _ in self._selector.select(BEAT / 2):
                if key.data is None:
                    wire = Wire(self._listener.accept()[0], warning_time(self._timeout))
                    self._selector.register(wire.socket, selectors.EVENT_READ, wire)
                elif not self._over:
                    self._read(key.data)
            elapsed = time.monotonic() - judged
            if elapsed < BEAT / 2 or self._over:
                continue
            judged += elapsed
            for view in self._views:
                view.age(elapsed)
            finding = diagnose(self._views, self._timeout)
            if finding and finding.fatal:
                self._end(verdict=finding.text)
            elif finding and finding.ordinal != warned_of:
                warned_of = finding.ordinal
                notice(finding.text)

    def _read(self, wire: Wire) -> None:
        if wire not in self._ranks:
            self._admit(wire)
            return
        view = self._views[self._ranks[wire]]
        try:
            messages = wire.receive()
        except OSError as error:
            self._end(verdict=lost(view, closed=isinstance(error, ConnectionError)), lost=True)
            return
        for message in messages:
            self._handle(wire, view, message)

    def _admit(self, wire: Wire) -> None:
        """Take a worker's greeting. Anything else that found the port is dropped."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            greeting, *rest = wire.receive()
            if secrets.compare_digest(greeting["token"], self.token):
                rank = self._ranks[wire] = greeting["rank"]
                if len(self._ranks) == len(self._views):
                    self._selector.unregister(self._listener)
                    self._listener.close()
                for message in rest:
                    self._handle(wire, self._views[rank], message)
                return
        self._selector.unregister(wire.socket)
        wire.socket.close()

    def _handle(self, wire: Wire, view: View, message: Message) -> None:
        match message:
            case {"call": call, "line": line}:
                view.hear(Call(*call), line)
                # Only ever in answer, so that nothing piles up before a stopped worker.
                wire.send(call=self._views[0].call, line=self._views[0].line)
                if view.call.name == EXIT and all(v.call.name == EXIT for v in self._views):
                    self._end(done=True)
            case {"failed": text}:
                self._end(verdict=text)
            case {"wish": wishes}:
                if not self._wishes:
                    self._tell_all(poll=True)
                self._wishes |= wishes
            case {"reached": boundary}:
                self._reached.append(boundary)
                if len(self._reached) == len(self._views):
                    self._tell_all(at=max(self._reached), wishes=self._wishes)
                    self._wishes, self._reached = 0, []

    def _tell_all(self, **message: object) -> None:
        for wire in self._ranks:
            wire.send(**message)

    def _end(self, **message: object) -> None:
        if not self._over:
            self._over = True
            self._tell_all(**message)
