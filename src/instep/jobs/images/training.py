"""What the classifiers' training shares: the loss, the validation and the final evaluation."""

from collections.abc import Callable, Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep.jobs.common.run import Run
from instep.jobs.common.text import printable
from instep.jobs.images import mistakes
from instep.jobs.images.classifier import Classifier

Batch = tuple[torch.Tensor, torch.Tensor]

_CLASSES_SHOWN = 30


def loss_fn(model: nn.Module, batch: Batch) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def loss_and_accuracy(model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
    images, labels = batch
    logits = model(images).float()
    losses = F.cross_entropy(logits, labels, reduction="none")
    return {"loss": losses, "accuracy": logits.argmax(1) == labels}


def validate(trainer: instep.Trainer, loader: instep.Loader, title: str) -> None:
    _show(trainer, title, len(loader.dataset), **trainer.evaluate(loss_and_accuracy, loader))


def train_resident(
    run: Run, model: nn.Module, classifier: Classifier, train: Batch, test: Batch
) -> torch.Tensor:
    """Train a small model by SGD on images in memory. Returns its guesses for the test images."""
    loader = run.loader(TensorDataset(*classifier.normalise_batch(train)))
    optimizer = run.sgd(model.parameters())
    trainer = run.trainer(model, optimizer, loss_fn, loader, small=True, classifier=classifier)
    test_loader = instep.Loader(TensorDataset(*classifier.normalise_batch(test)), 500)
    for epoch in run.epochs():
        for batch in epoch:
            trainer.step(batch)
        validate(trainer, test_loader, f"epoch {epoch.index + 1}")
    return evaluate_final(run, trainer, test_loader, classifier.classes, test[0].__getitem__)


def evaluate_final(
    run: Run,
    trainer: instep.Trainer,
    loader: instep.Loader,
    classes: Sequence[str],
    pixels_of: Callable[[int], torch.Tensor],
) -> torch.Tensor:
    """Evaluate the final model, class by class, and keep its mistakes. Returns its guesses."""
    confidences, guesses, labels, losses = trainer.predict(_guess, loader)
    totals = labels.bincount(minlength=len(classes))
    right = labels[guesses == labels].bincount(minlength=len(classes))
    loss, accuracy = fmean(losses.tolist()), int(right.sum()) / len(labels)
    _show(trainer, "final model", len(labels), loss, accuracy)
    pairs = zip(classes, right.tolist(), totals.tolist(), strict=True)
    accuracies = {name: count / total for name, count, total in pairs if total}
    trainer.set_metrics(**{f"accuracy/{name}": value for name, value in accuracies.items()})
    if len(classes) <= _CLASSES_SHOWN:
        for name, value in accuracies.items():
            run.world.print(f"{value:8.1%}  {printable(name)}")
    if run.world.is_main:
        found = mistakes.as_json(classes, labels, guesses, confidences, pixels_of)
        run.files.write("mistakes.json", found)
    return guesses


def _guess(model: nn.Module, batch: Batch) -> tuple[torch.Tensor, ...]:
    images, labels = batch
    logits = model(images).float()
    return *logits.softmax(1).max(1), labels, F.cross_entropy(logits, labels, reduction="none")


def _show(trainer: instep.Trainer, title: str, samples: int, loss: float, accuracy: float) -> None:
    trainer.set_metrics(loss=loss, accuracy=accuracy, samples=samples)
    trainer.world.print(
        f"{title}: validation loss {loss:.4f}, accuracy {accuracy:.2%} of {samples:,} images"
    )
