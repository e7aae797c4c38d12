"""Finding a worker that is steadily slower than the others: pure functions."""

from collections import deque
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any, NamedTuple

#: A worker measures its pace over at least this long, and at least one step.
WINDOW_SECONDS = 4.0
_WINDOWS, _STEADY = 8, 7
# It must be this far behind in nearly all windows, and by the second figure as a rule.
_BEHIND, _USUALLY_BEHIND = 0.06, 0.12
_CANDIDATES = 3


class Pace(NamedTuple):
    """Seconds and samples a step."""

    rank: int
    computing: float
    loading: float
    samples: float

    @property
    def busy(self) -> float:
        return self.computing + self.loading


class Paces(NamedTuple):
    """Of some workers, in a size that does not depend on their number."""

    workers: int = 0
    total: Pace = Pace(-1, 0.0, 0.0, 0.0)
    slowest: Sequence[Pace] = ()

    @classmethod
    def of(cls, pace: Pace | None) -> "Paces":
        return cls(1, pace, [pace]) if pace and pace.samples else cls()

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "Paces":
        return cls(values[0], Pace(*values[1]), [Pace(*each) for each in values[2]])


def merged(parts: Iterable[Paces]) -> Paces:
    workers, totals, slowest = zip(*parts, strict=True)
    _, *columns = zip(*totals, strict=True)
    ranked = sorted((each for some in slowest for each in some), key=lambda each: -each.busy)
    return Paces(sum(workers), Pace(-1, *map(sum, columns)), ranked[:_CANDIDATES])


class Lag(NamedTuple):
    """How much longer than the others a worker takes."""

    rank: int
    share: float
    #: Seconds a step.
    computing: float
    loading: float


def lags(paces: Paces) -> list[Lag]:
    """A worker that only has more samples than the others is not slower, nor one that has fewer."""
    found = []
    for pace in paces.slowest if paces.workers > 1 else ():
        rest = (
            (total - own) / (paces.workers - 1)
            for total, own in zip(paces.total[1:], pace[1:], strict=True)
        )
        others = Pace(-1, *rest)
        if others.busy > 0:
            scale = max(1, pace.samples / others.samples)
            extra = pace.computing - scale * others.computing, pace.loading - scale * others.loading
            found.append(Lag(pace.rank, sum(extra) / (scale * others.busy), *extra))
    return found


class SlowWorkers:
    def __init__(self) -> None:
        self._windows: deque[list[Lag]] = deque(maxlen=_WINDOWS)
        self._named: set[int] = set()

    def add(self, paces: Paces) -> list[Lag]:
        """Take one window. Returns the workers that have only now proved to be slow."""
        self._windows.append([each for each in lags(paces) if each.share >= _BEHIND])
        found = []
        for rank in {each.rank for each in self._windows[-1]} - self._named:
            seen = [each for window in self._windows for each in window if each.rank == rank]
            usual = Lag(rank, *map(median, list(zip(*seen, strict=True))[1:]))
            if len(seen) >= _STEADY and usual.share >= _USUALLY_BEHIND:
                self._named.add(rank)
                found.append(usual)
        return found


def describe(lag: Lag, host: str) -> str:
    cause = "computing. Look at what else runs there, its clock, and code that only it runs"
    if lag.loading > lag.computing:
        cause = "loading data. Look at its disk, its files and its loader processes"
    extra = (lag.computing + lag.loading) * 1e3
    return (
        f"worker {lag.rank} on {host} is steadily {lag.share:.0%} slower than the others, which "
        f"wait for it. It takes {extra:.{0 if extra >= 10 else 2}f} ms more a step, in {cause}."
    )
