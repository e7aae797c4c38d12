"""Platforms that start one command on each host."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import instep
from instep import UsageError
from instep.cli.launching import LaunchFlags, doubt_about_hosts
from instep.launcher.supervisor import Plan
from instep.topology import launchers
from instep.topology.launchers import detect
from instep.topology.variables import Address
from tests.cli.test_main import plan
from tests.processes import INSTEP, Running, free_port, open_mpi, outcome, run, slow
from tests.test_topology import variables as of_launcher

PLATFORMS = ["Kubeflow 1.6", "Kubeflow 1.9", "Trainer", "Lightning", "SkyPilot", "SageMaker"]


def variables(platform, index, master="head", port=29500):
    """On one of two hosts, as each platform's source or manual has them."""
    torch = {"MASTER_ADDR": master, "MASTER_PORT": port}
    pet = {"PET_NNODES": 2, "PET_NODE_RANK": index, "PET_NPROC_PER_NODE": 2}
    pet |= {"PET_MASTER_ADDR": master, "PET_MASTER_PORT": port}
    hosts = [master, "other"]
    values = {
        "Kubeflow 1.6": torch | {"RANK": index, "WORLD_SIZE": 2},
        "Kubeflow 1.9": torch | pet | {"RANK": index, "WORLD_SIZE": 4},
        "Trainer": pet,
        "elastic": {"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": f"{master}:{port}"},
        "Lightning": torch | {"NODE_RANK": index, "WORLD_SIZE": 2},
        "SkyPilot": {"SKYPILOT_NODE_RANK": index, "SKYPILOT_NODE_IPS": "\n".join(hosts)}
        | {"SKYPILOT_NUM_NODES": 2},
        "SageMaker": {"SM_HOSTS": json.dumps(hosts), "SM_CURRENT_HOST": hosts[index]},
    }[platform]
    if port != 29500 and platform in ("SkyPilot", "SageMaker"):
        values["MASTER_PORT"] = port
    return {name: str(value) for name, value in values.items()}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_variables_give_the_plan_and_flags_win(platform):
    env = variables(platform, 1)
    workers = 2 if "PET_NNODES" in env else 8
    assert plan(env) == Plan(workers, 2, 2, 1, Address("head", 29500))
    flags = {"workers": 3, "nodes": "5", "node_rank": 4, "master": "a:1"}
    assert plan(env, **flags) == Plan(3, 5, 5, 4, Address("a", 1))
    assert plan(env, workers=3, nodes="5") == Plan(3, 5, 5, 1, Address("head", 29500))
    assert plan(env, nodes="1", workers=2) == Plan(2)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("launcher", ["torchrun", "openmpi", "mpich"])
def test_a_launcher_within_a_platform_wins(platform, launcher):
    outer = {k: v for k, v in variables(platform, 1).items() if k not in ("RANK", "WORLD_SIZE")}
    env = outer | of_launcher(launcher, ([3, 3], 1, 2))[0]
    assert plan(env) is None and (detect(env).rank, detect(env).size) == (5, 6)


@pytest.mark.parametrize(
    "around",
    [
        {"SM_HOSTS": '["a"]', "SM_CURRENT_HOST": "a"},
        {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "a"},
        {"PET_NNODES": "1"},
        {"NNODES": "1", "NODE_RANK": "0"},
        {"NODE_RANK": "0"},
    ],
)
def test_workers_that_a_script_has_numbered_are_one_job_on_any_platform(around):
    found = detect(around | {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "a"})
    assert (found.rank, found.size) == (1, 4)


@pytest.mark.parametrize("size", ["1", "2", "8"])
def test_a_world_size_that_a_batch_script_exports_leaves_srun_in_charge(size):
    tasks, _ = of_launcher("srun", ([1, 1], 1, 0))
    env = tasks | {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "5"}
    assert (detect(env).rank, detect(env).size, plan(env)) == (1, 2, None)
    assert plan(env, nodes="2", workers=4) == Plan(4, 2, 2, 1, Address("127.0.0.1", 5))
    with pytest.raises(UsageError, match="-w cannot apply"):
        plan(env, workers=2)
    assert plan(tasks | variables("SkyPilot", 1)) == plan(variables("SkyPilot", 1))


def test_a_world_size_that_may_count_workers_gets_a_note():
    def doubt(platform, size, **flags):
        env = variables(platform, 1) | {"WORLD_SIZE": str(size)}
        return doubt_about_hosts(LaunchFlags(**flags), env, plan(env, **flags))

    assert "8 hosts of 4 workers. If it counts workers, pass -n 2" in doubt(
        "Lightning", 8, workers=4
    )
    assert not doubt("Lightning", 8, workers=4, nodes="2")
    assert not doubt("Lightning", 3, workers=4)
    assert not doubt("Kubeflow 1.6", 8, workers=4)


