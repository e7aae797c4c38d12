"""Ordinary code that would treat a shard as the whole tensor: made to work, or refused by name."""

import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from instep import internals
from instep.errors import UsageError
from instep.parallel.sharded.units import Unit
from instep.tensors import shards

USED_OUTSIDE = (
    "A unit's parameters are whole only within that unit's own forward. Compute such a term "
    "there, leave that module out of `units`, or use the optimizer's weight_decay."
)


def protect(model: nn.Module) -> None:
    model.register_load_state_dict_pre_hook(_cut_whole_tensors)
    model.register_state_dict_post_hook(_refuse_pickling)
    vars(model)["__deepcopy__"] = _refuse_copy
    if hasattr(model, "save_pretrained") and not hasattr(model, "peft_config"):
        vars(model)["save_pretrained"] = _refuse_save
    for module in model.modules():
        if hasattr(type(module), "generate"):
            internals.hide_sharding(module)


def protect_state(optimizer: Optimizer) -> None:
    """It may load whole tensors, before or after this call, and cannot be saved as shards."""
    _cut_whole_state(optimizer)
    optimizer.register_load_state_dict_post_hook(_cut_whole_state)
    optimizer.register_state_dict_post_hook(_refuse_pickling_state)


def _cut_whole_state(optimizer: Optimizer) -> None:
    for shard, state in optimizer.state.items():
        for key, value in state.items() if shards.is_shard(shard) else ():
            if type(value) is torch.Tensor and value.shape == shard.shape:
                state[key] = shards.cut_like(value, shard)


def _refuse_pickling_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for state in saved.get("state", {}).values():
        _refuse_pickling(optimizer, state if isinstance(state, dict) else {})


def _cut_whole_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, live in model.state_dict(prefix=prefix).items():
        given = state.get(name)
        is_whole = isinstance(given, torch.Tensor) and not shards.is_distributed(given)
        if is_whole and shards.is_shard(live) and state[name].shape == live.shape:
            state[name] = shards.cut_like(state[name].detach(), live)


def _refuse_pickling(_: object, state: dict[str, Any], *__: Any) -> None:
    for value in filter(shards.is_shard, state.values()):
        if not isinstance(value, nn.Parameter):
            vars(value)["__reduce_ex__"] = _refuse_save


def _refuse_save(*_: Any, **__: Any) -> NoReturn:
    raise UsageError(
        "A sharded model's state dict has only this worker's rows, so it cannot be saved or sent. "
        "Call trainer.export on every worker, with a file or a folder. With an Engine, have every "
        "worker call full_tensor() on each shard, in the optimizer's state too."
    )


def _refuse_copy(_: Any) -> NoReturn:
    raise UsageError("A sharded model cannot be copied. Make a second one, and shard it alike.")


def check_before_passes(unit: Unit) -> None:
    """Also gives the gathered parameters the hooks that the script has put on their shards."""
    for index, (shard, whole) in enumerate(zip(unit.shards, unit.gathered, strict=True)):
        where = f"A parameter of {unit.name or 'the model'}"
        before, unit.stamps[index] = unit.stamps[index], internals.stamp_of_shard(shard)
        if shard.dtype != whole.dtype:
            raise UsageError(f"{where} has changed its dtype. Convert the model before shard.")
        if before[0] is not unit.stamps[index][0] and before[1] is unit.stamps[index][1]:
            raise UsageError(
                f"{where} was assigned through `.data =`, which does nothing to a shard. Change it "
                "in place, as in `parameter.data.copy_(value)`."
            )
        internals.share_gradient_hooks(shard, whole)


def check_after_backward(parameters: Sequence[torch.Tensor]) -> None:
    if any(shard.grad is not None for shard in parameters):
        raise UsageError(f"The loss uses a shard, which has only some rows. {USED_OUTSIDE}")


def explain(error: BaseException) -> None:
    """torch's own message speaks of DTensors."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    if any(name.startswith("torch.distributed.tensor") for name in modules):
        error.add_note(USED_OUTSIDE)
