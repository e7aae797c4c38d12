"""Adam's step on a CPU through torch's fused kernel, which rounds otherwise and is faster."""

from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer

from instep.tensors import shards

# Below this the update is a small part of a step, so its rounding stays the plain loop's.
_LEAST_PARAMETERS = 1 << 20


def step_fused(optimizer: Optimizer) -> bool:
    """False, with nothing changed, where the user has chosen a kernel or that one does not fit."""
    if type(optimizer) not in (Adam, AdamW):
        return False
    groups, state = optimizer.param_groups, optimizer.state
    used = [each for group in groups for each in group["params"] if each.grad is not None]
    is_left_open = all(
        group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        for group in groups
    )
    if not is_left_open or sum(each.numel() for each in used) < _LEAST_PARAMETERS:
        return False
    for each in used:
        held = each, each.grad, *state.get(each, {}).values()
        if not all(map(_is_plain, held)) or len({t.stride() for t in held if t.ndim}) > 1:
            return False
    for group in groups:
        group["fused"] = True
    try:
        optimizer.step()
    finally:
        for group in groups:  # So that it is in no checkpoint.
            group["fused"] = None
    return True


def _is_plain(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) and not shards.is_shard(value):
        return False
    is_dense = value.layout is torch.strided and value.is_contiguous()
    return is_dense and value.is_cpu and value.dtype == torch.float32
