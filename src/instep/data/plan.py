"""The batch plan: pure arithmetic from sizes to the micro-batches of each worker."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from instep.base.batches import LocalBatch, MicroBatch, deal, even_deal, part
from instep.base.speeds import Speeds


def steps_in_epoch(samples: int, global_batch: int, drop_last: bool) -> int:
    return samples // global_batch if drop_last else -(-samples // global_batch)


@lru_cache(maxsize=1024)
def cut(samples: int, micro_batch: int | None, workers: int, min_samples: int = 1) -> list[range]:
    """The micro-batches of one global batch, as ranges of its rows. None is empty.

    With `micro_batch` the cut ignores `workers`. It is even, so 33 samples at 32 give 17 and 16
    and leave no sample alone with a BatchNorm. Without, each worker gets one micro-batch, of at
    least `min_samples` samples where the batch has that many.
    """
    if micro_batch is not None:
        count = -(-samples // micro_batch)
    else:
        count = min(workers, samples, max(1, samples // min_samples))
    return [part(samples, count, index) for index in range(count)]


class CutBySize(NamedTuple):
    #: The global batch's rows, the largest first. The spans are of this order.
    order: list[int]
    spans: list[range]
    costs: list[int]


def cut_by_size(sizes: Sequence[int], budget: int, most: int | None) -> CutBySize:
    """Micro-batches of similar samples, whose number times their largest size is within `budget`.

    Of the cuts with the fewest micro-batches it takes the most even. It ignores the workers.
    """
    order = sorted(range(len(sizes)), key=lambda row: -sizes[row])

    def spans_within(limit: int) -> list[range]:
        spans, start = [], 0
        while start < len(order):
            count = min(limit // max(1, sizes[order[start]]), most or limit)
            spans.append(range(start, start := min(len(order), start + count)))
        return spans

    fewest, limits = len(spans_within(budget)), range(max(1, *sizes), budget + 1)
    spans = spans_within(
        limits[bisect_left(limits, True, key=lambda n: len(spans_within(n)) <= fewest)]
    )
    return CutBySize(order, spans, [len(span) * sizes[order[span.start]] for span in spans])


class Splitter(NamedTuple):
    """Takes one worker's micro-batches out of a global batch."""

    micro_batch: int | None
    workers: int
    rank: int
    min_samples: int = 1
    #: Rotate the ranks from batch to batch, so that small batches still occupy all workers.
    rotates: bool = False
    #: Deal them in turn and not in runs, so that the workers together finish them in order.
    interleaves: bool = False
    #: Exact mode's sum needs each worker to have a run of neighbours.
    in_runs: bool = False
    speeds: Speeds | None = None

    def numbers(self, count: int, rank: int) -> range:
        """That worker's, of so many micro-batches."""
        return deal(count, self.workers, rank, self.interleaves, self.in_runs)

    def __call__(
        self, number: int, position: int, rows: Sequence[Any], given: CutBySize | None = None
    ) -> LocalBatch:
        spans = (
            given.spans
            if given
            else cut(len(rows), self.micro_batch, self.workers, self.min_samples)
        )
        rank = (self.rank - number * len(spans)) % self.workers if self.rotates else self.rank
        numbers: Sequence[int] = self.numbers(len(spans), rank)
        dealt = None
        if given and not self.in_runs:
            numbers = (self.speeds or Speeds(self.workers)).deal_freely(given.costs)[rank]
        elif self.speeds and len(spans) > self.workers:
            even = even_deal(len(spans), self.workers, False, self.in_runs)
            dealt = self.speeds.deal(given.costs if given else list(map(len, spans)), even)
            numbers = dealt[rank] if dealt else numbers
        mine = []
        for index in numbers:
            start, stop = spans[index].start, spans[index].stop
            mine.append(MicroBatch(index, position + start, stop - start, rows[start:stop]))
        work = given and sum(given.costs[index] for index in numbers)
        return LocalBatch(number, len(rows), len(spans), mine, deal=dealt, work=work)
