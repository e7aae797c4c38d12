"""Where a worker's time goes, and how fast the job is."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import sub
from typing import Any

from instep.base.state import Restored, Snapshot
from instep.comm.watchdog.pace import WINDOW_SECONDS, Pace
from instep.device import memory_report
from instep.topology.hardware import peak_memory
from instep.world import World


class Meter:
    """The clock runs inside `epochs`, but not for evaluating and saving."""

    def __init__(self, world: World) -> None:
        self._world, self._calls = world, world.group.calls
        #: Over the whole run, earlier attempts included.
        self._samples, self._seconds = 0, 0.0
        #: Of this attempt, by activity.
        self._spent: dict[str, float] = defaultdict(float)
        self._bytes_before = world.group.transport.bytes_sent
        self._since: float | None = None
        self._loss = self._count = 0.0
        self._window = (0, 0.0)
        #: This worker's own steps and samples, and where its last window of pace ended.
        self._steps = self._own_samples = 0
        self._paced = (0, 0, 0.0, 0.0, 0.0)

    def start(self) -> None:
        self._since, self._waited = time.perf_counter(), self._calls.seconds

    def stop(self) -> None:
        self._add_time()
        self._since = None

    def _add_time(self) -> None:
        if self._since is not None:
            elapsed = time.perf_counter() - self._since
            self._seconds += elapsed
            self._spent["training"] += elapsed
            self._spent["waiting"] += self._calls.seconds - self._waited
            self.start()

    @contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        running, began = self._since is not None, time.perf_counter()
        self.stop()
        try:
            yield
        finally:
            self._spent[activity] += time.perf_counter() - began
            if running:
                self.start()

    def begin_loading(self) -> None:
        self._loads_since = time.perf_counter() - self._calls.seconds

    def end_loading(self) -> None:
        """Waiting for the others, as a stream does, is not this worker's loading."""
        self._spent["loading"] += time.perf_counter() - self._calls.seconds - self._loads_since

    def add_step(self, samples: int, own_samples: int) -> None:
        self._samples += samples
        self._steps += 1
        self._own_samples += own_samples

    def add_loss(self, total: float, count: float) -> None:
        if math.isfinite(total):
            self._loss += total
            self._count += count

    def recent(self) -> tuple[float, float] | None:
        """The mean loss and the samples a second since the last call, if there was a step."""
        self._add_time()
        samples, seconds = self._samples - self._window[0], self._seconds - self._window[1]
        if not samples or not seconds:
            return None
        loss = self._loss / self._count if self._count else math.nan
        self._window, self._loss, self._count = (self._samples, self._seconds), 0.0, 0.0
        return loss, samples / seconds

    def pace(self) -> Pace | None:
        """Since the last one, if that was long enough ago. Call it after `recent`."""
        times = (self._spent[name] for name in ("training", "waiting", "loading"))
        now: Any = (self._steps, self._own_samples, *times)
        steps, samples, training, waiting, loading = map(sub, now, self._paced)
        if not steps or training < WINDOW_SECONDS:
            return None
        self._paced, computing = now, training - waiting - loading
        return Pace(self._world.rank, computing / steps, loading / steps, samples / steps)

    def totals(self) -> tuple[int, float]:
        self._add_time()
        return self._samples, self._seconds

    def waiting_share(self, after_seconds: float = 0) -> float:
        """0 until this attempt has trained for `after_seconds`."""
        self._add_time()
        training = self._spent["training"]
        return self._spent["waiting"] / training if training > after_seconds else 0.0

    def report(self) -> dict[str, Any]:
        """This worker's attempt so far."""
        self._add_time()
        spent, world = self._spent, self._world
        computing = max(0.0, spent["training"] - spent["waiting"] - spent["loading"])
        seconds = {"computing": computing}
        seconds |= {name: spent[name] for name in ("loading", "waiting", "evaluating", "saving")}
        return {
            "host": world.job.host_names[world.rank],
            "seconds": {name: round(value, 4) for name, value in seconds.items()},
            "bytes_sent": world.group.transport.bytes_sent - self._bytes_before,
            "peak_memory": peak_memory(),
            **memory_report(world.device),
        }

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["totals"], snapshot.report = self.totals(), self.report()

    def load(self, restored: Restored) -> None:
        self._samples, self._seconds = self._window = restored.shared["totals"]
