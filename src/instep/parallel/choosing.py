"""The strategy for a model and a value of `sync`."""

from instep.parallel.all_reduce import AllReduceStrategy
from instep.parallel.local_sgd import LocalSgdStrategy
from instep.parallel.replica import Replica
from instep.parallel.strategy import OnSums, Strategy
from instep.parallel.sync import AllReduce, DiLoCo
from instep.tensors import shards
from instep.world import World


def make_strategy(
    world: World, replica: Replica, on_sums: OnSums, sync: AllReduce | DiLoCo, precision: str
) -> Strategy:
    if isinstance(sync, DiLoCo):
        return LocalSgdStrategy(world, replica, on_sums, sync)
    if shards.has_shards(replica.model):
        # Imported here, since FSDP2 would slow the start of every other run.
        from instep.parallel.sharded.strategy import ShardedStrategy

        return ShardedStrategy(world, replica, on_sums, sync, precision)
    return AllReduceStrategy(world, replica, on_sums, sync)
