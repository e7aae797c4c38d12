"""`tune=True`: faster ways to run a script, which round otherwise or call it differently.

Those that depend on the processor are timed once on the first micro-batch. The choices are a part
of each checkpoint, so a resume computes as the run did.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep import device, kernels, means, rng, shards
from instep.checkpoint.parts import Restored, Snapshot
from instep.checkpoint.run_state import load_state_dict
from instep.data.loader import Loader
from instep.parallel.buffers import Buffers, SavedBuffers
from instep.step.context import Hook, LossFunction, Pass
from instep.step.guard import FUSABLE
from instep.step.losses import as_values
from instep.step.precision import Precision
from instep.trainer.lazy import first_micro_batch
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


class Tuning(Hook):
    """Every worker must make the same calls. It loads before the weights and the optimizers."""

    def __init__(
        self, world: World, model: nn.Module, optimizers: Sequence[Optimizer], is_wanted: bool
    ) -> None:
        self._world, self._model, self._optimizers = world, model, optimizers
        self._is_wanted, self._is_small = is_wanted, False
        self._convolutions = [each for each in model.modules() if isinstance(each, nn.Conv2d)]
        self._pointwise = {c: c.dilation for c in self._convolutions if c.kernel_size == (1, 1)}
        #: None until they are made.
        self.choices: list[str] | None = None if is_wanted else []

    def has(self, choice: str) -> bool:
        return choice in (self.choices or ())

    def choose(
        self, loss_fn: LossFunction, loader: Loader, precision: Precision, could_capture: bool
    ) -> None:
        if self.choices is not None:
            return
        self.choices = []
        if not shards.has_shards(self._model):
            if (data := first_micro_batch(self._world, loader)) is not None:
                self._try_kernels(partial(self._one_pass, loss_fn, data, precision))
            self.choices += [FUSED] * any([self._fuse(each) for each in self._optimizers])  # noqa: C419
        for optimizer in (each for each in self._optimizers if each.state):
            load_state_dict(optimizer, optimizer.state_dict())  # For the new layout and kernels.
        chosen = f"tune has chosen {', '.join(self.choices) or 'nothing to change'}."
        self._world.note(chosen + _CAPTURE_HINT * (could_capture and self._is_small))

    def _try_kernels(self, one_pass: Callable[[], None]) -> None:
        assert self.choices is not None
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
        self.choices = [each for each in (*(self.choices or ()), *on) if each not in off]
        for choice in (*off, *on):
            is_on = choice in on
            if choice == CHANNELS_LAST:
                layout = torch.channels_last if is_on else torch.contiguous_format
                for each in self._convolutions:
                    each.to(memory_format=layout)  # type: ignore[call-overload]
            elif choice == POINTWISE:
                # On one thread torch keeps small batches' from oneDNN, unless they are dilated.
                for each, dilation in self._pointwise.items():
                    each.dilation = (2, 2) if is_on else dilation
            elif choice == PRODUCTS:
                self._kernels = kernels.multiply_through_onednn() if is_on else None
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

    def _one_pass(self, loss_fn: LossFunction, data: Any, precision: Precision) -> None:
        """It leaves no trace in the model or the generators."""
        model, world = self._model, self._world
        saved = SavedBuffers([slot for kind in Buffers.of(model) for slot in kind])
        self._enter()
        try:
            with rng.ForkedRng(world.device):
                with precision.autocast():
                    values = as_values("loss_fn", loss_fn(model, data), 1)
                loss, _ = values.get("loss") or values[means.SUMMED_LOSS]
                trained = [each for each in model.parameters() if each.requires_grad]
                torch.autograd.grad(loss, trained, allow_unused=True)
            device.synchronize(world.device)
        finally:
            self.end_micro_batches()
            saved.restore()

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

    def begin(self, this: Pass) -> bool:
        self.wakes_at = 0 if self.has(NO_ONEDNN) else math.inf
        self._enter()
        return self.has(NO_ONEDNN)

    def _enter(self) -> None:
        self._had_onednn: Any = torch.backends.mkldnn.enabled
        if self.has(NO_ONEDNN):
            torch.backends.mkldnn.enabled = False  # type: ignore[assignment]

    def end_micro_batches(self) -> Sequence[int]:
        if self.has(NO_ONEDNN):
            torch.backends.mkldnn.enabled = self._had_onednn
        return ()

    def save(self, snapshot: Snapshot) -> None:
        if self._is_wanted:
            snapshot.shared["tuning"] = self._world.device.type, self.choices

    def load(self, restored: Restored) -> None:
        kind, choices = restored.shared.get("tuning", (None, None))
        if self._is_wanted and kind == self._world.device.type:
            self._change(on=choices)
