"""The source seam: a worker's micro-batches from a position in an epoch, and that position."""

from collections.abc import Generator
from typing import Any, Protocol, cast

from instep.base import rng
from instep.base.batches import LocalBatch, MicroBatch
from instep.base.speeds import Speeds
from instep.base.state import Part, Selector
from instep.data.growing import GrowingLanes
from instep.data.indexed import IndexedSource
from instep.data.lane_source import LaneSource
from instep.data.loader import Loader
from instep.data.streams import ShardedStreamSource, StreamSource
from instep.data.tensors import Indexer, TensorSource, TunedSource, resident_tensors
from instep.world import World


class Source(Part, Selector, Protocol):
    """The position is the source's own, and a part of each checkpoint. The loop never reads it."""

    def begin(self, epoch: int) -> str | None:
        """Fix an epoch's order. Returns a digest of it, if the workers must compare theirs."""

    def batches(self) -> Generator[LocalBatch, None, None]:
        """The rest of that epoch, on the device. The position moves past each as it is taken."""

    def finished(self, micro_batch: MicroBatch, key: rng.Key) -> MicroBatch:
        """A collated micro-batch on the device, after the loader's `batch_transform`."""

    def indices(self, number: int) -> list[Any] | None:
        """The data set's indices of one of this epoch's global batches, if it has any."""

    def start_of(self, number: int) -> int | None:
        """The position of that batch's first sample, where `indices` knows its samples."""

    def move(self, batches: int) -> None:
        """Move the position, as to before the last batch where that was not trained on."""

    def next_epoch(self) -> None:
        """Move the position to the start of the next epoch."""

    def join(self, outputs: list[tuple[int, Any]]) -> Any:
        """All workers' outputs, each with its micro-batch's position, in the data set's order."""

    def join_batch(self, outputs: list[tuple[int, Any]]) -> Any:
        """The same for one global batch, in the order in which the loader gave its samples."""


def make_source(
    world: World,
    loader: Loader,
    training: bool,
    min_samples: int = 1,
    interleaves: bool = False,
    indexer: Indexer | None = None,
    speeds: Speeds | None = None,
) -> Source:
    """With `training` off, nothing is shuffled or dropped, and the seeds are evaluation's own."""
    if loader.has_lanes:
        lanes = LaneSource(world, loader, training, min_samples, interleaves)
        return cast(Source, GrowingLanes(lanes, loader)) if training and loader.schedule else lanes
    if loader.is_stream:
        stream = ShardedStreamSource if loader.sharded else StreamSource
        return stream(world, loader, training, min_samples, interleaves)
    if indexer:
        tuned = TunedSource(world, loader, training, min_samples, interleaves, speeds)
        tuned.indexer = indexer
        return tuned
    indexed = TensorSource if resident_tensors(loader) else IndexedSource
    return indexed(world, loader, training, min_samples, interleaves, speeds)
