"""What surviving costs: restarting, and the watchdog.

python -m benchmarks.recovery restart | watchdog
"""

import argparse
import contextlib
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
from benchmarks.workloads import WORKLOADS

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
    parser.add_argument("what", choices=["restart", "watchdog"])
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        {"restart": restart, "watchdog": watchdog}[args.what]()


if __name__ == "__main__":
    main()
