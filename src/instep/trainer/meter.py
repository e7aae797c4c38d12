"""Where a worker's time goes, and how fast the job is."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from instep.hardware import peak_memory
from instep.world import World


class Meter:
    """The clock runs inside `epochs`, but not for evaluating and saving."""

    def __init__(self, world: World) -> None:
        self._world, self._calls = world, world.group.calls
        #: Over the whole run, earlier attempts included.
        self.samples, self.seconds = 0, 0.0
        #: Of this attempt, by activity.
        self.spent: dict[str, float] = defaultdict(float)
        self.loading = 0.0
        self._bytes_before = world.group.transport.bytes_sent
        self._since: float | None = None
        self._loss = self._count = 0.0
        self._window = (0, 0.0)

    def start(self) -> None:
        self._since, self._waited = time.perf_counter(), self._calls.seconds

    def stop(self) -> None:
        self._book()
        self._since = None

    def _book(self) -> None:
        if self._since is not None:
            elapsed = time.perf_counter() - self._since
            self.seconds += elapsed
            self.spent["training"] += elapsed
            self.spent["waiting"] += self._calls.seconds - self._waited
            self.start()

    @contextmanager
    def aside(self, activity: str) -> Iterator[None]:
        running, began = self._since is not None, time.perf_counter()
        self.stop()
        try:
            yield
        finally:
            self.spent[activity] += time.perf_counter() - began
            if running:
                self.start()

    def add_loss(self, total: float, count: float) -> None:
        if math.isfinite(total):
            self._loss += total
            self._count += count

    def recent(self) -> tuple[float, float] | None:
        """The mean loss and the samples a second since the last call, if there was a step."""
        self._book()
        samples, seconds = self.samples - self._window[0], self.seconds - self._window[1]
        if not samples or not seconds:
            return None
        loss = self._loss / self._count if self._count else math.nan
        self._window, self._loss, self._count = (self.samples, self.seconds), 0.0, 0.0
        return loss, samples / seconds

    def totals(self) -> tuple[int, float]:
        self._book()
        return self.samples, self.seconds

    def resume(self, totals: tuple[int, float]) -> None:
        self.samples, self.seconds = self._window = totals

    def waiting_share(self) -> float:
        self._book()
        return self.spent["waiting"] / (self.spent["training"] or 1)

    def report(self) -> dict[str, Any]:
        """This worker's attempt so far."""
        self._book()
        spent, world = self.spent, self._world
        computing = max(0.0, spent["training"] - spent["waiting"] - self.loading)
        seconds = {"computing": computing, "loading": self.loading}
        seconds |= {name: spent[name] for name in ("waiting", "evaluating", "saving")}
        report = {
            "host": world.job.host_names[world.rank],
            "seconds": {name: round(value, 4) for name, value in seconds.items()},
            "bytes_sent": world.group.transport.bytes_sent - self._bytes_before,
            "peak_memory": peak_memory(),
        }
        if world.device.type == "cuda":
            report["peak_gpu_memory"] = torch.cuda.max_memory_allocated(world.device)
        return report
