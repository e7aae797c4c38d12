"""Work that goes on beside the training, one job at a time for the whole process.

The workers start their jobs in one order, so jobs may exchange values.
"""

import threading
import time
from collections.abc import Callable

_last: threading.Thread | None = None


def wait_for_all() -> None:
    if _last is not None:
        _last.join()


class BackgroundJob:
    def __init__(self, *work: Callable[[], None]) -> None:
        global _last
        wait_for_all()
        self.error: Exception | None = None
        self.seconds = 0.0
        # A daemon, since it may be waiting for a worker that has died.
        _last = threading.Thread(target=self._run, args=work, name="instep-save", daemon=True)
        self.thread = _last
        self.thread.start()

    def _run(self, *work: Callable[[], None]) -> None:
        began = time.monotonic()
        try:
            for stage in work:
                stage()
        except Exception as error:
            self.error = error
        self.seconds = time.monotonic() - began
