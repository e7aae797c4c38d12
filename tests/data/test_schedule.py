"""A global batch that grows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import instep
from instep.data.schedule import Schedule
from tests.processes import error_on, on_all
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, sgd, train

pytestmark = pytest.mark.warm
SCHEDULE = {0: 6, 2: 12, 5: 18}
sizes = st.integers(1, 9)


def walked(schedule, step, samples, drop_last):
    bounds = [0]
    while bounds[-1] < samples:
        size = schedule[max(each for each in schedule if each <= step + len(bounds) - 1)]
        if drop_last and bounds[-1] + size > samples:
            break
        bounds.append(bounds[-1] + size)
    return bounds


@given(
    sizes,
    st.dictionaries(st.integers(1, 20), sizes),
    st.integers(0, 25),
    st.integers(1, 60),
    st.booleans(),
)
def test_an_epochs_bounds(first, later, step, samples, drop_last):
    bounds = Schedule(schedule := {0: first} | later).bounds(step, samples, drop_last)
    assert [bounds[n] for n in range(len(bounds))] == walked(schedule, step, samples, drop_last)


def trained(world, kind, run_dir, steps):
    data, seen = points(45), []
    given = {
        "tensors": data,
        "rows": list(data),
        "stream": instep.Stream(lambda lane, lanes: list(data)[lane::lanes], window=12),
    }[kind]
    model, loader = mlp(), instep.Loader(given, SCHEDULE, micro_batch=2)
    trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir=run_dir)
    for batch in trainer.batches(steps):
        seen.append(sum(map(len, trainer.map(lambda _, rows: rows[1], batch))))
        trainer.step(batch)
    return instep.fingerprint(model), seen, model.state_dict()


@pytest.mark.parametrize("kind", ["tensors", "rows", "stream"])
def test_it_has_the_plain_loops_weights_and_the_same_bits_over_a_resume(kind):
    ((bits, seen, weights),) = on_all(1, trained, kind, None, 9, exact=True)
    assert seen == [6, 6, 12, 12, 9, 18, 18, 9, 18]
    on_all(2, trained, kind, "run", 6, exact=True)
    assert on_all(3, trained, kind, "run", 9, exact=True)[0][:2] == (bits, seen[6:])
    batches = [each.tolist() for each in torch.arange(108).remainder(45).split(seen)]
    loader = DataLoader(points(45), batch_sampler=batches)
    assert_close([weights], plain_loop(model := mlp(), sgd(model), cross_entropy, loader))


def test_a_batch_that_is_assigned_or_a_schedule_with_no_start_is_refused():
    with pytest.raises(instep.UsageError, match="1000: 8"):
        instep.Loader(points(9), 4).global_batch = 8
    with pytest.raises(instep.UsageError, match="begin at step 0"):
        instep.Loader(points(9), {5: 4})


def counting(world, seen, lengths, schedule, **options):
    def loss_fn(model, x):
        kept = instep.carried()
        kept["steps"] = kept.get("steps", 0) + 1
        seen.extend((int(each), kept["steps"]) for each in x)
        return instep.Sum(model(x).sum() * 0)

    def lane(number, lanes):
        return [torch.tensor([float(lanes * n + number)]) for n in range(lengths[number])]

    model, drops = torch.nn.Linear(1, 1), options.pop("drop_last", False)
    loader = instep.Loader(instep.Stream(lane), schedule, micro_batch=2, drop_last=drops)
    return instep.Trainer(world, model, sgd(model), loss_fn, loader, progress=False, **options)


def test_a_growing_stream_gives_a_batch_again_that_a_break_left_untrained():
    def work(world):
        trainer = counting(world, seen := [], [32, 32], {0: 4, 1: 8})
        for stops_at in (2, None):
            for batch in trainer.batches(4):
                if trainer.steps == stops_at:
                    break
                trainer.step(batch)
        return [sample for sample, _ in seen]

    assert sorted(sample for each in on_all(2, work) for sample in each) == list(range(28))


def test_a_batch_that_outgrows_its_stream_is_named():
    def work(world):
        train(counting(world, [], [6, 6], {0: 4, 1: 16}, drop_last=True), 3)

    assert "shorter than the batch" in error_on(2, work, kind=instep.DataError)


def test_carried_state_outlasts_a_resume_after_worker_0s_lane_has_ended():
    def work(world, steps):
        trainer = counting(world, seen := [], [2, 30], 4, run_dir="run")
        for batch in trainer.batches(steps):
            trainer.step(batch)
        return seen[-1:]

    on_all(2, work, 3)
    assert on_all(1, work, 4) == [[(15, 3)]]  # It began anew when the batch shrank, at step 2.
