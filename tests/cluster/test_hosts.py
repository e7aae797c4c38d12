"""Two hosts, with a network between them."""

import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.processes import INSTEP, Running, open_mpi, outcome, rows, run
from tests.test_platforms import variables

pytestmark = pytest.mark.cluster
MODEL = ["-m", "tests.exact_model"]
SLOW = ["--epochs", 20, "--pause", 0.3, "--hurry", "go", "--checkpoint-every", 2]


def test_instep_run_with_a_master_whose_name_is_loopback_at_home(hosts, unbroken):
    masters = ["alpha:29500", f"{hosts[0].address}:29500"]
    jobs = [
        Running(
            *host(*INSTEP, "run", "-n", 2, "-w", 2, "-nr", index, "--master", master, *MODEL, "run")
        )
        for index, (host, master) in enumerate(zip(hosts, masters, strict=True))
    ]
    assert all("of 4 on 2 hosts" in job.finish() for job in jobs)
    assert outcome("run") == unbroken()


@pytest.mark.long
def test_kubeflow_with_localhost_as_host_0s_master(hosts, unbroken):
    jobs = [
        Running(
            *host(*INSTEP, "run", "-w", 2, *MODEL, "run"),
            env=variables("Kubeflow 1.6", index, master),
        )
        for index, (host, master) in enumerate(
            zip(hosts, ["localhost", hosts[0].address], strict=True)
        )
    ]
    assert all("of 4 on 2 hosts" in job.finish() for job in jobs)
    assert outcome("run") == unbroken()


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.long
def test_one_host_whose_name_is_of_no_use(hosts, index, unbroken):
    run(*hosts[index](*open_mpi(2), sys.executable, *MODEL, "mpi"))
    run(*hosts[index](*INSTEP, "run", "-w", 2, *MODEL, "run"))
    assert outcome("run") == outcome("mpi") == unbroken()


def test_torchrun(hosts, unbroken):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        f"--master-addr={hosts[0].address}",
    ]
    jobs = [
        Running(
            *host(*torchrun, f"--node-rank={index}", f"--nproc-per-node={2 - index}", *MODEL, "run")
        )
        for index, host in enumerate(hosts)
    ]
    assert all("of 3 on 2 hosts" in job.finish() for job in jobs)
    assert outcome("run") == unbroken()


def test_mpirun(hosts, unbroken):
    alpha, beta = hosts
    agent = Path("agent").absolute()  # Stands in for ssh.
    agent.write_text(f'#!/bin/sh\nshift\nexec {beta.enter} sh -c "$*"\n')
    agent.chmod(0o755)
    places = [
        "--mca",
        "plm_rsh_agent",
        agent,
        "--host",
        f"{alpha.address}:2,{beta.address}:2",
        "--map-by",
        "node",
    ]
    assert "of 3 on 2 hosts" in run(*alpha(*open_mpi(3), *places, sys.executable, *MODEL, "run"))
    assert outcome("run") == unbroken()


def start(hosts, order, *arguments):
    master = ["--master", f"{hosts[order[0]].address}:29500"]
    return [
        Running(
            *hosts[h](
                *INSTEP, "run", "-n", 2, "-nr", rank, *master, *MODEL, f"disk-{h}", *arguments
            )
        )
        for rank, h in enumerate(order)
    ]


@pytest.mark.long
def test_hosts_with_no_shared_disk_whose_ranks_swap(hosts, unbroken):
    for job in start(hosts, (0, 1), "--epochs", 1):
        job.finish()
    assert outcome("disk-0") == outcome("disk-1") == unbroken(1)
    run(*hosts[0](sys.executable, *MODEL, "disk-0", "--epochs", 2))
    # Worker 0's host now has an older checkpoint, and then none at all.
    for epochs in (3, 4):
        outputs = [job.finish() for job in start(hosts, (1, 0), "--epochs", epochs)]
        assert f"resuming at step {4 * epochs - 4} " in outputs[0]
        assert outcome("disk-0") == outcome("disk-1") == unbroken(epochs)
        shutil.rmtree("disk-1")


@pytest.mark.long
def test_a_link_that_is_cut_for_good_ends_the_job_and_names_the_host(hosts):
    jobs = start(hosts, (0, 1), *SLOW, "--timeout", 12)
    jobs[1].wait_for("step 2 on")
    hosts[1].link("down")
    assert "worker 1 on beta cannot be reached" in jobs[0].finish(1, seconds=30)
    assert "worker 0 on alpha cannot be reached" in jobs[1].finish(1, seconds=30)


@pytest.mark.long
def test_a_host_leaves_and_comes_back(hosts, unbroken):
    def join(host):
        flags = ["-n", "1:2", "--master", f"{hosts[0].address}:29500"]
        return Running(
            *host(*INSTEP, "run", *flags, *MODEL, f"disk-{host.name}", *SLOW, "--epochs", 100)
        )

    def trains_on(workers):
        words = f"on {workers} workers"
        stays.wait_for(words, times=stays.output.count(words) + 3)

    stays, leaves = map(join, hosts)
    trains_on(2)
    hosts[1].kill_everything()
    leaves.finish(-signal.SIGKILL)
    trains_on(1)
    returns = join(hosts[1])
    trains_on(2)
    Path("go").touch()
    assert re.search(r"worker \d on beta died", stays.finish())
    returns.finish()
    assert outcome("disk-alpha") == outcome("disk-beta") == unbroken(100)
    starts = [event["hosts"] for event in rows("disk-alpha", "timeline.jsonl") if "hosts" in event]
    assert starts[-3:] == [2, 1, 2]


@pytest.mark.long
def test_doctor_measures_a_shaped_link_and_recommends_rounds(hosts):
    for host in hosts:
        host.shape("100mbit")
    flags = ["-n", 2, "--master", f"{hosts[0].address}:29500"]
    jobs = [
        Running(*host(*INSTEP, "doctor", *flags, "-nr", index)) for index, host in enumerate(hosts)
    ]
    output = "".join(job.finish() for job in jobs)
    megabits = float(re.search(r"alpha +- beta .* ([\d.]+) Mbit/s", output)[1])
    assert megabits < 115 and "--sync diloco" in output
