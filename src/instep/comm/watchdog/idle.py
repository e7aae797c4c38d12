"""A warning for the stall that the watchdog cannot see: no worker waits for another."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from instep.comm.watchdog.diagnosis import HEARTBEAT, warning_time
from instep.tracebacks import sample

# The watchdog's own threads use a little of the processor.
_BUSY_SHARE = 0.03


class IdleWatch:
    """On worker 0, it notices that the script stays at one line without using the processor."""

    def __init__(self, timeout: float, nobody_waits: Callable[[], bool], runs: bool) -> None:
        self._runs = runs
        self._delay, self._nobody_waits = warning_time(timeout), nobody_waits
        self._watched: list[tuple[int, Callable[[str, str], None]]] = []
        self._thread = threading.Thread(target=self._run, name="instep-idle", daemon=True)
        #: Changes whenever the work moves on.
        self.progress = 0

    @contextmanager
    def watching(self, warn: Callable[[str, str], None]) -> Iterator[None]:
        if self._runs and self._thread.ident is None:
            self._thread.start()
        self._watched.append(entry := (threading.get_ident(), warn))
        try:
            yield
        finally:
            self._watched.remove(entry)

    def _run(self) -> None:
        place, idle, used = None, 0.0, time.process_time()
        while True:
            time.sleep(HEARTBEAT)
            before, used = used, time.process_time()
            for thread, warn in self._watched[-1:]:
                line, is_debugging = sample(thread)
                earlier, place = place, (line, self.progress)
                moved = place != earlier or used - before > _BUSY_SHARE * HEARTBEAT
                explained = is_debugging or not self._nobody_waits()
                idle = 0.0 if moved or explained else idle + HEARTBEAT
                if idle >= self._delay:
                    warn(
                        f"idle at {line}",
                        f"worker 0 has waited {idle:.0f} s at {line} without using the "
                        "processor, and no worker has got further. Check what that line reads.",
                    )
