"""A model's weights and its optimizers' state, as plain PyTorch knows them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep.tensors import shards
from instep.tensors.memory import raw

COMPILED = "_orig_mod"
#: The optimizers with a fused kernel, which can also skip a step on the device.
FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def plain_name(name: str) -> str:
    """A state dict's key without the levels that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != COMPILED)


def live_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors, under the keys of the uncompiled model."""
    return {plain_name(name): value for name, value in model.state_dict().items()}


def plain_state_dict(model: nn.Module, copy: bool = False) -> dict[str, Any]:
    """The same on the CPU, without any shards."""
    return {
        name: value.to("cpu", copy=copy) if isinstance(value, torch.Tensor) else value
        for name, value in live_state_dict(model).items()
        if not shards.is_shard(value)
    }


def load_plain_state_dict(model: nn.Module, state: dict[str, Any]) -> None:
    """Shards that `state` lacks stay as they are."""
    # Filling the model's own dict keeps its metadata, without which modules assume an old layout.
    _make_room_for_buffers(model, state)
    own = model.state_dict()
    for name, value in own.items():
        if plain_name(name) in state:
            own[name] = state[plain_name(name)]
        elif not shards.is_shard(value):
            raise ValueError(
                f"it lacks {plain_name(name)}. If the loop changed the model's structure, as "
                "pruning does, start a new run from SavedRun(...).weights()."
            )
    model.load_state_dict(own)


def _make_room_for_buffers(model: nn.Module, state: dict[str, Any]) -> None:
    """One may be None until the first step, or expanded, which cannot be written to."""
    modules = {plain_name(path): module for path, module in model.named_modules()}
    for name, value in state.items():
        path, _, key = name.rpartition(".")
        now = getattr(modules.get(path), key, ...) if isinstance(value, torch.Tensor) else ...
        if now is None and key not in vars(modules[path]):
            device = next(model.parameters(), value).device
            setattr(modules[path], key, value.to(device, copy=True))
        elif type(now) is torch.Tensor and now.layout is torch.strided and 0 in now.stride():
            now.data = now.contiguous()


def parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def match_strides(optimizer: Optimizer) -> None:
    """A fused optimizer reads its state in the parameter's layout, and torch keeps a saved one."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            alike = type(value) is torch.Tensor and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def fingerprint(model: nn.Module) -> str:
    """A SHA-256, in hex, of the values in the state dict.

    It covers each tensor's type, shape and elements, and ignores device, memory layout and
    sharding. It is local, except that every worker must call it for a sharded model.
    """
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        if isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            whole = shards.whole(value, "fingerprint")
            assert whole is not None
            digest.update(raw(whole.to_dense()))
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()
