"""Two hosts of one worker, made of network namespaces with a shaped link. Needs root.

python -m benchmarks.links mnist --data DIR     accuracy against time at 100 Mbit/s
python -m benchmarks.links large                a ResNet-18's step at 1 Gbit/s
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision.models import resnet18

import instep
from benchmarks.contenders import INSTEP
from instep.jobs import mnist
from instep.jobs.images.datasets import read_mnist
from instep.jobs.images.training import loss_and_accuracy, loss_fn
from tests.cluster.hosts import two_hosts

BATCH, EPOCHS, STEPS_BETWEEN_POINTS = 16, 2, 200
SYNCS = {
    "all-reduce (DDP)": None,
    "local SGD": instep.LocalSGD(100),
    "DiLoCo": instep.DiLoCo(100),
}


def steps_of(model: nn.Module, data: TensorDataset, epochs: int, sync, lr: float) -> Iterator[None]:
    """DDP's where `sync` is None, and else instep's."""
    world, optimizer = instep.init(device="cpu"), torch.optim.SGD(model.parameters(), lr, 0.9)
    if sync is None:
        wrapped, sampler = DistributedDataParallel(model), DistributedSampler(data)
        for number in range(epochs):
            sampler.set_epoch(number)
            for batch in DataLoader(data, BATCH, sampler=sampler):
                optimizer.zero_grad()
                loss_fn(wrapped, batch).backward()
                optimizer.step()
                yield
        return
    loader = instep.Loader(data, BATCH * world.size, micro_batch=BATCH, shuffle=True)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, sync=sync, progress=False)
    for epoch in trainer.epochs(epochs):
        for batch in epoch:
            trainer.step(batch)
            yield


def train_mnist(args: argparse.Namespace) -> None:
    world = instep.init(device="cpu")
    train, test = (
        TensorDataset(mnist.CLASSIFIER.normalise(x), y) for x, y in read_mnist(world, args.data)
    )
    test_loader, curves = instep.Loader(test, 500), {}
    for name, sync in SYNCS.items():
        torch.manual_seed(0)
        model, seconds, curves[name] = mnist.make_model(), 0.0, []
        steps, done = steps_of(model, train, EPOCHS, sync, args.lr), STEPS_BETWEEN_POINTS
        # Each point falls on a round's end, and the last one after the final averaging.
        while done == STEPS_BETWEEN_POINTS:
            began = time.perf_counter()
            done = sum(1 for _ in islice(steps, STEPS_BETWEEN_POINTS))
            seconds += time.perf_counter() - began
            accuracy = instep.evaluate(world, model, loss_and_accuracy, test_loader)["accuracy"]
            curves[name].append((seconds, 100 * accuracy))
        world.print(
            f"{name}: {EPOCHS * len(train) / seconds:.0f} samples/s, "
            f"{next(iter(curves.values()))[-1][0] / seconds:.1f} times DDP's, {accuracy:.2%}"
        )
    if world.is_main:
        plot(curves, args.out / "links.png")


def plot(curves: dict[str, list[tuple[float, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*points, strict=True), marker=".", label=name)
    axes.set(xlabel="seconds of training", ylabel="test accuracy, %", ylim=(85, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def race_large(_: argparse.Namespace) -> None:
    world = instep.init(device="cpu")
    data = TensorDataset(torch.randn(256, 3, 64, 64), torch.randint(10, (256,)))
    syncs = {"DDP": None, "instep": instep.AllReduce(), "instep, int8": instep.AllReduce("int8")}
    running = {name: steps_of(resnet18(), data, 10**6, sync, 1e-3) for name, sync in syncs.items()}
    times: dict[str, list[float]] = {name: [] for name in running}
    for _ in range(6):
        for name, steps in running.items():
            world.barrier()
            began = time.perf_counter()
            list(islice(steps, 3))
            times[name].append((time.perf_counter() - began) / 3)
    for name, (_, *taken) in times.items():
        ratios = [theirs / ours for theirs, ours in zip(times["DDP"][1:], taken, strict=True)]
        world.print(
            f"{name}: {median(taken) * 1e3:.0f} ms a step, {median(ratios):.2f} times DDP's speed "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    measures = {"mnist": ("100mbit", train_mnist), "large": ("1gbit", race_large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--lr", type=float, default=0.001, help="for mnist; by default the job's")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    rate, measure = measures[args.what]
    if args.worker:
        measure(args)
        return
    script = ["-m", "benchmarks.links", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, two_hosts(folder) as hosts:
        jobs = []
        for index, host in enumerate(hosts):
            host.shape(rate)
            launch = ["-n", "2", "-nr", str(index), "--master", f"{hosts[0].address}:29500"]
            jobs.append(subprocess.Popen(host(*INSTEP, "run", *launch, *script, "--worker")))
        assert [job.wait() for job in jobs] == [0, 0]


if __name__ == "__main__":
    main()
