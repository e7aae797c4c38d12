"""Stop anywhere, resume at any size."""

import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, RandomSampler, TensorDataset

import instep
from tests import exact_model
from tests.processes import (
    contents,
    error_on,
    on_all,
    outcome,
    rows,
    saved_steps,
    summary,
    unnamed_files,
    wait_until,
)
from tests.reference import OneByOne, adamw, assert_close, cross_entropy, mlp, points, train

pytestmark = pytest.mark.sampled(4)


def stopping_at(step, overshoot=0):
    """Saves after `step`, and exits a little later, as a killed run would."""

    def after_step(trainer):
        if trainer.steps == step:
            trainer.save()
        if trainer.steps == step + 1 + overshoot:
            sys.last_value = InterruptedError()  # Or the last steps would be saved at exit.
            sys.exit()

    return after_step


@pytest.mark.any_device
@pytest.mark.parametrize("step", [6, 8], ids=["mid-epoch", "at an epoch's end"])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2)])
def test_exact_mode_resumes_at_any_size(step, before, after, unbroken, capfd):
    on_all(before, exact_model.train, "run", 3, 2, stopping_at(step, overshoot=2), exact=True)
    assert rows("run")[-1]["step"] > step
    on_all(after, exact_model.train, "run", exact=True)
    assert f"resuming at step {step} " in capfd.readouterr().err
    assert outcome("run") == unbroken()


@pytest.mark.any_device
@pytest.mark.parametrize("step", [6, 8])
@pytest.mark.parametrize(
    "sync",
    [
        instep.AllReduce(),
        instep.AllReduce("int8"),
        instep.LocalSGD("epoch"),
        instep.DiLoCo(5),
        instep.DiLoCo(5, compress="int8"),
    ],
    ids=repr,
)
@pytest.mark.thinned(2)
def test_every_strategy_resumes_bit_for_bit_at_the_same_size(sync, step):
    def work(world, folder, after_step=None):
        return exact_model.train(world, folder, 3, 0, after_step, sync=sync, balance=False)

    on_all(2, work, "whole")
    on_all(2, work, "broken", stopping_at(step))
    on_all(2, work, "broken")
    assert outcome("broken") == outcome("whole")


@pytest.mark.any_device
def test_a_round_goes_on_where_it_was_saved():
    def work(world, stop):
        agreed = []

        def after_step(trainer):
            if len(set(world.gather(instep.fingerprint(trainer.model)))) == 1:
                agreed.append(trainer.steps)
            stop(trainer)

        exact_model.train(world, "run", 3, 0, after_step, sync=instep.LocalSGD(4))
        return agreed

    on_all(2, work, stopping_at(6))
    assert on_all(2, work, lambda trainer: None) == [[8, 12]] * 2


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
def test_replicas_at_another_size_start_from_the_average_and_say_so(before, after, capfd):
    def work(world, after_step):
        return exact_model.train(world, "run", 3, 0, after_step, sync=instep.DiLoCo(4))

    on_all(before, work, stopping_at(6))
    assert len(set(on_all(after, work, None))) == 1
    assert f"and now has {after}, so it starts a round from their average" in capfd.readouterr().err
    assert [row["step"] for row in rows("run")] == list(range(1, 13))


def simple(world, folder="run", epochs=2, steps=None, loader=None, model=None, **options):
    model, loader = model or mlp(), loader or instep.Loader(points(20), 4, shuffle=True)
    trainer = instep.Trainer(
        world, model, adamw(model), cross_entropy, loader, run_dir=folder, **options
    )
    seen = []
    for epoch in trainer.epochs(epochs, steps=steps):
        for batch in epoch:
            trainer.step(batch)
            seen.append((epoch.index, trainer.steps))
    return seen


def test_larger_limits_extend_a_run_and_equal_ones_change_nothing():
    on_all(2, simple, "whole", 3)
    assert on_all(2, simple, "run", 3, 3)[0] == [(0, 1), (0, 2), (0, 3)]
    assert summary("run")["steps"] == 3
    assert on_all(2, simple, "run", 3, 5)[0] == [(0, 4), (0, 5)]
    assert on_all(2, simple, "run", 2)[0] == [(1, step) for step in range(6, 11)]
    before = contents("run")
    assert on_all(1, simple, "run", 2)[0] == on_all(1, simple, "run", 1)[0] == []
    assert contents("run") == before
    on_all(2, simple, "run", 3)
    assert outcome("run") == outcome("whole")


def test_a_run_that_finished_early_trains_no_further(unbroken):
    def stop_early(trainer):
        if trainer.steps == 6:
            trainer.finish()

    first = on_all(2, exact_model.train, "run", 3, 0, stop_early, exact=True)
    assert (summary("run")["steps"], summary("run")["fingerprint"]) == (6, first[0])
    before = contents("run")
    assert on_all(3, exact_model.train, "run", 9, exact=True)[0] == first[0] != unbroken()[0]
    assert contents("run") == before


