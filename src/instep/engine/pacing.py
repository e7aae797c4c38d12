"""Measures how fast each worker gets through its micro-batches, and tells all the others."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

from instep.base.speeds import Speeds
from instep.comm.collectives.group import Group
from instep.device import Mark
from instep.engine.hooks import Hook, Pass
from instep.internals import collectives_so_far
from instep.world import World

# A window is at least this long, so the exchange at its end costs a small model nothing.
_WINDOW_SECONDS = 0.05
_WARMING_STEPS, _WINDOWS = 2, 3


class Pacing(Hook):
    def __init__(self, world: World, group: Group, speeds: Speeds) -> None:
        self._world = world
        self._group, self._speeds, self._device = group, speeds, group.transport.device
        #: For each pass its start, its end, the seconds spent waiting for others, and its work.
        self._passes: list[tuple[Mark, Mark, float, float]] = []
        self._windows: deque[Sequence[float]] = deque(maxlen=_WINDOWS)
        self._length = 1
        #: A pass has made a collective call, which needs as many micro-batches on each worker.
        self._keeps_step = False

    def begin(self, this: Pass) -> bool:
        if self._keeps_step or this.batch.global_micro_batches <= self._group.size:
            self.wakes_at = math.inf
            return False
        self._work = this.batch.samples if this.batch.work is None else this.batch.work
        self._began, self._waited = Mark(self._device), self._group.calls.seconds
        self._collectives = collectives_so_far() + self._world.calls_made
        return this.age > _WARMING_STEPS

    def end_micro_batches(self) -> Sequence[int]:
        self._ended, self._waited = Mark(self._device), self._group.calls.seconds - self._waited
        self._keeps_step = collectives_so_far() + self._world.calls_made != self._collectives
        return ()

    def commit(self, applied: object) -> None:
        if self._keeps_step:
            self._speeds.measured = None
            return
        self._passes.append((self._began, self._ended, self._waited, self._work))
        # A device may still be in the last pass, and the host must not wait for it.
        if len(self._passes) < self._length + (self._device.type != "cpu"):
            return
        done, self._passes = self._passes[: self._length], self._passes[self._length :]
        seconds = sum(
            max(1e-9, end.seconds_since(start) - waited) for start, end, waited, _ in done
        )
        windows = self._group.gather("step", (sum(each[3] for each in done), seconds))
        longest = max(seconds for _, seconds in windows)
        self._length = min(256, math.ceil(self._length * _WINDOW_SECONDS / longest))
        if all(work for work, _ in windows):
            self._windows.append([work / seconds for work, seconds in windows])
        if len(self._windows) == _WINDOWS:  # The median passes over a single hiccup.
            self._speeds.measured = list(map(median, zip(*self._windows, strict=True)))
