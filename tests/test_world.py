import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

import instep
from tests.processes import error_on, on_all


@pytest.mark.parametrize("workers", [1, 3])
def test_a_world_and_the_users_own_collectives(workers):
    def work(world):
        draws = torch.rand(1).item(), np.random.rand(), random.random()
        total = torch.tensor(world.rank + 1.0)
        dist.all_reduce(total)
        world.barrier()
        large = world.broadcast(torch.arange(100_000) + world.rank)
        uneven = world.gather("x" * 5000 * world.rank)
        place = world.rank, world.size, world.local_rank, world.local_size, world.is_main
        return place, draws, total.item(), large[-1].item(), list(map(len, uneven))

    results = on_all(workers, work, seed=5)
    torch.manual_seed(5)
    draws = torch.rand(1).item(), np.random.RandomState(5).rand(), random.Random(5).random()
    for rank, result in enumerate(results):
        place = rank, workers, rank, workers, rank == 0
        lengths = [5000 * each for each in range(workers)]
        assert result == (place, draws, workers * (workers + 1) / 2, 99_999, lengths)


def test_only_worker_0_prints(capfd):
    on_all(2, lambda world: world.print("from", world.rank))
    assert capfd.readouterr().out == "from 0\n"


def test_main_first_lets_worker_0_finish_before_the_others_begin(tmp_path):
    def work(world):
        with world.main_first():
            existed = os.path.exists("download")
            open("download", "a").close()
        return existed

    assert on_all(3, work) == [False, True, True]


def test_the_users_choice_of_threads_wins(monkeypatch):
    def threads(world):
        return torch.get_num_threads()

    assert on_all(2, threads, threads=3) == [3, 3]
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert on_all(2, threads) == [4, 4]
    assert on_all(2, threads, exact=True) == [1, 1]


def test_a_seed_for_each_worker_is_refused():
    message = error_on(2, lambda world: instep.init(seed=world.rank), kind=instep.MismatchError)
    assert "seed: 0 on worker 0, but 1 on worker 1" in message


def test_gpu_workers_without_gpus_get_both_numbers():
    message = error_on(2, lambda world: None, device="cuda", kind=instep.UsageError)
    assert "2 GPU workers asked for" in message and "has 0 GPUs" in message


def test_a_process_group_that_exists_is_adopted():
    def work():
        dist.init_process_group("gloo")
        world = instep.init()
        ranks = world.gather(world.rank)
        dist.destroy_process_group()
        return ranks, world.local_size

    assert instep.launch(work, workers=2) == ([0, 1], 2)


@pytest.mark.parametrize(
    "arguments", [{"seed": -1}, {"seed": 0.5}, {"threads": 0}, {"timeout": 0}, {"device": "tpu"}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(instep.UsageError, match=next(iter(arguments))):
        instep.init(**arguments)