@pytest.mark.any_device
def test_break_is_a_pause():
    def work(world):
        model, loader = mlp(), instep.Loader(points(20), 4, shuffle=True)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, run_dir="run")
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 3:
                    break
            break
        assert not os.path.exists("run/model.pt")
        world.barrier()
        train(trainer, 2)

    on_all(2, work)
    on_all(2, simple, "whole")
    assert outcome("run") == outcome("whole")


class Recording(OneByOne):
    def __init__(self, inner):
        super().__init__(inner)
        self.asked = []

    def __getitem__(self, index):
        self.asked.append(index)
        return super().__getitem__(index)


def test_a_resume_is_a_seek():
    def work(world, steps):
        simple(
            world, epochs=1, steps=steps, loader=instep.Loader(data := Recording(points(100)), 4)
        )
        return data.asked

    on_all(1, work, 23)
    # The first few are those by which the data set is known again.
    assert on_all(1, work, None) == [[0, 14, 28, 42, 56, 70, 84, 99, *range(92, 100)]]


class Shuffling(IterableDataset):
    def __iter__(self):
        return (points(20)[index] for index in torch.randperm(20))


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda: instep.Loader(Shuffling(), 4),
        lambda: instep.Loader(
            points(20), 4, sampler=RandomSampler(range(20), generator=torch.Generator())
        ),
        lambda: instep.Loader(points(700), 4, shuffle=True),
    ],
    ids=["a stream", "a sampler with its own generator", "tensors indexed in blocks"],
)
def test_every_kind_of_order_resumes(make_loader):
    def work(world, folder, steps):
        simple(world, folder, 20, steps, make_loader())

    on_all(2, work, "whole", 90)
    for steps in (7, 70, 90):
        on_all(2, work, "broken", steps)
    assert outcome("broken") == outcome("whole")


def with_relu(model):
    model[1] = torch.nn.ReLU()
    return model


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: {"world": instep.init(seed=1)}, "seed was 0 and is now 1"),
        (
            lambda: {"loader": instep.Loader(points(20), 5, shuffle=True)},
            "global_batch was 4 and is now 5",
        ),
        (
            lambda: {"loader": instep.Loader(points(21), 4, shuffle=True)},
            "length was 20 and is now 21",
        ),
        (lambda: {"model": mlp(hidden=9)}, "0.weight was float64[8, 6] and is now float64[9, 6]"),
        (lambda: {"model": with_relu(mlp())}, "the layer 1 was Tanh and is now ReLU"),
        (lambda: {"state": {"best": {}}}, "state was empty and is now best"),
        (lambda: {"config": {"lr": 2}}, "the setting lr was none and is now 2"),
    ],
)
def test_another_run_in_the_same_folder_is_refused(change, words):
    on_all(1, simple)
    before = contents("run")
    work = lambda world: simple(**{"world": world, "epochs": 3} | change())  # noqa: E731
    assert words in error_on(2, work, kind=instep.CheckpointError)
    assert contents("run") == before


def test_a_resume_with_other_arithmetic_is_warned_of(capfd):
    on_all(1, exact_model.train, "run", 1, exact=True)
    on_all(1, exact_model.train, "run", 2, exact=True, threads=2)
    assert "'threads': 2}, so its bits will differ" in capfd.readouterr().err


def checkpoints(folder="run"):
    events = rows(folder, "timeline.jsonl")
    return [event["step"] for event in events if event["event"] == "checkpoint"]


def test_checkpoints_by_steps_and_only_the_last_few_are_kept():
    on_all(2, lambda world: simple(world, checkpoint_every=3))
    assert checkpoints() == [3, 6, 9, 10]
    assert saved_steps("run") == [6, 9, 10] and unnamed_files("run") == []


def test_checkpoints_by_time_follow_worker_0s_clock():
    on_all(3, lambda world: simple(world, checkpoint_every=timedelta(microseconds=1)))
    assert checkpoints() == [*range(1, 11), 10]


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR1, 143), (signal.SIGINT, 130)]
)
def test_a_signal_to_one_worker_saves_at_the_next_step(number, status, unbroken):
    def after_step(trainer):
        if trainer.steps == 5 and trainer.world.rank == 2:
            os.kill(os.getpid(), number)

    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        on_all(3, exact_model.train, "run", 3, 2, after_step, exact=True)
    assert getattr(stop.value, "code", 130) == status
    assert checkpoints() == [6] and not Path("run/model.pt").exists()
    on_all(2, exact_model.train, "run", exact=True)
    assert outcome("run") == unbroken()


def test_a_signal_stops_replicas_inside_a_round():
    def work(world, folder, signals):
        def after_step(trainer):
            if signals and trainer.steps == 2 and world.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            if signals and trainer.steps > 2:
                # Stand still until the watchdogs have agreed, however busy the machine is.
                wait_until(lambda: world.job.watchdog._scheduled or trainer.steps > 3)

        model, loader = mlp(), instep.Loader(points(200), 4)
        trainer = instep.Trainer(
            world,
            model,
            adamw(model),
            cross_entropy,
            loader,
            run_dir=folder,
            sync=instep.LocalSGD(1000),
        )
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
                after_step(trainer)

    with pytest.raises(SystemExit):
        on_all(2, work, "run", True)
    assert 2 <= checkpoints()[0] <= 4
    on_all(2, work, "run", False)
    on_all(2, work, "whole", False)
    assert outcome("run") == outcome("whole")


