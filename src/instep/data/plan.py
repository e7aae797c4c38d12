"""The batch plan: pure arithmetic from sizes to the samples of each worker."""

from functools import lru_cache
from typing import NamedTuple


def part(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`, as even as can be, larger first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def steps_in_epoch(samples: int, global_batch: int, drop_last: bool) -> int:
    return samples // global_batch if drop_last else -(-samples // global_batch)


def cut(samples: int, micro_batch: int | None, workers: int, least: int = 1) -> list[range]:
    """The micro-batches of one global batch, as ranges of its rows. None is empty.

    With `micro_batch` the cut ignores `workers`. It is even, so 33 samples at 32 give 17 and 16
    and leave no sample alone with a BatchNorm. Without, each worker gets one piece, of at least
    `least` samples where the batch has that many.
    """
    if micro_batch is not None:
        pieces = -(-samples // micro_batch)
    else:
        pieces = min(workers, samples, max(1, samples // least))
    return [part(samples, pieces, index) for index in range(pieces)]


class Share(NamedTuple):
    """One worker's part of a global batch."""

    #: The number of micro-batches in the whole global batch.
    micro_batches: int
    #: This worker's, each with its index among all of them.
    mine: tuple[tuple[int, range], ...]


@lru_cache(maxsize=1024)
def share(samples: int, micro_batch: int | None, workers: int, rank: int, least: int = 1) -> Share:
    """Deal out whole micro-batches, consecutive ones to each worker."""
    pieces = cut(samples, micro_batch, workers, least)
    return Share(len(pieces), tuple((i, pieces[i]) for i in part(len(pieces), workers, rank)))
