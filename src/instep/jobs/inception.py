"""Inception v3 on noise: a large model, for measuring speed and memory."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import inception_v3

import instep
from instep.jobs.classify import Batch
from instep.jobs.options import Options
from instep.jobs.run import Run

SIZE = 299


def make_model() -> nn.Module:
    return inception_v3(weights=None, init_weights=True)


def loss_fn(model: nn.Module, batch: Batch) -> torch.Tensor:
    images, labels = batch
    main, auxiliary = model(images)
    return F.cross_entropy(main, labels) + 0.4 * F.cross_entropy(auxiliary, labels)


def add_noise(batch: tuple[torch.Tensor]) -> Batch:
    """Drawn on the device under the micro-batch's seed: 10,000 such images would take 11 GB."""
    (labels,) = batch
    noise = torch.randn(len(labels), SIZE, SIZE, 3, device=labels.device)
    return noise.permute(0, 3, 1, 2), labels


def train(options: Options) -> None:
    if options.data:
        raise instep.UsageError("inception generates its own data. Leave out --data.")
    run = Run(options, global_batch=128, most_at_once=16, epochs=1, lr=0.001, momentum=0.9)
    labels = TensorDataset(torch.zeros(options.samples or 10_000, dtype=torch.int64))
    # The auxiliary head ends in a BatchNorm over 1x1 maps, which cannot take a batch of one.
    lone_sample = len(labels) % run.global_batch == 1
    loader = run.loader(labels, batch_transform=add_noise, drop_last=lone_sample)
    model = run.place(make_model())
    optimizer = run.sgd(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=7, gamma=0.1)
    trainer = run.trainer(model, optimizer, loss_fn, loader, state={"scheduler": scheduler})

    for epoch in run.epochs():
        for batch in epoch:
            trainer.set_metrics(loss=trainer.step(batch).item(), samples=len(labels))
        scheduler.step()

    summary = run.report()
    run.world.print(f"{summary['samples_per_second']:.2f} images/s")
    for rank, worker in enumerate(summary["by_worker"]):
        on_gpu = worker.get("peak_gpu_memory")
        run.world.print(
            f"worker {rank}: peak memory {worker['peak_memory'] / 1e9:.2f} GB"
            + (f", and {on_gpu / 1e9:.2f} GB on its GPU" if on_gpu else "")
        )
