import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import instep
from instep.speedups import tuning
from tests import exact_model
from tests.processes import error_on, on_all, outcome
from tests.reference import (
    OneByOne,
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    sgd,
    train,
)

pytestmark = pytest.mark.warm
DATA = points(64)


def choices(folder):
    return json.loads(Path(folder, "run.json").read_text())["tuning"]


class Counting(OneByOne):
    calls = 0

    def __init__(self, change=lambda inputs: inputs):
        super().__init__(DATA)
        self.change = change

    def __getitem__(self, index):
        self.calls += 1
        inputs, label = self.inner[index]
        return self.change(inputs), label


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("tune", [True, "capture"])
def test_it_has_the_plain_loops_weights_with_fewer_calls(workers, tune):
    def work(world):
        model, data, passes = mlp(), Counting(), []
        optimizer = adamw(model)

        def loss_fn(model, batch):
            passes.append(None)
            return instep.Mean(cross_entropy(model, batch), len(batch[0]))

        trainer = instep.Trainer(
            world, model, optimizer, loss_fn, instep.Loader(data, 4), tune=tune
        )
        data.calls, passes[:] = 0, []
        return train(trainer, 2), data.calls, len(passes), optimizer.param_groups[0]["fused"]

    model, results = mlp(), on_all(workers, work)
    expected = plain_loop(model, adamw(model), cross_entropy, in_order(DATA, 4, 2))
    assert_close([weights for weights, *_ in results], expected)
    assert results[0][1:] == (24, 2 if tune == "capture" else 32, True)


@pytest.mark.parametrize(
    "change",
    [
        lambda inputs: inputs / inputs.abs().max(),
        lambda inputs: inputs.flatten(),
        lambda inputs: inputs + torch.randn(6) * (torch.rand(()) < 0.01),
        lambda inputs: inputs if inputs[0] > 0 else -inputs,
    ],
    ids=["by its own values", "another shape", "a rare draw", "a branch"],
)
def test_a_data_set_that_works_on_one_sample_is_read_by_sample(change):
    def work(world, tune):
        model, loader = mlp(), instep.Loader(Counting(change), 8, shuffle=True)
        return train(instep.Trainer(world, model, sgd(model), cross_entropy, loader, tune=tune))

    assert_close(on_all(1, work, True), on_all(1, work, False)[0])


def test_rows_that_only_begin_with_one_maximum_are_read_by_sample():
    def work(world, tune):
        model, data = mlp(), Counting(lambda inputs: inputs / inputs.max())
        data.inner = points(64)
        data.inner.tensors[0][:8, 0] = 255
        loader = instep.Loader(data, 8)
        return train(instep.Trainer(world, model, sgd(model), cross_entropy, loader, tune=tune))

    assert_close(on_all(1, work, True), on_all(1, work, False)[0])


def with_a_weight(world, weight_at, tune):
    model, loader = mlp(), instep.Loader(DATA, 4)
    trainer = None

    def loss_fn(model, batch):
        return cross_entropy(model, batch) * weight_at(trainer.steps if trainer else 0)

    trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader, tune=tune)
    return train(trainer, 2)


@pytest.mark.parametrize(
    ("tune", "weight_at"),
    [
        (True, lambda step: 1 + (step % 10 == 9)),
        ("capture", lambda _: 1 + (random.random() < 0.15)),
        ("capture", lambda _: 1 + int(np.random.rand() < 0.15)),
    ],
)
def test_a_loss_that_is_not_the_same_in_every_step_is_followed(tune, weight_at):
    tuned, (plain,) = (on_all(1, with_a_weight, weight_at, each) for each in (tune, False))
    assert_close(tuned, plain)


def test_exact_mode_makes_a_fixed_number_of_trial_passes():
    def work(world):
        model, passes = mlp(), []

        def loss_fn(model, batch):
            passes.append(None)
            return cross_entropy(model, batch)

        loader = instep.Loader(DATA, 4, micro_batch=4)
        instep.Trainer(world, model, sgd(model), loss_fn, loader, tune=True)
        return len(passes)

    assert on_all(1, work, exact=True) == [1]


def test_exact_mode_has_one_result_and_a_resume_must_match():
    def work(world, folder, epochs, tune=True):
        exact_model.train(world, folder, epochs, tune=tune)

    on_all(1, work, "whole", 2, exact=True)
    on_all(2, work, "broken", 1, exact=True)
    on_all(3, work, "broken", 2, exact=True)
    assert outcome("broken") == outcome("whole")
    assert choices("whole") == [tuning.CHANNELS_LAST, tuning.FUSED]
    assert "tune was True" in error_on(1, work, "whole", 3, False, exact=True)


def test_a_run_may_be_tuned_at_a_resume_and_then_keeps_its_choices(capfd):
    def work(world):
        for epochs, tune in ((1, False), (2, True), (3, True)):
            exact_model.train(world, "run", epochs, tune=tune)

    on_all(1, work)
    assert capfd.readouterr().err.count("tune has chosen") == 1


def test_a_layout_that_the_model_cannot_take_is_left_out():
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.out = nn.Conv2d(2, 4, 3), nn.Linear(64, 4)

        def forward(self, images):
            return self.out(F.relu(self.conv(images)).view(-1, 64))

    def work(world):
        model, loader = Viewing(), instep.Loader(exact_model.Augmented(8), 4, micro_batch=4)
        options = {"tune": True, "run_dir": "run"}
        train(instep.Trainer(world, model, sgd(model), cross_entropy, loader, **options))

    on_all(1, work, exact=True)
    assert choices("run") == [tuning.FUSED]


def test_the_trials_leave_no_trace():
    def work(world):
        model, loader = exact_model.make_model(), instep.Loader(exact_model.Augmented(8), 4)
        before = instep.fingerprint(model), torch.get_rng_state().tolist()
        instep.Trainer(world, model, sgd(model), exact_model.loss_fn, loader, tune=True)
        unchanged = before == (instep.fingerprint(model), torch.get_rng_state().tolist())
        return unchanged, model[0].weight.grad, torch.backends.mkldnn.enabled

    assert on_all(2, work) == [(True, None, True)] * 2


def test_a_data_set_that_looks_its_index_up_is_read_by_sample():
    class Corrected(OneByOne):
        def __getitem__(self, index):
            inputs, label = self.inner[index]
            return inputs, {60: (label + 1) % 3}.get(index, label)

    def work(world, tune):
        model, loader = mlp(), instep.Loader(Corrected(DATA), 8)
        return train(instep.Trainer(world, model, sgd(model), cross_entropy, loader, tune=tune))

    assert_close(on_all(1, work, True), on_all(1, work, False)[0])


def test_the_trials_leave_other_modules_as_they_were():
    def work(world):
        model, critic = mlp(), nn.BatchNorm1d(3).double()
        loss_fn = lambda m, b: critic(m(b[0])).square().mean()  # noqa: E731
        options = {"tune": True, "state": {"critic": critic}}
        instep.Trainer(world, model, sgd(model), loss_fn, instep.Loader(DATA, 8), **options)
        return int(critic.num_batches_tracked)

    assert on_all(2, work) == [0, 0]
