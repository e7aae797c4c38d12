"""What a trainer refuses, or prints a note about, before it starts."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch import nn

from instep.base.batches import LocalBatch
from instep.checkpoint.run_state import CONFIG, LAYER
from instep.data import plan
from instep.data.loader import Loader, require_loader
from instep.device import Readback
from instep.engine import checks
from instep.engine.batch_norm import replacing_batch_norm
from instep.engine.engine import Engine
from instep.errors import DataError, UsageError
from instep.internals import BatchNorm
from instep.parallel.sync import AllReduce, DiLoCo, not_exact
from instep.tensors import shards
from instep.tensors.weights import plain_name
from instep.world import World


def check_arguments(world: World, model: nn.Module, loss_fn: Any, loader: Loader) -> None:
    checks.check_model(world, model)
    require_loader(loader)
    if not callable(loss_fn) or type(loss_fn).__module__ == "torch.nn.modules.loss":
        raise UsageError(
            "loss_fn takes the model and a batch:\n"
            "  def loss_fn(model, batch):\n      x, y = batch\n      return criterion(model(x), y)"
        )


def other_modules(model: nn.Module, loss_fn: Any, state: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Those that the script has named, and that a pass may run besides the model."""
    named = {**state, "loss_fn": loss_fn}.items()
    return {str(k): v for k, v in named if isinstance(v, nn.Module) and v is not model}


def check_loader(world: World, loader: Loader) -> None:
    if world.exact and loader.sharded:
        raise not_exact("a sharded stream splits itself by the workers. Let instep split it")
    if world.exact and not loader.has_fixed_cut:
        raise not_exact("the Loader has no micro_batch to cut a batch by. Give it one")
    with suppress(TypeError):
        if len(loader) == 0:
            raise DataError(
                f"An epoch has no steps: there is not one whole batch of {loader.global_batch}. "
                "Lower global_batch, or leave out drop_last."
            )


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


def notes(world: World, loader: Loader, sync: AllReduce | DiLoCo) -> list[str]:
    found = []
    if world.size > 1 and isinstance(sync, DiLoCo) and loader.sharded:
        found.append(
            "a sharded stream may end at any step, so the replicas compare their batch sizes at "
            "each one, which costs a round trip."
        )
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


def settings(engine: Engine, loader: Loader, state: Mapping[str, Any]) -> dict[str, Any]:
    """What must be equal on all workers, and over a resume, besides the model."""
    world, options = engine.world, engine.parts.options
    strategy = [f"{name}={value}" for name, value in vars(options.sync).items() if value]
    return {
        "seed": world.seed,
        "exact": world.exact,
        **loader.facts(),
        "precision": options.precision,
        "sync": f"{type(options.sync).__name__}({', '.join(strategy)})",
        "optimizer": ", ".join(type(each).__name__ for each in engine.parts.replica.optimizers),
        "state": ", ".join(sorted(state)) or "empty",
        # In exact mode it decides the bits.
        **({"tune": True} if options.tune and world.exact else {}),
    }


def layer_facts(model: nn.Module) -> dict[str, str]:
    """The layers that leave no trace in the weights, such as activations, and torch's others."""
    found, count = {}, 0
    for name, layer in model.named_modules():
        is_torchs = type(layer).__module__.startswith("torch.nn.modules.")
        is_empty = next(layer.parameters(), None) is None
        if next(layer.children(), None) is None and (is_empty or is_torchs):
            # A model is often converted to SyncBatchNorm only where there are several workers.
            kind = "BatchNorm" if isinstance(layer, BatchNorm) else type(layer).__name__
            found[LAYER + plain_name(name)], count = kind, count + is_empty
    return found | {f"{LAYER}count": f"{count} without weights"}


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


def refusing_batch_norm(model: nn.Module, batch: LocalBatch) -> AbstractContextManager[None]:
    """For `map`, where the workers have shares of a batch."""

    def refuse(*_: Any, **__: Any) -> None:
        raise UsageError(
            "In map, BatchNorm in train mode would normalise over each worker's share. Call "
            "model.eval() first, or give the Loader a micro_batch, which is then its group."
        )

    is_shared = batch.cut == "workers" and batch.global_micro_batches > 1
    layers = [each for each in model.modules() if is_shared and isinstance(each, BatchNorm)]
    return replacing_batch_norm(layers, refuse)
