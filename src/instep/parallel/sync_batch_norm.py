"""`nn.SyncBatchNorm` over the global batch, on any device.

The workers' sums are added in a fixed order, so exact mode keeps its bits on any number
of workers that is allowed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

AddUp = Callable[[torch.Tensor], torch.Tensor]


class _Sum(torch.autograd.Function):
    """Each worker's loss depends on the sum, so its gradient is a sum over the workers too."""

    @staticmethod
    def forward(context: Any, part: torch.Tensor, add_up: AddUp) -> torch.Tensor:
        context.add_up = add_up
        return add_up(part)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradients[0], context.add_up), None


@torch.compiler.disable
def forward(
    layer: nn.SyncBatchNorm, add_up: AddUp, shared: list[torch.Tensor], inputs: torch.Tensor
) -> torch.Tensor:
    if not layer.training and layer.running_mean is not None:
        return nn.SyncBatchNorm.forward(layer, inputs)
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    others, shape = [0, *range(2, values.ndim)], (-1, *[1] * (values.ndim - 2))
    mine = torch.cat([values.sum(others), values.new_full((1,), values[:, 0].numel())])
    sums, count = _Sum.apply(mine, add_up).split([values.shape[1], 1])
    mean, count = sums / count.detach(), count.detach()
    centred = values - mean.view(shape)
    variance = _Sum.apply(centred.square().sum(others), add_up) / count
    shared += [variance] * variance.requires_grad
    if layer.training and layer.running_mean is not None:
        _track(layer, mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))
    outputs = centred * (variance + layer.eps).rsqrt().view(shape)
    if layer.weight is not None:
        outputs = outputs * layer.weight.view(shape)
    if layer.bias is not None:
        outputs = outputs + layer.bias.view(shape)
    return outputs.to(inputs.dtype)


def _track(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked += 1
    momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), momentum)
    layer.running_var.lerp_(variance.to(layer.running_var.dtype), momentum)
