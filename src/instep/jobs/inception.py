"""Inception v3: a large model, on noise to measure speed and memory, or on a folder of images."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import inception_v3

import instep
from instep.jobs.common.options import Options
from instep.jobs.common.run import Run
from instep.jobs.images import loaders, training
from instep.jobs.images.classifier import Classifier
from instep.jobs.images.listing import shared_listing

SIZE = 299


def make_model(classes: int = 1000) -> nn.Module:
    return inception_v3(weights=None, init_weights=True, num_classes=classes)


def loss_fn(model: nn.Module, batch: training.Batch) -> torch.Tensor:
    images, labels = batch
    main, auxiliary = model(images)
    return F.cross_entropy(main, labels) + 0.4 * F.cross_entropy(auxiliary, labels)


def add_noise(batch: tuple[torch.Tensor]) -> training.Batch:
    """Drawn on the device under the micro-batch's seed: 10,000 such images would take 11 GB."""
    (labels,) = batch
    noise = torch.randn(len(labels), SIZE, SIZE, 3, device=labels.device)
    return noise.permute(0, 3, 1, 2), labels


def train(options: Options) -> None:
    if options.data and options.samples:
        raise instep.UsageError("--samples counts noise images. Leave it out, or leave out --data.")
    run = Run(options, global_batch=128, most_at_once=16, epochs=1, lr=0.001, momentum=0.9)
    if options.data:
        listing = shared_listing(run.world, options.data, options.skip_unreadable)
        classifier, images = Classifier("inception", listing.classes, SIZE), listing.digest()
        loader, validation = loaders.from_listing(run, listing, classifier)
    else:
        classifier, images = Classifier("inception", list(map(str, range(1000))), SIZE), "noise"
        labels = TensorDataset(torch.zeros(options.samples or 10_000, dtype=torch.int64))
        loader, validation = run.loader(labels, batch_norm=True, batch_transform=add_noise), None
    model = run.place(classifier.build())
    optimizer = run.sgd(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=7, gamma=0.1)
    state = {"scheduler": scheduler}
    trainer = run.trainer(
        model, optimizer, loss_fn, loader, state=state, classifier=classifier, images=images
    )

    for epoch in run.epochs():
        for batch in epoch:
            trainer.set_metrics(loss=trainer.step(batch).item(), samples=len(loader.dataset))
        scheduler.step()
        if validation:
            training.validate(trainer, validation, f"epoch {epoch.index + 1}")
    if validation:
        pixels_of = validation.dataset.pixels
        training.evaluate_final(run, trainer, validation, classifier.classes, pixels_of)

    summary = run.report()
    run.world.print(f"{summary['samples_per_second']:.2f} images/s")
    for rank, worker in enumerate(summary["by_worker"]):
        on_gpu = worker.get("peak_gpu_memory")
        run.world.print(
            f"worker {rank}: peak memory {worker['peak_memory'] / 1e9:.2f} GB"
            + (f", and {on_gpu / 1e9:.2f} GB on its GPU" if on_gpu else "")
        )
