"""What the classifiers share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import instep

Batch = tuple[torch.Tensor, torch.Tensor]


def loss_fn(model: nn.Module, batch: Batch) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def metrics(model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
    images, labels = batch
    logits = model(images).float()
    losses = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": losses, "accuracy": logits.argmax(1) == labels}


def validate(trainer: instep.Trainer, loader: instep.Loader, title: str) -> dict[str, Any]:
    means = trainer.evaluate(metrics, loader)
    samples = len(loader.dataset)
    trainer.set_metrics(samples=samples)
    trainer.world.print(
        f"{title}: validation loss {means['loss']:.4f}, accuracy {means['accuracy']:.2%} "
        f"of {samples:,} images"
    )
    return means


def probabilities(model: nn.Module, batch: Batch) -> Batch:
    images, labels = batch
    return model(images).float().softmax(1), labels
