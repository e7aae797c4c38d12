"""The workers' measured speeds, and the deal of micro-batches with which none waits long."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from instep.base.batches import Deal

# A smaller gain is likely to be noise, and equal workers must lose nothing.
_LEAST_SHARE, _LEAST_SECONDS = 0.06, 0.002


class Speeds:
    """Equal on all workers at any place in the program, so all work out the same deal."""

    def __init__(self, workers: int) -> None:
        #: Each worker's work in a second, once it has been measured.
        self.measured: Sequence[float] | None = None
        self._equal = [1.0] * workers

    def deal(self, costs: Sequence[float], even: Deal) -> Deal | None:
        """Runs of neighbours, if they would end clearly sooner than those of `even`."""
        if len(costs) <= len(even) or (self.measured is None and max(costs) <= min(costs) + 1):
            return None
        speeds = self.measured or self._equal
        before = _longest(costs, even, speeds)
        least = sum(costs) / sum(speeds)
        if not self._is_worth(before, least):
            return None
        best = _best_runs(costs, speeds, least, before)
        return best if self._is_worth(before, _longest(costs, best, speeds)) else None

    def _is_worth(self, before: float, after: float) -> bool:
        return before - after > max(_LEAST_SHARE * before, _LEAST_SECONDS * bool(self.measured))

    def deal_freely(self, costs: Sequence[float]) -> list[list[int]]:
        """The dearest first, each to the worker that would end soonest with it, and none idle."""
        speeds = self.measured or self._equal
        if not self._is_worth(sum(costs) / len(speeds) / min(speeds), sum(costs) / sum(speeds)):
            speeds = self._equal
        dealt: list[list[int]] = [[] for _ in speeds]
        loads = [0.0] * len(speeds)
        for done, number in enumerate(sorted(range(len(costs)), key=lambda each: -costs[each])):
            idle = [rank for rank, share in enumerate(dealt) if not share]
            ranks = idle if len(costs) - done <= len(idle) else range(len(speeds))
            rank = min(ranks, key=lambda r: (loads[r] + costs[number]) / speeds[r])
            dealt[rank].append(number)
            loads[rank] += costs[number]
        return list(map(sorted, dealt))


def _longest(costs: Sequence[float], deal: Deal, speeds: Sequence[float]) -> float:
    pairs = zip(deal, speeds, strict=True)
    return max(sum(costs[number] for number in share) / speed for share, speed in pairs)


def _best_runs(costs: Sequence[float], speeds: Sequence[float], low: float, high: float) -> Deal:
    """By bisection on the time. Every worker gets one at least, so its speed stays known."""
    ends = [0, *accumulate(costs)]

    def borders_within(seconds: float) -> list[int]:
        borders = [0]
        for later, speed in zip(range(len(speeds) - 1, -1, -1), speeds, strict=True):
            most = bisect_right(ends, ends[borders[-1]] + seconds * speed) - 1
            borders.append(min(max(most, borders[-1] + 1), len(costs) - later))
        return borders

    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if borders_within(middle)[-1] == len(costs) else (middle, high)
    return tuple(range(*each) for each in pairwise([*borders_within(high)[:-1], len(costs)]))
