"""Dealing by speed. Only sleeps that dwarf a pass decide a deal here, and no time is asserted."""

import itertools
import random
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import instep
from instep.base.batches import even_deal
from instep.base.speeds import Speeds
from tests.processes import on_all, slow
from tests.reference import cross_entropy, mlp, points, sgd


@given(
    st.lists(st.integers(1, 50), min_size=4, max_size=9),
    st.lists(st.integers(1, 5), min_size=2, max_size=3),
)
def test_a_deal_is_never_worse_than_the_even_one_and_for_equal_costs_near_the_best(costs, measured):
    def longest(deal):
        return max(
            sum(costs[n] for n in run) / speed for run, speed in zip(deal, measured, strict=True)
        )

    (speeds := Speeds(len(measured))).measured = measured
    even = even_deal(len(costs), len(measured), False, False)
    found = speeds.deal(costs, even) or even
    assert list(itertools.chain(*found)) == list(range(len(costs))) and all(found)
    assert longest(found) <= longest(even)
    costs = [1] * len(costs)
    found = speeds.deal(costs, even) or even
    every = itertools.combinations(range(1, len(costs)), len(measured) - 1)
    deals = (
        [range(*pair) for pair in itertools.pairwise([0, *each, len(costs)])] for each in every
    )
    assert longest(found) <= 1.07 * min(map(longest, deals))


def trained(world, client, disturbed):
    """The fingerprint, and how many micro-batches this worker ran in each step."""
    model, ran, choose = mlp(), [], random.Random(world.rank)

    def loss_fn(model, batch):
        ran[-1] += 1
        is_slowed = disturbed and world.rank == len(ran) // 10
        time.sleep(choose.uniform(0.02, 0.04) * is_slowed)
        kept = instep.carried()
        kept["logits"] = model(batch[0] + torch.randn(6)) + 0.5 * kept.get("logits", 0)
        return instep.Mean(cross_entropy(lambda _: kept["logits"], batch), len(batch[0]))

    data = points(24 * 19)
    if client == "trainer":
        loader = instep.Loader(list(data), 24, micro_batch=2, num_workers=1)
        engine = instep.Trainer(world, model, sgd(model), loss_fn, loader, progress=False)
        steps = engine.batches(19)
    else:
        engine = instep.Engine(world, model, sgd(model))
        steps = instep.Dealer(engine, DataLoader(data, 2, num_workers=1), 12).epoch(0)
        if client == "engine":
            steps = (
                list(zip(x.split(2), y.split(2), strict=True)) for x, y in DataLoader(data, 24)
            )
    for step in steps:
        ran.append(0)
        engine.step(step) if client == "trainer" else engine.step(loss_fn, step)
    return instep.fingerprint(model), ran


@pytest.mark.parametrize(("client", "workers"), [("trainer", 2), ("engine", 3), slow("dealer", 2)])
def test_a_slow_worker_gets_less_and_exact_mode_keeps_its_bits(client, workers):
    ((expected, _),) = on_all(1, trained, client, False, exact=True)
    bits, ran = zip(*on_all(workers, trained, client, True, exact=True), strict=True)
    assert set(bits) == {expected} and set(map(sum, zip(*ran, strict=True))) == {12}
    assert sum(min(each) == 1 for each in ran) >= 2, ran


def test_no_worker_is_left_without_work_and_so_without_a_measured_speed():
    (speeds := Speeds(3)).measured = [100.0, 1.0, 100.0]
    assert all(speeds.deal_freely([500, 400, 300, 200]))


@pytest.mark.parametrize("client", ["trainer", slow("dealer")])
def test_workers_that_load_unequally_far_ahead_train_on_each_sample_once(client):
    def work(world):
        model, seen, data = mlp(), [], list(enumerate(points(16 * 12).tensors[0]))

        def loss_fn(model, batch):
            seen.extend(batch[0].tolist())
            time.sleep(0.003 + 0.03 * world.rank)
            return instep.Sum(model(batch[1]).sum() * 0)

        if client == "trainer":
            loader = instep.Loader(data, 16, micro_batch=2, num_workers=world.rank)
            trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader, progress=False)
            for batch in trainer.batches(12):
                trainer.step(batch)
        else:
            engine = instep.Engine(world, model, sgd(model))
            for step in instep.Dealer(engine, DataLoader(data, 2, num_workers=world.rank), 8).epoch(
                0
            ):
                engine.step(loss_fn, step)
        return seen

    assert sorted(itertools.chain(*on_all(2, work))) == list(range(16 * 12))


def test_a_pass_with_a_collective_call_of_its_own_stays_evenly_dealt():
    def work(world):
        def loss_fn(model, x):
            torch.distributed.all_reduce(torch.ones(1))
            time.sleep(0.03 * world.rank)
            return instep.Sum(model(x).sum() * 0)

        engine = instep.Engine(world, model := mlp(), sgd(model))
        for _ in range(10):
            engine.step(loss_fn, list(points(4).tensors[0]))
        return len(engine.share(4))

    assert on_all(2, work) == [2, 2]


def test_a_pass_that_gathers_keeps_an_even_deal():
    def work(world):
        def loss_fn(model, x):
            time.sleep(0.02 * world.rank)
            return instep.Sum(model(x).sum() * len(world.gather(None)))

        engine = instep.Engine(world, model := mlp(), sgd(model))
        for _ in range(9):
            engine.step(loss_fn, list(points(6).tensors[0]))
        return len(engine.share(6))

    assert on_all(2, work) == [3, 3]
