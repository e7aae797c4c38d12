"""A `Stream` with a schedule of batches. Its lanes stay, and give several micro-batches a step."""

from collections.abc import Generator
from contextlib import closing
from itertools import count, islice
from typing import Any, cast

from instep.base.batches import LocalBatch
from instep.base.state import Restored, Snapshot
from instep.data.lane_source import LaneSource
from instep.data.loader import Loader
from instep.errors import DataError, UsageError


class GrowingLanes:
    """A source whose step is several of `lanes`, which has the schedule's first batch."""

    def __init__(self, lanes: LaneSource, loader: Loader) -> None:
        assert loader.schedule is not None
        self._lanes, self._schedule, self._drops = lanes, loader.schedule, loader.drop_last
        if any(size % self._schedule.at(0) for size in self._schedule.sizes):
            raise UsageError(
                "A Stream's lanes are made for its first batch, so each later one must be a "
                f"multiple of {self._schedule.at(0)}."
            )
        if any(share.step > 1 for share in lanes.deal):
            raise UsageError("A sharded model in exact mode cannot have a Stream's batch grow.")
        self._start = Snapshot(keeps_shared=True)
        #: The steps of earlier epochs and of this one, and whether the last was given back.
        self._before, self._taken, self._is_back = 0, 0, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lanes, name)

    def batches(self) -> Generator[LocalBatch, None, None]:
        if self._is_back:
            self._lanes.load(cast(Restored, self._start))
        with closing(self._lanes.batches()) as small:
            for number in count(self._taken):
                wanted = self._schedule.at(self._before + number) // self._schedule.at(0)
                self._start = Snapshot(keeps_shared=True)
                self._lanes.save(self._start)
                parts = list(islice(small, wanted))
                if len(parts) < (wanted if self._drops else 1):
                    if not number:
                        raise DataError("The stream's epoch is shorter than the batch has grown.")
                    return
                self._taken, self._is_back = number + 1, False
                yield self._joined(number, parts)

    def _joined(self, number: int, parts: list[LocalBatch]) -> LocalBatch:
        """A lane's micro-batches get neighbouring numbers, so they stay with its worker."""
        times = len(parts)
        renumbered = [
            each._replace(number=each.number * times + turn)
            for turn, part in enumerate(parts)
            for each in part.micro_batches
        ]
        return LocalBatch(
            number,
            sum(part.global_samples for part in parts),
            parts[0].global_micro_batches * times,
            sorted(renumbered, key=lambda each: each.number),
            first=parts[0].first * times,
            deal=tuple(range(each.start * times, each.stop * times) for each in self._lanes.deal),
        )

    def move(self, batches: int) -> None:
        self._taken += batches
        self._is_back = batches < 0 or (self._is_back and not batches)

    def next_epoch(self) -> None:
        self._lanes.next_epoch()
        self._before, self._taken, self._is_back = self._before + self._taken, 0, False

    def save(self, snapshot: Snapshot) -> None:
        if self._is_back:  # The step's parts may lie in two windows of the lanes.
            snapshot.shared |= self._start.shared
            snapshot.own |= self._start.own
        else:
            self._lanes.save(snapshot)
        snapshot.shared["grown"] = self._before, self._taken

    def load(self, restored: Restored) -> None:
        self._lanes.load(restored)
        self._before, self._taken = restored.shared["grown"]
