"""Choosing the source for a loader."""

from typing import cast

from instep.base.speeds import Speeds
from instep.data.growing import GrowingLanes
from instep.data.indexed import IndexedSource
from instep.data.lane_source import LaneSource
from instep.data.loader import Loader
from instep.data.source import Source
from instep.data.streams import ShardedStreamSource, StreamSource
from instep.data.tensors import Indexer, TensorSource, TunedSource, resident_tensors
from instep.world import World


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
