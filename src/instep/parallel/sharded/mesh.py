"""Which workers divide a model among them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from instep import internals
from instep.comm.collectives.group import Group
from instep.errors import UsageError
from instep.parallel.sharded.exchange import Exchange, exchanges
from instep.tensors import shards
from instep.tensors.memory import scratch
from instep.world import World

_meshes: dict[bool, "Mesh"] = {}


def mesh_for(world: World, per_host: bool) -> "Mesh":
    """Every worker must call it. A process makes each kind once, as it has one job."""
    per_host = per_host and len(world.hosts) > 1
    if per_host and len(set(map(len, world.hosts))) > 1:
        raise UsageError(
            f"per_host needs as many workers on each host, but they have "
            f"{', '.join(str(len(host)) for host in world.hosts)}. Even them out, or leave it out."
        )
    if not exchanges:
        exchanges.append(Exchange(world.group))
        internals.before_reading_a_shard(partial(_whole_number, world.group))
    if per_host not in _meshes:
        _meshes[per_host] = Mesh(world, per_host, exchanges[0])
    return _meshes[per_host]


def _whole_number(group: Group, value: Any) -> torch.Tensor:
    """torch would give this worker's part of a sum or a norm."""
    if all(each.is_replicate() for each in value.placements):
        return value.to_local()
    if exchanges[0].is_open:
        shards.refuse("A number", value)
    with group.call(call := "a number from a sharded tensor"):
        group.gather(call)
        return value.full_tensor()


class Mesh:
    def __init__(self, world: World, per_host: bool, exchange: Exchange) -> None:
        self.exchange, self._everyone, transport = exchange, world.group, world.group.transport
        copies = world.hosts if per_host else [list(range(world.size))]
        #: The workers that together hold one copy of the model.
        self.group = Group(transport, copies) if per_host else world.group
        #: The workers that hold the same shards as this one, if any do.
        self.across = Group(transport, list(zip(*copies, strict=True))) if per_host else None
        #: For each rank, which of a parameter's shards it holds.
        places = {rank: index for ranks in copies for index, rank in enumerate(ranks)}
        self.shard_of_rank = [places[rank] for rank in range(world.size)]
        self.channel = self.group.channel()
        names = ("replicate", "shard") if per_host else ("shard",)
        with world.group.call("connecting"):
            ranks = torch.tensor(copies if per_host else copies[0], device="cpu")
            self.device_mesh = DeviceMesh(world.device.type, ranks, mesh_dim_names=names)
        shards.gathers[self.device_mesh] = self._checked_whole

    def padded_length(self, shard: torch.Tensor) -> int:
        """The elements of the largest shard of that tensor."""
        return -(-len(shard) // self.group.size) * shard.shape[1:].numel()

    def padded(self, shard: torch.Tensor) -> torch.Tensor:
        own = shards.local(shard).reshape(-1)
        missing = self.padded_length(shard) - len(own)
        return torch.cat([own, own.new_zeros(missing)]) if missing else own

    def whole(self, shard: Any, wanted: bool) -> torch.Tensor | None:
        """Every worker must call it, within a call that the watchdog knows of."""
        mine = self.padded(shard)
        out = scratch(mine.dtype, len(mine) * self.group.size, mine.device) if wanted else None
        self.channel.all_gather(mine, out)
        return None if out is None else out[: shard.numel()].view(shard.shape)

    def scatter(self, whole: torch.Tensor | None, owner: int, own: torch.Tensor, rows: int) -> None:
        """Every worker must call it. Each gets into `own` its part of the owner's `rows` rows."""
        size, flat = self.group.size, own.view(-1)
        length = -(-rows // size) * own.shape[1:].numel()
        table = own.new_zeros(size if whole is not None else 0, length)
        if whole is not None:
            table.view(-1)[: whole.numel()] = whole.flatten()

        def fill(outbox: torch.Tensor, start: int) -> None:
            outbox.copy_(table[:, start : start + outbox.shape[1]])

        def take(parts: Sequence[torch.Tensor], start: int) -> None:
            into = flat[start : start + len(parts[0])]
            into.copy_(parts[0][: len(into)])

        like = own.new_empty(length)
        self.channel.start_scatter(like, [owner], None if whole is None else fill, take)
        self.channel.wait()

    def _checked_whole(self, shard: Any, call: str, wanted: bool) -> torch.Tensor | None:
        with self._everyone.call(call):
            self._everyone.gather(f"{call} of a sharded model")
            return self.whole(shard, wanted)
