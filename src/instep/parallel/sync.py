"""The values of `sync`, and the strategy for each. No other module asks which kind one is."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import torch

from instep import shards
from instep.comm.compression import KINDS
from instep.data.loader import Loader
from instep.errors import UsageError, whole_number
from instep.parallel.all_reduce import AllReduceStrategy
from instep.parallel.backlog import Backlog
from instep.parallel.local_sgd import LocalSgdStrategy
from instep.parallel.replica import ReplicaState
from instep.parallel.strategy import OnSums, Strategy
from instep.world import World

Every = int | Literal["epoch"]


@dataclass(frozen=True)
class AllReduce:
    """Every step applies the gradient of the whole global batch. The job is one replica.

    `compress` is "bf16" or "int8", to send the gradient in 2 or about 1 byte a value.
    `dtype=torch.bfloat16` holds and adds it in that type, as DDP does for a model in bf16. By
    default that is float32 or wider, so that rounding depends less on the number of workers.
    """

    compress: str | None = None
    _: KW_ONLY
    dtype: torch.dtype | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.bfloat16) or (self.dtype and self.compress):
            raise UsageError("AllReduce's dtype must be torch.bfloat16, and goes without compress.")
        _check_compress(self.compress)


@dataclass(frozen=True)
class DiLoCo:
    """Replicas train apart for a round, and then take one outer step together.

    With `g` the mean of (the round's first weights - a replica's last), weighed by the replicas'
    loss counts, the outer step is Nesterov's:

        velocity = momentum * velocity + g
        weights  = the round's first weights - lr * (g + momentum * velocity)

    It moves parameters only; running statistics are averaged. `every` is a number of steps or
    "epoch". With `per_host`, a host's workers all-reduce and the hosts are the replicas.
    See Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
    """

    every: Every
    lr: float = 0.7
    momentum: float = 0.9
    _: KW_ONLY
    compress: str | None = None
    per_host: bool = False

    def __post_init__(self) -> None:
        if self.every != "epoch":
            whole_number('every (unless it is "epoch")', self.every)
        if not self.lr > 0 or not 0 <= self.momentum < 1:
            raise UsageError(
                "DiLoCo needs lr > 0 and 0 <= momentum < 1, "
                f"not lr={self.lr} and momentum={self.momentum}."
            )
        _check_compress(self.compress)


class LocalSGD(DiLoCo):
    """Replicas train apart for a round, and are then averaged: DiLoCo at rate 1, no momentum."""

    def __init__(
        self, every: Every, *, compress: str | None = None, per_host: bool = False
    ) -> None:
        super().__init__(every, 1.0, 0.0, compress=compress, per_host=per_host)

    def __repr__(self) -> str:
        return f"LocalSGD({self.every!r}, compress={self.compress!r}, per_host={self.per_host})"


def _check_compress(compress: str | None) -> None:
    if compress is not None and compress not in KINDS:
        raise UsageError(f'compress must be None, "bf16" or "int8", not {compress!r}.')


def make_strategy(
    sync: AllReduce | DiLoCo, world: World, state: ReplicaState, on_sums: OnSums, backlog: Backlog
) -> Strategy:
    if shards.has_shards(state.model):
        # Imported here, since FSDP2 would slow the start of every other run.
        from instep.parallel.sharded.strategy import ShardedStrategy

        return ShardedStrategy(world, state, on_sums, backlog)
    if isinstance(sync, DiLoCo):
        return LocalSgdStrategy(world, state, on_sums, backlog, sync)
    return AllReduceStrategy(world, state, on_sums, backlog, sync.compress, sync.dtype)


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
    elif not loader.has_fixed_cut:
        reason = "the Loader has no micro_batch to cut a batch by. Give it one"
    if reason and world.exact:
        raise UsageError(
            f"Exact mode cannot give the same bits on any number of workers: {reason}, or turn "
            "exact mode off."
        )


def sync_notes(sync: AllReduce | DiLoCo, loader: Loader, cut_sensitive: list[str]) -> list[str]:
    """For a job of several workers, whose model has layers of these kinds."""
    if isinstance(sync, AllReduce) and cut_sensitive and not loader.has_fixed_cut:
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
