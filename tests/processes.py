"""Running real commands and real workers."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fsspec
import pytest

import instep
from tests import devices, warm

INSTEP = [sys.executable, "-m", "instep"]


def slow(*values):
    """One case of a parametrized test, for the slow tier."""
    return pytest.param(*values, marks=pytest.mark.slow)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def torchrun(workers):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    return [*command, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def open_mpi(workers):
    program = shutil.which("mpirun.openmpi")
    if program is None:
        pytest.skip("Open MPI's mpirun.openmpi is not installed")
    pytest.importorskip("mpi4py")
    as_root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    # Two mpiruns race to make and remove the session folder that they would otherwise share.
    session = ["--mca", "orte_tmpdir_base", tempfile.mkdtemp(prefix="mpi-", dir=Path.cwd())]
    return [program, *as_root, *session, "--oversubscribe", "-n", workers]


def mpich(workers):
    program = shutil.which("mpiexec.mpich")
    if program is None:
        pytest.skip("MPICH's mpiexec.mpich is not installed")
    pytest.importorskip("mpi4py")
    return [program, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", workers]


def under(launcher, workers, *arguments):
    """The command that runs Python with `arguments` on `workers` workers."""
    if launcher == "python":
        assert workers == 1
        return [sys.executable, *arguments]
    if launcher == "instep":
        return [*INSTEP, "run", "-w", workers, *arguments]
    if launcher == "torchrun":
        return [*torchrun(workers), *arguments]
    return [*{"openmpi": open_mpi, "mpich": mpich}[launcher](workers), sys.executable, *arguments]


class Running:
    """A command in the background, with both of its streams in one file."""

    def __init__(self, *command, env=None):
        self._log = Path(f"output-{time.monotonic_ns()}.txt").absolute()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1, seconds=90):
        def seen():
            ended = self.process.poll() is not None
            if self.output.count(text) >= times:
                return True
            assert not ended, f"it ended without {text!r}:\n{self.output}"
            return False

        wait_until(seen, seconds, lambda: f"no {text!r} in:\n{self.output}")

    def finish(self, status=0, seconds=120):
        """Its output, once it has ended with `status`, or with None, any failure."""
        try:
            ended = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
            pytest.fail(f"still running after {seconds} s:\n{self.output}")
        assert ended != 0 if status is None else ended == status, f"status {ended}:\n{self.output}"
        return self.output


def run(*command, status=0, env=None):
    return Running(*command, env=env).finish(status)


def wait_until(condition, seconds=60, explain=lambda: "the condition never held", pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(pause)


def on_all(workers, function, *args, **init):
    """Every worker's result of `function(world, *args)`."""

    def work():
        world = devices.init(**init)
        return world.gather(function(world, *args))

    return warm.run(work, workers) if warm.allowed else instep.launch(work, workers=workers)


def on_hosts(hosts, function, *args, **init):
    """The same, with a letter for each worker that names its host."""

    def work():
        rank = int(os.environ["RANK"])
        os.environ["GROUP_RANK"] = str(ord(hosts[rank]))
        world = instep.init(**init)
        return world.gather(function(world, *args))

    return instep.launch(work, workers=len(hosts))


def error_on(workers, function, *args, kind=instep.InstepError, **init):
    with pytest.raises(kind) as caught:
        on_all(workers, function, *args, **init)
    return str(caught.value)


def read(folder, name):
    with fsspec.open(f"{folder}/{name}", use_listings_cache=False) as file:
        return file.read()


def summary(folder):
    return json.loads(read(folder, "summary.json"))


def rows(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in read(folder, name).splitlines()]


def outcome(folder):
    """What must be the same however a run in exact mode was spread out and broken up."""
    return summary(folder)["fingerprint"], read(folder, "metrics.jsonl")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def saved_steps(folder):
    return [each.steps for each in instep.SavedRun(folder).checkpoints()]


def files_of(checkpoint):
    named = json.loads(Path(checkpoint, "manifest.json").read_text())["files"]
    return [Path(checkpoint).parent / name for name in named]


def unnamed_files(folder):
    """What is in a run's folder half written, or is part of no checkpoint."""
    store, root = fsspec.url_to_fs(str(folder), use_listings_cache=False)
    found = set(store.find(root))
    named = {f"{root}/checkpoints/rewinds.json"}
    for path in (each for each in found if re.search(r"-step-\d+/manifest.json$", each)):
        named |= {path, *(f"{root}/checkpoints/{f}" for f in json.loads(store.cat(path))["files"])}
    return sorted(each for each in found - named if "/checkpoints/" in each or "partial" in each)


def worker_pids(output):
    """The newest process of each rank, from what `tests.exact_model` prints."""
    found = re.findall(r"worker (\d+) of .* has pid (\d+)", output)
    return {int(rank): int(pid) for rank, pid in found}
