"""Kills a worker or the launcher at random moments, and restarts on a random number of workers.

    python -m tests.chaos [--kills 50] [--seed 0]

It saves at every step, so most of the run is spent saving. A third of the kills wait for a save.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.processes import Running, outcome, under, worker_pids


def chaos(kills, seed):
    """Returns how often each kind of kill happened. Works in the current folder."""
    choose, tally = random.Random(seed), Counter()
    # Far more steps than the attempts can use up. Only the last attempt stops saving at each.
    script = ["-m", "tests.exact_model", "--epochs", 12 * kills]
    partial = Path("run/checkpoints/.partial")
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
            while job.process.poll() is None and not partial.exists():
                pass
        os.kill(job.process.pid if victim == "the launcher" else pid, signal.SIGKILL)
        job.finish(-signal.SIGKILL if victim == "the launcher" else 1)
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
