"""Kills a worker or the launcher at random moments, and restarts on a random number of workers.

    python -m tests.chaos [--kills 50] [--seed 0]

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
from pathlib import Path

import psutil

from tests.processes import Running, outcome, under, wait_until, worker_pids


def freeze_in_a_save(worker, partial):
    deadline = time.monotonic() + 60
    while True:
        assert time.monotonic() < deadline, "no save was seen under its hidden name"
        if partial.exists():
            worker.suspend()
            wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
            if partial.exists():
                return
            worker.resume()


def chaos(kills, seed):
    """Returns how often each kind of kill happened. Works in the current folder."""
    choose, tally = random.Random(seed), Counter()
    # Far more steps than the attempts can use up. Only the last attempt stops saving at each.
    script = ["-m", "tests.exact_model", "--epochs", 12 * kills]
    partial = Path("run/checkpoints/.partial")
    reached = 0
    for _ in range(kills):
        workers, processes = choose.randint(1, 4), choose.choice([0, 0, 2])
        more = ["run", "--checkpoint-every", 1, "--processes", processes, "--pause", 0.005]
        job = Running(*under("instep", workers, *script, *more))
        job.wait_for("has pid", workers)
        victim = choose.choice(["the launcher", "a worker", "worker 0 in mid-save"])
        # Paced by steps, so that attempts get as far on a slow machine as on a fast one.
        steps = choose.randint(2 if victim == "worker 0 in mid-save" else 0, 6)
        job.wait_for(" workers\n", steps)
        time.sleep(choose.uniform(0, 0.2))
        pid = worker_pids(job.output)[choose.randrange(workers) if victim == "a worker" else 0]
        if victim == "worker 0 in mid-save":
            freeze_in_a_save(psutil.Process(pid), partial)
        os.kill(job.process.pid if victim == "the launcher" else pid, signal.SIGKILL)
        output = job.finish(-signal.SIGKILL if victim == "the launcher" else 1)
        trained = [int(step) for step in re.findall(r"^step (\d+) on", output, re.M)]
        # Every step is saved before the next begins, so a kill may cost one step and no more.
        assert not trained or reached <= trained[0] <= reached + 1, output
        assert "damaged" not in output
        reached = trained[-1] if trained else reached
        tally[victim] += 1
        tally["kills that left a save half done"] += partial.exists()
    last = Running(*under("instep", choose.randint(1, 4), *script, "run"))
    assert "resuming at step" in last.finish(seconds=30 * kills)
    Running(*under("python", 1, *script, "unbroken")).finish(seconds=30 * kills)
    assert outcome("run") == outcome("unbroken")
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print(dict(chaos(args.kills, args.seed)))
        print("The run ended with the unbroken run's fingerprint and log:", outcome("run")[0])
