"""Marking the calls in which a worker waits for the others, for the watchdog to see."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING

from instep.comm.watchdog.diagnosis import HEARTBEAT, Call

if TYPE_CHECKING:  # The command line imports this module, and no torch.
    from instep.device import Mark


class Calls:
    """Marks the calls that every worker must make: `with calls("barrier"): ...`.

    Only the outermost of nested calls counts.
    """

    def __init__(self) -> None:
        self.current = Call()
        self.seconds = 0.0
        self._depth = 0
        #: The device's work before and after the last exchange that it was given.
        self.queued: tuple[Mark, Mark] | None = None

    def __call__(self, name: str, unlimited: bool = False, shared: bool = True) -> "Calls":
        if not self._depth:
            self.current = Call(self.current.ordinal + shared, name, unlimited, shared)
            self._entered = time.perf_counter()
        return self

    def as_reported(self) -> Call:
        """A worker also waits for the others where only its device is in an exchange."""
        current, queued = self.current, self.queued
        with suppress(RuntimeError):  # A device's fault is the worker's own thread's to report.
            if not current.name and queued and queued[0].is_passed() and not queued[1].is_passed():
                return Call(current.ordinal, "the devices' exchange", shared=False)
        return current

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
