"""`tune=True`: faster ways to run a script, which round otherwise or call it differently.

Those that depend on the processor are timed once on the first micro-batch. The choices are a part
of each checkpoint, so a resume computes as the run did.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import add
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep import device
from instep.base import rng
from instep.base.state import Restored, Snapshot
from instep.speedups import kernels
from instep.tensors import nested, shards
from instep.tensors.weights import FUSABLE, match_strides
from instep.world import World

FUSED, CHANNELS_LAST = "a fused optimizer", "channels-last convolutions"
NO_ONEDNN, POINTWISE = "convolutions without oneDNN", "1x1 convolutions through oneDNN"
PRODUCTS, CUDNN = "matrix products through oneDNN", "cuDNN's tuning"
_LEAST_GAIN = 0.97
_TRIAL_SECONDS, _MOST_PASSES = 0.1, 30
# Python's part in a pass matters only up to here, and oneDNN's own overhead too.
_SMALL_SECONDS = 0.02
_CAPTURE_HINT = (
    " Much of each step is spent in Python. If loss_fn does the same in every step, "
    'tune="capture" saves that time.'
)


class Tuning:
    """Every worker must make the same calls."""

    def __init__(
        self, world: World, model: nn.Module, optimizers: Sequence[Optimizer], is_wanted: bool
    ) -> None:
        self._world, self._model, self._optimizers = world, model, optimizers
        self._is_wanted, self._is_small = is_wanted, False
        self._convolutions = [each for each in model.modules() if isinstance(each, nn.Conv2d)]
        self._pointwise = {c: c.dilation for c in self._convolutions if c.kernel_size == (1, 1)}
        self.is_tuned = not is_wanted
        self.choices: list[str] = []

    def has(self, choice: str) -> bool:
        return choice in self.choices

    def tune(
        self, trial: Callable[[Any], None], samples: Callable[[], list[Any]], could_capture: bool
    ) -> None:
        self.is_tuned = True
        if not shards.has_shards(self._model):
            self._try_kernels(partial(self._one_pass, trial, cache(samples)))
            self.choices += [FUSED] * any([self._fuse(each) for each in self._optimizers])  # noqa: C419
        self._refit_optimizers()
        chosen = f"tune has chosen {', '.join(self.choices) or 'nothing to change'}."
        self._world.note(chosen + _CAPTURE_HINT * (could_capture and self._is_small))

    def _try_kernels(self, one_pass: Callable[[], None]) -> None:
        on_cpu, exact = self._world.device.type == "cpu", self._world.exact
        # First and untimed, since cuDNN keeps the plan that it first chose for a shape.
        if self._convolutions and self._world.device.type == "cuda" and not exact:
            self._change(on=[CUDNN])
        best = self._seconds(one_pass)
        if math.isinf(best):
            return
        is_small, has_convolutions = best < _SMALL_SECONDS, bool(self._convolutions)
        # Exact mode's bits must not follow from a clock.
        timed_on_cpu = on_cpu and not exact and torch.backends.mkldnn.is_available()
        candidates = {
            CHANNELS_LAST: has_convolutions,
            NO_ONEDNN: timed_on_cpu and has_convolutions and is_small,
            POINTWISE: timed_on_cpu and bool(self._pointwise),
            PRODUCTS: timed_on_cpu and not is_small and self._has_large_matrices(),
        }
        for choice in filter(candidates.get, candidates):
            # Without oneDNN the usual layout is the faster one.
            replaced = [CHANNELS_LAST] * (choice == NO_ONEDNN and self.has(CHANNELS_LAST))
            self._change(on=[choice], off=replaced)
            seconds = self._seconds(one_pass)
            if seconds < (math.inf if exact else best * _LEAST_GAIN):
                best = seconds
            else:
                self._change(on=replaced, off=[choice])
        self._is_small = is_small

    def _has_large_matrices(self) -> bool:
        return any(each.ndim == 2 and each.numel() >= 1 << 16 for each in self._model.parameters())

    def _change(self, on: Sequence[str], off: Sequence[str] = ()) -> None:
        self.choices = [each for each in (*self.choices, *on) if each not in off]
        for choice in (*off, *on):
            is_on = choice in on
            if choice == CHANNELS_LAST:
                layout = torch.channels_last if is_on else torch.contiguous_format
                for each in self._convolutions:
                    each.to(memory_format=layout)  # type: ignore[call-overload]
            elif choice == PRODUCTS:
                self._kernels = kernels.OnednnProducts() if is_on else None
            elif choice == CUDNN:
                torch.backends.cudnn.benchmark = is_on

    def _seconds(self, one_pass: Callable[[], None]) -> float:
        """The workers' mean. It is infinite if the script raises on any, as on another layout."""
        group = self._world.group

        def least_of(passes: int) -> float:
            taken = []
            try:
                for _ in range(passes):
                    began = time.perf_counter()
                    one_pass()
                    taken.append(time.perf_counter() - began)
            except Exception:
                taken = [math.inf]
            return float(group.combine("tune", min(taken), add, unlimited=True)) / group.size

        if math.isinf(first := least_of(1)) or self._world.exact:
            return first
        second = least_of(1)
        passes = min(_MOST_PASSES, int(_TRIAL_SECONDS / second))
        return min(second, least_of(passes)) if passes else second

    def _one_pass(self, trial: Callable[[Any], None], samples: Callable[[], list[Any]]) -> None:
        """It leaves no trace in the gradients, the generators or the micro-batch."""
        self.enter_pass()
        try:
            with rng.ForkedRng(self._world.device):
                for data in samples():
                    trial(nested.cloned(data))
            device.synchronize(self._world.device)
        finally:
            self.leave_pass()

    def _refit_optimizers(self) -> None:
        """For the new layout and kernels."""
        for optimizer in (each for each in self._optimizers if each.state):
            optimizer.load_state_dict(optimizer.state_dict())
            match_strides(optimizer)

    def _fuse(self, optimizer: Optimizer) -> bool:
        """Unless the script has chosen a kernel, or the fused one cannot serve."""
        groups = optimizer.param_groups
        able = type(optimizer) in FUSABLE and all(
            group["fused"] is None
            and group["foreach"] is None
            and not (group["differentiable"] or group.get("capturable"))
            and all(each.is_floating_point() for each in group["params"])
            for group in groups
        )
        for group in (optimizer.defaults, *groups) if able else ():
            group["fused"] = True
        return able

    def enter_pass(self) -> None:
        if self.choices:
            self._had_onednn: Any = torch.backends.mkldnn.enabled
            self._set_for_pass(uses_onednn=self._had_onednn and not self.has(NO_ONEDNN), on=True)

    def leave_pass(self) -> None:
        if self.choices:
            self._set_for_pass(self._had_onednn, on=False)

    def _set_for_pass(self, uses_onednn: Any, on: bool) -> None:
        kernels.OnednnProducts.are_on = on and self.has(PRODUCTS)
        if self.has(NO_ONEDNN):
            torch.backends.mkldnn.enabled = uses_onednn
        # On one thread torch keeps small batches' 1x1 convolutions from oneDNN, unless they are
        # dilated, which does not change what they compute.
        for each, dilation in self._pointwise.items() if self.has(POINTWISE) else ():
            each.dilation = (2, 2) if on else dilation

    def save(self, snapshot: Snapshot) -> None:
        if self._is_wanted and self.is_tuned:
            snapshot.shared["tuning"] = self._world.device.type, self.choices

    def load(self, restored: Restored) -> None:
        kind, choices = restored.shared.get("tuning", (None, None))
        if self._is_wanted and kind == self._world.device.type:
            self.is_tuned = True
            self._change(on=choices)
            for each in self._optimizers if self.has(FUSED) else ():
                if all(group.get("fused") for group in each.param_groups):
                    each.defaults["fused"] = True  # For a group that is added later.
            self._refit_optimizers()
