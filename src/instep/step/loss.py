"""The loss seam: from a worker's micro-batches to their gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from instep import means
from instep.data.plan import LocalBatch, MicroBatch
from instep.parallel.reducer import Accumulator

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
