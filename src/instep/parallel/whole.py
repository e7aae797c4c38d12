"""What the strategies share in which every worker holds the whole model."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from instep import internals


class WholeModel:
    def in_a_pass(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return parameters

    def clip(self, parameters: Sequence[torch.Tensor], most: float, order: float) -> torch.Tensor:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not any(gradient.is_sparse for gradient in gradients):
            return nn.utils.clip_grad_norm_(parameters, most, order)
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        norm = nn.utils.get_total_norm(values, order)
        for gradient in gradients:
            gradient.mul_((most / (norm + 1e-6)).clamp(max=1))
        return norm

    def update(self, optimizer: Optimizer) -> None:
        internals.optimizer_step(optimizer)
