"""instep beside its peers, on two CPU workers of one thread.

    python -m benchmarks.peers [--jobs toy mnist] [--rounds 9] [--only DDP "instep job"]

The contenders take turns, a block of steps each, so a busy spell of the machine hits all alike. A
ratio is the median over the rounds of that round's ratio. instep's contenders have two processes
of their own, because `init` sets up the whole process.
"""

import argparse
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from itertools import islice
from multiprocessing.connection import Client, Listener
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

import instep
from benchmarks.contenders import CONTENDERS, TORCHRUN
from benchmarks.workloads import WORKLOADS, Workload

OURS = [name for name in CONTENDERS if "instep" in name or "micro" in name]
PEERS = ("DDP", "Accelerate", "Fabric")
#: For each contender, the milliseconds a step in each round.
Times = dict[str, list[float]]


def loss_of(work: Workload, model: torch.nn.Module) -> float:
    rows = max(work.batch, work.rows // 32)
    device = next(model.parameters()).device
    with torch.no_grad():
        return work.loss_fn(model, [tensor[:rows].to(device) for tensor in work.tensors()]).item()


def contend(work: Workload, folder: Path) -> None:
    """A worker: it runs a block of steps of whichever contender the referee names."""
    referee, running, uses_onednn = Client(str(folder / "referee")), {}, {}
    while name := referee.recv():
        if name not in running:
            if name not in OURS and not dist.is_initialized():
                dist.init_process_group("gloo")
            torch.backends.mkldnn.enabled = True
            running[name] = CONTENDERS[name](work, folder / name)
            uses_onednn[name] = torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = uses_onednn[name]
        if name in OURS:
            instep.init(device="cpu", exact="exact" in name, threads=1)
        dist.barrier()
        began = time.perf_counter()
        steps = sum(1 for _ in islice(running[name][1], work.steps))
        referee.send((time.perf_counter() - began) / steps * 1e3)
    first_loss, sums = loss_of(work, work.model()), {}
    for name, (model, _) in running.items():
        assert loss_of(work, model) < 0.95 * first_loss, f"{name} did not learn {work.name}"
        sums[name] = sum(parameter.double().sum().item() for parameter in model.parameters())
    referee.send(sums)


def race(job: str, names: list[str], rounds: int) -> Times:
    times: Times = {name: [] for name in names}
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener, pairs = stack.enter_context(Listener(f"{folder}/referee")), {}
        for ours in {name in OURS for name in names}:
            command = [*TORCHRUN, "-m", "benchmarks.peers", "--jobs", job, "--worker", folder]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            stack.enter_context(
                subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
            )
            pairs[ours] = [stack.enter_context(listener.accept()) for _ in range(2)]

        def ask(ours: bool, name: str | None) -> list:
            for worker in pairs[ours]:
                worker.send(name)
            return [worker.recv() for worker in pairs[ours]]

        for turn in range(-2, rounds):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                taken = max(ask(name in OURS, name))
                if turn >= 0:  # Two rounds warm up: DDP arranges its buckets in its second step.
                    times[name].append(taken)
        for ours in pairs:
            first, second = ask(ours, None)
            for name in first:
                agree = first[name] == second[name]
                assert agree == (name != "no communication"), f"{name}: the workers' weights"
    return times


def ratio(times: Times, slow: tuple[str, ...], fast: str) -> str:
    """The fastest of `slow` over `fast`: the median and the range over the rounds."""
    present = [name for name in slow if name in times]
    if not present or fast not in times:
        return "-"
    best = min(present, key=lambda name: median(times[name]))
    ratios = [a / b for a, b in zip(times[best], times[fast], strict=True)]
    return f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def tables(results: dict[str, Times]) -> str:
    def table(title: str, rows: dict[str, list[str]]) -> str:
        lines = [[title, *results], ["---"] * (1 + len(results))]
        lines += [[name, *cells] for name, cells in rows.items()]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def cell(values: list[float]) -> str:
        return f"{median(values):.4g}" if median(values) > 100 else f"{median(values):.2f}"

    names = next(iter(results.values()))
    steps = {name: [cell(times[name]) for times in results.values()] for name in names}
    pairs = {
        "A script against the fastest peer": (PEERS, "instep script"),
        "With `tune=True`": (PEERS, "instep script, tune"),
        'With `tune="capture"`': (PEERS, "instep script, capture"),
        "The job against the fastest peer": (PEERS, "instep job"),
        "`tune=True` against tuned DDP": (("tuned DDP",), "instep script, tune"),
        '`tune="capture"` against tuned DDP': (("tuned DDP",), "instep script, capture"),
        "The job against tuned DDP": (("tuned DDP",), "instep job"),
        "The time of exact mode": (("2 micro-batches, exact",), "2 micro-batches"),
    }
    ratios = {name: [ratio(t, *pair) for t in results.values()] for name, pair in pairs.items()}
    return table("Ratio", ratios) + "\n" + table("Milliseconds a step", steps)


def plot(results: dict[str, Times], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 2.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (job, times) in zip(panels, results.items(), strict=True):
        names = [name for name in times if "micro" not in name]
        middle = [median(times[name]) for name in names]
        spread = [
            [abs(pick(times[name]) - median(times[name])) for name in names] for pick in (min, max)
        ]
        colours = ["#1f6feb" if "instep" in name else "#adb5bd" for name in names]
        axes.barh(names, middle, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        axes.set(title=job, xlabel="ms a step")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        contend(WORKLOADS[args.jobs[0]], args.worker)
        return
    results = {job: race(job, args.only, args.rounds) for job in args.jobs}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "peers.md").write_text(tables(results))
    plot(results, args.out / "peers.png")
    print(tables(results))


if __name__ == "__main__":
    main()
