"""A model's weights as plain PyTorch knows them."""

import hashlib
from typing import Any

import torch
from torch import nn

_COMPILED = "_orig_mod"


def plain_name(name: str) -> str:
    """A state dict's key without the levels that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def plain_state_dict(model: nn.Module, copy: bool = False) -> dict[str, Any]:
    """The state dict on the CPU, under the keys of the uncompiled model."""
    return {
        plain_name(name): value.to("cpu", copy=copy) if isinstance(value, torch.Tensor) else value
        for name, value in model.state_dict().items()
    }


def load_plain_state_dict(model: nn.Module, state: dict[str, Any]) -> None:
    # Filling the model's own dict keeps its metadata, without which modules assume an old layout.
    own = model.state_dict()
    for name in own:
        own[name] = state[plain_name(name)]
    model.load_state_dict(own)


def fingerprint(model: nn.Module) -> str:
    """A SHA-256, in hex, of the values in the state dict. Local: any worker may call it alone.

    It covers each tensor's type, shape and elements, and ignores device and memory layout.
    """
    digest = hashlib.sha256()
    for value in plain_state_dict(model).values():
        if isinstance(value, torch.Tensor):
            digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            elements = value.to_dense().flatten().clone(memory_format=torch.contiguous_format)
            digest.update(elements.view(torch.uint8).numpy().data)
        else:
            digest.update(repr(value).encode())
    return digest.hexdigest()
