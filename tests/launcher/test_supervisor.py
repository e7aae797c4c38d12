"""`instep run` as users start, stop and kill it."""

import os
import signal
import socket
from pathlib import Path

import psutil
import pytest
import torch

from instep.launcher.worker import Script
from tests.processes import (
    INSTEP,
    Running,
    free_port,
    outcome,
    run,
    saved_steps,
    slow,
    under,
    worker_pids,
)
from tests.reference import assert_close

SLOW = ["-m", "tests.exact_model", "run", "--epochs", 20, "--pause", 0.3, "--hurry", "go"]


@pytest.mark.slow
def test_a_script_runs_as_python_would_run_it():
    Path("folder").mkdir()
    Path("folder/sibling.py").write_text("log = open('unclosed.txt', 'a')")
    Path("folder/my script.py").write_text(
        "import atexit, sys, sibling, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "sibling.log.write('x')\n"
        "atexit.register(sys.stdout.write,\n"
        "    f'{__name__} {sys.argv[1:]} {dist.get_world_size()}\\n')\n"
        "dist.barrier()\n"
    )
    output = run(*INSTEP, "run", "-w", 2, "folder/my script.py", "-w", "a b", "--help")
    assert output == "__main__ ['-w', 'a b', '--help'] 2\n" * 2
    assert Path("unclosed.txt").read_text() == "xx"


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 143), slow(signal.SIGINT, 130), slow(signal.SIGUSR1, 143)],
)
@pytest.mark.slow
@pytest.mark.thinned(3)
def test_a_signal_to_the_launcher_saves_and_exits(number, status):
    job = Running(*under("instep", 2, *SLOW, "--processes", 1))
    job.wait_for("step 2 on")
    if number == signal.SIGTERM:  # As Slurm does, to every process of the job.
        for process in psutil.Process(job.process.pid).children(recursive=True):
            process.terminate()
    job.process.send_signal(number)
    output = job.finish(status)
    last = output.count(" on 2 workers")
    assert f"stopped by a signal at step {last}." in output and "Traceback" not in output
    assert saved_steps("run") == [last]


@pytest.mark.slow
def test_a_second_ctrl_c_ends_it_at_once():
    Path("script.py").write_text(
        "import os, signal, time, instep\ninstep.init()\n"
        "signal.signal(signal.SIGINT, lambda *_: os.write(1, b'not now\\n'))\n"
        "os.write(1, b'ready\\n')\ntime.sleep(1000)\n"
    )
    job = Running(*under("instep", 2, "script.py"))
    for words in ("ready", "not now"):
        job.wait_for(words, times=2)
        job.process.send_signal(signal.SIGINT)
    job.finish(130, seconds=5)


@pytest.mark.slow
def test_it_listens_on_loopback_only_and_a_killed_launcher_leaves_nothing():
    job = Running(*under("instep", 2, *SLOW, "--processes", 2))
    job.wait_for("step 1 on")
    family = psutil.Process(job.process.pid).children(recursive=True)
    assert len(family) >= 4  # The server, the store and two workers, besides loader processes.
    addresses = set()
    for pid in [*worker_pids(job.output).values(), *(process.pid for process in family[:4])]:
        connections = psutil.Process(pid).net_connections()
        addresses |= {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}
    mapped = [each.path for each in psutil.Process(worker_pids(job.output)[0]).memory_maps()]
    assert any(path.startswith("/memfd:instep") for path in mapped)
    job.process.kill()
    job.finish(-signal.SIGKILL)
    # The fixture `leaves_nothing_behind` allows 5 s.


@pytest.mark.slow
@pytest.mark.long
def test_restarts_come_back_from_the_last_checkpoint_until_they_are_used_up(unbroken):
    command = [*INSTEP, "run", "-w", 2, "--max-restarts", 1, *SLOW, "--checkpoint-every", 1]
    for kills, status in ((2, 1), (1, 0)):
        job = Running(*command)
        for kill in range(kills):
            job.wait_for("has pid", times=2 * kill + 2)
            job.wait_for("on 2 workers", times=job.output.count("on 2 workers") + 2)
            os.kill(worker_pids(job.output)[kill], signal.SIGKILL)
        if status == 0:
            Path("go").touch()
        output = job.finish(status)
        assert output.count("restart 1 of 1") == 1 and output.count("killed by SIGKILL") == kills
    assert outcome("run") == unbroken(20)


@pytest.mark.slow
@pytest.mark.long
def test_two_jobs_start_together(unbroken):
    jobs = [
        Running(*under(launcher, 2, "-m", "tests.exact_model", f"run{index}"))
        for index, launcher in enumerate(["instep", "instep", "openmpi", "openmpi"])
    ]
    for index, job in enumerate(jobs):
        job.finish()
        assert outcome(f"run{index}") == unbroken()


