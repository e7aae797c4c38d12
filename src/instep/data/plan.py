"""The batch plan: pure arithmetic from sizes to the micro-batches of each worker."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple


class MicroBatch(NamedTuple):
    #: Its place among the global batch's micro-batches.
    number: int
    #: The position in the epoch of its first sample.
    position: int
    samples: int
    #: Its rows as planned, and once they are loaded, the batch that the user's function gets.
    data: Any


class LocalBatch(NamedTuple):
    """One worker's part of one global batch."""

    #: The global batch's place in its epoch.
    number: int
    global_samples: int
    global_micro_batches: int
    micro_batches: list[MicroBatch]
    #: Of all its samples, where each worker has read them itself.
    checksum: int | None = None


def part(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`, as even as can be, larger first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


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

    def __call__(self, number: int, position: int, rows: Sequence[Any]) -> LocalBatch:
        spans = cut(len(rows), self.micro_batch, self.workers, self.min_samples)
        rank = (self.rank - number * len(spans)) % self.workers if self.rotates else self.rank
        mine = []
        in_turn = range(rank, len(spans), self.workers)
        for index in in_turn if self.interleaves else part(len(spans), self.workers, rank):
            start, stop = spans[index].start, spans[index].stop
            mine.append(MicroBatch(index, position + start, stop - start, rows[start:stop]))
        return LocalBatch(number, len(rows), len(spans), mine)