def test_only_host_0_opens_localhost_to_the_others():
    masters = [plan(variables("Kubeflow 1.6", index, "localhost")).master for index in (0, 1)]
    assert [each.host for each in masters] == ["0.0.0.0", "localhost"]
    by_hand = variables("Kubeflow 1.6", 0, "localhost")
    assert detect(by_hand).master.host == "localhost"
    assert detect(by_hand | {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}).master.host == "0.0.0.0"


def test_an_elastic_job_needs_no_numbers():
    env = {"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "head", "PET_MAX_RESTARTS": "3"}
    env["PET_NPROC_PER_NODE"] = "auto"
    assert plan(env) == Plan(8, 1, 4, None, Address("head", 29400), 3)
    assert plan(env, max_restarts=0).max_restarts == 0


@pytest.mark.parametrize("platform", ["Kubeflow 1.6", "Lightning", "SkyPilot", "SageMaker"])
def test_plain_python_is_its_hosts_one_worker(platform):
    found = detect(variables(platform, 1))
    assert (found.rank, found.size, found.master) == (1, 2, ("head", 29500))


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"WORLD_SIZE": "2", "MASTER_ADDR": "a"}, "NODE_RANK"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, "MASTER_ADDR"),
        ({"NODE_RANK": "1"}, "how many"),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "0"}, "MASTER_ADDR"),
        ({"PET_NNODES": "two"}, "PET_NNODES"),
        ({"SKYPILOT_NODE_RANK": "1"}, "SKYPILOT_NODE_IPS"),
        ({"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "a"}, "count from 0"),
        (
            {"SKYPILOT_NODE_RANK": "0", "SKYPILOT_NODE_IPS": "a", "SKYPILOT_NUM_NODES": "2"},
            "lists 1",
        ),
        ({"SM_HOSTS": "[a, b]", "SM_CURRENT_HOST": "a"}, "JSON"),
        ({"PALS_RANKID": "0"}, "WORLD_SIZE"),
        ({"PMIX_RANK": "0"}, "WORLD_SIZE"),
    ],
)
def test_hosts_that_cannot_be_joined_never_train_alone(env, words, monkeypatch):
    monkeypatch.setattr(launchers, "mpi_world", lambda: None)
    for attempt in (plan, detect):
        with pytest.raises(UsageError, match=words):
            attempt(env)


def test_python_and_launch_are_refused_where_the_platform_wants_more(monkeypatch):
    with pytest.raises(UsageError, match="Put `instep run` in place of `python`"):
        detect(variables("Trainer", 0))
    for name, value in variables("SkyPilot", 0).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match="a separate job in each"):
        instep.launch(print)


NAMES = sorted({name for each in [*PLATFORMS, "elastic"] for name in variables(each, 0)})


@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["0", "1", "2", "", "x", '["x"]'])))
def test_any_variables_give_a_sound_plan_or_a_clear_error(env):
    try:
        found = plan(env)
    except UsageError:
        return
    assert found.workers and 0 <= (found.host_index or 0) < found.most_hosts
    assert found.most_hosts == 1 or found.master


@pytest.mark.parametrize("platform", ["Kubeflow 1.9", *map(slow, [*PLATFORMS[2:], "elastic"])])
@pytest.mark.slow
@pytest.mark.thinned(3)
def test_two_hosts_of_two_workers_are_one_job(platform, unbroken):
    port, jobs = free_port(), []
    for index in (0, 1):
        env = variables(platform, index, "127.0.0.1", port)
        flags = [] if "PET_NPROC_PER_NODE" in env else ["-w", 2]
        jobs.append(Running(*INSTEP, "run", *flags, "-m", "tests.exact_model", "run", env=env))
    assert all("of 4 on 2 hosts" in job.finish() for job in jobs)
    assert outcome("run") == unbroken()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PALS_RANKID", "PMIX_RANK"])
@pytest.mark.thinned(2)
def test_launchers_that_give_only_a_rank(name, unbroken):
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "tests.exact_model", "run"]
    jobs = [Running(*command, env=env | {name: str(rank)}) for rank in (0, 1)]
    assert all("of 2 on 1 hosts" in job.finish() for job in jobs)
    assert outcome("run") == unbroken()


@pytest.mark.slow
def test_the_mpi_library_gives_a_pmix_launchers_size(unbroken):
    hidden = ["env", "-u", "OMPI_COMM_WORLD_RANK"]
    assert "of 2 on 1" in run(
        *open_mpi(2), *hidden, sys.executable, "-m", "tests.exact_model", "run"
    )
    assert outcome("run") == unbroken()
