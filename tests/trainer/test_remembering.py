"""What a resume must bring back or refuse, besides the state dicts."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler, swa_utils

import instep
from tests.processes import contents, error_on, on_all
from tests.reference import adamw, assert_close, cross_entropy, mlp, points, sgd

pytestmark = pytest.mark.warm


def trainer_for(world, model, folder, optimizer=None, loss_fn=cross_entropy, data=None, **options):
    loader = instep.Loader(data or points(16), 4, micro_batch=2)
    options |= {"run_dir": folder, "progress": False}
    return instep.Trainer(world, model, optimizer or sgd(model), loss_fn, loader, **options)


def go(trainer, steps, after_step=lambda: None):
    for batch in trainer.batches(steps):
        trainer.step(batch)
        after_step()
    return trainer


def assert_resumes(work):
    on_all(2, work, "broken", 6, 0)
    assert_close(on_all(2, work, "broken", 10, 1), on_all(2, work, "whole", 10, 0)[0], tolerance=0)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.norm = mlp(), nn.BatchNorm1d(3).double().eval()
        self.temperature, self.doubles, self.is_ready, self.history = 2.0, False, False, []
        self.net.length, self.net.cache, self.count, self.threshold = 0, {}, 0, None
        self.net.gain = 1.0
        self.register_buffer("mask", torch.ones(3), persistent=False)
        self.register_buffer("wide", torch.arange(3.0).expand(2, -1))
        self.register_buffer("late", None)

    def forward(self, x):
        if not self.is_ready:
            self.is_ready, self.net[1].tanh = True, torch.tanh
        if self.net.length < len(x):
            self.net.length, self.net.cache["zeros"] = len(x), torch.zeros(len(x), 3)
        logits = self.net[1].tanh(self.norm(self.net(x))) + self.net.cache["zeros"][: len(x)]
        scale = (1 + self.doubles + self.count / 9 + (self.late is not None)) / self.temperature
        return logits * self.mask * scale * self.net.gain


def test_a_layer_has_what_the_loop_has_set_and_makes_its_caches_anew():
    def work(world, folder, steps, _):
        trainer = trainer_for(world, model := Scaled(), folder)

        def after_step():
            model.temperature *= np.exp(-0.1)
            model.count, model.threshold = model.count + 1, np.mean([1.0])
            model.history.append(0.5)
            model.mask.mul_(0.9)
            model.net.gain *= 0.9
            if trainer.steps == 3:
                model.doubles, model.late = True, torch.ones(2)
                model.norm.train()

        return go(trainer, steps, after_step).model.state_dict()

    assert_resumes(work)


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.shadow, self.count = [p.detach().clone() for p in model.parameters()], torch.tensor(0)

    def update(self, model):
        self.count += 1
        for mine, now in zip(self.shadow, model.parameters(), strict=True):
            mine.lerp_(now.detach(), 1 / int(self.count))


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3).double())
        self.register_buffer("window", torch.ones(3).expand(2, -1))

    def forward(self, model, batch):
        logits = model(batch[0]) - self.centre.clone()
        self.centre += 0.3 * logits.detach().mean(0)
        return instep.Mean(nn.functional.cross_entropy(logits, batch[1]), len(logits))


def test_a_named_module_has_its_plain_tensors_and_a_loss_its_buffers():
    def work(world, folder, steps, _):
        average, loss = Average(model := mlp()), Centring()
        options = {"state": {"average": average}, "buffers": {"*centre": "mean"}}
        trainer = trainer_for(world, model, folder, loss_fn=loss, **options)
        go(trainer, steps, partial(average.update, model))
        return dict(enumerate([*average.shadow, loss.centre]))

    assert_resumes(work)


def test_each_worker_gets_its_own_attributes_back():
    def work(world, steps):
        (tally := nn.Module()).total = torch.zeros(())
        trainer = trainer_for(world, mlp(), "run", state={"tally": tally})
        go(trainer, steps, lambda: tally.total.add_(1 + world.rank))
        return tally.total.item()

    assert (on_all(2, work, 2), on_all(2, work, 5)) == ([2, 4], [5, 10])


def with_heads(world, folder, steps, is_reversed, is_named=True):
    model, heads = mlp(), nn.Sequential(*(nn.Linear(3, 3, bias=False).double() for _ in "ab"))
    listed = list(heads.parameters())[:: -1 if is_reversed else 1]
    optimizer = torch.optim.Adam([*model.parameters(), *listed], 0.01)

    def loss_fn(model, batch):
        return cross_entropy(lambda x: heads(model(x)), batch)

    state = {"heads": heads} if is_named else {}
    go(trainer_for(world, model, folder, optimizer, loss_fn, state=state), steps)
    return heads.state_dict()


def test_parameters_outside_the_model_go_back_by_name_or_are_refused_in_another_order():
    assert_resumes(with_heads)
    on_all(2, with_heads, "run", 2, False, False)
    assert "another order than it did" in error_on(2, with_heads, "run", 4, True, False)
    message = error_on(2, lambda world: with_heads(world, None, 1, world.rank))
    assert "another order on some workers" in message


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


@pytest.mark.parametrize(
    "change", [lambda m: m.__setitem__(1, Swish()), lambda m: m.append(nn.Tanh())]
)
def test_other_layers_are_refused_unless_they_are_meant(change):
    def work(world, steps, override=()):
        model = mlp()
        if steps > 2:
            change(model)
        return go(trainer_for(world, model, "run", override=override), steps).steps

    on_all(1, work, 2)
    assert 'override=["layers"]' in error_on(1, work, 4)
    assert on_all(1, work, 4, "layers") == [4]


def test_a_model_whose_structure_the_loop_has_changed_is_named():
    def work(world, steps):
        trainer = trainer_for(world, model := mlp(), "run")
        go(trainer, steps, lambda: prune.l1_unstructured(model[0], "weight", 0.1))

    on_all(1, work, 1)
    assert "it lacks 0.weight" in error_on(1, work, 2)


def cosine(length, optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: math.cos(step / length))


@pytest.mark.parametrize("other", [partial(cosine, 20), partial(lr_scheduler.StepLR, step_size=9)])
def test_another_function_or_class_of_schedule_is_refused_unless_it_is_meant(other):
    def work(world, folder, make, steps, override=()):
        scheduler = make(optimizer := adamw(model := mlp()))
        options = {"state": {"schedule": scheduler}, "override": override}
        go(trainer_for(world, model, folder, optimizer, **options), steps, scheduler.step)
        return optimizer.param_groups[0]["lr"]

    for steps in (2, 3):
        on_all(1, work, "run", partial(cosine, 6), steps)
    assert 'override=["schedule"]' in error_on(1, work, "run", other, 5)
    assert on_all(1, work, "run", other, 5, "schedule") == on_all(1, work, None, other, 5)


@pytest.mark.parametrize("kind", ["plateau", "average"])
def test_what_is_rarely_updated_or_held_in_a_dict_must_be_in_state_too(kind):
    def work(world):
        optimizer = sgd(model := mlp())
        held = {"plateau": lr_scheduler.ReduceLROnPlateau(optimizer)}
        held["average"] = swa_utils.AveragedModel(model)
        trainer = trainer_for(world, model, "run", optimizer)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
            held[kind].step(1.0) if kind == "plateau" else held[kind].update_parameters(model)

    assert "is not in `state`" in error_on(1, work)


@pytest.mark.parametrize("going", [{"rewind_to": 2}, {"start_from": "run"}], ids=str)
def test_a_refused_rewind_or_fork_has_not_acted(going):
    def work(world, folder, data=None, **options):
        return go(trainer_for(world, mlp(), folder, data=data, **options), 4).steps

    on_all(1, lambda world: work(world, "run", checkpoint_every=2))
    before, folder = contents("run"), "fork" if "start_from" in going else "run"
    other = torch.utils.data.TensorDataset(*(each.flip(0) for each in points(16).tensors))
    assert "other data" in error_on(1, lambda world: work(world, folder, other, **going))
    assert contents("run") == before and not contents("fork").keys() & {"run.json"}
