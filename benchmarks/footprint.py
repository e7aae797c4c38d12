"""What a job takes besides its steps, and how that grows.

python -m benchmarks.footprint start | memory | growth
"""

import argparse
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
from torch import nn

import instep
from benchmarks.contenders import CONTENDERS, INSTEP, TORCHRUN
from benchmarks.workloads import WORKLOADS, PerSample
from instep.topology.hardware import peak_memory

FIRST_STEP = """
import sys, torch
model = torch.nn.Linear(10, 5)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
if sys.argv[1] == "DDP":
    torch.distributed.init_process_group("gloo")
    torch.nn.parallel.DistributedDataParallel(model)(torch.ones(4, 10)).sum().backward()
    optimizer.step()
else:
    import instep
    loader = instep.Loader(torch.utils.data.TensorDataset(torch.ones(8, 10)), 8)
    trainer = instep.Trainer(instep.init(), model, optimizer, lambda m, b: m(b[0]).sum(), loader)
    for epoch in trainer.epochs(1):
        for batch in epoch:
            trainer.step(batch)
print("stepped", flush=True)
"""


def start(folder: Path) -> None:
    """From the command to the end of the first step, on two workers."""
    script = folder / "first_step.py"
    script.write_text(FIRST_STEP)
    launchers = {"DDP": TORCHRUN, "instep": [*INSTEP, "run", "-w", "2"]}
    times: dict[str, list[float]] = {name: [] for name in launchers}
    for _ in range(3):
        for name, launcher in launchers.items():
            began = time.perf_counter()
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            with subprocess.Popen([*launcher, script, name], **streams) as job:
                assert b"stepped" in job.stdout.readline()
                times[name].append(time.perf_counter() - began)
                job.communicate()
    ratios = [ours / theirs for theirs, ours in zip(*times.values(), strict=True)]
    print(", ".join(f"{name} {median(taken):.1f} s" for name, taken in times.items()))
    print(f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def memory(folder: Path) -> None:
    """Both under torchrun: a forked worker would not count the pages that it never touches."""
    for job, name in product(("inception", "gpt"), ("DDP", "instep script", "instep job")):
        arguments = ["-m", "benchmarks.footprint", "memory", "--worker", job, name, folder / job]
        subprocess.run([*TORCHRUN, *arguments], check=True, stderr=subprocess.DEVNULL)


def _peaks(job: str, name: str, folder: str) -> None:
    if name == "DDP":
        dist.init_process_group("gloo")
    _, steps = CONTENDERS[name](WORKLOADS[job], Path(folder, name))
    for step, _ in enumerate(islice(steps, 30 if name == "instep job" else 3), 1):
        if step in (3, 30) and dist.get_rank() == 0:
            print(f"{job}, {name}: peak {peak_memory() / 1e6:.0f} MB after {step} steps")


def _epoch(folder: Path, rows: int, layers: int, width: int) -> tuple[float, list[int]]:
    """The seconds that one epoch takes, and the resident bytes after each of its steps."""
    world = instep.init()
    model = nn.ModuleList(nn.Linear(10, width) for _ in range(layers))
    data = PerSample(torch.randn(rows, 10), torch.randn(rows, 1))

    def loss_fn(model: nn.ModuleList, batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return (sum(layer(batch[0]) for layer in model) / layers - batch[1]).square().mean()

    optimizer, loader = torch.optim.SGD(model.parameters(), 0.01), instep.Loader(data, 16)
    trainer = instep.Trainer(
        world, model, optimizer, loss_fn, loader, run_dir=folder, progress=False
    )
    resident, me, began = [], psutil.Process(), time.perf_counter()
    for epoch in trainer.epochs(1):
        for batch in epoch:
            trainer.step(batch)
            taken = time.perf_counter() - began
            if trainer.steps % (len(loader) // 10) == 0:
                resident.append(me.memory_info().rss)
    return taken, resident


def growth(folder: Path) -> None:
    cases = {
        "16,000 -> 160,000 samples": [(16_000, 2, 10), (160_000, 2, 10)],
        "100 -> 1,000 small tensors": [(800, 50, 10), (800, 500, 10)],
        "1.1 M -> 11 M parameters": [(3200, 2, 50_000), (3200, 2, 500_000)],
    }
    for name, sizes in cases.items():
        (small, _), (large, resident) = (
            instep.launch(_epoch, folder / str(size), *size) for size in sizes
        )
        print(
            f"{name}: {small:.2f} -> {large:.2f} s, {large / small:.1f} times. The larger's MB "
            f"after each tenth: {' '.join(f'{size / 1e6:.0f}' for size in resident)}"
        )


def main() -> None:
    measures = {measure.__name__: measure for measure in (start, memory, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        _peaks(*args.worker)
        sys.exit()
    with tempfile.TemporaryDirectory() as folder:
        measures[args.what](Path(folder))


if __name__ == "__main__":
    main()
