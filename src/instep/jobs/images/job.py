"""A classifier from a folder of images: AdamW, crops and flips, a warm-up and a cosine decay."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import instep
from instep.jobs.common.options import Options
from instep.jobs.common.run import Run
from instep.jobs.images import loaders, training
from instep.jobs.images.classifier import Classifier, for_model
from instep.jobs.images.listing import shared_listing

WARM_UP = 0.1


def loss_fn(model: nn.Module, batch: training.Batch) -> torch.Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels, label_smoothing=0.1)


def rate_factor(step: int, steps: int) -> float:
    return min((step + 1) / (WARM_UP * steps), (1 + math.cos(math.pi * min(1, step / steps))) / 2)


def make_optimizer(model: nn.Module, options: Options) -> torch.optim.AdamW:
    assert options.lr is not None and options.momentum is not None
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, options.lr, (options.momentum, 0.999), fused=True)


def check_size(model: nn.Module, classifier: Classifier) -> None:
    size = classifier.image_size
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, size, size))
    except (RuntimeError, AssertionError) as error:
        raise instep.UsageError(
            f"{classifier.model} cannot take images of {size} pixels ({error}). "
            "Give another --image-size, or leave it out."
        ) from None
    model.train()


def as_it_began(classifier: Classifier, run: Run) -> Classifier:
    """A resume keeps the run's input, also where the default for its weights is now another."""
    first = run.earlier["config"].get("classifier", {}) if run.earlier else {}
    if first.get("model") != classifier.model:
        return classifier
    size = run.options.image_size or first["image_size"]
    return replace(classifier, image_size=size, mean=first["mean"], std=first["std"])


def train(options: Options) -> None:
    if options.data is None:
        raise instep.UsageError("images needs --data FOLDER, with a sub-folder for each class.")
    rate = 0.001 if options.pretrained else 0.002
    run = Run(options, global_batch=64, most_at_once=32, epochs=10, lr=rate, momentum=0.9)
    listing = shared_listing(run.world, options.data, options.skip_unreadable)
    classifier = for_model(options.model, listing.classes, options.image_size, options.pretrained)
    classifier = as_it_began(classifier, run)
    with run.world.main_first():
        model = classifier.build(download=True)
    check_size(model, classifier)
    model = run.place(model)
    loader, validation = loaders.from_listing(run, listing, classifier)
    optimizer, steps = make_optimizer(model, run.options), (run.options.epochs or 0) * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step, steps))
    state, images = {"scheduler": scheduler}, listing.digest()
    trainer = run.trainer(
        model, optimizer, loss_fn, loader, state=state, classifier=classifier, images=images
    )

    for epoch in run.epochs():
        for batch in epoch:
            trainer.step(batch)
            trainer.log(lr=scheduler.get_last_lr()[0])
            scheduler.step()
        training.validate(trainer, validation, f"epoch {epoch.index + 1}")
    training.evaluate_final(run, trainer, validation, classifier.classes, validation.dataset.pixels)
    run.report()