@pytest.mark.slow
def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = run(
            *INSTEP, "train", "toy", "-n", 2, "-nr", 0, "--master", f"127.0.0.1:{port}", status=2
        )
    assert f"port {port}: it is taken" in output


def two_hosts(*arguments, workers=(1, 1), flags=()):
    master = ["--master", f"127.0.0.1:{free_port()}", *flags]
    return [
        Running(*INSTEP, "run", "-n", 2, "-nr", host, "-w", count, *master, *arguments)
        for host, count in enumerate(workers)
    ]


@pytest.mark.slow
def test_two_hosts_restart_together(unbroken):
    hosts = two_hosts(*SLOW, "--checkpoint-every", 1, flags=["--max-restarts", 1])
    hosts[1].wait_for("step 2 on")
    os.kill(worker_pids(hosts[1].output)[1], signal.SIGKILL)
    Path("go").touch()
    assert "worker 1 on " in hosts[0].finish() and "killed by SIGKILL" in hosts[1].finish()
    assert outcome("run") == unbroken(20)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [(2, 1), (1, 2)], ids=["a rank twice", "ranks beyond the size"])
def test_hosts_with_different_numbers_of_workers_are_told_so(workers):
    for host in two_hosts("-m", "tests.exact_model", "run", workers=workers):
        assert "Give every host the same -n and -w" in host.finish(1)


@pytest.mark.slow
@pytest.mark.long
def test_hosts_as_replicas_match_single_workers_as_replicas():
    Path("script.py").write_text(
        "import sys, torch, instep\n"
        "from tests.reference import *\n"
        "world, model = instep.init(), mlp()\n"
        "sync = instep.DiLoCo(3, per_host=True)\n"
        "loader = instep.Loader(points(40), 8)\n"
        "trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, sync=sync)\n"
        "torch.save(train(trainer, 2), f'{world.size}-{world.rank}.pt')\n"
    )
    for workers in ((1, 1), (2, 2)):
        for host in two_hosts("script.py", workers=workers):
            host.finish()
    assert_close([torch.load(f"4-{rank}.pt") for rank in range(4)], torch.load("2-0.pt"))


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["instep", "torchrun", "openmpi", "mpich"])
@pytest.mark.thinned(2)
def test_two_workers_on_two_cores_take_one_thread_each(launcher):
    Path("script.py").write_text(
        "import instep, torch\nworld = instep.init()\n"
        "world.print('threads', world.gather(torch.get_num_threads()))\n"
    )
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    assert "threads [1, 1]" in run("taskset", "-c", cores, *under(launcher, 2, "script.py"))


@pytest.mark.slow
def test_a_launcher_of_one_mpi_with_the_library_of_another_is_an_error():
    Path("script.py").write_text(
        "import os\ndel os.environ['MPI_LOCALNRANKS']  # As if on several hosts.\n"
        "import instep\ninstep.init()\n"
    )
    output = run(
        *under("mpich", 2, "script.py"),
        env={"MPI4PY_MPIABI": "openmpi", "MPI4PY_LIBMPI": "libmpi.so.40"},
        status=None,
    )
    assert "they are different MPIs" in output


@pytest.mark.slow
def test_the_current_folder_on_pythonpath_reaches_the_workers():
    Path("scripts").mkdir()
    Path("scripts/main.py").write_text("import beside")
    Path("beside.py").write_text("print('found')")
    assert "found" in run(*INSTEP, "run", "scripts/main.py", env={"PYTHONPATH": "."})


@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, 1000), slow({"GOMP_SPINCOUNT": "77"}, 77), slow({"OMP_WAIT_POLICY": "passive"}, 0)],
)
@pytest.mark.slow
@pytest.mark.thinned(3)
def test_idle_threads_spin_briefly_unless_the_user_chooses(chosen, spins, tmp_path):
    (tmp_path / "nothing.py").write_text("import torch")
    shown = {"OMP_DISPLAY_ENV": "verbose", **chosen}
    output = run(*INSTEP, "run", "-w", 2, tmp_path / "nothing.py", env=shown)
    assert f"GOMP_SPINCOUNT = '{spins}'" in output


def test_the_scripts_own_modules_may_set_variables_before_torch_loads():
    Path("package").mkdir()
    Path("torch_setup.py").touch()
    Path("train.py").write_text("import torch_setup\nimport torch")
    Path("package/train.py").write_text("from package import settings\nimport torch")
    assert not Script("train.py", ()).imports_torch_first()
    assert not Script("package.train", (), is_module=True).imports_torch_first()
    Path("plain.py").write_text("import os\nimport torch")
    assert Script("plain.py", ()).imports_torch_first()
