"""Finds out whether a loss reads what its own passes change, so that each worker would differ.

A *total* is changed by every call, even on the same samples: a count of calls, a moving average or
a list of losses. Other places are *set once*: a cache, a flag or a running maximum. What the loss
does not read is harmless. Of the rest, numbers that move alike on any samples go to `Counters`,
and all else stops the training.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn

from instep.trainer.losses.gaps import Result, are_alike, are_apart
from instep.trainer.losses.places import (
    ABSENT,
    Place,
    SavedPlaces,
    Stamps,
    is_array,
    is_number,
    is_small,
    restore,
)

#: It computes the loss of the same samples each time, with the same draws and buffers.
Run = Callable[[], Result]
# Past most warm-ups. The next call is a multiple of most periods.
_FAR = 55_439
_MOST_CALLS = 64


class Examination:
    """Making it runs the loss twice. `end` then undoes what it has tried.

    `earlier` has the places' values from before a pass, and `later` those that the pass changed.
    """

    def __init__(
        self, places: list[Place], earlier: SavedPlaces, later: SavedPlaces, whole: Run
    ) -> None:
        self._now, self._earlier, self._later = SavedPlaces(places), earlier, later
        self._whole, places = whole, list(self._now.places.values())
        large = Stamps(each for each in places if is_array(each.start) and not is_small(each.start))
        whole()
        changed = SavedPlaces(self._now.changed())
        if changed.places:
            whole()
        self.totals = changed.changed()
        once = (later.places | changed.places).keys() - {each.address for each in self.totals}
        self.set_once = [each for at, each in self._now.places.items() if at in once]
        # Nothing shows whether an iterator has moved, so each counts as if it had.
        self._lost = [each for each in large.moved() if each.get() is each.start]
        self._lost += [each for each in places if _is_iterator(each.start)]
        # A flag may stand for anything that was done once, and an int or a shape for a cache.
        values = [each.get() for each in self.set_once]
        self._has_flag = any(type(each) is bool for each in values)
        self._stays = [] if all(map(_stands_alone, values)) else self.set_once
        self._as_set = SavedPlaces([] if self._stays else self.set_once)
        self._goes_back = [*self.totals, *self._as_set.places.values()]
        #: What the loss reads and `Counters` must watch: counts, and floats that cannot go back.
        self.counters: list[Place] = []
        self.floats: list[Place] = []

    def remembered(self, parts: Sequence[Run], past: list[Place], new: list[Place]) -> str | None:
        """The name of a place through which a pass changes the next, other than the `counters`.

        `past` has what numbers were a step ago, and the first pass has made the `new` places.
        """
        probes = [partial(self._among_numbers, parts[0], past)]
        probes += [partial(self._among_the_rest, part) for part in parts]
        probes += [partial(self._among_the_new, part, new) for part in parts]
        for probe in probes:
            with suppress(Exception):  # A place may not make sense without one that stays.
                if name := probe():
                    return name
        return None

    def end(self) -> None:
        """Only numbers go back to before the pass: whatever says that a cache is filled may not."""
        self._now.restore(self.totals)
        self._as_set.restore()
        before = (self._earlier.places.get(each.address) for each in self.totals)
        restore(each for each in before if each and is_number(each.start) and not self._has_flag)

    def _among_the_new(self, part: Run, new: list[Place]) -> str | None:
        """Compares the part's loss with those places, and when it makes them itself."""
        made = [each._replace(start=ABSENT) for each in new if each.address in self._as_set.places]

        def run_without(absent: list[Place]) -> Result:
            self._rewind()
            restore(absent)
            try:
                return part()
            finally:
                self._now.restore()

        if not made or not are_alike(first := run_without([]), run_without([])):
            return None
        if not are_apart(first, run_without(made)):
            return None
        return next((n for n in made if are_apart(first, run_without([n]))), made[0]).label

    def _rewind(self, among: Iterable[Place] | None = None) -> None:
        among = list(self._goes_back if among is None else among)
        self._now.restore(among)
        self._earlier.restore([] if self._has_flag else among)

    def _among_numbers(self, part: Run, past: list[Place]) -> str | None:
        self._rewind(self.totals)
        moving = [n.now() for n in self.totals if is_number(n.get())]
        floats = [n.now() for n in self._stays if isinstance(n.get(), float)]
        if not moving and not floats:
            return None

        def run_from(values: Iterable[Place], run: Run = self._whole) -> tuple[Result, list[Any]]:
            restore(values)
            try:
                return run(), [end if is_number(end := n.get()) else None for n in moving]
            finally:
                self._rewind(self.totals)
                restore(floats)

        def matter(values: Iterable[Place]) -> bool:
            with suppress(Exception):  # Such a value may be nonsense to the script.
                return are_apart(first, run_from(values)[0])
            return False

        first, ends = run_from([])
        if not are_alike(first, run_from([])[0]):
            return None
        if floats and matter(n._replace(start=2 * n.start + 1) for n in floats):
            self.floats = floats
        moves = list(zip(moving, ends, run_from([], part)[1], strict=True))
        for label in dict.fromkeys(each.label for each in moving):
            these = [move for move in moves if move[0].label == label]
            counts, ends = [n for n, _, _ in these], [end for _, end, _ in these]
            is_count = all(
                end == on_part and n.address in self._earlier.places for n, end, on_part in these
            )
            calls = [*range(2, self._calls_of(counts[0], ends[0]) + 1)] * is_count
            # Outside a layer, a late count may make the script save a file or exit.
            calls += [_FAR] * isinstance(counts[0].holder, nn.Module)
            probes = [
                [n._replace(start=end) for n, end, _ in these],
                [n for n in past if n.label == label],
                *(map(partial(_after, each), counts, ends) for each in calls),
            ]
            if any(map(matter, filter(None, probes))):
                if not is_count or self._has_flag:
                    return label
                self.counters += counts
        return None

    def _calls_of(self, count: Place, after_one: Any) -> int:
        """How many calls the pass has added to it."""
        last = self._later.places.get(count.address, count).start
        with suppress(ArithmeticError, TypeError, ValueError):
            return min(_MOST_CALLS, int((last - count.start) / (after_one - count.start)))
        return 0

    def _among_the_rest(self, part: Run) -> str | None:
        """Compares the part's loss as the first of a step, and after other samples."""
        held = {each.address for each in self.counters}
        suspects = [each for each in self._goes_back if each.address not in held]
        if not suspects and not self._lost:
            return None
        self._rewind()
        self._later.restore(suspects)
        restore(self.counters)
        self._whole()
        afterwards = SavedPlaces(suspects)

        def run_after(moved: list[Place]) -> Result:
            self._rewind()
            afterwards.restore(moved)
            restore(self.counters)
            return part()

        first = run_after([])
        if not are_apart(first, run_after(suspects)):
            return None
        if not are_alike(first, run_after([])):
            return self._lost[0].label if self._lost else None
        named = (each for each in suspects if are_apart(first, run_after([each])))
        return next(named, (suspects + self._lost)[0]).label


def _after(calls: int, count: Place, after_one: Any) -> Place:
    return count._replace(start=count.start + (after_one - count.start) * calls)


def _stands_alone(value: Any) -> bool:
    return isinstance(value, float) or is_array(value)


def _is_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)
