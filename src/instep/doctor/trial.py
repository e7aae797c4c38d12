"""A few steps on the workers' own devices, beside the CPU's result and plain DDP's speed."""

import copy
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep import device
from instep.errors import MismatchError
from instep.world import World

_WIDTH, _BATCH, _STEPS, _ROUNDS = 256, 32, 10, 3
# As a share of how far the weights have moved. TensorFloat-32 rounds to about a thousandth.
_MOST_DIFFERENCE = 0.02


def _loss(model: nn.Module, batch: Any) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def _plain_steps(model: nn.Module, batch: Any) -> Iterator[int]:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in count():
        optimizer.zero_grad()
        _loss(model, batch).backward()
        optimizer.step()
        yield step


def _weights(model: nn.Module) -> torch.Tensor:
    return torch.cat([each.detach().cpu().flatten() for each in model.parameters()])


def try_training(world: World) -> None:
    layers = [each for _ in range(3) for each in (nn.Linear(_WIDTH, _WIDTH), nn.Tanh())]
    on_cpu, rows = nn.Sequential(*layers), _BATCH * world.size
    data = TensorDataset(torch.randn(rows, _WIDTH), torch.randint(_WIDTH, (rows,)))
    ours, theirs = (copy.deepcopy(on_cpu).to(world.device) for _ in range(2))
    # Every step has the same batch, so that an epoch never ends.
    order = [*range(rows)] * _STEPS * (_ROUNDS + 2)
    optimizer, loader = (
        torch.optim.SGD(ours.parameters(), 0.1),
        instep.Loader(data, rows, sampler=order),
    )
    trainer = instep.Trainer(world, ours, optimizer, _loss, loader, progress=False)
    steps = map(trainer.step, trainer.batches(len(loader)))

    list(islice(steps, _STEPS))
    difference = 0.0
    with world.main_first():
        if world.is_main:
            first = _weights(on_cpu)
            list(islice(_plain_steps(on_cpu, data.tensors), _STEPS))
            moved = _weights(on_cpu) - first
            difference = float((_weights(ours) - first - moved).norm() / moved.norm())
    if not (difference := world.broadcast(difference)) <= _MOST_DIFFERENCE:
        raise MismatchError(
            f"{_STEPS} steps on {world.device.type} are {difference:.1%} off one CPU process's. "
            "Suspect that hardware or its driver, and report this output."
        )

    peer = "DDP" if world.size > 1 else "a plain loop"
    wrapped = nn.parallel.DistributedDataParallel(theirs) if world.size > 1 else theirs
    own = [each[world.rank :: world.size].to(world.device) for each in data.tensors]
    plain = _plain_steps(wrapped, own)
    _, *rounds = ([_seconds(world, each) for each in (steps, plain)] for _ in range(_ROUNDS + 1))
    list(steps)
    world.print(
        f"Training on {world.device.type}: {difference:.1e} off one CPU process after {_STEPS} "
        f"steps. A small model's step takes {median(a for a, _ in rounds) / _STEPS * 1e3:.2f} ms, "
        f"{median(b / a for a, b in rounds):.2f} times as fast as with {peer}."
    )


def _seconds(world: World, steps: Iterator[Any]) -> float:
    world.barrier()
    began = time.perf_counter()
    list(islice(steps, _STEPS))
    device.synchronize(world.device)
    return time.perf_counter() - began
