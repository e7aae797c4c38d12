"""Kills a worker or the launcher at random moments, and restarts on a random number of workers.

    python -m tests.chaos [--kills 50] [--seed 0] [--form replicated | sharded | s3]

It saves at every step, so most of the run is spent saving. A third of the kills wait for a save.
"""

import argparse
import os
import random
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import fsspec
import psutil

from tests import s3
from tests.processes import Running, outcome, under, unnamed_files, wait_until, worker_pids

FORMS = ("replicated", "sharded", "s3")


def is_half_saved(folder):
    """Files are there of a checkpoint that is newer than any manifest."""
    try:
        loose = [re.search(r"/data/\.?(\d+)-", each) for each in unnamed_files(folder)]
    except FileNotFoundError:  # An old checkpoint went while it looked.
        return False
    store, root = fsspec.url_to_fs(folder, use_listings_cache=False)
    manifests = store.glob(f"{root}/checkpoints/*-step-*/manifest.json")
    newest = max((int(each.split("/")[-2].partition("-")[0]) for each in manifests), default=0)
    return any(found and int(found[1]) > newest for found in loose)


def freeze_in_a_save(worker, folder):
    """Worker 0 commits, so once it is stopped, a save that is under way stays half done."""
    deadline = time.monotonic() + 60
    while True:
        assert time.monotonic() < deadline, "no save was seen under way"
        worker.suspend()
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED, pause=0.001)
        time.sleep(0.05)  # For a request that it had sent.
        if is_half_saved(folder):
            return
        worker.resume()
        time.sleep(0.005)


def chaos(kills, seed, form="replicated"):
    """Returns how often each kind of kill happened. Works in the current folder."""
    choose, tally = random.Random(seed), Counter()
    # Far more steps than the attempts can use up. Only the last attempt stops saving at each.
    model = "tests.transformer" if form == "sharded" else "tests.exact_model"
    script = ["-m", model, "--epochs", 12 * kills]
    folder = f"s3://{s3.BUCKET}/chaos" if form == "s3" else "run"
    reached = 0
    for _ in range(kills):
        workers, processes = choose.randint(1, 4), choose.choice([0, 0, 2])
        more = [folder, "--checkpoint-every", 1, "--processes", processes, "--pause", 0.005]
        left = set(unnamed_files(folder))
        job = Running(*under("instep", workers, *script, *more))
        job.wait_for("has pid", workers)
        victim = choose.choice(["the launcher", "a worker", "worker 0 in mid-save"])
        # Paced by steps, so that attempts get as far on a slow machine as on a fast one.
        steps = choose.randint(3 if victim == "worker 0 in mid-save" else 0, 6)
        job.wait_for(" workers\n", steps)
        time.sleep(choose.uniform(0, 0.2))
        pids = worker_pids(job.output)
        if victim == "worker 0 in mid-save":
            freeze_in_a_save(psutil.Process(pids[0]), folder)
        pid = pids[choose.randrange(workers) if victim == "a worker" else 0]
        os.kill(job.process.pid if victim == "the launcher" else pid, signal.SIGKILL)
        job.finish(-signal.SIGKILL if victim == "the launcher" else 1)
        wait_until(lambda pids=pids: not any(map(is_alive, pids.values())))
        output = job.output  # The workers may outlive a killed launcher by a step.
        trained = [int(step) for step in re.findall(r"^step (\d+) on", output, re.M)]
        # One step's save is written during the next, so a kill may cost two steps and no more.
        assert not trained or reached - 1 <= trained[0] <= reached + 1, output
        assert "damaged" not in output
        # The third step begins only once the first one's save is complete.
        assert len(trained) < 3 or left.isdisjoint(unnamed_files(folder)), left
        reached = trained[-1] if trained else reached
        tally[victim] += 1
        tally["kills that left a save half done"] += is_half_saved(folder)
    last = Running(*under("instep", choose.randint(1, 4), *script, folder))
    assert "resuming at step" in last.finish(seconds=30 * kills)
    Running(*under("python", 1, *script, "unbroken")).finish(seconds=30 * kills)
    assert outcome(folder) == outcome("unbroken") and unnamed_files(folder) == []
    return tally


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--form", choices=FORMS, default=FORMS[0])
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with (
        tempfile.TemporaryDirectory() as folder,
        s3.server() if args.form == "s3" else nullcontext(),
    ):
        os.chdir(folder)
        print(dict(chaos(args.kills, args.seed, args.form)))
        print("The run ended with the unbroken run's fingerprint and log:", outcome("unbroken")[0])
