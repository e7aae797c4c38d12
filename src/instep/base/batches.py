"""A step's micro-batches, and which worker runs which of them."""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

#: What decided a step's micro-batches: a stated size, the samples' own sizes, the number of
#: workers, or the script, which gave them as a sequence.
Cut = Literal["micro_batch", "sizes", "workers", "script"]
#: For each worker, the numbers of the micro-batches that it runs.
Deal = tuple[range, ...]


class MicroBatch(NamedTuple):
    #: Its place among the global batch's micro-batches.
    number: int
    #: The position in the epoch of its first sample.
    position: int
    #: 1 where the script made it, since nothing looks inside such a micro-batch.
    samples: int
    #: Its rows as planned, and once they are loaded, the batch that the user's function gets.
    data: Any
    #: A stream's samples as they were before collation, since it cannot be asked for them again.
    rows: list[Any] | None = None


class LoadFailure(NamedTuple):
    """Stands in for a micro-batch's data, so that the step can raise it on every worker."""

    error: Exception


def loaded(data: Any) -> Any:
    if type(data) is LoadFailure:
        raise data.error
    return data


class LocalBatch(NamedTuple):
    """One worker's part of one global batch."""

    #: The global batch's place in its epoch.
    number: int
    global_samples: int
    global_micro_batches: int
    micro_batches: list[MicroBatch]
    #: Of all its samples, where each worker has read them itself.
    checksum: int | None = None
    #: The number of the first micro-batch that has samples, where a stream's lanes have ended.
    first: int = 0
    cut: Cut = "micro_batch"
    #: Where it is not the even one, and the workers have runs of neighbours.
    deal: Deal | None = None
    #: What this worker's micro-batches cost, where that is not their samples.
    work: float | None = None

    @property
    def samples(self) -> int:
        """This worker's."""
        return sum([each.samples for each in self.micro_batches])

    @property
    def size(self) -> str:
        return f"{self.global_samples} {'micro-batches' if self.cut == 'script' else 'samples'}"


def part(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive ranges that cover `total`, as even as can be, larger first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def part_by_halves(total: int, parts: int, index: int) -> range:
    """As even, but an even number of parts first halves `total`, as exact mode's tree does."""
    if parts % 2:
        return part(total, parts, index)
    second, within = divmod(index, parts // 2)
    half = part(total, 2, second)
    inner = part_by_halves(len(half), parts // 2, within)
    return half[inner.start : inner.stop]


def deal(count: int, workers: int, rank: int, in_turn: bool, exact: bool) -> range:
    """The numbers that worker `rank` runs, of `count` micro-batches.

    A worker gets neighbours, unless they are dealt `in_turn`. A sharded model's exact sum needs
    that, since the workers then finish the micro-batches in order.
    """
    if in_turn:
        return range(rank, count, workers)
    return (part_by_halves if exact else part)(count, workers, rank)


@lru_cache(maxsize=256)
def even_deal(count: int, workers: int, in_turn: bool, exact: bool) -> Deal:
    return tuple(deal(count, workers, rank, in_turn, exact) for rank in range(workers))
