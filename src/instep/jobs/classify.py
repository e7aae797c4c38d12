"""What the classifiers share."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

import instep
from instep.jobs import mistakes
from instep.jobs.run import Run
from instep.jobs.text import printable

Batch = tuple[torch.Tensor, torch.Tensor]

_CLASSES_SHOWN = 30


def loss_fn(model: nn.Module, batch: Batch) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def metrics(model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
    images, labels = batch
    logits = model(images).float()
    losses = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": losses, "accuracy": logits.argmax(1) == labels}


def validate(trainer: instep.Trainer, loader: instep.Loader, title: str) -> None:
    means = trainer.evaluate(metrics, loader)
    samples = len(loader.dataset)
    trainer.set_metrics(samples=samples)
    trainer.world.print(
        f"{title}: validation loss {means['loss']:.4f}, accuracy {means['accuracy']:.2%} "
        f"of {samples:,} images"
    )


def conclude(
    run: Run,
    trainer: instep.Trainer,
    loader: instep.Loader,
    classes: Sequence[str],
    pixels_of: Callable[[int], torch.Tensor],
) -> torch.Tensor:
    """Judge the final model, class by class, and keep its mistakes. Returns its guesses."""
    validate(trainer, loader, "final model")
    confidences, guesses, labels = trainer.predict(_guess, loader)
    totals = labels.bincount(minlength=len(classes))
    right = labels[guesses == labels].bincount(minlength=len(classes))
    pairs = zip(classes, right.tolist(), totals.tolist(), strict=True)
    accuracies = {name: count / total for name, count, total in pairs if total}
    trainer.set_metrics(**{f"accuracy/{name}": value for name, value in accuracies.items()})
    if len(classes) <= _CLASSES_SHOWN:
        for name, value in accuracies.items():
            run.world.print(f"{value:8.1%}  {printable(name)}")
    if run.world.is_main:
        path = run.folder / "mistakes.json"
        mistakes.write(path, classes, labels, guesses, confidences, pixels_of)
    return guesses


def _guess(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, ...]:
    images, labels = batch
    return *model(images).float().softmax(1).max(1), labels
