"""Small models and data in float64, and the plain PyTorch loop that instep is held to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

sizes = pytest.mark.parametrize("workers", [1, 2, 3])


def mlp(seed=0, inputs=6, outputs=3, hidden=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.Tanh(), nn.Linear(hidden, outputs)).double()


def points(count):
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(count, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, torch.randint(3, (count,), generator=generator))


class OneByOne(Dataset):
    """Keeps a TensorDataset off the fast path."""

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def cross_entropy(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def in_order(data, size, epochs=1):
    starts = range(0, len(data), size)
    return [data[start : start + size] for _ in range(epochs) for start in starts]


def plain_loop(model, optimizer, loss_fn, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()
    return model.state_dict()


def train(trainer, epochs=1):
    for epoch in trainer.epochs(epochs):
        for batch in epoch:
            trainer.step(batch)
    return trainer.model.state_dict()


def assert_close(results, expected, tolerance=1e-9):
    """Every worker's state dict is the expected one to rounding, and they are all identical."""
    for result in results:
        torch.testing.assert_close(dict(result), dict(expected), rtol=0, atol=tolerance)
        torch.testing.assert_close(dict(result), dict(results[0]), rtol=0, atol=0)


def tree_sum(values):
    """Exact mode's order of adding: the larger half first."""
    middle = (len(values) + 1) // 2
    return (
        tree_sum(values[:middle]) + tree_sum(values[middle:]) if len(values) > 1 else values[0] + 0
    )
