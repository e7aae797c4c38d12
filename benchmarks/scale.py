"""Many workers.

python -m benchmarks.scale real         start-up, memory and descriptors of 8 and 64 workers
python -m benchmarks.scale simulated    requests, messages and bytes of 64 and 1,024, on threads
python -m benchmarks.scale exact        exact mode's bytes against a ring's, from its plans
python -m benchmarks.scale slow         how soon a worker that is a fifth slower is named
"""

import argparse
import re
import subprocess
import tempfile
import time
from operator import add
from pathlib import Path
from statistics import median

import psutil
import torch

import instep
from benchmarks import contenders
from benchmarks.contenders import INSTEP
from benchmarks.workloads import WORKLOADS, PerSample
from instep.comm.collectives import brackets
from instep.parallel import tree
from tests import exact_model
from tests.simulation import PER_HOST, Job

MODULE = ["-m", "benchmarks.scale"]
GRADIENT = 1 << 14


def _report_start(folder: Path, began: str) -> None:
    world, me, seen = instep.init(exact=True), psutil.Process(), []

    def look(_: instep.Trainer) -> None:
        seen.append((time.time() - float(began), me.num_fds(), me.memory_full_info().uss))

    fingerprint = exact_model.train(world, folder, 1, after_step=look, checkpoint_every=2)
    started, descriptors, own = zip(*world.gather((seen[0][0], *seen[-1][1:])), strict=True)
    world.print(
        f"| {world.size} | {max(started):.1f} s | {median(own) / 1e6:.0f} MB | "
        f"{max(descriptors)} | {fingerprint[:8]} |"
    )


def real(folder: Path) -> None:
    print("| Workers | To the first step | A worker's own memory | Most descriptors | Bits |")
    for workers in (1, 8, 64):
        worker = ["real", "--worker", folder / str(workers), str(time.time())]
        subprocess.run([*INSTEP, "run", "-w", str(workers), *MODULE, *worker], check=True)


def simulated(_: Path) -> None:
    for size in (64, 1024):
        job = Job(size)
        job.run("a check", lambda worker: worker.group.require_same("check", {"seed": 0}))
        job.run("an evaluation", lambda worker: worker.group.combine("evaluate", 1.0, add))
        job.run("a sum", lambda w, n=size: w.add(range(n), [torch.ones(GRADIENT)]))
        assert job.exact_sum("an exact sum", size, 4 * size - 3, GRADIENT)

        def with_its_like(worker, size=size):
            ranks = range(worker.rank % PER_HOST, size, PER_HOST)
            worker.add(ranks, [torch.ones(GRADIENT // PER_HOST)])

        job.run("a sum between hosts", with_its_like)
        with job.watched(timeout=6):
            time.sleep(1)
            job.count_reports(seconds=10)
            job.stall(size - 3)
            assert all(worker.ended.wait(60) for worker in job.workers)
        print(f"\n{size} workers; a gradient has {4 * GRADIENT} bytes; the watchdog's are in 10 s")
        for stage in filter(None, job.workers[0].tallies):
            first, busiest = (dict(sorted((+each).items())) for each in job.counts(stage))
            print(f"  {stage}\n    worker 0: {first}\n    the busiest other: {busiest}")
        print(job.workers[0].verdict.text)


def exact(_: Path) -> None:
    print("| Members | Bytes of all, median (most) | Of the busiest | Most rounds |")
    for members in (2, 3, 4, 6, 12, 24, 96, 128, 512):
        ratios, busiest, most, length = [], [], 0, 1 << 20
        for leaves in range(members, 8 * members + 1, max(1, members // 4)):
            whole = tree.brackets(leaves, members)
            plans = [brackets.rounds_of_sum(whole, each, length) for each in range(members)]
            sent = [sum(m.stop - m.start for r in plan for m in r.sends) for plan in plans]
            ring = 2 * length * (members - 1) / members
            ratios.append(sum(sent) / members / ring)
            busiest.append(max(sent) / ring)
            most = max(most, *map(len, plans))
        cells = (f"{median(each):.2f} ({max(each):.2f})" for each in (ratios, busiest))
        print(f"| {members} | {' | '.join(cells)} | {most} |")


def _train_slowed(folder: Path, where: str) -> None:
    world, work = instep.init(device="cpu"), WORKLOADS["mnist"]
    model, data = work.model(), PerSample(*work.tensors())
    loader = instep.Loader(data, 128, shuffle=True, collate_fn=lambda rows: _collate(rows))
    # A fifth of the worker's last step, less the part that it spent waiting or sleeping.
    extra, calls = [0.0], world.group.calls

    def lose_time(place: str) -> None:
        until = time.perf_counter() + extra[0] * (world.rank == 1 and place == where)
        while time.perf_counter() < until:
            pass

    def _collate(rows: list) -> list:
        lose_time("loading")
        return torch.utils.data.default_collate(rows)

    def loss_fn(model: torch.nn.Module, batch: list) -> torch.Tensor:
        lose_time("computing")
        return work.loss_fn(model, batch)

    optimizer = torch.optim.SGD(model.parameters(), contenders.LR)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False)
    began, before = time.monotonic(), time.perf_counter() - calls.seconds
    for batch in trainer.batches(10**9):
        trainer.step(batch)
        now = time.perf_counter() - calls.seconds
        extra[0], before = min(0.05, max(0.0, now - before - extra[0]) / 5), now
        if trainer.steps % 20 == 0 and world.broadcast(time.monotonic() - began > 60):
            break


def slow(folder: Path) -> None:
    for where in ("computing", "loading", "nowhere"):
        command = [*INSTEP, "run", "-w", "2", *MODULE, "slow", "--worker", folder, where]
        began, note = time.monotonic(), "no note"
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
            for line in job.stderr:
                if re.search("steadily", line):
                    note = line.strip()
                    job.terminate()
                    break
        print(f"slowed {where}: after {time.monotonic() - began:.0f} s, {note}")


def main() -> None:
    measures = {measure.__name__: measure for measure in (real, simulated, exact, slow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        {"real": _report_start, "slow": _train_slowed}[args.what](
            Path(args.worker[0]), args.worker[1]
        )
        return
    with tempfile.TemporaryDirectory() as folder:
        measures[args.what](Path(folder))


if __name__ == "__main__":
    main()
