"""The loss seam: from a worker's micro-batches to their gradients."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import nn

from instep import means
from instep.data.plan import MicroBatch
from instep.errors import UsageError
from instep.internals import stage
from instep.parallel.reducer import Accumulator, Empty
from instep.step.context import LossFunction, Pass
from instep.step.precision import Precision

#: `torch.compile`, or a form of it.
Compile = Callable[[LossFunction], LossFunction]


class Trained(NamedTuple):
    """What a pass differentiates."""

    model: nn.Module
    parameters: Sequence[torch.Tensor]
    #: Other tensors that require a gradient must get none, as with one optimizer of a GAN.
    only_these: bool


class Loss(Protocol):
    def begin(self, this: Pass) -> None:
        """Every worker calls it before the micro-batches, so it may look at all of them."""

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        """Add a micro-batch's gradient, and return its values, with the loss under "loss".

        Whatever may draw random numbers comes after `Pass.enter`.
        """


class Forward(NamedTuple):
    values: means.Values
    loss: torch.Tensor
    #: The gradient from which the backward pass starts.
    weight: torch.Tensor
    empty: Empty
    #: The user returned a scalar, and stated no count.
    is_bare: bool


class EagerLoss:
    """One forward and one backward pass through autograd."""

    def __init__(self, trained: Trained, precision: Precision) -> None:
        self._trained, self._precision = trained, precision

    def begin(self, this: Pass) -> None:
        self._pass, self._loss_fn = this, this.loss_fn

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        if not micro_batch.samples:
            return {}
        self._pass.enter(micro_batch)
        with stage("forward"):
            done = self._forward(micro_batch)
        if self._pass.shared and (not done.loss.requires_grad or done.empty):
            zero = torch.stack([each.sum() for each in self._pass.shared]).sum() * 0
            done = Forward(done.values, zero, torch.ones_like(zero), empty=False, is_bare=False)
        if done.loss.requires_grad:
            self._show_to_hooks(done, micro_batch)
            inputs = self._trained.parameters if self._trained.only_these else None
            backward = partial(torch.autograd.backward, done.loss, done.weight, inputs=inputs)
            with stage("backward"):
                into.collect(backward, done.empty)
        return done.values

    def _show_to_hooks(self, done: Forward, micro_batch: MicroBatch) -> None:
        for hook in self._pass.hooks if done.is_bare else ():
            hook.see_bare_loss(done.loss, micro_batch)

    def _forward(self, micro_batch: MicroBatch) -> Forward:
        with self._precision.autocast():
            returned = call(self._loss_fn, self._trained.model, micro_batch)
            values = as_values("loss_fn", returned, micro_batch.samples)
        returned = returned["loss"] if isinstance(returned, Mapping) else returned
        if "loss" in values:
            loss, count = values["loss"]
            weight = count * (self._pass.scale / self._pass.divisor)
        else:
            (loss, count), weight = values[means.SUMMED_LOSS], self._pass.scale
        # A constant 0 is how plain code says that a micro-batch has nothing to learn.
        if not loss.requires_grad and count and loss != 0:
            raise UsageError(
                "loss_fn returned a loss that has no gradient. Return the tensor itself, without "
                ".item(), .detach() or no_grad; for a micro-batch with nothing to learn, "
                "Mean(0, 0)."
            )
        return Forward(values, loss, as_scalar(weight, loss), count == 0, returned is loss)


class CompiledLoss(EagerLoss):
    """The same through `torch.compile`."""

    def __init__(self, trained: Trained, precision: Precision, compile: Compile) -> None:
        super().__init__(trained, precision)
        self._compile = compile
        self._compiled: dict[LossFunction, LossFunction] = {}

    def begin(self, this: Pass) -> None:
        if this.loss_fn not in self._compiled:
            self._compiled[this.loss_fn] = self._compile(this.loss_fn)
        self._pass, self._loss_fn = this, self._compiled[this.loss_fn]


def call(function: LossFunction, model: nn.Module, micro_batch: MicroBatch) -> Any:
    try:
        return function(model, micro_batch.data)
    except ValueError as error:
        raised_in = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        if micro_batch.samples == 1 and F.batch_norm.__code__ in raised_in:
            raise UsageError(
                "A micro-batch of one sample met BatchNorm, which needs two. Pass drop_last=True "
                "if an epoch's last batch is one sample, and use a micro_batch of at least 3."
            ) from None
        raise


def as_values(function: str, returned: Any, samples: int) -> means.Values:
    if not isinstance(returned, Mapping):
        return dict([means.entry("loss", f"What {function} returned", returned, samples)])
    means.refuse_model_output(function, returned)
    if "loss" not in returned:
        raise UsageError(
            f'{function} returned a dict with the keys {list(returned)}. It needs "loss" to '
            "train on; the rest is logged."
        )
    items = returned.items()
    return dict(means.entry(str(k), f"{function}'s {k!r}", value, samples) for k, value in items)


def as_scalar(weight: means.Count, like: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight.to(like.dtype)
    if like.dtype == torch.float16 and weight > torch.finfo(like.dtype).max:
        weight = math.inf  # The loss scale then backs off. On a GPU the number would raise.
    return torch.scalar_tensor(weight, dtype=like.dtype, device=like.device)
