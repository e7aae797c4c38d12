"""From the user's `sync` argument to a strategy. No other module asks which kind it is."""

from typing import Any

from instep.data.loader import Loader
from instep.errors import UsageError
from instep.parallel.all_reduce import AllReduceStrategy
from instep.parallel.local_sgd import LocalSgdStrategy
from instep.parallel.replica import ReplicaState
from instep.parallel.settings import AllReduce, DiLoCo
from instep.parallel.strategy import OnSums, Strategy
from instep.world import World


def make_strategy(
    sync: AllReduce | DiLoCo, world: World, state: ReplicaState, on_sums: OnSums
) -> Strategy:
    if isinstance(sync, DiLoCo):
        return LocalSgdStrategy(world, state, on_sums, sync)
    return AllReduceStrategy(world, state, on_sums, sync.compress)


def check_sync(sync: Any, world: World, loader: Loader, precision: str) -> None:
    if not isinstance(sync, AllReduce | DiLoCo):
        raise UsageError(f"sync must be AllReduce(), LocalSGD(n) or DiLoCo(n), not {sync!r}.")
    if precision == "fp16" and isinstance(sync, AllReduce) and sync.compress:
        raise UsageError(
            "A compressed all-reduce carries its rounding error from step to step, which fp16's "
            'changing loss scale would distort. Use precision="bf16".'
        )
    reason = None
    if isinstance(sync, DiLoCo):
        reason = f"with {type(sync).__name__} the workers are part of the algorithm. Use all-reduce"
    elif sync.compress:
        reason = "compression rounds each worker's share by itself. Leave out compress"
    elif loader.sharded:
        reason = "a sharded stream splits itself by the workers. Let instep split it"
    elif loader.micro_batch is None:
        reason = "the Loader has no micro_batch to cut a batch by. Give it one"
    if reason and world.exact:
        raise UsageError(
            f"Exact mode cannot give the same bits on any number of workers: {reason}, or turn "
            "exact mode off."
        )


def notes(sync: AllReduce | DiLoCo, loader: Loader, cut_sensitive: list[str]) -> list[str]:
    """For a job of several workers, whose model has layers of these kinds."""
    if isinstance(sync, AllReduce) and cut_sensitive and loader.micro_batch is None:
        return [
            f"with {' and '.join(cut_sensitive)} and no micro_batch, the result depends on the "
            "number of workers. Give the Loader a micro_batch to avoid that."
        ]
    if isinstance(sync, DiLoCo) and loader.sharded:
        return [
            "a sharded stream may end at any step, so the replicas compare their batch sizes at "
            "each one, which costs a round trip."
        ]
    return []
