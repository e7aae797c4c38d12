"""Ways to train one workload. Each returns its model, and an iterator that steps once per item."""

import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import instep
from benchmarks.workloads import LR, PerSample, Workload
from instep.jobs.common.options import Options
from instep.jobs.common.run import Run

# No peer saves, and the default minute would pass while the others have their turns.
NO_SAVES = timedelta(days=1)
INSTEP = [sys.executable, "-m", "instep"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
Training = tuple[nn.Module, Iterator[None]]


def _loop(work, model, optimizer, epoch_batches, backward=torch.Tensor.backward) -> Iterator[None]:
    for epoch in count():
        for batch in epoch_batches(epoch):
            optimizer.zero_grad()
            backward(work.loss_fn(model, batch))
            optimizer.step()
            yield


def ddp(work: Workload, _: Path) -> Training:
    """As PyTorch's tutorial has it."""
    model, data = work.model(), PerSample(*work.tensors())
    loader = DataLoader(data, work.batch, sampler=DistributedSampler(data))

    def batches(epoch: int) -> DataLoader:
        loader.sampler.set_epoch(epoch)
        return loader

    return model, _loop(work, DistributedDataParallel(model), work.optimizer(model), batches)


def accelerate(work: Workload, _: Path) -> Training:
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), work.model()
    loader = DataLoader(PerSample(*work.tensors()), work.batch, shuffle=True)
    wrapped, optimizer, loader = accelerator.prepare(model, work.optimizer(model), loader)
    return model, _loop(work, wrapped, optimizer, lambda _: loader, accelerator.backward)


def fabric(work: Workload, _: Path) -> Training:
    from lightning.fabric import Fabric

    runner, model = (
        Fabric(accelerator="cpu", strategy="ddp", devices=dist.get_world_size()),
        work.model(),
    )
    runner.launch()
    wrapped, optimizer = runner.setup(model, work.optimizer(model))
    loader = DataLoader(PerSample(*work.tensors()), work.batch, shuffle=True)
    loader = runner.setup_dataloaders(loader)
    return model, _loop(work, wrapped, optimizer, lambda _: loader, runner.backward)


def tuned(work: Workload, _: Path, exchanges: bool = True) -> Training:
    """Resident tensors, a fused optimizer, channels-last, bucket views and a static graph."""
    model = wrapped = work.model().to(memory_format=torch.channels_last)
    if exchanges:
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    inputs, targets = work.tensors()

    def batches(epoch: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(epoch))
        for rows in order[dist.get_rank() :: dist.get_world_size()].split(work.batch):
            yield inputs.index_select(0, rows), targets.index_select(0, rows)

    return model, _loop(work, wrapped, work.optimizer(model, fused=True), batches)


def _steps(trainer: instep.Trainer) -> Iterator[None]:
    for epoch in trainer.epochs(10**6):
        for batch in epoch:
            trainer.step(batch)
            yield


def job(work: Workload, folder: Path, parts: int | None = None, **flags: bool) -> Training:
    """Set up by the code that `instep train` uses, its log included. No job trains a GPT."""
    if work.name == "gpt":
        return script(work, folder, parts, **flags, tune=parts is None)
    options = Options(
        work.name,
        out=folder,
        lr=LR,
        momentum=work.momentum,
        batch_size=work.batch,
        micro_batch=work.batch // (parts or 1),
        checkpoint_every=NO_SAVES,
        progress=False,
        **flags,
    )
    run = Run(options, global_batch=0)
    model = run.place(work.model())
    loader, optimizer = run.loader(TensorDataset(*work.tensors())), run.sgd(model.parameters())
    small = work.name != "inception"
    return model, _steps(run.trainer(model, optimizer, work.loss_fn, loader, small=small))


def script(
    work: Workload, folder: Path, parts: int | None = None, exact: bool = False, **options: bool
) -> Training:
    """A user's script, with the peers' own model and optimizer."""
    world, model = instep.init(device="cpu", exact=exact), work.model()
    cut = {"global_batch": work.batch * world.size, "micro_batch": work.batch // (parts or 1)}
    loader = instep.Loader(PerSample(*work.tensors()), shuffle=True, **cut)
    quiet = {"run_dir": folder, "checkpoint_every": NO_SAVES, "progress": False}
    trainer = instep.Trainer(
        world, model, work.optimizer(model), work.loss_fn, loader, **quiet, **options
    )
    return model, _steps(trainer)


CONTENDERS: dict[str, Callable[[Workload, Path], Training]] = {
    "DDP": ddp,
    "Accelerate": accelerate,
    "Fabric": fabric,
    "tuned DDP": tuned,
    "instep script": script,
    "instep script, tune": partial(script, tune=True),
    "instep script, capture": partial(script, tune="capture"),
    "instep job": job,
    "no communication": partial(tuned, exchanges=False),
    "2 micro-batches": partial(job, parts=2),
    "2 micro-batches, exact": partial(job, parts=2, exact=True),
}
