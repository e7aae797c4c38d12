import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep import UsageError
from instep.topology.launchers import (
    Topology,
    detect,
    first_host,
    refuse_unused_allocation,
    tasks_per_host,
)
from instep.topology.variables import Address


@st.composite
def places(draw):
    """(workers on each host, a host, a local rank)"""
    hosts = draw(st.lists(st.integers(1, 9), min_size=1, max_size=6))
    host = draw(st.integers(0, len(hosts) - 1))
    return hosts, host, draw(st.integers(0, hosts[host] - 1))


def variables(launcher, place):
    hosts, host, local = place
    rank, size, here = sum(hosts[:host]) + local, sum(hosts), hosts[host]
    values = {
        "torchrun": {"RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": here}
        | {"MASTER_ADDR": "a", "MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": "x"},
        "openmpi": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size}
        | {"OMPI_COMM_WORLD_LOCAL_SIZE": here},
        "mpich": {"PMI_RANK": rank, "PMI_SIZE": size, "MPI_LOCALNRANKS": here},
        "srun": {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size, "SLURM_NODEID": host}
        | {"SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, hosts)), "SLURM_JOB_ID": 7}
        | {"SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "n[1-9]", "SLURM_NTASKS": size},
    }[launcher]
    return {name: str(value) for name, value in values.items()}, (launcher, rank, size, here)


INNER_FIRST = ["torchrun", "openmpi", "mpich", "srun"]


@given(st.dictionaries(st.sampled_from(INNER_FIRST), places(), min_size=1))
def test_the_innermost_launcher_wins(nest):
    env = {}
    for launcher, place in nest.items():
        env |= variables(launcher, place)[0]
    innermost = min(nest, key=INNER_FIRST.index)
    found = detect(env)
    expected = variables(innermost, nest[innermost])[1]
    assert (found.launcher, found.rank, found.size, found.local_size) == expected


NAMES = sorted({name for each in INNER_FIRST for name in variables(each, ([1], 0, 0))[0]})


@given(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["0", "1", "2", "-1", "", "x", "²"]))
)
def test_any_variables_give_a_sound_place_or_a_clear_error(env):
    try:
        found = detect(env)
    except UsageError:
        return
    assert 0 <= found.rank < found.size


def test_a_node_that_slurms_task_list_lacks_is_an_error():
    env = variables("srun", ([2], 0, 0))[0] | {"SLURM_NODEID": "3"}
    with pytest.raises(UsageError, match="SLURM_NODEID"):
        detect(env)


def test_no_launcher_is_one_worker():
    assert detect({"PATH": "/bin"}) == Topology("none", 0, 1, 1)


def test_srun_with_pmi2_is_still_srun():
    env = variables("srun", ([2, 1], 1, 0))[0] | {"PMI_RANK": "2", "PMI_SIZE": "3"}
    assert (detect(env).launcher, detect(env).master.host) == ("srun", "n1")


def test_two_steps_of_one_job_get_different_ports():
    env = variables("srun", ([1, 1], 0, 0))[0]
    assert detect(env).master.port != detect(env | {"SLURM_STEP_ID": "1"}).master.port


def test_sbatch_without_srun_is_refused():
    with pytest.raises(UsageError, match=r"allocated 2 tasks.*srun"):
        refuse_unused_allocation({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"})
    refuse_unused_allocation({"SLURM_NTASKS": "1", "SLURM_PROCID": "0"})


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 5)), min_size=1))
def test_slurms_task_counts_expand(runs):
    text = ",".join(f"{tasks}(x{hosts})" if hosts > 1 else str(tasks) for tasks, hosts in runs)
    assert tasks_per_host(text) == [tasks for tasks, hosts in runs for _ in range(hosts)]


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [
        ("n[001,007-015],x", "n001"),
        ("a,b[1-2]", "a"),
        ("r[1-2]n[08-10]-ib", "r1n08-ib"),
        ("z", "z"),
    ],
)
def test_the_first_host_of_a_node_list(nodelist, host):
    assert first_host(nodelist) == host


@given(st.sampled_from(["node-1", "10.0.0.1", "::1"]), st.integers(1, 65535))
def test_an_address_reads_back(host, port):
    assert Address.parse(str(Address(host, port))) == (host, port)


def test_the_shell_that_salloc_opens_is_no_task_of_srun():
    env = variables("srun", ([1], 0, 0))[0] | {"SLURM_STEP_ID": "4294967290", "SLURM_NTASKS": "2"}
    with pytest.raises(UsageError, match="without srun"):
        refuse_unused_allocation(env)
