"""An `IterableDataset`: one that every worker reads whole, and one that has split itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, takewhile
from typing import Any

from instep.base import rng
from instep.base.batches import LocalBatch, MicroBatch, part
from instep.base.generators import generators_in
from instep.base.state import Restored
from instep.data.collation import collated, should_keep_rows
from instep.data.loader import Loader
from instep.data.plan import Splitter
from instep.data.processes import load_ahead
from instep.data.source import Source
from instep.device import CPU
from instep.errors import MismatchError, UsageError
from instep.tensors import checksums, nested
from instep.tracebacks import current_line


class StreamSource(Source):
    """Every worker reads all rows and keeps its own. A resume replays the epoch's start."""

    _has_compared = False

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        batches = self._read(0, self._loader.global_batch or 0, self._split, skip)
        if self._has_compared:
            return batches
        self._has_compared, first = True, list(islice(batches, 1))
        mine = first[0].checksum if first else None
        if len(self._world.group.first_two("reading the stream", mine)) > 1:
            raise MismatchError(
                "The workers' streams differ, but each keeps only its share of what it reads, so "
                "rows would be lost or repeated. If the stream shuffles or draws by a generator of "
                "its own, give that one seed on all workers. If it splits itself by the workers, "
                f"pass sharded=True to the Loader. Found at {current_line()}."
            )
        return chain(first, batches)

    def _read(self, shard: int, rows: int, split: Splitter, skip: int) -> Iterator[LocalBatch]:
        loader = self._loader
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(self._epoch)
        read = _Reader(
            loader.for_processes(),
            self._seed,
            shard,
            rows,
            split,
            rng.ForkedRng(CPU, generators_in(loader.collate_fn, loader.sharded or loader.dataset)),
        )
        # One process, because several would each repeat a stream that does not split itself.
        batches = load_ahead(read, count(skip), min(1, loader.num_workers), self._world.device)
        min_samples = rows if loader.drop_last and self._training else 1
        return takewhile(lambda batch: batch.global_samples >= min_samples, batches)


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
        rows = len(part(self._global_batch, world.size, world.rank))
        batches = self._read(world.rank, rows, Splitter(self._loader.micro_batch, 1, 0), skip)
        return self._as_global(batches, skip) if self._training else batches

    def _as_global(self, batches: Iterator[LocalBatch], skip: int) -> Iterator[LocalBatch]:
        """Number the shards' batches as parts of global ones, until the longest shard has ended."""
        for number in count(skip):
            mine = next(batches, LocalBatch(number, 0, 0, []))
            (position, first), totals = self._world.group.scan("the next batch", mine[1:3])
            if not totals[0]:
                return
            position, placed = position + number * self._global_batch, []
            for each in mine.micro_batches:
                placed.append(MicroBatch(first + each.number, position, *each[2:]))
                position += each.samples
            yield LocalBatch(number, totals[0], totals[1], placed)

    def join_batch(self, outputs: list[tuple[int, Any]]) -> Any:
        return nested.join([output for _, output in outputs])

    def load(self, restored: Restored) -> None:
        super().load(restored)
        if restored.resized and self._taken:
            self.next_epoch()
            self._world.note(
                "a sharded stream splits otherwise on this many workers, so the epoch starts "
                "again, and some of its samples are seen twice."
            )


@dataclass
class _Reader:
    """Reads `size` rows at a time under seeds, and collates those that `split` keeps."""

    loader: Loader
    seed: rng.Key
    shard: int
    size: int
    split: Splitter
    _rng: rng.ForkedRng
    batches_read: int = 0

    def __call__(self, number: int) -> LocalBatch:
        """The numbers must rise. A batch past the stream's end has no samples."""
        with self._rng:
            if is_first := not self.batches_read:
                # Up to its first item all shards draw alike, so they can shuffle and split a list.
                self._rng.seed(*self.seed, "stream")
                items = iter(self.loader.dataset)
                self._items = chain(list(islice(items, 1)), items)
            for each_number in range(self.batches_read, number + 1):
                self._rng.seed(*self.seed, "stream", self.shard, each_number)
                rows = list(islice(self._items, self.size))
            batch = self.split(number, number * self.size, rows)
            if is_first:
                batch = batch._replace(checksum=checksums.of_value(rows))
            self.batches_read, keeps_rows = number + 1, is_first or should_keep_rows(number)
            for index, each in enumerate(batch.micro_batches):
                self._rng.seed(*self.seed, "collate", self.shard, each.position)
                batch.micro_batches[index] = collated(
                    each, each.data, self.loader.collate_fn, keeps_rows
                )
        return batch
