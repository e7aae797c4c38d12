import math
from dataclasses import replace

import pytest

from instep import UsageError
from instep.topology.hardware import Resources, assign_gpus, cpu_quota, share_cores, workers_by_host


def worker(machine="m", cpus=(0, 1), gpus=(), host=None):
    return Resources(machine, machine, host or machine, list(cpus), len(cpus), list(gpus))


def test_cores_are_shared_only_by_workers_that_may_run_on_them():
    assert share_cores([worker(), worker()])[0] == 1
    assert share_cores([worker(cpus=[0, 1]), worker(cpus=[2, 3])])[0] == 2
    assert share_cores([worker("a"), worker("b")])[0] == 2
    assert share_cores([worker(host="one"), worker(host="two")])[0] == 1


def test_a_quota_is_divided_only_within_its_container():
    def in_container(name):
        return replace(worker(cpus=range(64)), quota=4, container=name)

    assert share_cores(list(map(in_container, "aab"))) == [2, 2, 4]


def test_hosts_may_hold_ranks_that_are_not_consecutive():
    assert workers_by_host([worker("a"), worker("b"), worker("a")]) == [[0, 2], [1]]


def test_each_worker_gets_a_gpu_of_its_own():
    assert assign_gpus([worker(gpus="xy")] * 2 + [worker("other", gpus="zw")]) == [0, 1, 0]
    assert assign_gpus([worker(gpus="x"), worker(gpus="y")]) == [0, 0]


def test_more_workers_than_gpus_names_both_numbers():
    with pytest.raises(UsageError, match="3 GPU workers asked for, but m has 2 GPUs"):
        assign_gpus([worker(gpus="xy")] * 3)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "150000 100000\n"}, 1.5),
        ({"cpu.max": "max 100000\n"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, math.inf),
        ({}, math.inf),
    ],
)
def test_a_containers_quota(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
