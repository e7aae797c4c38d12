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
    own = model.state_dict()
    for name, value in own.items():
        if plain_name(name) in state or not shards.is_shard(value):
            own[name] = state[plain_name(name)]
    model.load_state_dict(own)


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
