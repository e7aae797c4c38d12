"""What an engine refuses before it starts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from instep.errors import UsageError
from instep.parallel.buffers import Rules, check_rules, together
from instep.parallel.sharded.limits import check_sharded
from instep.parallel.sync import AllReduce, DiLoCo, check_sync
from instep.tensors import checksums, shards
from instep.tensors.weights import parameters_of, plain_name
from instep.world import World


class Options(NamedTuple):
    sync: AllReduce | DiLoCo
    precision: str
    compile: bool
    capture: bool
    tune: bool | str
    buffers: Rules
    on_nonfinite: str
    balance: bool


def check(
    world: World, model: nn.Module, given: Any, options: Options, others: Mapping[str, nn.Module]
) -> list[Optimizer]:
    """Every worker must call it. Returns the optimizers as a list."""
    check_model(world, model)
    if lazy := lazy_names(model):
        raise UsageError(f"{lazy[0]} is not initialised yet. Run the model once on a dummy batch.")
    optimizers = check_optimizers(world, model, given)
    check_sync(options.sync, world.exact, options.precision)
    if options.on_nonfinite not in ("raise", "skip"):
        raise UsageError(f'on_nonfinite must be "raise" or "skip", not {options.on_nonfinite!r}.')
    if options.compile and options.capture:
        raise UsageError("compile and capture each replace the pass by their own. Choose one.")
    if options.tune not in (True, False, "capture"):
        raise UsageError(f'tune must be True, False or "capture", not {options.tune!r}.')
    check_sharded(world, model, optimizers, options.sync, options.capture)
    check_rules(together(model, others), options.buffers)
    facts = options._asdict() | model_facts(model) | {"the other modules": sorted(others)}
    facts["optimizer"] = ", ".join(type(each).__name__ for each in optimizers)
    # It decides the layout of the gradient, and one that follows a `set` differs by process.
    order = [plain_name(name) for name, _ in model.named_parameters()]
    facts["a checksum of the order of the model's parameters"] = checksums.of_value(order)
    world.group.require_same("Engine", facts)
    return optimizers


def lazy_names(model: nn.Module) -> list[str]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]


def count_of(micro_batches: Any, least: int) -> int:
    is_sequence = hasattr(micro_batches, "__len__") and hasattr(micro_batches, "__getitem__")
    if not is_sequence or isinstance(micro_batches, Mapping | str | torch.Tensor | np.ndarray):
        raise UsageError(
            f"Expected a sequence of micro-batches, but got a {type(micro_batches).__name__}. "
            "Cut the batch, as in list(zip(x.split(8), y.split(8))), or pass [batch]."
        )
    if len(micro_batches) < least:
        raise UsageError("A step needs at least one micro-batch, and the sequence is empty.")
    return len(micro_batches)


def check_model(world: World, model: Any) -> None:
    if not isinstance(world, World):
        raise UsageError("The first argument is the World that instep.init() returns.")
    if not isinstance(model, nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(
                f"The model is wrapped in {type(module).__name__}, and instep does that work "
                "itself. Pass the plain model, which is model.module."
            )
    for name, parameter in model.named_parameters():
        if parameter.device != world.device:
            call = "instep.shard(world, model)" if parameter.is_meta else "model.to(world.device)"
            raise UsageError(
                f"{name} is on {parameter.device}, and this worker on {world.device}. Call "
                f"{call} before making the optimizer."
            )


def check_optimizers(world: World, model: nn.Module, given: Any) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError("The optimizer must be a torch.optim.Optimizer, or a list of them.")
    for each in optimizers:
        if isinstance(each, torch.optim.LBFGS):
            raise UsageError(
                f"{type(each).__name__} is not supported: a step gives one gradient. "
                "Use another optimizer, such as Adam."
            )
    if any(shards.REPLACED in vars(each) for each in parameters_of(optimizers)):
        raise UsageError(
            "The optimizer was made before instep.shard, so it holds parameters that the model no "
            "longer has. Make it afterwards."
        )
    if set(model.parameters()).isdisjoint(parameters_of(optimizers)):
        raise UsageError(
            "The optimizer holds none of the model's parameters. Make it from this model's "
            "parameters, after the model has moved to its device."
        )
    if stray := {p.device for p in parameters_of(optimizers)} - {world.device}:
        raise UsageError(
            f"The optimizer holds a parameter on {stray.pop()}, and this worker is on "
            f"{world.device}. Make every parameter on world.device."
        )
    return optimizers


def model_facts(model: nn.Module) -> dict[str, str]:
    """What must be equal on all workers, and over a resume. A buffer's shape may change."""
    facts = {f"the model's {plain_name(name)}": "present" for name in model.state_dict()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        dtype = str(parameter.dtype).removeprefix("torch.")
        facts[f"the model's {plain_name(name)}"] = f"{dtype}{list(parameter.shape)}"
    return facts