def with_a_nan(world, **options):
    inputs, labels = points(12).tensors
    inputs[7] = torch.nan
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3).double())
    loader = instep.Loader(TensorDataset(inputs, labels), 4, micro_batch=2)
    simple(world, epochs=1, loader=loader, model=model, checkpoint_every=1, **options)
    return model.state_dict()


@pytest.mark.any_device
def test_a_nan_stops_all_workers_and_names_the_step():
    assert "NaN or infinite at step 2 " in error_on(3, with_a_nan, kind=instep.NonFiniteError)
    assert checkpoints() == [1]


@pytest.mark.any_device
def test_a_nan_is_skipped_by_all_workers_and_leaves_no_trace():
    def without_that_batch(world):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(3).double())
        loader = instep.Loader(points(12), batch_sampler=[range(4), range(8, 12)], micro_batch=2)
        simple(world, None, 1, loader=loader, model=model)
        return model.state_dict()

    results = on_all(3, lambda world: with_a_nan(world, on_nonfinite="skip"))
    assert_close(results, on_all(1, without_that_batch)[0])
    assert [(row["loss"] is None, "skipped" in row) for row in rows("run")] == [
        (0, 0),
        (1, 1),
        (0, 0),
    ]


@pytest.mark.any_device
def test_no_checkpoint_holds_a_nan_weight():
    def spoil(trainer):
        if trainer.steps == 2:
            trainer.model[0].bias.data[0] = torch.inf

    def work(world):
        exact_model.train(world, "run", 1, 0, spoil, checkpoint_every=1)

    assert "weights of 0.bias" in error_on(2, work, kind=instep.NonFiniteError)
    assert saved_steps("run") == [1]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.long
def test_a_compiled_model_trains_and_is_exported_under_plain_keys():
    def work(world, compiles):
        model = torch.compile(mlp(), backend="eager") if compiles == "model" else mlp()
        loader = instep.Loader(points(8), 4)
        trainer = instep.Trainer(
            world,
            model,
            adamw(model),
            cross_entropy,
            loader,
            compile=compiles == "loss",
            run_dir=compiles,
        )
        train(trainer)
        trainer.export(f"exported/{compiles}.pt")

    for compiles in ("nothing", "model", "loss"):
        on_all(1, work, compiles)
        for path in (f"exported/{compiles}.pt", f"{compiles}/model.pt"):
            (plain := mlp(seed=9)).load_state_dict(torch.load(path, weights_only=True), strict=True)
            assert instep.fingerprint(plain) == summary(compiles)["fingerprint"]
            assert_close([plain.state_dict()], torch.load("nothing/model.pt"))


def test_the_summary_has_the_last_evaluation_even_after_the_loop():
    def work(world):
        model, loader = mlp(), instep.Loader(points(8), 4)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, run_dir="run")
        train(trainer)
        trainer.evaluate(lambda m, b: {"value": 1.0}, loader)
        trainer.evaluate(lambda m, b: {"value": 2.0}, loader)

    for _ in range(2):
        on_all(2, work)
        found = json.loads(Path("run/summary.json").read_text())
        assert (found["steps"], found["workers"], found["metrics"]) == (2, 2, {"value": 2})
        assert found["samples_per_second"] > 0
        assert [(r.get("eval/value"), r.get("eval2/value")) for r in rows("run")] == [
            (None, None),
            (1, 2),
        ]


@pytest.mark.any_device
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("layouts", [(0, 1), (1, 0)], ids=["to channels-last", "from it"])
def test_a_fused_optimizer_resumes_in_another_memory_layout(kind, layouts):
    def work(world, folder, epochs, channels_last):
        images = TensorDataset(torch.randn(8, 2, 3, 3).double(), torch.arange(8) % 3)
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten()).double()
        if channels_last:
            model.to(memory_format=torch.channels_last)
        momentum = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        optimizer = kind(model.parameters(), 0.1, fused=True, **momentum)
        loader = instep.Loader(images, 4)
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader, run_dir=folder)
        return train(trainer, epochs)

    (whole,) = on_all(1, work, "whole", 3, False)
    on_all(1, work, "broken", 1, layouts[0])
    assert_close(on_all(2, work, "broken", 3, layouts[1]), whole)


def test_each_worker_gets_its_own_set_back():
    def work(world, epochs):
        model, seen = mlp(), set()
        options = {"run_dir": "run", "state": {"notes": {"seen": seen}}}
        loader = instep.Loader(points(8), 4)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, **options)
        seen.add((world.rank, epochs))
        train(trainer, epochs)
        return seen

    on_all(2, work, 1)
    assert on_all(2, work, 2) == [{(rank, 1), (rank, 2)} for rank in range(2)]
