"""LeNet on CIFAR-10, with the accuracy of each class and a picture of predictions."""

import torch
import torch.nn.functional as F
from torch import nn

from instep.jobs.common.options import Options
from instep.jobs.common.run import Run
from instep.jobs.images import training
from instep.jobs.images.classifier import Classifier
from instep.jobs.images.datasets import CIFAR10_CLASSES, read_cifar10
from instep.jobs.images.mistakes import draw_predictions

CLASSIFIER = Classifier("cifar10", CIFAR10_CLASSES, 32, mean=[0.5] * 3, std=[0.5] * 3)


class LeNet(nn.Module):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2 = nn.Linear(400, 120), nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        x = F.relu(self.fc1(x.flatten(1)))
        return self.fc3(F.relu(self.fc2(x)))


def make_model(classes: int = 10) -> nn.Module:
    return LeNet(classes)


def train(options: Options) -> None:
    run = Run(options, global_batch=8, epochs=2, lr=0.001, momentum=0.9)
    train, test = read_cifar10(run.world, options.data)
    model = run.place(make_model())
    guesses = training.train_resident(run, model, CLASSIFIER, train, test)
    if run.world.is_main:
        run.files.write("predictions.png", draw_predictions(*test, guesses, CIFAR10_CLASSES))
        print(f"sample predictions: {run.folder}/predictions.png")
    run.report()
