"""On GPUs: instep beside a plain loop and one tuned by hand, which on several GPUs use DDP.

    instep run -m benchmarks.gpu [--jobs mnist] [--rounds 5]

The contenders take turns, a block of steps each. `make gpu` runs it. With `--stand-in` it runs tiny
forms on the tests' stand-in device, whose times mean nothing.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import instep
from benchmarks.contenders import Training
from benchmarks.peers import loss_of, ratio
from benchmarks.workloads import WORKLOADS, PerSample, Workload
from instep.device import synchronize
from tests import stand_in

#: The jobs' own batches, and GPT-2's smallest shape.
JOBS = {
    "cifar10": replace(WORKLOADS["cifar10"], batch=8, steps=128),
    "mnist": replace(WORKLOADS["mnist"], batch=32, steps=128),
    "inception": replace(WORKLOADS["inception"], batch=128, rows=512, steps=4),
    "gpt": replace(WORKLOADS["gpt"], shape=(1024,), batch=8, steps=6, gpt=(12, 768, 12, 25_000)),
}
TINY = {
    "cifar10": replace(JOBS["cifar10"], steps=2, rows=64),
    "gpt": replace(JOBS["gpt"], shape=(8,), rows=16, steps=2, gpt=(1, 32, 2, 80)),
}
IN_BF16 = ("inception", "gpt")
Maker = Callable[[Workload, instep.World], Training]


def _loop(work: Workload, world: instep.World, model, optimizer, batches, bf16) -> Iterator[None]:
    wrapped = DistributedDataParallel(model) if world.size > 1 else model
    while True:
        for batch in batches():
            optimizer.zero_grad()
            with torch.autocast(world.device.type, torch.bfloat16, bf16):
                loss = work.loss_fn(wrapped, [tensor.to(world.device) for tensor in batch])
            loss.backward()
            optimizer.step()
            yield


def plain(work: Workload, world: instep.World) -> Training:
    """With a DataLoader, and in fp32 but for the GPT."""
    model = work.model().to(world.device)
    batches = partial(DataLoader, PerSample(*work.tensors()), work.batch, shuffle=True)
    return model, _loop(work, world, model, work.optimizer(model), batches, work.name == "gpt")


def tuned(work: Workload, world: instep.World) -> Training:
    """Resident tensors, a fused optimizer, channels-last, and for the large models bf16."""
    model = work.model().to(world.device, memory_format=torch.channels_last)
    tensors = [tensor.to(world.device) for tensor in work.tensors()]

    def batches() -> Iterator[list[torch.Tensor]]:
        for rows in torch.randperm(work.rows, device=world.device).split(work.batch):
            yield [tensor[rows] for tensor in tensors]

    optimizer = work.optimizer(model, fused=True)
    return model, _loop(work, world, model, optimizer, batches, work.name in IN_BF16)


def ours(work: Workload, world: instep.World, resident: bool = False, **options: bool) -> Training:
    model: nn.Module = work.model().to(world.device)
    data = (torch.utils.data.TensorDataset if resident else PerSample)(*work.tensors())
    loader = instep.Loader(data, work.batch * world.size, micro_batch=work.batch, shuffle=True)
    precision = "bf16" if work.name in IN_BF16 else "fp32"
    trainer = instep.Trainer(
        world,
        model,
        work.optimizer(model),
        work.loss_fn,
        loader,
        precision=precision,
        progress=False,
        **options,
    )
    return model, map(trainer.step, trainer.batches(10**9))


def contenders(work: Workload) -> dict[str, Maker]:
    makers: dict[str, Maker] = {"plain": plain, "tuned": tuned, "script": ours}
    makers["tensors and tune"] = partial(ours, resident=True, tune=True)
    if work.name == "gpt":
        makers["script, exact"] = ours
    elif work.name not in IN_BF16:
        makers["tensors, tune and capture"] = partial(ours, resident=True, tune="capture")
    return makers


def race(work: Workload, rounds: int) -> None:
    def set_up(name: str) -> instep.World:
        world = instep.init(exact="exact" in name)
        # For the plain loop too, since all share the plans that cuDNN first chose.
        torch.backends.cudnn.benchmark = not world.exact
        return world

    running = {name: make(work, set_up(name)) for name, make in contenders(work).items()}
    times: dict[str, list[float]] = {name: [] for name in running}
    for turn in range(-2, rounds):  # Two rounds warm up, and have instep's first checks.
        for name, (_, steps) in running.items():
            world, began = set_up(name), time.perf_counter()
            for _ in islice(steps, work.steps):
                pass
            synchronize(world.device)
            times[name] += [(time.perf_counter() - began) / work.steps * 1e3] * (turn >= 0)
    few, label = (
        replace(work, batch=4 if work.name in IN_BF16 else 64),
        f"{work.name} on {world.size}",
    )
    before = loss_of(few, work.model().to(world.device))
    for name, (model, _) in running.items():
        learned = "yes" if loss_of(few, model) < before else "**no**"
        against = " | ".join(ratio(times, (slow,), name) for slow in ("plain", "tuned"))
        world.print(f"| {label}: {name} | {median(times[name]):.2f} ms | {against} | {learned} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stand-in", action="store_true")
    args = parser.parse_args()
    if args.stand_in:
        stand_in.install()
    for work in TINY.values() if args.stand_in else map(JOBS.get, args.jobs):
        race(work, 1 if args.stand_in else args.rounds)


if __name__ == "__main__":
    main()
