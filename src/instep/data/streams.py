"""An `IterableDataset`: one that every worker reads whole, and one that has split itself."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, count, islice
from typing import Any

from instep import rng
from instep.checkpoint.parts import Restored
from instep.data import nested, plan, processes
from instep.data.counted import CountedSource
from instep.data.loader import Loader
from instep.data.plan import LocalBatch, MicroBatch, Splitter
from instep.device import CPU
from instep.errors import UsageError


class StreamSource(CountedSource):
    """Every worker reads all rows and keeps its own. A resume replays the epoch's start."""

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        return self._read(0, self._loader.global_batch or 0, self._split, skip)

    def _read(self, shard: int, rows: int, split: Splitter, skip: int) -> Iterator[LocalBatch]:
        loader = self._loader
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(self._epoch)
        read = partial(_batches, loader, self._seed, shard, rows, split, skip)
        batches = processes.iterate(read, self._world.device) if loader.num_workers else read()
        drops = loader.drop_last and self._training
        return (batch for batch in batches if batch.global_samples == rows or not drops)


class ShardedStreamSource(StreamSource):
    """Each worker reads its own rows, so the result depends on the number of workers."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        size, self._global_batch = self._world.size, self._loader.global_batch or 0
        if self._global_batch < size:
            raise UsageError(
                f"With sharded=True each of the {size} workers reads its own stream, so "
                f"global_batch must be at least {size}, not {self._global_batch}."
            )

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        world = self._world
        rows = len(plan.part(self._global_batch, world.size, world.rank))
        batches = self._read(world.rank, rows, Splitter(self._loader.micro_batch, 1, 0), skip)
        return self._as_global(batches, skip) if self._training else batches

    def _as_global(self, batches: Iterator[LocalBatch], skip: int) -> Iterator[LocalBatch]:
        """Number the shards' batches as parts of global ones, until the longest shard has ended."""
        rank = self._world.rank
        for number in count(skip):
            mine = next(batches, LocalBatch(number, 0, 0, []))
            sizes = self._world.group.gather("the next batch", mine[1:3])
            samples, numbers = ([0, *accumulate(column)] for column in zip(*sizes, strict=True))
            if not samples[-1]:
                return
            position, placed = number * self._global_batch + samples[rank], []
            for each in mine.micro_batches:
                placed.append(MicroBatch(numbers[rank] + each.number, position, *each[2:]))
                position += each.samples
            yield LocalBatch(number, samples[-1], numbers[-1], placed)

    def join(self, outputs: list[tuple[int, Any]]) -> Any:
        return nested.join([output for _, output in outputs])

    def load(self, restored: Restored) -> None:
        super().load(restored)
        if restored.resized and self._taken:
            self.rewind()
            self._world.note(
                "a sharded stream splits otherwise on this many workers, so the epoch starts "
                "again, and some of its samples are seen twice."
            )


def _batches(
    loader: Loader, seed: rng.Key, shard: int, size: int, split: Splitter, skip: int
) -> Iterator[LocalBatch]:
    """Read `size` rows at a time under seeds, and collate those that `split` keeps."""
    forked, collate = rng.ForkedRng(CPU), loader.collate_fn or nested.collate
    with forked:
        # Up to its first item all shards draw alike, so they can shuffle a list and split it.
        forked.seed(*seed, "stream")
        items = iter(loader.dataset)
        items = chain(list(islice(items, 1)), items)
    for number in count():
        with forked:
            forked.seed(*seed, "stream", shard, number)
            rows = list(islice(items, size))
            if not rows:
                return
            if number < skip:
                continue
            batch = split(number, number * size, rows)
            for index, each in enumerate(batch.micro_batches):
                forked.seed(*seed, "collate", shard, each.position)
                batch.micro_batches[index] = each._replace(data=collate(each.data))
        yield batch
