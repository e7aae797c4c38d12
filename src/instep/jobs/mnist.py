"""A small ConvNet on MNIST. By default each worker is a replica, averaged once an epoch."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep.jobs import classify
from instep.jobs.datasets import read_mnist
from instep.jobs.options import Options
from instep.jobs.run import Run


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(1568, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def normalise(pixels: torch.Tensor) -> torch.Tensor:
    """By the mean and deviation of MNIST's training images."""
    return pixels.float().div_(255).sub_(0.1307).div_(0.3081)


def train(options: Options) -> None:
    run = Run(options, global_batch=32, epochs=10, lr=0.001, momentum=0.9, sync="local-sgd")
    train_set, test_set = (
        TensorDataset(normalise(pixels), labels)
        for pixels, labels in read_mnist(run.world, options.data)
    )
    model = run.place(make_model())
    optimizer = run.sgd(model.parameters())
    trainer = run.trainer(model, optimizer, classify.loss_fn, run.loader(train_set), small=True)
    validation = instep.Loader(test_set, global_batch=500)

    for epoch in run.epochs():
        for batch in epoch:
            trainer.step(batch)
        classify.validate(trainer, validation, f"epoch {epoch.index + 1}")
    classify.validate(trainer, validation, "final model")
    run.report()
