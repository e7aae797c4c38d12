"""The four jobs' models and a small GPT, on generated data that can be learned."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

from instep.jobs import inception, toy
from instep.jobs.images import training

LR = 0.001


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        options = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, **options)
            for _ in range(layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.tokens(tokens) + self.places.weight
        for block in self.blocks:
            hidden = block(hidden, self.mask, is_causal=True)
        return self.head(self.norm(hidden))


def next_token_loss(model: nn.Module, batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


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
    #: Its layers, width, heads and vocabulary.
    gpt: tuple[int, int, int, int] = (6, 384, 6, 4096)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        if self.name == "gpt":
            return Gpt(*self.gpt, length=self.shape[0])
        return import_module(f"instep.jobs.{self.name}").make_model()

    def optimizer(self, model: nn.Module, fused: bool | None = None) -> torch.optim.Optimizer:
        if self.name == "gpt":
            return torch.optim.AdamW(model.parameters(), LR, fused=fused)
        return torch.optim.SGD(model.parameters(), LR, self.momentum, fused=fused)

    def tensors(self) -> tuple[torch.Tensor, ...]:
        if self.name == "toy":
            return toy.make_data().tensors
        generator = torch.Generator().manual_seed(0)
        if self.name == "gpt":
            starts = torch.randint(64, (self.rows, 1), generator=generator)
            tokens = starts + torch.arange(self.shape[0] + 1)
            return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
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
        Workload("gpt", (128,), 512, 2, 2, 0.0, next_token_loss),
    ]
}
