"""Adam's step on CPU workers of one host, which would each take the same square roots.

Those are half of the step's time, so each worker computes its share of the denominators for all.
Every worker still moves its own weights and moments, by the kernels that torch would call: the
bits stay the same, the optimizer's state stays whole, and workers that differ still drift apart.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.optim import Adam, AdamW, Optimizer

from instep import internals
from instep.comm.slots import SLOT_BYTES, Slots

# Below this, agreeing costs more than it saves. With more threads, a slot is too little work.
_LEAST_ELEMENTS, _MOST_THREADS = 1 << 19, 8
_ROOM = SLOT_BYTES // 4
# A multiple of every vector's length, so that the same elements fall to a kernel's scalar tail.
_ALIGNMENT = 256
_EXTRAS = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "foreach")


class _Piece(NamedTuple):
    group: dict[str, Any]
    step: float
    #: Flat slices of the parameter, its gradient and its two moments.
    tensors: list[torch.Tensor]
    #: Where its denominators are in a slot.
    place: slice


def is_worth_sharing(optimizer: Optimizer) -> bool:
    """The same on all workers."""
    if type(optimizer) not in (Adam, AdamW):
        return False
    return (
        sum(p.numel() for each in optimizer.param_groups for p in each["params"]) >= _LEAST_ELEMENTS
    )


@torch.no_grad()
def step(optimizer: Optimizer, slots: Slots) -> bool:
    """Every worker of the host must call it. False, with nothing changed, unless all can."""
    work = [(g, p) for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    able = slots.polls and torch.get_num_threads() <= _MOST_THREADS
    able = able and internals.has_plain_step(optimizer)
    able = able and all(_is_usual(group, p, optimizer.state.get(p)) for group, p in work)
    settings = hash(tuple((p.numel(), *g["betas"], g["eps"]) for g, p in work)) if able else 0
    if not slots.all_equal(settings) or not able:
        return False
    shares = list(_shares(optimizer, work))
    for first in range(0, len(shares), slots.size):
        turn, rows = shares[first : first + slots.size], slots.next(torch.float32, 1, _ROOM)[:, 0]
        for worker, pieces in enumerate(turn):
            for piece in pieces:
                _move_moments(piece, rows[worker] if worker == slots.index else None)
        slots.barrier(first)
        for row, pieces in zip(rows, turn, strict=False):
            for piece in pieces:
                _move_weights(piece, row)
    internals.note_step(optimizer)
    return True


def _is_usual(group: dict[str, Any], parameter: Any, state: dict[str, Any] | None) -> bool:
    numbers = group["lr"], group["eps"], group["weight_decay"], *group["betas"]
    if not state or any(map(group.get, _EXTRAS)) or any(map(torch.is_tensor, numbers)):
        return False
    if group["weight_decay"] and not group.get("decoupled_weight_decay"):
        return False
    tensors = parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]
    return all(
        each.dtype == torch.float32 and each.layout == torch.strided and each.is_contiguous()
        for each in tensors
    )


def _shares(optimizer: Optimizer, work: list[tuple[dict[str, Any], Any]]) -> Iterator[list[_Piece]]:
    """Each fills a slot."""
    pieces, filled = [], 0
    for group, parameter in work:
        state = optimizer.state[parameter]
        count = state["step"].add_(1).item()
        tensors = (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"])
        flat, start = [each.view(-1) for each in tensors], 0
        while length := min(_ROOM - filled, parameter.numel() - start):
            parts = flat if length == len(flat[0]) else [t[start : start + length] for t in flat]
            pieces.append(_Piece(group, count, parts, slice(filled, filled + length)))
            start, filled = start + length, filled + -(-length // _ALIGNMENT) * _ALIGNMENT
            if filled == _ROOM:
                yield pieces
                pieces, filled = [], 0
    yield pieces


def _move_moments(piece: _Piece, denominators: torch.Tensor | None) -> None:
    (_, gradient, mean, square), (beta1, beta2) = piece.tensors, piece.group["betas"]
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    if denominators is not None:
        root = torch.sqrt(square, out=denominators[piece.place])
        root.div_((1 - beta2**piece.step) ** 0.5).add_(piece.group["eps"])


def _move_weights(piece: _Piece, denominators: torch.Tensor) -> None:
    (parameter, _, mean, _), group = piece.tensors, piece.group
    if group["weight_decay"]:
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
    rate = group["lr"] / (1 - group["betas"][0] ** piece.step)
    parameter.addcdiv_(mean, denominators[piece.place], value=-rate)
