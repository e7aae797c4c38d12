"""A small regression on generated data: the quickest way to see workers train."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep.jobs.common.options import Options
from instep.jobs.common.run import Run

ROWS = 4096


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(10, 10), nn.ReLU(), nn.Linear(10, 5))


def make_data() -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(ROWS, 10, generator=generator)
    return TensorDataset(inputs, inputs @ torch.randn(10, 5, generator=generator))


def loss_fn(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


def train(options: Options) -> None:
    if options.data:
        raise instep.UsageError("toy generates its own data. Leave out --data.")
    run = Run(options, global_batch=128, epochs=100, lr=0.001, momentum=0.0)
    data = make_data()
    model = run.place(make_model())

    def mean_loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> dict:
        return {"loss": loss_fn(model, batch)}

    # Before the trainer is made, because that may load a checkpoint.
    everything = instep.Loader(data, global_batch=1024)
    before = instep.evaluate(run.world, model, mean_loss, everything)["loss"]
    loader = run.loader(data, drop_last=True)
    trainer = run.trainer(model, run.sgd(model.parameters()), loss_fn, loader, small=True)
    for epoch in run.epochs():
        for batch in epoch:
            trainer.step(batch)
    after = trainer.evaluate(mean_loss, everything)["loss"]
    trainer.set_metrics(samples=ROWS)
    run.world.print(f"loss {before:.4f} -> {after:.4f}")
    run.report()
