"""SimCLR on MNIST: a contrastive loss over the whole global batch, with a learned temperature.

instep run -w 2 examples/contrastive.py --data DIR      (torchvision gets MNIST if it is absent)

No label is used until the end, when a linear probe is fitted to the features.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.datasets import MNIST

import instep


class SimCLR(nn.Module):
    def __init__(self):
        super().__init__()
        layers = []
        for inputs, outputs in [(1, 16), (16, 32), (32, 64)]:
            layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(4, outputs), nn.ReLU()]
        self.encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 128), nn.ReLU())
        self.head = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 64))
        self.log_temperature = nn.Parameter(torch.tensor(math.log(0.5)))


def distorted(images):
    """Turned, zoomed, sheared and shifted at random, under the micro-batch's seed."""
    spread = torch.tensor([[0.3, 0.4, 0.3], [0.4, 0.3, 0.3]], device=images.device)
    noise = 2 * torch.rand(len(images), 2, 3, device=images.device) - 1
    matrices = torch.eye(2, 3, device=images.device) + spread * noise
    grid = F.affine_grid(matrices, images.shape, align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def embed(model, batch):
    """Runs on each micro-batch, and gives two views' rows for each image."""
    return tuple(F.normalize(model.head(model.encoder(distorted(batch[0])))) for _ in range(2))


def info_nce(model, rows):
    """Runs on the global batch's rows, so every other image is a negative."""
    views = torch.cat(rows)
    temperature = model.log_temperature.exp()
    logits = (views @ views.T / temperature).fill_diagonal_(-math.inf)
    partners = torch.arange(len(views), device=views.device).roll(len(views) // 2)
    return {"loss": F.cross_entropy(logits, partners), "temperature": temperature}


def probe_accuracy(trainer, train_set, test_set):
    """Of a linear classifier, fitted by least squares to the encoder's features."""

    def features(model, batch):
        return F.pad(model.encoder(batch[0]), (0, 1), value=1).double(), batch[1]

    (x, y), (test_x, test_y) = (
        trainer.predict(features, instep.Loader(each, 1000)) for each in (train_set, test_set)
    )
    weights = torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]), x.T @ F.one_hot(y).double())
    return ((test_x @ weights).argmax(1) == test_y).double().mean().item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out")
    args = parser.parse_args(argv)

    world = instep.init(seed=0, exact=True)
    with world.main_first():
        sets = [MNIST(args.data, train, download=True) for train in (True, False)]
    train_set, test_set = (TensorDataset(each.data[:, None] / 255, each.targets) for each in sets)
    model = SimCLR().to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    loader = instep.Loader(train_set, 512, micro_batch=64, shuffle=True, drop_last=True)
    loss_fn = instep.GlobalLoss(embed, info_nce)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, run_dir=args.out)

    if trainer.steps == 0:
        world.print(f"untrained: probe accuracy {probe_accuracy(trainer, train_set, test_set):.2%}")
    for epoch in trainer.epochs(args.epochs):
        for batch in epoch:
            trainer.step(batch)
    accuracy = probe_accuracy(trainer, train_set, test_set)
    trainer.set_metrics(accuracy=accuracy)
    temperature = model.log_temperature.exp().item()
    world.print(f"trained: probe accuracy {accuracy:.2%}, temperature {temperature:.3f}")


if __name__ == "__main__":
    main()
