"""`shard`."""

import os
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from instep.comm.collectives.failures import on_all
from instep.errors import UsageError
from instep.parallel import drift
from instep.parallel.sharded import filling, guards
from instep.parallel.sharded.mesh import mesh_for
from instep.parallel.sharded.units import Unit, find_units, own_modules, shardable
from instep.tensors import checksums, shards
from instep.tensors.memory import is_wrapper, scratch
from instep.tensors.shards import UNITS
from instep.topology import hardware
from instep.world import World

Model = TypeVar("Model", bound=nn.Module)
_LARGE_MODEL = 256 << 20


def shard(
    world: World,
    model: Model,
    units: type[nn.Module] | Sequence[type[nn.Module]] = (),
    *,
    weights: str | os.PathLike[str] | None = None,
    per_host: bool = False,
    reshard: bool = True,
) -> Model:
    """Divide the model's parameters among the workers, in place, and return it.

        with torch.device("meta"):
            model = Transformer()
        instep.shard(world, model, units=[Block])
        optimizer = torch.optim.AdamW(model.parameters())

    Every worker must call it, before making the optimizer. Gradients and the optimizer's state are
    then divided too. It stands on FSDP2: see Zhao et al., "PyTorch FSDP", 2023.

    Args:
        units: The classes of the modules that are gathered one at a time. All that is in none of
            them is gathered for the whole step.
        weights: A safetensors file, or a Hugging Face folder. Without it, a model on the meta
            device gets its values from `reset_parameters`, the same on any number of workers.
        per_host: Divide it within each host, and give every host a copy.
        reshard: Free a unit after its forward pass, and gather it again for the backward pass.
            False sends less, and has the whole model in memory during a step.
    """
    kinds = _check(world, model, units)
    found = find_units(model, kinds)
    if kinds and not any(isinstance(module, kinds) for module in model.modules()):
        raise UsageError(f"The model has no module of the units {[k.__name__ for k in kinds]}.")
    shapes = {f"the model's {name}": list(p.shape) for name, p in model.named_parameters()}
    options = {"units": list(found), "per_host": per_host, "reshard": reshard}
    world.group.require_same("shard", shapes | options)
    mesh = mesh_for(world, per_host)
    modules = {name: own_modules(unit, list(found.values())) for name, unit in found.items()}
    divided = {parameter for own in modules.values() for parameter in shardable(own)}

    def rows(tensor: torch.Tensor) -> range | None:
        size, index = mesh.group.size, mesh.group.index
        return shards.rows_of(len(tensor), size, index) if tensor in divided else None

    if world.device.type == "cpu" and sum(each.nbytes for each in divided) >= _LARGE_MODEL:
        # Gathered units leave holes in the heap that would add up to the whole model.
        hardware.keep_freed_memory(below=1 << 20)
    values = _first_values(world, model, modules, weights, rows)
    made = [Unit(name, module, mesh) for name, module in found.items()]
    for unit in reversed(made):
        for module in modules[unit.name]:
            for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                _place(tensor, values.pop(tensor, None), rows(tensor), world.device)
        unit.shard(modules[unit.name], reshard, world.exact)
    made[0].make_root()
    for unit in made:
        unit.prime()
    vars(model)[UNITS] = made
    guards.protect(model)
    return model


def fill_whole(
    world: World,
    model: Model,
    units: type[nn.Module] | Sequence[type[nn.Module]] = (),
    *,
    weights: str | os.PathLike[str] | None = None,
    per_host: bool = False,
    reshard: bool = True,
) -> Model:
    """`shard`, but every worker keeps all rows. It has the same values."""
    found = find_units(model, _check(world, model, units))
    modules = {name: own_modules(unit, list(found.values())) for name, unit in found.items()}
    values = _first_values(world, model, modules, weights, lambda _: None)
    for tensor in filling.names_of(model):
        _place(tensor, values.pop(tensor, None), None, world.device)
    return model


def _first_values(
    world: World,
    model: nn.Module,
    modules: dict[str, list[nn.Module]],
    weights: str | os.PathLike[str] | None,
    rows: filling.Rows,
) -> filling.Values:
    values: filling.Values = {}

    def find() -> None:
        if weights is not None:
            values.update(filling.read(world, model, weights, rows))
        values.update(filling.initialise(world, model, modules, values, rows))

    drift.take_first_where_different(world.group, model, "shard")
    on_all(world.group, "shard", find)
    return values


def _place(
    tensor: torch.Tensor, value: torch.Tensor | None, rows: range | None, device: torch.device
) -> None:
    """FSDP2 takes a whole parameter, and copies its own rows. The others are never touched."""
    if value is not None and rows is not None:
        own, value = value, scratch(tensor.dtype, tensor.numel(), device).view(tensor.shape)
        value[rows.start : rows.stop] = own
    if value is not None or tensor.device != device:
        filling.become(tensor, tensor.detach().to(device) if value is None else value)


def _check(world: World, model: nn.Module, units: object) -> tuple[type[nn.Module], ...]:
    if not isinstance(world, World) or not isinstance(model, nn.Module):
        raise UsageError("shard takes the World that instep.init() returns, and then the model.")
    kinds = tuple(units) if isinstance(units, list | tuple | set | frozenset) else (units,)
    if not all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in kinds):
        raise UsageError(f"units are classes of modules, as in units=[Block], not {units!r:.80}.")
    if shards.has_shards(model):
        raise UsageError("The model, or a part of it, is sharded already.")
    if (
        isinstance(model, nn.ModuleList | nn.ModuleDict)
        and type(model).forward is nn.Module.forward
    ):
        raise UsageError(f"shard needs a module with a forward, not a {type(model).__name__}.")
    _check_parameters(model)
    for name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        reason = None
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            reason = "is a lazy module. Run the model once first"
        elif is_table and module.sparse:
            reason = "has sparse gradients. Leave out sparse=True"
        elif is_table and module.max_norm is not None:
            reason = "has max_norm, which writes to its weight in the forward pass. Leave that out"
        if reason:
            raise UsageError(f"The model cannot be sharded: {name or 'it'} {reason}.")
    return kinds


def _check_parameters(model: nn.Module) -> None:
    first_at: dict[int, tuple[str, bool]] = {}
    for name, each in model.named_parameters():
        if is_wrapper(each) and not nn.parameter.is_lazy(each):
            raise UsageError(f"The model cannot be sharded: {name} is quantised. Keep it whole.")
        if checksums.is_plain(each) and each.numel() and not each.is_meta:
            other, is_trained = first_at.setdefault(each.data_ptr(), (name, each.requires_grad))
            if other != name and (is_trained or each.requires_grad):
                raise UsageError(
                    f"The model cannot be sharded: {name} and {other} share their memory, which "
                    "their shards would not. Use one Parameter in both places."
                )
