"""What one worker may want at any moment, and all must then do at the same step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import reduce
from operator import or_

from instep.errors import UsageError, whole_number
from instep.world import World

SAVE, INTERRUPT, TERMINATE = 1, 2, 4

_DEFAULT_SECONDS = 60
# The default schedule waits this many times as long as a save took, which keeps it under 2%.
_PATIENCE = 60


def exit_status(wishes: int) -> int | None:
    return 130 if wishes & INTERRUPT else 143 if wishes & TERMINATE else None


class Wishes:
    """A wish rides with the next gradient. Between replicas, which exchange nothing within a
    round, the watchdog makes an appointment for it instead.
    """

    def __init__(self, world: World, every: int | timedelta | None, replicas: int) -> None:
        self._steps, self._seconds, self._adapts = None, float(_DEFAULT_SECONDS), every is None
        if isinstance(every, timedelta):
            self._seconds = every.total_seconds()
            if self._seconds <= 0:
                raise UsageError(f"checkpoint_every must be a positive time, not {every}.")
        elif every is not None:
            self._steps = whole_number("checkpoint_every (unless it is a timedelta)", every)
        self._group = world.group
        self._has_clock = world.is_main and self._steps is None
        self._watchdog = world.job.watchdog if replicas > 1 else None
        self._saved_at = time.monotonic()
        self._saved_steps = 0
        self._mine = 0
        #: What all workers will do at the next step boundary.
        self.agreed = 0
        #: The user has called `save`, so the checkpoint is wanted even if the loop is left.
        self.insisted = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        self._mine = self.agreed = 0
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            # A scheduler may signal twice, and the late one must not look like a failure.
            for number in numbers[:1] if self.agreed & TERMINATE else numbers:
                signal.signal(number, previous[number] or signal.SIG_DFL)

    def _on_signal(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            # The kernel's own action works even while this thread is blocked in an exchange.
            signal.signal(number, signal.SIG_DFL)
        self._mine |= INTERRUPT if number == signal.SIGINT else TERMINATE

    def _current(self) -> int:
        timed = self._has_clock and time.monotonic() - self._saved_at >= self._seconds
        return self._mine | (SAVE if timed else 0)

    def riding(self) -> int:
        """What to send with this pass's gradient."""
        return 0 if self._watchdog else self._current()

    def due(self, steps: int) -> int:
        """What to do at this step boundary. Equal on all workers."""
        if self._watchdog:
            self.agreed |= self._watchdog.schedule(self._current())
        if self._steps and steps % self._steps == 0 and steps != self._saved_steps:
            self.agreed |= SAVE
        return self.agreed

    @contextmanager
    def withdrawn_on_error(self) -> Iterator[None]:
        """A worker that fails leaves the loop alone, and must not wait there to save."""
        try:
            yield
        except BaseException:
            self.insisted = False
            raise

    def settle(self) -> int:
        """The signals that came after the last step. Every worker must call it."""
        self.agreed |= reduce(or_, self._group.gather("finish", self._mine))
        return self.agreed

    def saved(self, steps: int, seconds: float) -> None:
        self._saved_at, self._saved_steps = time.monotonic(), steps
        if self._adapts:
            self._seconds = max(_DEFAULT_SECONDS, _PATIENCE * seconds)
