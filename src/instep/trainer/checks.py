"""What a trainer refuses, or prints a note about, before it starts."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep import shards
from instep.checkpoint.run_state import CONFIG
from instep.data import plan
from instep.data.loader import Loader
from instep.device import Readback
from instep.errors import DataError, UsageError
from instep.internals import BatchNorm
from instep.parallel.replica import parameters_of
from instep.parallel.sync import AllReduce, DiLoCo, check_sync, sync_notes
from instep.weights import plain_name
from instep.world import World

_DROPOUTS = tuple(kind for name, kind in vars(nn).items() if "Dropout" in name)


def check_model(world: World, model: Any) -> None:
    if not isinstance(world, World):
        raise UsageError("Trainer's first argument is the World that instep.init() returns.")
    if not isinstance(model, nn.Module):
        raise UsageError(f"Trainer needs a torch.nn.Module, not a {type(model).__name__}.")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(
                f"The model is wrapped in {type(module).__name__}, and instep does that work "
                "itself. Pass the plain model:\n  instep.Trainer(world, model.module, ...)"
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
        raise UsageError("Trainer needs a torch.optim.Optimizer, or a list of them.")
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


def check_options(
    world: World, loader: Loader, loss_fn: Any, sync: Any, precision: str, on_nonfinite: str
) -> None:
    if not callable(loss_fn) or type(loss_fn).__module__ == "torch.nn.modules.loss":
        raise UsageError(
            "loss_fn takes the model and a batch:\n"
            "  def loss_fn(model, batch):\n      x, y = batch\n      return criterion(model(x), y)"
        )
    if on_nonfinite not in ("raise", "skip"):
        raise UsageError(f'on_nonfinite must be "raise" or "skip", not {on_nonfinite!r}.')
    check_sync(sync, world, loader, precision)
    with suppress(TypeError):
        if len(loader) == 0:
            raise DataError(
                f"An epoch has no steps: there is not one whole batch of {loader.global_batch}. "
                "Lower global_batch, or leave out drop_last."
            )


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


def notes(world: World, model: nn.Module, loader: Loader, sync: Any) -> list[str]:
    kinds = layers_that_depend_on_the_split(model)
    found = sync_notes(sync, loader, kinds) if world.size > 1 else []
    if loader.is_stream and not loader.has_lanes and not loader.sharded:
        found.append(
            "every worker reads all of an IterableDataset, and a resume replays it. With "
            "instep.Stream each reads only its part, and a resume goes straight to its place."
        )
    if loader.global_batch and not loader.sharded and loader.sizes is None:
        count = len(plan.cut(loader.global_batch, loader.micro_batch, world.size))
        if count < world.size:
            found.append(
                f"a global batch of {loader.global_batch} makes {count} micro-batch"
                f"{'es' * (count > 1)}, so {world.size - count} of the {world.size} workers will "
                "idle. Use a smaller micro_batch, a larger global batch or fewer workers."
            )
    return found


def layers_that_depend_on_the_split(model: nn.Module) -> list[str]:
    return sorted({kind for module in model.modules() if (kind := _depends_on_cut(module))})


def _depends_on_cut(module: nn.Module) -> str | None:
    if isinstance(module, BatchNorm) and module.training:
        return None if isinstance(module, nn.SyncBatchNorm) else "BatchNorm"
    rate = module.p if isinstance(module, _DROPOUTS) else getattr(module, "dropout", 0)
    return "dropout" if isinstance(rate, float) and rate > 0 and module.training else None


def model_facts(model: nn.Module) -> dict[str, str]:
    """What must be equal on all workers, and over a resume. A buffer's shape may change."""
    facts = {f"the model's {plain_name(name)}": "present" for name in model.state_dict()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        dtype = str(parameter.dtype).removeprefix("torch.")
        facts[f"the model's {plain_name(name)}"] = f"{dtype}{list(parameter.shape)}"
    return facts


def settings(
    world: World,
    loader: Loader,
    optimizers: Sequence[Optimizer],
    sync: AllReduce | DiLoCo,
    precision: str,
    state: Mapping[str, Any],
) -> dict[str, Any]:
    """The other things that must be equal on all workers, and over a resume."""
    strategy = [f"{name}={value}" for name, value in vars(sync).items() if value]
    return {
        "seed": world.seed,
        "exact": world.exact,
        **loader.facts(),
        "precision": precision,
        "sync": f"{type(sync).__name__}({', '.join(strategy)})",
        "optimizer": ", ".join(type(optimizer).__name__ for optimizer in optimizers),
        "state": ", ".join(sorted(state)) or "empty",
    }


def config_facts(config: Mapping[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(dict(config), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise UsageError(f"config must hold JSON values: {error}.") from None
    return {f"{CONFIG}{name}": value for name, value in config.items()}


def loggable(values: Mapping[str, Any], reads_later: bool = False) -> dict[str, Any]:
    """With `reads_later`, a device's tensor becomes a `Readback`, so that nothing waits for it."""
    for name, value in values.items():
        shards.refuse(f"log's {name}", value)
    values = {name: v for name, v in values.items() if name not in ("step", "epoch")}  # In the row.
    later = {
        name: Readback(value)
        for name, value in values.items()
        if reads_later
        and isinstance(value, torch.Tensor)
        and not value.is_cpu
        and not value.is_complex()
    }
    plain = {
        k: v.tolist() if hasattr(v, "tolist") else v for k, v in values.items() if k not in later
    }
    for name, value in plain.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UsageError(
                f"log's {name} is a {type(value).__name__}. Log numbers, tensors, text or lists."
            ) from None
    return plain | later
