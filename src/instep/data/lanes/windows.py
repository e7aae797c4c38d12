"""A lane's rows step by step, shuffled within windows. It may run in a loader process."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from instep import internals
from instep.base import rng
from instep.base.batches import MicroBatch
from instep.data.collation import collated, should_keep_rows
from instep.data.lanes.lane import Lane, Opening, Recipe
from instep.errors import DataError


class Window(NamedTuple):
    """What is known of a lane's window once it has been read."""

    rows: int
    #: The lane's position at its start.
    position: Any
    error: DataError | None


class _Windows:
    """The next window is read a step's rows at a time, so that reading goes on evenly."""

    def __init__(self, lane: Lane, opening: Opening, steps: int) -> None:
        self._lane, self._opening, self._steps = lane, opening, steps
        self._size = opening.sizes[opening.lane]
        self._error: DataError | None = None
        self._begin_next()
        for _ in range(steps):
            self._read()

    def _begin_next(self) -> None:
        self._next: list[Any] = []
        self._position = None if self._error else self._lane.position()

    def _read(self) -> None:
        try:
            self._next += [] if self._error else self._lane.take(self._size)
        except DataError as error:
            self._error = error

    def step(self, number: int) -> tuple[list[Any], Window | None]:
        window = None
        if number % self._steps == 0:
            rows, window = self._next, Window(len(self._next), self._position, self._error)
            if self._opening.shuffles:
                generator = rng.generator(*self._opening.key, "window", self._opening.lane, number)
                rows = [
                    rows[i]
                    for i in torch.randperm(len(rows), generator=generator, device="cpu").tolist()
                ]
            self._rows = deque(rows)
            self._begin_next()
        self._read()
        return [self._rows.popleft() for _ in range(min(self._size, len(self._rows)))], window


class Reader:
    """Call it with each step from the start of a window on, and each group of lanes."""

    def __init__(
        self,
        recipe: Recipe,
        survey: list[dict[str, Any]],
        opening: Opening,
        steps_a_window: int,
        positions: dict[int, Any],
        collate_fn: Callable[[list[Any]], Any] | None,
        first_step: int,
    ) -> None:
        self._recipe, self._survey, self._opening = recipe, survey, opening
        self._steps, self._positions, self._first_step = steps_a_window, positions, first_step
        self._collate_fn, self._lanes = collate_fn, dict[int, _Windows]()
        self._offsets, self._rng = [0, *accumulate(opening.sizes)], opening.rng

    def __call__(
        self, plan: tuple[int, Sequence[int]]
    ) -> tuple[list[MicroBatch], dict[int, Window]]:
        number, lanes = plan
        micro_batches, windows = [], dict[int, Window]()
        keeps_rows = should_keep_rows(number - self._first_step)
        # Or a data set would divide a lane among the loader processes once more.
        with self._rng, internals.outside_loader_process():
            for lane in lanes:
                rows, window = self._windows(lane).step(number)
                windows |= {lane: window} if window else {}
                position = number * self._offsets[-1] + self._offsets[lane]
                planned = MicroBatch(lane, position, 0, None)
                if rows and number >= self._first_step:
                    if self._collate_fn:
                        self._rng.seed(*self._opening.key, "collate", position)
                    planned = collated(
                        planned._replace(samples=len(rows)), rows, self._collate_fn, keeps_rows
                    )
                micro_batches.append(planned)
        return micro_batches, windows

    def _windows(self, lane: int) -> _Windows:
        if lane not in self._lanes:
            opening = self._opening._replace(lane=lane)
            opened = self._recipe.open(opening, self._survey, self._positions.get(lane))
            self._lanes[lane] = _Windows(opened, opening, self._steps)
        return self._lanes[lane]
