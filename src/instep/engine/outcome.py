"""What follows from a pass's sums: its loss, the gradient's factor, and whether it counts."""

import math
from typing import NamedTuple

import torch

from instep.base import means
from instep.errors import UsageError
from instep.parallel.reducer import HostSums, PendingSums


class Weights(NamedTuple):
    #: What turns the summed gradient into `.grad`. A mean's is still to be divided by its count.
    of_mean: float
    of_sum: float
    #: What a `Sum` counts for.
    samples: float
    loss_scale: float | torch.Tensor


class HostOutcome:
    """For sums that the host has read."""

    def __init__(self, sums: HostSums, weights: Weights) -> None:
        total, count = sums.values[means.LOSS]
        summed, is_summed = sums.values.get(means.SUMMED_LOSS, (0.0, 0.0))
        if is_summed and total:
            raise UsageError(
                "loss_fn returned a Sum for some micro-batches only. Return it for all."
            )
        loss, scale, loss_scale = 0.0, 1.0, float(weights.loss_scale)
        if is_summed:
            loss, count, scale = summed, weights.samples, weights.of_sum / loss_scale
        elif count:
            loss, scale = total / count, weights.of_mean / (count * loss_scale)
        self.sums, self.loss, self.count, self.scale = sums, loss, count, scale
        self.weights, self.gradient_is_finite = weights, sums.gradient_is_finite
        self.finite = self.applies = math.isfinite(loss) and sums.gradient_is_finite
        self.may_have_gradient = bool(count)

    def loss_as(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.scalar_tensor(self.loss, dtype=dtype, device=device)


class DeviceOutcome:
    """The same as tensors, with the roundings that the host would make."""

    may_have_gradient = True

    def __init__(self, sums: PendingSums, weights: Weights) -> None:
        total, count = means.widened(sums.losses[means.LOSS])
        counts = count > 0
        # A number divided by a tensor would be multiplied by the tensor's reciprocal.
        loss = torch.where(counts, total / count, 0)
        scale = torch.where(counts, torch.full_like(count, weights.of_mean) / count, 0)
        if means.SUMMED_LOSS in sums.losses:
            summed, times = means.widened(sums.losses[means.SUMMED_LOSS])
            loss = torch.where(times > 0, summed, loss)
            scale = torch.where(times > 0, weights.of_sum, scale)
            count = torch.where(times > 0, weights.samples, count)
            counts |= times > 0
        self.sums, self.weights = sums, weights
        self.loss, self.scale = loss, scale / weights.loss_scale
        self.count, self.gradient_is_finite = count, sums.check.isfinite()
        self.finite = loss.isfinite() & self.gradient_is_finite
        self.applies = self.finite & counts

    def loss_as(self, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self.loss.to(dtype)


Outcome = HostOutcome | DeviceOutcome
