"""Where the sums that a channel has begun are run, in the order in which they were begun."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Protocol

Work = Callable[[], None]


class WorkQueue(Protocol):
    overlaps: bool

    def submit(self, work: Work) -> None: ...

    def wait(self) -> None: ...


class Postponed:
    """For work that needs the very core that the backward pass is using."""

    overlaps = False

    def __init__(self) -> None:
        self._waiting: deque[Work] = deque()

    def submit(self, work: Work) -> None:
        self._waiting.append(work)

    def wait(self) -> None:
        while self._waiting:
            self._waiting.popleft()()


class InThread:
    """Not an executor's thread, which Python would wait for when a job fails."""

    overlaps = True

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Work, Future[None]]] = SimpleQueue()
        self._begun: deque[Future[None]] = deque()
        self._thread = threading.Thread(target=self._run, name="instep-sums", daemon=True)

    def submit(self, work: Work) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._begun.append(Future())
        self._queue.put((work, self._begun[-1]))

    def wait(self) -> None:
        while self._begun:
            self._begun.popleft().result()

    def _run(self) -> None:
        while True:
            work, done = self._queue.get()
            try:
                work()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)
            del work  # It refers to a gradient's buffer, which may be replaced.
