"""Skipping an update where only the device knows yet whether it may be made."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import optim

from instep.device import Readback
from instep.parallel.deferred import DeferredWork
from instep.tensors import shards
from instep.tensors.weights import FUSABLE


def is_fused(optimizer: optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return type(optimizer) in FUSABLE and all(group.get("fused") for group in groups)


class DeviceSkip:
    """A fused optimizer skips by itself. torch's others are undone from a copy, if `undoes`."""

    def __init__(self, deferred: DeferredWork, undoes: bool) -> None:
        self._deferred, self.undoes = deferred, undoes
        self._have_state: set[torch.Tensor] = set()

    def can_skip(self, optimizer: optim.Optimizer) -> bool:
        """Other libraries' optimizers may nest their state, or raise on a NaN."""
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        return is_fused(optimizer) or (self.undoes and is_torchs)

    def update(self, optimizer: Any, applies: torch.Tensor, step: Callable[[], None]) -> None:
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"] if p.grad is not None]
        if not self._have_state.issuperset(parameters):
            if applies:  # The host waits, since an optimizer's first step makes its state.
                step()
                self._have_state.update(parameters)
        elif is_fused(optimizer):
            optimizer.found_inf = (~applies).float()
            try:
                step()
            finally:
                del optimizer.found_inf
        elif self.undoes:
            self._step_and_undo(optimizer, parameters, applies, step)
        else:
            step()

    @torch.no_grad()
    def _step_and_undo(
        self,
        optimizer: optim.Optimizer,
        parameters: list[torch.Tensor],
        applies: torch.Tensor,
        step: Callable[[], None],
    ) -> None:
        holders: list[Any] = [dict(enumerate(parameters)), *optimizer.param_groups]
        holders += [optimizer.state[each] for each in parameters if each in optimizer.state]
        before = [
            (holder, key, value.clone() if isinstance(value, torch.Tensor) else value)
            for holder in holders
            for key, value in holder.items()
        ]
        step()
        on_host = []
        for holder, key, value in before:
            if isinstance(value, torch.Tensor) and not value.is_cpu:
                now = shards.local(holder[key])
                torch.where(applies, now, shards.local(value), out=now)
            elif _has_changed(holder[key], value):
                on_host.append((holder, key, value))
        # Such as Adam's count of steps, which nothing reads before the next update.
        self._deferred.add(partial(_restore_unless, Readback(applies), on_host))


def _has_changed(now: Any, before: Any) -> bool:
    """What the step left alone, such as a rate, may be a scheduler's to change meanwhile."""
    return not torch.equal(now, before) if isinstance(before, torch.Tensor) else now is not before


def _restore_unless(applied: Readback, values: list[tuple[Any, Any, Any]]) -> None:
    for holder, key, value in () if applied.value() else values:
        holder[key] = value
