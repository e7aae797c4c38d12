import re
from pathlib import Path

import psutil
import pytest

from instep import UsageError
from instep.launcher.limits import check_room
from instep.topology import hardware
from tests.processes import INSTEP, Running, outcome, run, slow, worker_pids


def test_more_workers_than_open_files_allow():
    command = ["sh", "-c", 'ulimit -n 200 && exec "$@"', "-", *INSTEP, "train", "toy", "-w", 60]
    assert "need 216 open files, and the hard limit here is 200" in run(*command, status=2)


def test_more_workers_than_memory_allows(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("500000000\n")
    limit = hardware.memory_limit(tmp_path)
    monkeypatch.setattr(hardware, "memory_limit", lambda: limit)
    check_room(4)
    with pytest.raises(UsageError, match=r"64 workers need 1.6 GB .* has 0.5 GB free"):
        check_room(64)


@pytest.mark.parametrize("restarts", [0, slow(1)])
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_a_killed_fork_server_is_named_as_itself(restarts, unbroken):
    model = ["-m", "tests.exact_model", "run", "--pause", 0.5, "--checkpoint-every", 2]
    job = Running(*INSTEP, "run", "-w", 2, "--max-restarts", restarts, *model, "--hurry", "go")
    job.wait_for("step 3 on")
    server = psutil.Process(worker_pids(job.output)[0]).parent()
    server.kill()
    Path("go").touch()
    output = job.finish(0 if restarts else 1)
    assert re.search(rf"the fork server on \S+ \(process {server.pid}\).* by SIGKILL", output)
    assert "out of memory" not in output
    assert not restarts or outcome("run") == unbroken()
