"""Stop and save requests. One worker may make one at any time, and all act on it at one step."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from operator import or_

from instep.checkpoint.store import CheckpointStore
from instep.errors import UsageError, whole_number
from instep.world import World

SAVE, INTERRUPT, TERMINATE = 1, 2, 4


_DEFAULT_SECONDS = 60
# The default interval is this many times as long as a save took, which keeps saving under 2%.
_INTERVAL_PER_SAVE = 60
# The share of the time in the background that counts: it takes a core, the disk and the link.
_BACKGROUND_COST = 0.1


class SaveSchedule:
    """`also_every` is a number of steps at which it saves whatever `every` is."""

    def __init__(
        self,
        every: int | timedelta | None,
        clock: Callable[[], float] = time.monotonic,
        also_every: int | None = None,
    ) -> None:
        self._steps, self._seconds, self.adapts = None, float(_DEFAULT_SECONDS), every is None
        if isinstance(every, timedelta):
            self._seconds = every.total_seconds()
            if self._seconds <= 0:
                raise UsageError(f"checkpoint_every must be a positive time, not {every}.")
        elif every is not None:
            self._steps = whole_number("checkpoint_every (unless it is a timedelta)", every)
        self._clock, self._periods = clock, [each for each in (self._steps, also_every) if each]
        self.saved(0, 0)

    def is_due_by_time(self) -> bool:
        return self._steps is None and self._clock() - self._saved_at >= self._seconds

    def is_due_at(self, steps: int) -> bool:
        is_new = self._periods and steps != self._saved_steps
        return bool(is_new and any(steps % period == 0 for period in self._periods))

    def saved(self, steps: int, seconds_taken: float) -> None:
        self._saved_at, self._saved_steps = self._clock(), steps
        if self.adapts:
            self._seconds = max(_DEFAULT_SECONDS, _INTERVAL_PER_SAVE * seconds_taken)


def exit_status(requests: int) -> int | None:
    return 130 if requests & INTERRUPT else 143 if requests & TERMINATE else None


class Requests:
    def __init__(
        self, world: World, replicas: int, schedule: SaveSchedule, store: CheckpointStore
    ) -> None:
        self._world, self._replicas, self.schedule, self._store = world, replicas, schedule, store
        #: This worker's signals, what came with the gradient, and what all workers have agreed on.
        self._signals = self._received = self._agreed = 0
        self.user_awaits_save = False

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
            for number in numbers[:1] if (self._agreed | self._received) & TERMINATE else numbers:
                signal.signal(number, previous[number] or signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            # The kernel's own action works even while this thread is blocked in an exchange.
            signal.signal(number, signal.SIG_DFL)
        self._signals |= INTERRUPT if number == signal.SIGINT else TERMINATE

    def mine(self) -> int:
        """This worker's requests. Only worker 0's clock asks for a timed save.

        After a write has failed, the save that it asks for raises that on all workers at one step.
        """
        timed = self._world.is_main and self.schedule.is_due_by_time()
        # By default a slow store makes checkpoints rarer, and does not hold up the training.
        timed = timed and not (self.schedule.adapts and self._store.is_writing)
        return self._signals | (SAVE if timed or self._store.has_failed else 0)

    def receive(self, requests: int) -> None:
        self._received |= requests

    def due(self, steps: int) -> int:
        """What to do at this step boundary. Equal on all workers."""
        # A replica's gradient does not reach the others, so there the watchdog's connection serves.
        watchdog = self._world.job.watchdog if self._replicas > 1 else None
        self._agreed |= watchdog.schedule(self.mine()) if watchdog else self._received
        self._received = 0
        return self._agreed | (SAVE if self.schedule.is_due_at(steps) else 0)

    def due_at_end(self) -> int:
        """With the signals that came after the last step. Every worker must call it."""
        self._agreed |= self._world.group.combine("finish", self._signals, or_)
        return self._agreed

    def ask_to_save(self, by_user: bool) -> None:
        """Every worker must call it at the same step."""
        self._agreed |= SAVE
        self.user_awaits_save |= by_user

    @contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        """A worker that fails leaves the loop alone, and must not wait there to save."""
        try:
            yield
        except BaseException:
            self.user_awaits_save = False
            raise

    @contextmanager
    def saving(self, steps: int) -> Iterator[None]:
        began = time.monotonic()
        self._agreed &= ~SAVE
        self.user_awaits_save = False  # A save that fails is not tried again on the way out.
        yield
        seconds = time.monotonic() - began + self._store.seconds_writing * _BACKGROUND_COST
        self.schedule.saved(steps, seconds)
