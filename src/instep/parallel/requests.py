"""Stop and save requests. One worker may make one at any time, and all act on it at one step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

from instep.checkpoint.schedule import SaveSchedule
from instep.parallel.strategy import Strategy
from instep.world import World

SAVE, INTERRUPT, TERMINATE = 1, 2, 4


def exit_status(requests: int) -> int | None:
    return 130 if requests & INTERRUPT else 143 if requests & TERMINATE else None


class Requests:
    def __init__(self, world: World, strategy: Strategy, schedule: SaveSchedule) -> None:
        self._world, self._strategy, self._schedule = world, strategy, schedule
        #: This worker's signals, what came with the gradient, and what all workers have agreed on.
        self._signals = self._received = self._agreed = 0
        self._user_asked = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        self._signals = self._received = self._agreed = 0
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            # A scheduler may signal twice, and the late one must not look like a failure.
            for number in numbers[:1] if self._agreed & TERMINATE else numbers:
                signal.signal(number, previous[number] or signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            # The kernel's own action works even while this thread is blocked in an exchange.
            signal.signal(number, signal.SIG_DFL)
        self._signals |= INTERRUPT if number == signal.SIGINT else TERMINATE

    def start_schedule(self, steps: int) -> None:
        self._schedule.saved(steps, 0)

    def mine(self) -> int:
        """This worker's requests. Only worker 0's clock asks for a timed save."""
        timed = self._world.is_main and self._schedule.is_due_by_time()
        return self._signals | (SAVE if timed else 0)

    def receive(self, requests: int) -> None:
        self._received |= requests

    def due(self, steps: int) -> int:
        """What to do at this step boundary. Equal on all workers."""
        self._agreed |= self._strategy.requests_due(self.mine(), self._received)
        self._received = 0
        return self._agreed | (SAVE if self._schedule.is_due_at(steps) else 0)

    def due_at_end(self) -> int:
        """With the signals that came after the last step. Every worker must call it."""
        self._agreed |= reduce(or_, self._world.group.gather("finish", self._signals))
        return self._agreed

    def ask_to_save(self, by_user: bool) -> None:
        """Every worker must call it at the same step."""
        self._agreed |= SAVE
        self._user_asked |= by_user

    @property
    def user_awaits_save(self) -> bool:
        """The user has called `save`, so the checkpoint is wanted even if the loop is left."""
        return self._user_asked

    @contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        """A worker that fails leaves the loop alone, and must not wait there to save."""
        try:
            yield
        except BaseException:
            self._user_asked = False
            raise

    @contextmanager
    def saving(self, steps: int) -> Iterator[None]:
        began = time.monotonic()
        self._agreed &= ~SAVE
        self._user_asked = False  # A save that fails is not tried again on the way out.
        yield
        self._schedule.saved(steps, time.monotonic() - began)
