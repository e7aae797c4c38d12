"""What a worker's cost is in a large job, by simulation, and with 64 real workers."""

import math
import os
from operator import add

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import instep
from instep.comm.watchdog.diagnosis import EXIT
from instep.comm.watchdog.pace import Pace
from instep.errors import Verdict
from tests import exact_model
from tests.processes import on_all, outcome, rows, slow, wait_until
from tests.reference import adamw, cross_entropy, mlp, points, train
from tests.simulation import Job

SIZES = [100, slow(1024)]


@pytest.fixture(scope="module")
def small_job():
    return Job(20)


@pytest.mark.parametrize("size", SIZES)
def test_joining_and_checking_cost_a_worker_the_same_at_any_size(size):
    job = Job(size)
    assert job.workers[-1].met.shared["hosts"][1] == list(range(8, 16))
    assert job.workers[9].met.own["cores"] == 4
    assert job.counts("joining")[1]["requests"] == 8

    def check(worker):
        worker.group.require_same("a check", {"the seed": 0})
        return worker.group.combine("a count", 1, add), worker.group.scan("sizes", [worker.rank])

    expected = [(size, ([sum(range(rank))], [sum(range(size))])) for rank in range(size)]
    assert job.run("checks", check) == expected
    for counts in job.counts("checks"):
        assert counts["peers"] <= 9 and counts["messages"] <= 27 and counts["bytes"] <= 27 * 1024


def test_every_exchange_of_objects_on_a_deep_tree():
    job, ranks = Job(83), list(range(83))

    def work(worker):
        group, rank = worker.group, worker.rank
        return (
            group.gather("gather", "x" * 30 * rank),
            [group.broadcast("broadcast", [rank] * 900, source)[0] for source in (0, 13, 82)],
            group.through_first("ask", rank, lambda values: values[::-1]),
            group.first_two("two", rank in (50, 70)),
            group.differing("names", {"a": 0, "b": rank == 81, "c": rank > 0}),
        )

    for rank, result in enumerate(job.run("objects", work)):
        gathered = ["x" * 30 * each for each in ranks]
        assert result == (gathered, [0, 13, 82], 82 - rank, {0: False, 50: True}, ["b", "c"])

    def other_call(worker):
        with pytest.raises(instep.MismatchError) as caught:
            worker.group.gather("evaluate" if worker.rank == 47 else "barrier")
        return str(caught.value)

    (message,) = set(job.run("objects", other_call))
    assert "0, 1, 2, 3, 4 and 77 more: barrier" in message and "worker 47: evaluate" in message


@settings(max_examples=60)
@given(workers=st.integers(2, 20), leaves=st.integers(1, 70), length=st.integers(1, 50))
@pytest.mark.slow
def test_the_exact_sum_has_the_trees_bits(small_job, workers, leaves, length):
    assert small_job.exact_sum("sum", workers, leaves, length)


@pytest.mark.parametrize("size", [64, slow(1024)])
@pytest.mark.thinned(3)
def test_a_sum_sends_a_rings_bytes_in_logarithmically_many_messages(size):
    job, length = Job(size), 8 * size
    assert job.exact_sum("exact", size, 3 * size + 5, length)
    odd = job.workers[: size - 5]
    sums = job.run("plain", lambda each: each.add(range(len(odd)), [torch.ones(length)]), odd)
    assert all(torch.equal(each, torch.full((length,), len(odd))) for each in sums)
    for stage in ("exact", "plain"):
        for counts in job.counts(stage):
            assert counts["messages"] <= 4 * math.log2(size)
            assert counts["bytes"] <= 1.1 * 2 * 4 * length


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_a_stuck_worker_is_named_in_a_few_lines(size):
    with Job(size).watched(timeout=10) as job:
        job.stall(stuck := size - 3)
        assert all(worker.ended.wait(60) for worker in job.workers)
    (text,) = {worker.verdict.text for worker in job.workers}
    assert text.startswith(f"worker {stuck} on node{stuck // 8} is stuck or slow at train.py:31.")
    assert len(text.splitlines()) == 3 and len(job.workers[0].warnings) == 1


@pytest.mark.slow
def test_requests_paces_and_the_end_cross_a_deep_tree():
    with Job(83).watched(timeout=60) as job:
        wait_until(lambda: not any(worker.relay._expected for worker in job.workers))
        for worker in job.workers:
            worker.held = 9 if worker.rank == 81 else 7
            worker.pace = Pace(worker.rank, 1.0 + (worker.rank == 60), 0.0, 4)
        job.workers[40].relay.to_coordinator(requests=2)
        wait_until(lambda: {worker.released for worker in job.workers} == {(9, 2)})
        wait_until(lambda: job.workers[0].relay.paces().workers == 83)
        assert job.workers[0].relay.paces().slowest[0].rank == 60
        for worker in job.workers:
            assert not job.workers[0].ended.is_set()
            worker.calls(EXIT).__enter__()
            worker.relay.report_exit()
        assert all(worker.ended.wait(60) and worker.verdict is None for worker in job.workers)


@pytest.mark.parametrize(("dead", "printer"), [(12, 0), (0, 1)])
def test_all_learn_of_a_dead_worker_that_others_report_through(dead, printer):
    with Job(83).watched(timeout=60) as job:
        wait_until(lambda: not any(worker.relay._expected for worker in job.workers))
        victim = job.workers.pop(dead).relay
        assert victim._below
        victim._is_over = True
        for connection in filter(None, (victim._above, *victim._below)):
            connection.socket.shutdown(2)
        assert all(worker.ended.wait(60) for worker in job.workers)
    victim.close_sockets()
    for worker in job.workers:
        assert isinstance(worker.verdict, Verdict) and worker.printer == printer
        assert worker.verdict.text.startswith(f"worker {dead} on node{dead // 8} died")


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.long
def test_64_real_workers_have_one_workers_bits_and_few_descriptors(unbroken):
    def all_busy(world):
        model, loader = mlp(), instep.Loader(points(300), 150, micro_batch=1)
        train(instep.Trainer(world, model, adamw(model), cross_entropy, loader))
        return instep.fingerprint(model)

    def work(world):
        counts = []

        def count(_):
            counts.append(len(os.listdir("/proc/self/fd")))

        exact_model.train(world, "run", 1, after_step=count, checkpoint_every=2)
        return all_busy(world), max(counts)

    fingerprints, descriptors = zip(*on_all(64, work, exact=True), strict=True)
    assert set(fingerprints) == set(on_all(1, all_busy, exact=True)) and max(descriptors) <= 80
    assert outcome("run") == unbroken(1)
    assert len(rows("run", "timeline.jsonl")[-1]["workers"]) == 64
