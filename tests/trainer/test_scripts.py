"""What scripts do around the loop, and what a resume makes of it."""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import instep
from tests.processes import error_on, on_all, outcome, rows, run, summary, under
from tests.reference import adamw, assert_close, cross_entropy, mlp, points, sizes, train
from tests.trainer.test_resume import checkpoints
from tests.trials import Trial

pytestmark = pytest.mark.sampled(3)

warm = pytest.mark.warm


def scheduled(world, folder, steps, schedule=None, saved=True, rate=0.1, decay=0, **options):
    """The rates of this attempt's steps, and its warnings."""
    model, loader = mlp(), instep.Loader(points(16), 4)
    optimizer = torch.optim.SGD(model.parameters(), rate, weight_decay=decay)
    scheduler = schedule and schedule(optimizer)
    options |= {"state": {"schedule": scheduler} if scheduler and saved else {}}
    trainer = instep.Trainer(
        world, model, optimizer, cross_entropy, loader, run_dir=folder, progress=False, **options
    )
    rates = []
    for epoch in trainer.epochs(9, steps=steps):
        for batch in epoch:
            rates.append(optimizer.param_groups[0]["lr"])
            trainer.step(batch)
            if scheduler:
                scheduler.step()
    return rates, list(world.warnings.values())


def attempt(workers, *arguments, **options):
    return on_all(workers, lambda world: scheduled(world, *arguments, **options))[0]


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 6))


def cosine(length):
    return lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length)


def warm_cosine(length):
    def make(optimizer):
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), cosine(length)(optimizer)]
        return lr_scheduler.SequentialLR(optimizer, parts, [2])

    return make


def refusal(workers, *arguments, **options):
    return error_on(workers, lambda world: scheduled(world, *arguments, **options))


