"""What a trainer refuses for a sharded model."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from instep.errors import UsageError
from instep.parallel.sync import AllReduce
from instep.tensors import shards
from instep.tensors.shards import units_in
from instep.tensors.weights import parameters_of
from instep.world import World


def check_sharded(
    world: World, model: nn.Module, optimizers: Sequence[Optimizer], sync: Any, capture: bool
) -> None:
    known = {shard for unit in units_in(model) for shard in unit.shards}
    held = [*model.parameters(), *parameters_of(optimizers)]
    if any(shards.is_distributed(each) and each not in known for each in held):
        raise UsageError(
            "A parameter is a DTensor that is not one of the model's shards. Shard with "
            "instep.shard and not fully_shard, copy no layer after it, and give Trainer one "
            "module with all that it trains. With peft's modules_to_save or DoRA, call "
            "get_peft_model before shard."
        )
    sharded = [each for each in optimizers if not known.isdisjoint(parameters_of([each]))]
    if known and (found := next(_unsupported(world, sharded, sync, capture), None)):
        raise UsageError(f"A sharded model cannot be trained with {found}. Leave out one of them.")


def _unsupported(
    world: World, optimizers: Sequence[Optimizer], sync: Any, capture: bool
) -> Iterator[str]:
    if not isinstance(sync, AllReduce):
        yield f"{type(sync).__name__}, whose replicas each hold a whole model"
    yield from (name for name in ("compress", "dtype") if getattr(sync, name, None))
    if capture:
        yield "capture"
    for optimizer in optimizers:
        name = type(optimizer).__name__
        is_fused = any(group.get("fused") for group in optimizer.param_groups)
        if is_fused and name in ("SGD", "Adagrad"):
            yield f"fused {name}, which torch lacks for shards"
        if is_fused and world.exact:
            yield f"fused {name} in exact mode, as its bits follow a shard's size"
