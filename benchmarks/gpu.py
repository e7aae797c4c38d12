"""One GPU: the jobs' set-up beside a plain loop, and one tuned by hand.

    python -m benchmarks.gpu [--jobs mnist] [--rounds 5]

The contenders take turns, a block of steps each. `--device cpu` only tries the script out.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from statistics import median

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import instep
from benchmarks.contenders import Training
from benchmarks.peers import loss_of, ratio
from benchmarks.workloads import LR, WORKLOADS, PerSample, Workload

#: The jobs' own global batches.
JOBS = {
    "cifar10": replace(WORKLOADS["cifar10"], batch=8, steps=256),
    "mnist": replace(WORKLOADS["mnist"], batch=32, steps=256),
    "inception": replace(WORKLOADS["inception"], batch=128, rows=1024, steps=8),
}


def plain(work: Workload, world: instep.World) -> Training:
    model = work.model().to(world.device)
    optimizer = torch.optim.SGD(model.parameters(), LR, work.momentum)
    loader = DataLoader(PerSample(*work.tensors()), work.batch, shuffle=True)

    def steps() -> Iterator[None]:
        while True:
            for batch in loader:
                optimizer.zero_grad()
                work.loss_fn(model, [tensor.to(world.device) for tensor in batch]).backward()
                optimizer.step()
                yield

    return model, steps()


def _tuned_parts(work: Workload, world: instep.World) -> tuple[nn.Module, torch.optim.SGD]:
    model = work.model().to(world.device, memory_format=torch.channels_last)
    return model, torch.optim.SGD(model.parameters(), LR, work.momentum, fused=True)


def tuned(work: Workload, world: instep.World) -> Training:
    """Resident tensors, a fused optimizer, channels-last, and for inception bf16."""
    model, optimizer = _tuned_parts(work, world)
    tensors = [tensor.to(world.device) for tensor in work.tensors()]

    def steps() -> Iterator[None]:
        while True:
            for rows in torch.randperm(work.rows, device=world.device).split(work.batch):
                optimizer.zero_grad()
                with torch.autocast(world.device.type, torch.bfloat16, work.name == "inception"):
                    loss = work.loss_fn(model, [tensor[rows] for tensor in tensors])
                loss.backward()
                optimizer.step()
                yield

    return model, steps()


def ours(work: Workload, world: instep.World, capture: bool) -> Training:
    model, optimizer = _tuned_parts(work, world)
    loader = instep.Loader(TensorDataset(*work.tensors()), work.batch, shuffle=True)
    options = {"precision": "bf16" if work.name == "inception" else "fp32", "capture": capture}
    trainer = instep.Trainer(
        world, model, optimizer, work.loss_fn, loader, progress=False, **options
    )
    return model, (trainer.step(batch) for epoch in trainer.epochs(10**6) for batch in epoch)


def race(work: Workload, world: instep.World, rounds: int) -> None:
    makers = {"plain": plain, "tuned": tuned, "instep": partial(ours, capture=False)}
    if work.name != "inception":
        makers["instep, captured"] = partial(ours, capture=True)
    running = {name: make(work, world) for name, make in makers.items()}
    times: dict[str, list[float]] = {name: [] for name in running}
    for turn in range(rounds + 1):
        for name, (_, steps) in running.items():
            torch.backends.cudnn.benchmark = name != "plain"
            began = time.perf_counter()
            list(islice(steps, work.steps))
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            if turn:  # The first round warms up.
                times[name].append((time.perf_counter() - began) / work.steps * 1e3)
    few = replace(work, batch=4, rows=min(work.rows, 8192))
    for name, (model, _) in running.items():
        assert loss_of(few, model.cpu()) < 0.95 * loss_of(few, work.model()), f"{name}: no learning"
        against = " | ".join(ratio(times, (slow,), name) for slow in ("plain", "tuned"))
        print(f"| {work.name} | {name} | {median(times[name]):.2f} | {against} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    world = instep.init(device=args.device)
    print(world.arithmetic())
    print("| Job | Loop | ms a step | Against plain | Against tuned |\n" + "| --- " * 5 + "|")
    for job in args.jobs:
        race(JOBS[job], world, args.rounds)


if __name__ == "__main__":
    main()
