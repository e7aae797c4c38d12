"""All-reduce's result for a sharded model: one replica, of which no worker holds all."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from instep.device import widest_float
from instep.parallel.all_reduce import AllReduceStrategy
from instep.parallel.reducer import BufferSizes, Reducer
from instep.parallel.replica import Replica
from instep.parallel.sharded import guards
from instep.parallel.sharded.reducer import ShardedReducer
from instep.parallel.sharded.units import Unit
from instep.parallel.sharded.whole_update import needs_whole_tensors, update_whole
from instep.parallel.strategy import OnSums
from instep.parallel.sync import AllReduce
from instep.tensors import shards
from instep.tensors.shards import roots_in, units_in
from instep.tensors.weights import parameters_of
from instep.world import World


class ShardedStrategy(AllReduceStrategy):
    def __init__(
        self, world: World, replica: Replica, on_sums: OnSums, sync: AllReduce, precision: str
    ) -> None:
        super().__init__(world, replica, on_sums, sync)
        self._exact = self.deals_in_turn = world.exact
        self._gathers_in_bf16 = precision == "bf16" and not world.exact
        self._roots, self._units = roots_in(replica.model), units_in(replica.model)
        for optimizer in replica.optimizers:
            guards.protect_state(optimizer)
        self._needs_whole: dict[Optimizer, bool] = {}
        self._unit_of: dict[torch.Tensor, Unit] = {
            shard: unit for unit in self._units for shard in unit.shards
        }

    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer:
        make_flat: Any = partial(super().make_reducer, buffers=buffers)
        return ShardedReducer(
            self.group,
            self._roots,
            self._units,
            parameters,
            self._exact,
            self._gathers_in_bf16,
            make_flat,
        )

    def in_a_pass(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        gathered: dict[Any, torch.Tensor] = {}
        for unit in self._units:
            for shard, whole in zip(unit.shards, unit.gathered, strict=True):
                gathered[shard] = whole.requires_grad_(shard.requires_grad)
        return [gathered.get(parameter, parameter) for parameter in parameters]

    def clip(self, parameters: Sequence[torch.Tensor], most: float, order: float) -> torch.Tensor:
        used = {each: each.grad for each in parameters if each.grad is not None}
        if not used:
            return torch.tensor(0.0)
        order, place = float(order), self._world.device
        # What a worker gives for rows that are not its own to count.
        nothing = torch.full(
            (), 0 if order > 0 else math.inf, dtype=widest_float(place), device=place
        )
        with self.group.call("clip_grad_norm"):
            self.group.gather("clip_grad_norm")  # A worker that does not clip is named here.
            own = [self._own_norm(index, *each, order) for index, each in enumerate(used.items())]
            mine = torch.stack([nothing if each is None else each for each in own])
            by_worker = mine.new_empty(self.group.size, len(mine))
            self.group.channel().all_gather(mine, by_worker.view(-1))
        # In exact mode one worker has each norm, which is taken as it is.
        merged = torch.linalg.vector_norm(by_worker, order * math.inf if self._exact else order, 0)
        pairs = zip(merged, used.values(), strict=True)
        norms = [norm.to(gradient.dtype.to_real()) for norm, gradient in pairs]
        total = nn.utils.get_total_norm(norms, order)
        factor = (most / (total + 1e-6)).clamp(max=1.0)
        for gradient in used.values():
            shards.local(gradient).mul_(factor)
        return total

    def _own_norm(
        self, index: int, parameter: torch.Tensor, gradient: torch.Tensor, order: float
    ) -> torch.Tensor | None:
        """Of the rows that are this worker's to count. In exact mode, whole gradients in turn."""
        values: Any = shards.local(gradient)
        unit, rank = self._unit_of.get(parameter), self._world.rank
        if self._exact and unit:
            values = unit.mesh.whole(
                gradient, index % unit.mesh.group.size == unit.mesh.group.index
            )
        counts = 0 in unit.mesh.group.members if unit else rank == 0
        if values is None or not values.numel() or not counts:
            return None
        values = values.coalesce().values() if values.is_sparse else values
        return torch.linalg.vector_norm(values, order).to(widest_float(gradient.device))

    def explain(self, error: Exception) -> None:
        guards.explain(error)

    def update(self, optimizer: Optimizer, step: Callable[[Optimizer], object]) -> None:
        if optimizer not in self._needs_whole:
            has_shards = not self._unit_of.keys().isdisjoint(parameters_of([optimizer]))
            self._needs_whole[optimizer] = has_shards and needs_whole_tensors(optimizer)
        if self._needs_whole[optimizer]:
            with self.group.call("update"):
                update_whole(optimizer, {shard: unit.mesh for shard, unit in self._unit_of.items()})
            return
        # An optimizer may put shards and whole parameters into one call.
        with implicit_replication():
            step(optimizer)
