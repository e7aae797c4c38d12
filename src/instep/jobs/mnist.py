"""A small ConvNet on MNIST. By default each worker is a replica, averaged once an epoch."""

from torch import nn

from instep.jobs.common.options import Options
from instep.jobs.common.run import Run
from instep.jobs.images import training
from instep.jobs.images.classifier import Classifier
from instep.jobs.images.datasets import read_mnist

# The mean and deviation are those of MNIST's training images.
CLASSIFIER = Classifier("mnist", list("0123456789"), 28, mean=[0.1307], std=[0.3081])


def make_model(classes: int = 10) -> nn.Module:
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
        nn.Linear(128, classes),
    )


def train(options: Options) -> None:
    run = Run(options, global_batch=32, epochs=10, lr=0.001, momentum=0.9, sync="local-sgd")
    train, test = read_mnist(run.world, options.data)
    training.train_resident(run, run.place(make_model()), CLASSIFIER, train, test)
    run.report()
