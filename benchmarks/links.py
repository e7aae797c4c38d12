"""Two hosts, made of network namespaces with a shaped link. Needs root.

python -m benchmarks.links mnist --data DIR     accuracy against time at 100 Mbit/s
python -m benchmarks.links large                a ResNet-18's step at 1 Gbit/s
python -m benchmarks.links levels               two workers a host, and a step that 1 Gbit/s limits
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
from benchmarks.peers import ratio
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


def steps_of(
    model: nn.Module,
    data: TensorDataset,
    sync,
    epochs: int = 10**6,
    lr: float = 1e-3,
    micro_batch: int = BATCH,
    exact: bool = False,
) -> Iterator[None]:
    """DDP's where `sync` is None, and else instep's."""
    world = instep.init(device="cpu", exact=exact)
    optimizer = torch.optim.SGD(model.parameters(), lr, 0.9)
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
    loader = instep.Loader(data, BATCH * world.size, micro_batch=micro_batch, shuffle=True)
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
        steps, done = steps_of(model, train, sync, EPOCHS, args.lr), STEPS_BETWEEN_POINTS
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


def race(running: dict[str, Iterator[None]], rounds: int = 7) -> None:
    """Each against the first, and exact mode against the contender before it."""
    times: dict[str, list[float]] = {name: [] for name in running}
    for turn in range(rounds + 1):
        for name, steps in running.items():
            world = instep.init(device="cpu", exact="exact" in name, threads=1)
            began = time.perf_counter()
            list(islice(steps, 3))
            world.barrier()
            times[name] += [(time.perf_counter() - began) / 3 * 1e3] * bool(turn)
    for before, name in zip(["DDP", *times], times, strict=False):
        against = f"; its time against {before}: {ratio(times, (name,), before)}"
        world.print(
            f"{name}: {median(times[name]):.0f} ms a step, {ratio(times, ('DDP',), name)} times "
            f"DDP's speed{against * ('exact' in name)}"
        )


def race_large(_: argparse.Namespace) -> None:
    data = TensorDataset(torch.randn(256, 3, 64, 64), torch.randint(10, (256,)))
    syncs = {"DDP": None, "instep": instep.AllReduce(), "instep, exact": instep.AllReduce()}
    syncs["instep, int8"] = instep.AllReduce("int8")
    race(
        {
            name: steps_of(resnet18(), data, sync, exact="exact" in name)
            for name, sync in syncs.items()
        }
    )


def race_levels(_: argparse.Namespace) -> None:
    def model() -> nn.Module:
        return nn.Sequential(
            *(each for _ in range(10) for each in (nn.Linear(1024, 1024), nn.ReLU()))
        )

    data, sync = (
        TensorDataset(torch.randn(1024, 1024), torch.randint(10, (1024,))),
        instep.AllReduce(),
    )
    running = {"DDP": steps_of(model(), data, None), "instep": steps_of(model(), data, sync)}
    for name in ("8 micro-batches", "8 micro-batches, exact"):
        running[name] = steps_of(model(), data, sync, micro_batch=BATCH // 2, exact="exact" in name)
    race(running)


def main() -> None:
    measures = {"mnist": ("100mbit", 1, train_mnist), "large": ("1gbit", 1, race_large)}
    measures["levels"] = "1gbit", 2, race_levels
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--lr", type=float, default=0.001, help="for mnist; by default the job's")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    rate, workers, measure = measures[args.what]
    if args.worker:
        measure(args)
        return
    script = ["-m", "benchmarks.links", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder, two_hosts(folder) as hosts:
        jobs = []
        for index, host in enumerate(hosts):
            host.shape(rate)
            launch = ["-n", "2", "-nr", str(index), "--master", f"{hosts[0].address}:29500"]
            launch += ["-w", str(workers)]
            jobs.append(subprocess.Popen(host(*INSTEP, "run", *launch, *script, "--worker")))
        assert [job.wait() for job in jobs] == [0, 0]


if __name__ == "__main__":
    main()
