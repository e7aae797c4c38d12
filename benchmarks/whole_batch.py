"""What a whole-batch loss costs.

python -m benchmarks.whole_batch time | memory [--model mnist]
"""

import argparse
import time
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

import instep
from instep.jobs import mnist
from instep.topology.hardware import peak_memory

BATCH, MICRO_BATCH = 2048, 64
ENCODERS = {
    "resnet18": (lambda: resnet18(num_classes=64), (3, 32, 32)),
    "mnist": (lambda: mnist.make_model(64), (1, 28, 28)),
}


def _embed(model: nn.Module, batch: tuple[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    return F.normalize(model(batch[0])), F.normalize(model(batch[0].flip(3)))


def _info_nce(_: nn.Module, rows: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(rows[0] @ rows[1].T * 10, torch.arange(len(rows[0])))


CONTRASTIVE = instep.GlobalLoss(_embed, _info_nce)


def _steps(trainer: instep.Trainer) -> Iterator[None]:
    for epoch in trainer.epochs(10**6):
        for batch in epoch:
            trainer.step(batch)
            yield


def _encoder(name: str, samples: int) -> tuple[nn.Module, torch.Tensor]:
    make, shape = ENCODERS[name]
    return make().to(memory_format=torch.channels_last), torch.randn(samples, *shape)


def _contrastive(
    world: instep.World, name: str, loss_fn: Callable, samples: int = BATCH
) -> Iterator[None]:
    model, images = _encoder(name, samples)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = instep.Loader(TensorDataset(images), samples, micro_batch=MICRO_BATCH)
    return _steps(instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False))


def _ratio(slow: Iterator[None], fast: Iterator[None], steps: int, rounds: int) -> str:
    ratios = []
    for turn in range(-1, rounds):
        taken = {}
        for contender in (slow, fast) if turn % 2 else (fast, slow):
            began = time.perf_counter()
            sum(1 for _ in islice(contender, steps))
            taken[contender] = time.perf_counter() - began
        ratios += [taken[slow] / taken[fast]] * (turn >= 0)
    return f"{median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _time(name: str) -> str:
    """Against the same two views under a loss that sees one micro-batch."""
    world = instep.init(device="cpu")
    ordinary = _contrastive(world, name, lambda model, batch: CONTRASTIVE(model, batch))
    return _ratio(_contrastive(world, name, CONTRASTIVE), ordinary, steps=1, rounds=5)


def _memory(name: str, plain: bool) -> float:
    """How far a step raises resident memory, in MB. A smaller step has loaded the kernels."""
    world = instep.init(device="cpu", threads=1)
    next(_contrastive(world, name, CONTRASTIVE, 2 * MICRO_BATCH))
    model, images = _encoder(name, BATCH)
    steps, before = _contrastive(world, name, CONTRASTIVE), psutil.Process().memory_info().rss
    if plain:
        CONTRASTIVE(model, (images,)).backward()
    else:
        next(steps)
    return (peak_memory() - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["time", "memory"])
    parser.add_argument("--model", choices=ENCODERS, default="resnet18")
    args = parser.parse_args()
    if args.what == "time":
        ratio = instep.launch(_time, args.model)
        print(f"A step with GlobalLoss takes {ratio} of an ordinary one's time.")
    else:
        ours, plain = (
            instep.launch(_memory, args.model, each, workers=1) for each in (False, True)
        )
        print(f"A step takes {ours:.0f} MB, and the plain loop {plain:.0f} MB: {ours / plain:.3f}.")


if __name__ == "__main__":
    main()
