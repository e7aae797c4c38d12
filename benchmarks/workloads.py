"""The four jobs' models, on generated data of each job's shape that can be learned."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import nn
from torch.utils.data import Dataset

from instep.jobs import inception, toy
from instep.jobs.images import training


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    rows: int
    #: Samples a step on each worker, and steps in one timed block.
    batch: int
    steps: int
    momentum: float
    loss_fn: Callable

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return import_module(f"instep.jobs.{self.name}").make_model()

    def tensors(self) -> tuple[torch.Tensor, ...]:
        if self.name == "toy":
            return toy.make_data().tensors
        generator = torch.Generator().manual_seed(0)
        labels = torch.randint(
            1 if self.name == "inception" else 10, (self.rows,), generator=generator
        )
        patterns = torch.randn(10, *self.shape, generator=generator)
        return patterns[labels] + torch.randn(self.rows, *self.shape, generator=generator), labels


class PerSample(Dataset):
    """A data set as the tutorials write one."""

    def __init__(self, inputs: torch.Tensor, targets: torch.Tensor) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.inputs[index], self.targets[index]


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("toy", (10,), 4096, 64, 256, 0.0, toy.loss_fn),
        Workload("cifar10", (3, 32, 32), 8192, 4, 128, 0.9, training.loss_fn),
        Workload("mnist", (1, 28, 28), 8192, 16, 64, 0.9, training.loss_fn),
        Workload("inception", (3, 299, 299), 64, 4, 1, 0.9, inception.loss_fn),
    ]
}
