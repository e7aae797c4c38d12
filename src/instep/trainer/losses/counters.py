"""Plain numbers that a bare loss reads and its passes change, such as a count of calls.

Such a count is made to move once a step, as it does for the whole batch. The totals that a loss
keeps and does not read are found too, so that the checks can leave them as they were.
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
from instep.trainer.losses.places import Place, SavedPlaces, places_in, restore
from instep.trainer.losses.remembering import REMEMBERS, Run, is_small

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


def state_of(modules: nn.Module, loss_fn: Any) -> SavedPlaces:
    return SavedPlaces(places_in(modules, loss_fn, lambda v: _is_number(v) or is_small(v, 1 << 14)))


def _rewound_totals(now: SavedPlaces, earlier: SavedPlaces, run: Run) -> tuple[SavedPlaces, bool]:
    """What every pass moves on, unlike a cache, and whether it is back at its `earlier` values.

    Those are from before the loss's first pass. A flag which that pass has set may forbid it.
    """
    run()
    saved = SavedPlaces(now.changed())
    if saved.places:
        run()
    totals = saved.changed()
    once = {n.address for n in earlier.changed() if type(n.start) is bool}
    goes_back = once <= {each.address for each in totals}
    now.restore(totals)
    earlier.restore(totals if goes_back else [])
    return SavedPlaces(totals), goes_back


def remembered_numbers(
    now: SavedPlaces, earlier: SavedPlaces, whole: Run, part: Run
) -> tuple[SavedPlaces, list[Place], str | None]:
    """The totals, the numbers that `Counters` must watch, and one that follows the samples."""
    totals, goes_back = _rewound_totals(now, earlier, whole)
    moving = [each for each in totals.places.values() if _is_number(each.start)]
    # A float that was set once may come from the samples. Such an int describes a cache.
    known = earlier.places.keys() - {n.address for n in earlier.changed()} | totals.places.keys()
    others = SavedPlaces(n for at, n in now.places.items() if at not in known)
    settled = [each for each in others.places.values() if isinstance(each.start, float)]
    if not moving and not settled:
        return totals, [], None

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
        return totals, [], None
    watched = settled if matter(n._replace(start=2 * n.start + 1) for n in settled) else []
    moves = list(zip(moving, ends, run_from([], part)[1], strict=True))
    for label in dict.fromkeys(each.label for each in moving):
        these = [move for move in moves if move[0].label == label]
        following = (n._replace(start=end) for n, end, _ in these)
        far = (n._replace(start=n.start + (end - n.start) * _FAR) for n, end, _ in these)
        # Outside a layer, a late count may make the script save a file or exit.
        if matter(following) or (isinstance(these[0][0].holder, nn.Module) and matter(far)):
            is_count = all(
                end == on_part and n.address in earlier.places for n, end, on_part in these
            )
            if not is_count or not goes_back:
                return totals, [], label
            watched = watched + [n for n, _, _ in these]
    return totals, watched, None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or issubclass(type(value), np.number)


def _values(numbers: Sequence[Place]) -> list[Any]:
    """A total that began as 0 may have become a tensor."""
    return [value if _is_number(value := each.get()) else None for each in numbers]
