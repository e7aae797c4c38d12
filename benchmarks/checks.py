"""What the checks during training cost, on two CPU workers of one thread.

    python -m benchmarks.checks [--jobs cifar10 gpt] [--steps 1000]

Two whole runs differ by more than the checks cost. So the time of the checks on parts of a batch is
added up over one run, and the work in each step is a ratio of short blocks that take turns.
Memory is a first step's peak with a bare loss, against the same loss with its count stated.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import Any
from unittest import mock

import instep
from benchmarks.contenders import _steps
from benchmarks.workloads import WORKLOADS, PerSample
from instep.engine.drift_check import DriftCheck
from instep.topology.hardware import peak_memory
from instep.trainer.losses.bare import BareLosses


def _trainer(name: str, is_bare: bool) -> instep.Trainer:
    world, work = instep.init(device="cpu", threads=1), WORKLOADS[name]
    model, loader = work.model(), instep.Loader(PerSample(*work.tensors()), 2 * work.batch)

    def stated(model: Any, batch: Any) -> instep.Mean:
        return instep.Mean(work.loss_fn(model, batch), len(batch[0]))

    loss_fn = work.loss_fn if is_bare else stated
    return instep.Trainer(world, model, work.optimizer(model), loss_fn, loader, progress=False)


def _seconds(training: Iterator[None], steps: int) -> float:
    began = time.perf_counter()
    list(islice(training, steps))
    return time.perf_counter() - began


def _shares(name: str, steps: int) -> dict[str, float]:
    checked, plain, check, spent = (
        _trainer(name, True),
        _trainer(name, False),
        BareLosses._check,
        [],
    )

    def timed(*arguments: Any) -> None:
        began = time.perf_counter()
        check(*arguments)
        spent.append(time.perf_counter() - began)

    hooks = plain.engine.parts.hooks
    hooks[:] = [each for each in hooks if not isinstance(each, DriftCheck | BareLosses)]
    pair, block = (_steps(checked), _steps(plain)), max(1, WORKLOADS[name].steps // 32)
    with mock.patch.object(BareLosses, "_check", timed):
        rounds = [[_seconds(each, block) for each in pair] for _ in range(steps // block)]
    whole = sum(without for _, without in rounds)
    return {
        "parts of a batch": sum(spent) / whole,
        "the repeated first pass": 1 / steps,
        "each step's": median(a / b for a, b in rounds) - 1,
    }


def _peak(name: str, is_bare: bool) -> int:
    next(_steps(_trainer(name, is_bare)))
    return peak_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=WORKLOADS, default=["cifar10", "gpt"])
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    for name in args.jobs:
        shares = instep.launch(_shares, name, args.steps)
        parts = ", ".join(f"{what} {share:.2%}" for what, share in shares.items())
        bare, stated = (instep.launch(_peak, name, each) for each in (True, False))
        print(f"{name}: {sum(shares.values()):.2%} of {args.steps} steps ({parts})")
        print(f"{name}: the first step's peak is {bare / stated:.3f} of {stated / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
