"""The source for a `Stream`. Its position is a window's first step, and each lane's place there."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from operator import or_
from typing import Any

from instep.base import rng
from instep.base.batches import LocalBatch, MicroBatch
from instep.base.generators import generators_in
from instep.base.state import Restored, Snapshot
from instep.comm.collectives import failures
from instep.data import plan
from instep.data.lanes import survey
from instep.data.lanes.lane import Opening
from instep.data.lanes.stream import Stream
from instep.data.lanes.windows import Reader, Window
from instep.data.processes import inlined, load_ahead, unpacked
from instep.data.source import Source
from instep.device import CPU
from instep.errors import CheckpointError, UsageError

# Without shuffling, a window only says how often the workers compare how many rows are left.
_STEPS_UNSHUFFLED = 16
_LONG_TAIL_SHARE, _LONG_TAIL_STEPS = 0.2, 10


class LaneSource(Source):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        world, loader = self._world, self._loader
        if self._training and loader.micro_batch is None:
            raise UsageError(
                "A Stream has a lane for each micro-batch, so give its Loader a micro_batch. "
                "global_batch / micro_batch is then the most workers that it can use."
            )
        assert loader.global_batch is not None
        self._stream: Stream = loader.dataset
        self._sizes = list(
            map(len, plan.cut(loader.global_batch, self._split.micro_batch, world.size))
        )
        #: Each worker's lanes.
        self.deal = [self._split.numbers(len(self._sizes), rank) for rank in range(world.size)]
        self._lanes = self.deal[world.rank]
        self._shuffles = loader.shuffle and self._training
        steps = max(1, self._stream.window // loader.global_batch)
        self._steps = steps if self._shuffles else min(steps, _STEPS_UNSHUFFLED)
        self._survey, self._has_noted_tail = self._surveyed(), False

    def _surveyed(self) -> list[dict[str, Any]]:
        stream, lanes = self._stream, len(self._sizes)
        # Not "if it is known here": the script may have made some workers' streams anew.
        found = None
        if self._world.is_main:
            found = stream.surveys.get(lanes) or stream.recipe.survey(lanes)
        stream.surveys[lanes] = found = self._world.group.broadcast("opening the stream", found)
        shared = [len(each["weights"]) for each in found if 2 * len(each["weights"]) <= lanes]
        if shared and self._training:
            self._world.note(
                f"the stream has {lanes} lanes but can be divided into only {min(shared)} "
                "parts, so several lanes read each part and keep some of its rows. More files "
                "would be faster, and so would leaving out take, skip and interleave_datasets."
            )
        return found

    def next_epoch(self) -> None:
        super().next_epoch()
        self._window_start = 0
        self._positions: dict[int, Any] = {}

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        start, first_short = self._window_start, None
        for number, (micro_batches, windows) in zip(count(start), self._read(start, skip)):
            if number % self._steps == 0:
                left = self._rows_in_windows(windows)
                self._window_start = number
                self._positions = {lane: window.position for lane, window in windows.items()}
            offset = number % self._steps
            sizes = {
                n: max(0, min(self._sizes[n], left[n] - offset * self._sizes[n])) for n in left
            }
            is_short = any(size < self._sizes[lane] for lane, size in sizes.items())
            first_short = number if is_short and first_short is None else first_short
            if not any(sizes.values()) or (is_short and self._training and self._loader.drop_last):
                break
            if number >= skip:
                first = next(lane for lane in sorted(sizes) if sizes[lane])
                yield LocalBatch(
                    number, sum(sizes.values()), len(self._sizes), micro_batches, None, first
                )
        if self._training and first_short is not None:
            self._note_tail(number - first_short, number)

    def _read(self, start: int, skip: int) -> Iterator[tuple[list[MicroBatch], dict[int, Window]]]:
        loader, lanes = self._loader, self._lanes
        opening = Opening(
            0,
            self._sizes,
            self._shuffles,
            self._seed,
            rng.ForkedRng(CPU, generators_in(loader.collate_fn)),
        )
        recipe, positions = self._stream.recipe, dict(self._positions)
        reader = Reader(
            recipe, self._survey, opening, self._steps, positions, loader.collate_fn, skip
        )
        processes = min(loader.num_workers, len(lanes))
        # Processes get plans in turn, so each gets the same lanes at every step.
        groups: Sequence[range] = [lanes[i::processes] for i in range(processes)] or [lanes]
        plans = ((number, group) for number in count(start) for group in groups)
        loaded: Iterator[Any] = map(reader, plans)
        if processes:
            sent = load_ahead(partial(inlined, reader), plans, processes, self._world.device)
            loaded = map(unpacked, sent)
        for parts in zip(*[loaded] * len(groups), strict=False):
            micro_batches = sorted((m for each, _ in parts for m in each), key=lambda m: m.number)
            yield micro_batches, {lane: w for _, each in parts for lane, w in each.items()}

    def _rows_in_windows(self, windows: dict[int, Window]) -> dict[int, int]:
        """Of all lanes in training. An evaluation needs no agreement, so there of this worker's."""
        mine = {lane: window.rows for lane, window in windows.items()}
        error = next((window.error for window in windows.values() if window.error), None)
        if self._training:
            group = self._world.group
            return dict(failures.combine_or_raise(group, "reading the stream", mine, or_, error))
        if error:
            raise error
        return mine

    def _note_tail(self, short: int, steps: int) -> None:
        if not self._has_noted_tail and short >= max(_LONG_TAIL_STEPS, _LONG_TAIL_SHARE * steps):
            self._has_noted_tail = True
            self._world.note(
                f"the stream's lanes ended unevenly, so the last {short} of the epoch's {steps} "
                "steps were smaller than global_batch. Use more files, or files of one size. "
                "drop_last=True ends an epoch with its first lane."
            )

    def save(self, snapshot: Snapshot) -> None:
        super().save(snapshot)
        holders = {lane: rank for rank, lanes in enumerate(self.deal) for lane in lanes}
        stream = {"window_start": self._window_start, "survey": self._survey, "holders": holders}
        snapshot.shared["stream"], snapshot.own["lanes"] = stream, self._positions

    def select(self, restored: Restored) -> None:
        saved = restored.shared["stream"]
        for before, now in zip(saved["survey"], self._survey, strict=True):
            if found := survey.difference(before, now):
                raise CheckpointError(
                    f"The stream's files are not those that {restored.run} began with: {found}. "
                    "Put them back, or start a new run from this one's weights."
                )
        theirs = {
            rank: restored.workers[rank]["lanes"]
            for rank in {saved["holders"][n] for n in self._lanes}
        }
        restored.own["lanes"] = {n: theirs[saved["holders"][n]].get(n) for n in self._lanes}

    def load(self, restored: Restored) -> None:
        super().load(restored)
        saved, self._positions = restored.shared["stream"], restored.own["lanes"]
        # The run's own survey deals the files, even if a size is not to be had today.
        self._window_start, self._survey = saved["window_start"], saved["survey"]