def on_a_plateau(optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    scheduler.step = partial(scheduler.step, 1.0)
    return scheduler


def out_of_sight(optimizer):
    return SimpleNamespace(step=warm_up(optimizer).step)


@warm
@sizes
@pytest.mark.parametrize("schedule", [warm_up, on_a_plateau, out_of_sight])
@pytest.mark.slow
def test_a_scheduler_that_is_not_in_state_is_stopped_before_any_checkpoint(workers, schedule):
    assert "sets the rate is not in `state`" in refusal(workers, "run", 3, schedule, saved=False)
    assert not Path("run/checkpoints").exists()


@warm
def test_a_scheduler_that_is_saved_or_needs_no_saving_is_not():
    assert attempt(1, "a", 3, warm_cosine(9))[1] == []
    assert attempt(1, "b", 3, lambda o: lr_scheduler.ExponentialLR(o, 0.5), saved=False)[1] == []
    assert attempt(1, None, 3, warm_up, saved=False)[1] == []


def averaged_model(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    return average, partial(average.update_parameters, model)


def shadow(model, share=0.01):
    values = copy.deepcopy(model.state_dict())

    def update():
        values.update({k: values[k].lerp(v, share) for k, v in model.state_dict().items()})

    return values, update


def half_copy(model):
    half = copy.deepcopy(model).bfloat16()
    return half, lambda: half.load_state_dict(model.state_dict())


def updates(model):
    bias = model[0].bias.detach().zero_()
    kept = {"before": bias.clone()}
    return kept, lambda: kept.update(move=bias - kept["before"], before=bias.clone())


def twin(model):
    """As a reference that is trained beside it, and rounds otherwise."""
    values = copy.deepcopy(model.state_dict())
    now = model.state_dict()
    return values, lambda: values.update({k: v * (1 + 1e-15) for k, v in now.items()})


def following(world, make, saved=False, folder="run"):
    model = mlp(hidden=16)
    follower, update = make(model)
    options = {"state": {"follower": follower} if saved else {}, "run_dir": folder}
    loader = instep.Loader(points(16), 4)
    trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, **options)
    for batch in trainer.batches(6):
        before = copy.deepcopy((follower, model))
        trainer.step(batch)
        update()
    return trainer.steps, len(before)


@warm
@pytest.mark.parametrize("make", [averaged_model, shadow])
def test_a_moving_average_that_is_not_in_state_is_stopped_before_any_checkpoint(make):
    message = error_on(2, following, make)
    assert 'pass state={"follower": follower}' in message
    assert not Path("run/checkpoints").exists()
    assert (
        on_all(2, following, make, True) == on_all(2, following, make, False, None) == [(6, 2)] * 2
    )


@warm
@pytest.mark.parametrize(
    "make", [half_copy, updates, twin, partial(shadow, share=1), partial(shadow, share=0)]
)
def test_a_copy_of_the_weights_is_not(make):
    assert on_all(2, following, make) == [(6, 2)] * 2


@warm
def test_a_scheduler_can_be_added_to_the_state_of_a_run():
    attempt(1, "run", 2)
    assert "state was empty" in refusal(1, "run", 4, cosine(9))
    assert len(attempt(1, "run", 4, cosine(9), override="state")[0]) == 2


@warm
@sizes
def test_a_changed_rate_is_refused_with_both_values_and_can_be_overridden(workers):
    attempt(workers, "run", 2)
    message = refusal(workers, "run", 4, rate=0.02)
    assert (
        "lr is 0.02 in the script, but 0.1 in the run" in message and 'override=["lr"]' in message
    )
    assert attempt(workers, "run", 4, rate=0.02, override=["lr"]) == ([0.02] * 2, [])
    assert attempt(workers, "run", 6, rate=0.02) == ([0.02] * 2, [])
    change = {"what": "the optimizer's lr", "before": 0.1, "now": 0.02, "step": 2}
    (event,) = (each for each in rows("run", "timeline.jsonl") if each["event"] == "override")
    assert summary("run")["overrides"] == [change] and event.items() >= change.items()


@warm
def test_so_is_a_changed_weight_decay_and_a_rate_behind_a_warm_up():
    attempt(1, "run", 4, warm_up)
    assert "lr is 0.3" in refusal(1, "run", 8, warm_up, rate=0.3)
    assert "weight_decay is 0.5" in refusal(1, "run", 8, warm_up, decay=0.5)
    rates, warnings = attempt(1, "run", 8, warm_up, rate=0.3, override="lr")
    assert (rates, warnings) == (attempt(1, None, 8, warm_up, rate=0.3)[0][4:], [])


@warm
@sizes
@pytest.mark.parametrize("schedule", [cosine, warm_cosine])
def test_a_longer_schedule_is_refused_with_both_lengths_and_can_be_overridden(workers, schedule):
    attempt(workers, "run", 4, schedule(4))
    assert "T_max is 12 in the script, but 4 in the run" in refusal(workers, "run", 5, schedule(12))
    rates, warnings = attempt(workers, "run", 12, schedule(12), override=["schedule"])
    assert (rates, warnings) == (attempt(1, None, 12, schedule(12))[0][4:], [])


@warm
@pytest.mark.parametrize("sync", [instep.AllReduce(), instep.DiLoCo(2)], ids=repr)
def test_an_optimizers_state_goes_back_by_the_parameter_in_whatever_order(sync):
    def work(world, folder, epochs, turn):
        def make(model):
            parameters, first = list(model.named_parameters()), (turn + world.rank) % 4
            return torch.optim.AdamW(parameters[first:] + parameters[:first], 0.01)

        trial = Trial(make_model=lambda: mlp(hidden=6, outputs=6), make_optimizer=make)
        return train(trial.trainer(world, run_dir=folder, sync=sync), epochs)

    on_all(2, work, "run", 1, 0)
    assert_close(on_all(2, work, "run", 2, 2), on_all(2, work, "whole", 2, 0)[0], tolerance=0)


@warm
def test_a_count_that_a_module_in_state_keeps_in_python_outlasts_a_resume():
    def work(world, epochs):
        (average := mlp()).updates = 0
        trainer = Trial().trainer(world, run_dir="run", state={"average": average})
        for batch in trainer.batches(3 * epochs):
            trainer.step(batch)
            average.updates += 1
        return average.updates

    assert (on_all(2, work, 1), on_all(1, work, 2)) == ([3, 3], [6])


class Counting:
    """A schedule of the user's own."""

    def __init__(self, optimizer):
        self.optimizer, self.state = optimizer, {"t": 0, "base": optimizer.param_groups[0]["lr"]}

    def step(self):
        self.state["t"] += 1
        self.optimizer.param_groups[0]["lr"] = self.state["base"] * self.state["t"]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@warm
def test_an_override_keeps_the_progress_of_a_schedule_that_cannot_be_replayed():
    attempt(1, "run", 4, Counting)
    rates, warnings = attempt(1, "run", 7, Counting, rate=0.01, override=["lr", "schedule"])
    assert (rates[1:], warnings) == (pytest.approx([0.05, 0.06]), [])


@warm
def test_a_dict_that_begins_with_the_models_own_tensors_does_not_overwrite_them():
    def work(world, steps):
        model, zero = mlp(), torch.zeros(2)
        best = {"weights": model.state_dict(), "h": zero, "c": zero, "same": model[0].weight}
        trial = Trial(make_model=lambda: model)
        trainer = trial.trainer(world, run_dir="run", state={"best": best})
        for epoch in trainer.epochs(1, steps=steps):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 1:
                    best.update(weights=copy.deepcopy(model.state_dict()), c=zero + 1)
        assert best.pop("same") is model[0].weight
        return model.state_dict(), best

    torch.testing.assert_close(*(on_all(1, work, 2)[0] for _ in range(2)), rtol=0, atol=0)


@warm
def test_config_can_be_changed_on_purpose():
    attempt(2, "run", 2, config={"noise": 1, "old": 0})
    attempt(2, "run", 3, config={"noise": 2}, override=["config"])
    attempt(2, "run", 4, config={"noise": 2})
    assert json.loads(Path("run/run.json").read_text())["config"] == {"noise": 2}
    changes = [(each["what"], each["before"], each["now"]) for each in summary("run")["overrides"]]
    assert changes == [("the setting noise", 1, 2), ("the setting old", 0, None)]


@warm
def test_state_that_differs_between_workers_comes_back_to_each():
    def work(world, epochs, **options):
        own, same = {"total": torch.zeros(())}, {"epochs": 0}
        trainer = Trial().trainer(world, run_dir="run", state={"own": own, "same": same}, **options)
        restored = own["total"].item()
        own["total"] += 1 + world.rank
        train(trainer, epochs)
        return restored, trainer.summary["warnings"]

    on_all(3, work, 1)
    assert on_all(3, work, 2) == [(1, []), (2, []), (3, [])]
    assert "state['own'] differed" in error_on(2, work, 3, kind=instep.CheckpointError)
    assert on_all(2, lambda world: work(world, 3, override="state")) == [(2, [])] * 2


@warm
@sizes
@pytest.mark.parametrize("guarded", [False, True])
def test_code_at_the_top_of_a_resumed_epoch(workers, guarded):
    def work(world, steps):
        optimizers = []
        make = lambda model: optimizers.append(torch.optim.SGD(model.parameters(), 0.8))  # noqa: E731
        trainer = Trial(make_optimizer=lambda m: make(m) or optimizers[0]).trainer(
            world, run_dir="r"
        )
        for epoch in trainer.epochs(3, steps=steps):
            if not (guarded and epoch.resumed):
                optimizers[0].param_groups[0]["lr"] /= 2
            for batch in epoch:
                trainer.step(batch)
        return optimizers[0].param_groups[0]["lr"], trainer.summary["warnings"]

    assert on_all(workers, work, 4)[0] == (0.2, [])
    assert on_all(workers, work, None)[0] == (0.1, [])


@warm
def test_code_there_that_changes_the_model_again_is_stopped():
    def work(world, steps):
        trainer = Trial().trainer(world, run_dir="run")
        for epoch in trainer.epochs(3, steps=steps):
            trainer.model[0].weight.data *= 0.5
            for batch in epoch:
                trainer.step(batch)

    on_all(2, work, 4)
    assert "changed the model a second time" in error_on(2, work, None, kind=instep.UsageError)
    assert checkpoints() == [4]


def until(trainer, steps):
    for epoch in trainer.epochs(99):
        for batch in epoch:
            trainer.step(batch)
            if trainer.steps == steps:
                return


@sizes
def test_a_script_that_ends_after_a_break_has_its_last_step_saved(workers):
    on_all(workers, lambda world: until(Trial().trainer(world, run_dir="run"), 5), exact=True)
    assert checkpoints() == [5]
    for folder in ("run", "whole"):
        on_all(1, lambda w, f: train(Trial().trainer(w, run_dir=f), 3), folder, exact=True)
    assert outcome("run") == outcome("whole")


def test_but_not_one_that_fails_or_has_changed_its_model_since(capfd):
    def failing(world):
        until(Trial().trainer(world, run_dir="run"), 5)
        return 1 / world.rank

    def changing(world):
        until(trainer := Trial().trainer(world, run_dir="run"), 5)
        trainer.model.load_state_dict(mlp(seed=7).state_dict())

    assert "ZeroDivisionError" in error_on(2, failing)
    on_all(2, changing)
    assert not Path("run/checkpoints").exists()
    assert capfd.readouterr().err.count("the steps after step 0 are not saved") == 1


def test_nor_does_it_save_over_a_later_trainer():
    def work(world):
        until(Trial().trainer(world, run_dir="run"), 5)
        train(Trial().trainer(world, run_dir="run"))

    on_all(2, work)
    assert checkpoints() == [3]


def flattened(trainer):
    for epoch in trainer.epochs(99):
        yield from epoch


@sizes
def test_loops_that_are_read_with_next_save_and_log_as_nested_ones_do(workers, capfd):
    def work(world):
        trainer = Trial().trainer(world, run_dir="run")
        sys.batches = flattened(trainer)  # It lives as long as a script's variable would.
        for _ in range(4):
            trainer.step(next(sys.batches))
        trainer.save(now=True)
        saved = checkpoints() if world.is_main else None
        trainer.step(next(sys.batches))
        trainer.log(last=1)
        return saved

    assert on_all(workers, work)[0] == [4]
    assert checkpoints()[-1] == 5 and "Error" not in capfd.readouterr().err
    assert [(row["step"], "last" in row) for row in rows("run")] == [
        (n, n == 5) for n in range(1, 6)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "workers"), [("python", 1), ("torchrun", 2)])
def test_both_hold_when_python_itself_ends_the_script(launcher, workers):
    Path("script.py").write_text(
        "import instep\nfrom tests.trainer.test_scripts import Trial, flattened, until\n"
        "world = instep.init()\nuntil(Trial().trainer(world, run_dir='broken'), 5)\n"
        "trainer = Trial().trainer(world, run_dir='flat')\nbatches = flattened(trainer)\n"
        "for _ in range(4):\n    trainer.step(next(batches))\n"
    )
    assert "Error" not in run(*under(launcher, workers, "script.py"))
    assert (checkpoints("broken"), checkpoints("flat"), len(rows("flat"))) == ([5], [4], 4)
