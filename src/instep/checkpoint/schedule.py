"""When the next checkpoint is due."""

import time
from collections.abc import Callable
from datetime import timedelta

from instep.errors import UsageError, whole_number

_DEFAULT_SECONDS = 60
# The default interval is this many times as long as a save took, which keeps saving under 2%.
_INTERVAL_PER_SAVE = 60


class SaveSchedule:
    def __init__(
        self, every: int | timedelta | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._steps, self._seconds, self._adapts = None, float(_DEFAULT_SECONDS), every is None
        if isinstance(every, timedelta):
            self._seconds = every.total_seconds()
            if self._seconds <= 0:
                raise UsageError(f"checkpoint_every must be a positive time, not {every}.")
        elif every is not None:
            self._steps = whole_number("checkpoint_every (unless it is a timedelta)", every)
        self._clock = clock
        self.saved(0, 0)

    def is_due_by_time(self) -> bool:
        return self._steps is None and self._clock() - self._saved_at >= self._seconds

    def is_due_at(self, steps: int) -> bool:
        return self._steps is not None and steps % self._steps == 0 and steps != self._saved_steps

    def saved(self, steps: int, seconds_taken: float) -> None:
        self._saved_at, self._saved_steps = self._clock(), steps
        if self._adapts:
            self._seconds = max(_DEFAULT_SECONDS, _INTERVAL_PER_SAVE * seconds_taken)
