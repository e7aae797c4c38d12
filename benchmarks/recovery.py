"""What surviving costs: checkpoints, resuming, restarting, and the watchdog.

python -m benchmarks.recovery checkpoints --data DIR | resume | restart | watchdog
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import TensorDataset

import instep
from benchmarks.contenders import INSTEP, TORCHRUN
from benchmarks.workloads import WORKLOADS, PerSample

TICKING = """
import os, torch, instep
from benchmarks.workloads import WORKLOADS, PerSample
world, work = instep.init(), WORKLOADS["toy"]
model, loader = work.model(), instep.Loader(PerSample(*work.tensors()), 128)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
saving = {"run_dir": "run", "checkpoint_every": 50}
trainer = instep.Trainer(world, model, optimizer, work.loss_fn, loader, **saving)
for epoch in trainer.epochs(10**6):
    for batch in epoch:
        trainer.step(batch)
        if world.rank == 1:
            print(f"stepped {os.getpid()}", flush=True)
"""


def checkpoints(data: Path) -> None:
    """The share of a run that its default checkpoints take, each timed where it happens."""
    jobs = {
        "cifar10": ["--data", data, "--epochs", 5],
        "inception": ["--batch_size", 128, "--samples", 512],
    }
    for job, flags in jobs.items():
        subprocess.run(
            list(map(str, [*INSTEP, "train", job, "-w", 2, "--out", job, *flags])), check=True
        )
        seconds = json.loads(Path(job, "summary.json").read_text())["by_worker"][0]["seconds"]
        saves = Path(job, "timeline.jsonl").read_text().count('"checkpoint"')
        whole = sum(seconds.values())
        print(
            f"{job}: {saves} checkpoints took {seconds['saving']:.2f} s of {whole:.0f} s, "
            f"{seconds['saving'] / whole:.2%}"
        )


def _first_step_after(stop: int, samples: int) -> float:
    """The seconds from making a trainer to step `stop`, in a folder named after the size."""
    world, work = instep.init(), WORKLOADS["toy"]
    data = PerSample(torch.zeros(1, 10).expand(samples, 10), torch.zeros(1, 5).expand(samples, 5))
    model, loader = work.model(), instep.Loader(data, 128, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    began = time.perf_counter()
    trainer = instep.Trainer(
        world, model, optimizer, work.loss_fn, loader, run_dir=str(samples), progress=False
    )
    for epoch in trainer.epochs(1, steps=stop):
        for batch in epoch:
            trainer.step(batch)
            taken = time.perf_counter() - began
    return taken


def resume() -> None:
    """From making the trainer to the end of the first step, nine tenths through an epoch."""
    times: dict[int, list[float]] = {50_000: [], 500_000: []}
    for extra in range(12):
        for samples, taken in times.items():
            taken.append(instep.launch(_first_step_after, samples * 9 // 1280 + extra, samples))
    for samples, (training, *resumes) in times.items():
        print(
            f"{samples:,} samples: {median(resumes) * 1e3:.0f} ms to resume "
            f"({min(resumes) * 1e3:.0f} to {max(resumes) * 1e3:.0f}), {training:.1f} s to get there"
        )


def restart() -> None:
    """From kill -9 of a worker to the next step."""
    Path("ticking.py").write_text(TICKING)
    commands = {
        "instep run": [*INSTEP, "run", "-w", "2", "--max-restarts", "1", "ticking.py"],
        "torchrun": [*TORCHRUN, "--max-restarts=1", "ticking.py"],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            with subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            ) as job:
                pids = (
                    int(found[1])
                    for line in job.stdout
                    if (found := re.match(r"stepped (\d+)", line))
                )
                victim = [next(pids) for _ in range(100)][-1]
                began = time.perf_counter()
                os.kill(victim, signal.SIGKILL)
                next(pid for pid in pids if pid != victim)
                times[name].append(time.perf_counter() - began)
                job.terminate()
                job.communicate()
    for name, taken in times.items():
        print(f"{name}: {median(taken):.2f} s ({min(taken):.2f} to {max(taken):.2f})")


def _watchdog_share() -> float:
    """Its threads' processor time, and the marking of each call, over a run's time."""
    world, work = instep.init(), WORKLOADS["toy"]
    model, loader = work.model(), instep.Loader(TensorDataset(*work.tensors()), 128)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, fused=True)
    trainer = instep.Trainer(world, model, optimizer, work.loss_fn, loader, progress=False)
    began, other_threads = time.perf_counter(), time.process_time() - time.thread_time()
    for epoch in trainer.epochs(200):
        for batch in epoch:
            trainer.step(batch)
    whole = time.perf_counter() - began
    other_threads = time.process_time() - time.thread_time() - other_threads
    began = time.perf_counter()
    for _ in range(trainer.steps):
        with world.group.calls("step"):
            pass
    return (other_threads + time.perf_counter() - began) / whole


def watchdog() -> None:
    print(f"The watchdog takes {instep.launch(_watchdog_share):.2%} of a toy step on worker 0.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["checkpoints", "resume", "restart", "watchdog"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    args = parser.parse_args()
    data = args.data.absolute()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        {
            "checkpoints": lambda: checkpoints(data),
            "resume": resume,
            "restart": restart,
            "watchdog": watchdog,
        }[args.what]()


if __name__ == "__main__":
    main()
