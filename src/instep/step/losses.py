"""The loss seam: from a worker's micro-batches to their gradients."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import nn

from instep import means
from instep.data.plan import LocalBatch, MicroBatch
from instep.errors import UsageError
from instep.parallel.reducer import Accumulator
from instep.step.precision import Precision

LossFunction = Callable[[Any, Any], Any]


class Trained(NamedTuple):
    """What a pass differentiates."""

    model: nn.Module
    parameters: Sequence[torch.Tensor]
    #: Other tensors that require a gradient must get none, as with one optimizer of a GAN.
    only_these: bool


class Loss(Protocol):
    def begin(self, loss_fn: LossFunction, batch: LocalBatch, weight: float) -> None:
        """Every worker calls it before a step's micro-batches, so it may look at all of them.

        The gradient that is wanted is `weight` times that of the loss's total.
        """

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        """Add a micro-batch's gradient, and return its values, with the loss under "loss"."""


class EagerLoss:
    """One forward and one backward pass through autograd."""

    def __init__(self, trained: Trained, precision: Precision) -> None:
        self._trained, self._precision = trained, precision

    def begin(self, loss_fn: LossFunction, batch: LocalBatch, weight: float) -> None:
        self._loss_fn, self._weight = loss_fn, weight

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        values, loss, weight = self._forward(micro_batch)
        if loss.requires_grad:
            inputs = self._trained.parameters if self._trained.only_these else None
            with into.collecting(empty=values["loss"][1] == 0):
                torch.autograd.backward(loss, weight, inputs=inputs)
        return values

    def _forward(self, micro_batch: MicroBatch) -> tuple[means.Values, torch.Tensor, torch.Tensor]:
        """The values, the loss among them, and the weight of its gradient."""
        with self._precision.autocast():
            values = _as_values(_call(self._loss_fn, self._trained.model, micro_batch), micro_batch)
        loss, count = values["loss"]
        if not loss.requires_grad and count:
            raise UsageError(
                "loss_fn returned a loss that has no gradient. Return the tensor itself, without "
                ".item(), .detach() or no_grad; for a micro-batch with nothing to learn, "
                "Mean(0, 0)."
            )
        return values, loss, _as_scalar(count * self._weight, loss)


class CompiledLoss(EagerLoss):
    """The same through `torch.compile`."""

    def __init__(self, trained: Trained, precision: Precision) -> None:
        super().__init__(trained, precision)
        self._compiled: dict[LossFunction, LossFunction] = {}

    def begin(self, loss_fn: LossFunction, batch: LocalBatch, weight: float) -> None:
        if loss_fn not in self._compiled:
            self._compiled[loss_fn] = torch.compile(loss_fn)
        super().begin(self._compiled[loss_fn], batch, weight)


def _call(loss_fn: LossFunction, model: nn.Module, micro_batch: MicroBatch) -> Any:
    try:
        return loss_fn(model, micro_batch.data)
    except ValueError as error:
        raised_in = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        if micro_batch.samples == 1 and F.batch_norm.__code__ in raised_in:
            raise UsageError(
                "A micro-batch of one sample met BatchNorm, which needs two. Pass drop_last=True "
                "if an epoch's last batch is one sample, and use a micro_batch of at least 3."
            ) from None
        raise


def _as_values(returned: Any, micro_batch: MicroBatch) -> means.Values:
    if not isinstance(returned, Mapping):
        return {"loss": means.weigh("What loss_fn returned", returned, micro_batch.samples)}
    means.refuse_model_output("loss_fn", returned)
    if "loss" not in returned:
        raise UsageError(
            f'loss_fn returned a dict with the keys {list(returned)}. It needs "loss" to '
            "train on; the rest is logged."
        )
    return {
        str(name): means.weigh(f"loss_fn's {name!r}", value, micro_batch.samples)
        for name, value in returned.items()
    }


def _as_scalar(weight: means.Count, like: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight.to(like.dtype)
    if like.dtype == torch.float16 and weight > torch.finfo(like.dtype).max:
        weight = math.inf  # The loss scale then backs off. On a GPU the number would raise.
    return torch.scalar_tensor(weight, dtype=like.dtype, device=like.device)
