"""Plain numbers that a bare loss reads and its passes change, such as a count of calls.

Such a count is made to move once a step, as it does for the whole batch.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from torch import nn

from instep.base.batches import MicroBatch
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError, name_some
from instep.tracebacks import current_line
from instep.trainer.losses.gaps import Result, are_alike, are_apart
from instep.trainer.losses.places import Place, places_in, restore
from instep.trainer.losses.remembering import REMEMBERS, Run

# Past most warm-ups. The next call is a multiple of most periods.
_FAR = 55_439


class Counters(Hook):
    """As with a buffer, each micro-batch starts from the step's values, and all must end alike."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._numbers: list[Place] = []

    def watch(self, numbers: list[Place]) -> None:
        found = self._group.gather("checking the loss", {each.label for each in numbers})
        _refuse(set.union(*found) - set.intersection(*found))
        self._numbers = numbers

    def saved(self) -> list[Place]:
        return [each._replace(start=each.get()) for each in self._numbers]

    @contextmanager
    def unmoved(self, call: str) -> Iterator[None]:
        """Around passes that are no training, of which each worker makes only some."""
        saved = self.saved()
        yield
        moved = {each.label for each in saved if each.get() != each.start}
        if saved and (moved := self._group.combine(call, moved, operator.or_)):
            restore(saved)
            raise UsageError(
                f"The loss reads {name_some(sorted(moved))}, which {call} at {current_line()} "
                "changes, so the result would depend on the split. Count only the training's "
                "passes, as under `if self.training:`."
            )

    def begin(self, this: Pass) -> bool:
        self._numbers = self.saved()
        self._ends: set[tuple[Any, ...]] = set()
        this.carries |= bool(self._numbers)
        return bool(self._numbers)

    def before_forward(self, micro_batch: MicroBatch) -> None:
        restore(self._numbers)

    def after_backward(self, micro_batch: MicroBatch) -> None:
        if micro_batch.samples:
            self._ends.add(tuple(each.get() for each in self._numbers))

    def check(self, equal: bool) -> None:
        self._ends = self._group.combine("step", self._ends, operator.or_)
        pairs = zip(self._numbers, zip(*self._ends, strict=True), strict=False)
        _refuse({each.label for each, ends in pairs if len(set(ends)) > 1})

    def commit(self, applied: object) -> None:
        for each, value in zip(self._numbers, next(iter(self._ends), ()), strict=False):
            each.put(value)

    def abandon(self) -> None:
        restore(self._numbers)


def _refuse(labels: set[str]) -> None:
    if labels:
        fault = REMEMBERS.format(name_some(sorted(labels)))
        raise UsageError(f"The loss at {current_line()} {fault}")


def numbers_in(modules: nn.Module, loss_fn: Any) -> list[Place]:
    return places_in(modules, loss_fn, _is_number)


def remembered_numbers(
    numbers: Sequence[Place], earlier: Sequence[Place], whole: Run, part: Run
) -> tuple[list[Place], str | None]:
    """Those that `Counters` must watch, and the name of one that follows the samples.

    `earlier` has them as they were before the loss's first pass, which does not count.
    """
    starts = {each.address: each.start for each in earlier}
    moving, settled = _changing(numbers, starts, whole)
    if not moving and not settled:
        return [], None

    def run_from(values: Iterable[Place], run: Run = whole) -> tuple[Result, list[Any]]:
        restore([*moving, *values])
        try:
            return run(), _values(moving)
        finally:
            restore([*moving, *settled])

    def matter(values: Iterable[Place]) -> bool:
        with suppress(Exception):  # Such a value may be nonsense to the script.
            return are_apart(first, run_from(values)[0])
        return False

    first, ends = run_from([])
    if not are_alike(first, run_from([])[0]):
        return [], None
    watched = settled if matter(n._replace(start=2 * n.start + 1) for n in settled) else []
    moves = list(zip(moving, ends, run_from([], part)[1], strict=True))
    for label in dict.fromkeys(each.label for each in moving):
        these = [move for move in moves if move[0].label == label]
        following = (n._replace(start=end) for n, end, _ in these)
        far = (n._replace(start=n.start + (end - n.start) * _FAR) for n, end, _ in these)
        # Outside a layer, a late count may make the script save a file or exit.
        if matter(following) or (isinstance(these[0][0].holder, nn.Module) and matter(far)):
            if any(end != on_part or n.address not in starts for n, end, on_part in these):
                return [], label
            watched = watched + [n for n, _, _ in these]
    return watched, None


def _changing(
    numbers: Sequence[Place], starts: dict[Any, Any], run: Run
) -> tuple[list[Place], list[Place]]:
    """Those that every pass moves on, at their `starts`, and the floats that were set once.

    Such a float cannot go back, since a flag may guard it. Such an int describes a cache.
    """
    _, once = run(), _values(numbers)
    pairs = zip(numbers, once, strict=True)
    changed = [(n, now) for n, now in pairs if not n.start == now == starts.get(n.address)]
    moving, settled = [], []
    if any(each.start != now for each, now in changed):
        run()
    for each, now in changed:
        (then,) = _values([each])
        if each.start != now != then and None not in (now, then):
            moving.append(each._replace(start=starts.get(each.address, each.start)))
        elif isinstance(then, float):
            settled.append(each._replace(start=then))
    return moving, settled


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or issubclass(type(value), np.number)


def _values(numbers: Sequence[Place]) -> list[Any]:
    """A total that began as 0 may have become a tensor."""
    return [value if _is_number(value := each.get()) else None for each in numbers]
