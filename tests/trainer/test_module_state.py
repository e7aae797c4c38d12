"""What ordinary code keeps in modules, samplers and optimizers of its own."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, TensorDataset

import instep
from tests.processes import error_on, on_all
from tests.reference import assert_close, cross_entropy, mlp, points, sgd, train
from tests.trials import Trial, momentum

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]


class Layer(nn.Module):
    def __init__(self, function, buffers=(), **attributes):
        super().__init__()
        self.function = function
        for name, value in dict(buffers).items():
            self.register_buffer(name, value.double())
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def scaled_once(layer, x):
    if not layer.is_ready:
        layer.scale.fill_(2)
        layer.is_ready = True
    return x * layer.scale


def measured_once(layer, x):
    if not layer.is_ready:
        layer.scale, layer.is_ready = x.shape[1] ** -0.5, True
    return x * layer.scale


def growing(layer, x):
    if x.shape[1] > layer.length:
        layer.length = x.shape[1]
        layer.table = torch.arange(layer.length).double().cos()
    return x * layer.table[: x.shape[1]]


@pytest.mark.parametrize(
    ("make", "micro_batch"),
    [
        (lambda: Layer(scaled_once, {"scale": torch.ones(())}, is_ready=False), 4),
        (lambda: Layer(measured_once, scale=1.0, is_ready=False), 4),
        (lambda: Layer(measured_once, scale=1.0, is_ready=None), 4),
        (lambda: Layer(growing, {"table": torch.ones(2)}, length=2), 4),
    ],
)
def test_a_layers_numbers_move_as_in_one_process(make, micro_batch):
    Trial(make_model=lambda: nn.Sequential(make(), mlp()), micro_batch=micro_batch).assert_right(2)


def test_an_average_in_a_plain_attribute_is_named():
    def centring(layer, x):
        centred, layer.centre = x - layer.centre, layer.centre.lerp(x.mean(0), 0.1)
        return centred

    make = lambda: nn.Sequential(Layer(centring, centre=torch.zeros(6).double()), mlp())  # noqa: E731
    assert "reads Layer.centre" in Trial(make_model=make).stop(2)


def test_the_checks_do_not_move_an_average_that_the_forward_pass_keeps():
    def forward(both, x):
        with torch.no_grad():
            for slow, fast in zip(both.teacher.parameters(), both.net.parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        return both.net(x) + both.teacher(x)

    def make():
        (teacher := copy.deepcopy(net := mlp()).requires_grad_(False))[0].weight.mul_(2)
        return Layer(forward, net=net, teacher=teacher)

    Trial(make_model=make, data=points(140), batch=4, micro_batch=None).assert_right(2)


def test_a_generator_that_the_loss_holds_draws_by_the_micro_batch():
    def work(world):
        generator = torch.Generator().manual_seed(0)

        def noisy(model, batch):
            noise = torch.randn(batch[0].shape, generator=generator)
            return cross_entropy(model, (batch[0] + noise, batch[1]))

        return train(Trial(noisy).trainer(world))

    assert_close(on_all(3, work, exact=True), on_all(1, work, exact=True)[0], tolerance=0)


class Noisy:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(self.generator.random())


def test_so_does_one_in_a_long_concatenation():
    data = ConcatDataset([Noisy(np.random.default_rng(0))] * 66)
    drawn, _ = on_all(2, instep.predict, mlp(), lambda _, b: b, instep.Loader(data, 12))
    assert len(set(drawn.tolist())) == 132


def test_an_optimizer_that_was_not_given_may_not_use_a_passs_gradient():
    def work(world, has_own_loss):
        centres = nn.Parameter(torch.ones(3, 3).double())
        second = torch.optim.SGD([centres], 0.5)
        trainer = Trial(lambda m, b: F.mse_loss(m(b[0]), centres[b[1]])).trainer(world)
        for batch in trainer.batches(4):
            trainer.step(batch)
            if has_own_loss:
                second.zero_grad()
                centres.sum().backward()
            second.step()
        return centres.mean().item()

    assert on_all(2, work, True) == [-1, -1]
    assert "a list of all the optimizers" in error_on(2, work, False)


def test_a_script_may_step_its_optimizer_itself():
    def work(world):
        optimizer = momentum(model := mlp())
        loader = instep.Loader(points(30), 12)
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader)
        for _, batch in zip(range(9), trainer.batches(6), strict=False):
            trainer.backward(batch)
            optimizer.step()
        return model.state_dict()

    assert_close(on_all(2, work), Trial().plain())


def test_batch_norm_layers_of_one_shape_are_not_mixed_up():
    def make():
        heads = nn.ModuleList(nn.Sequential(nn.BatchNorm1d(6).double(), mlp()) for _ in range(2))
        return Layer(lambda layer, x: layer.heads[int(x[0, 0])](x), heads=heads)

    x, y = points(12).tensors
    x[:, 0] = torch.arange(12) // 6
    stated = lambda m, b: instep.Mean(cross_entropy(m, b), len(b[0]))  # noqa: E731
    trial = Trial(stated, make, TensorDataset(x, y), micro_batch=None)
    assert "the same BatchNorm layers" in trial.stop(2)


def test_map_refuses_batch_norm_over_a_workers_share():
    def work(world):
        make = lambda: nn.Sequential(nn.BatchNorm1d(6).double(), mlp())  # noqa: E731
        trainer = Trial(make_model=make, micro_batch=None).trainer(world)
        for batch in trainer.batches(1):
            trainer.map(cross_entropy, batch)

    assert "model.eval()" in error_on(2, work)


class ShufflesInPlace:
    def __init__(self):
        self.indices = list(range(48))

    def __len__(self):
        return 48

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def halving(epoch, model, optimizer, labels):
    if not epoch.resumed:
        model.zero_grad()
    optimizer.param_groups[0]["lr"] /= 2


def relabelling(epoch, model, optimizer, labels):
    labels.copy_(torch.randint(3, labels.shape))


def freezing_and_cooling(epoch, model, optimizer, labels):
    if epoch.index == 0:
        model[0].eval()
        model[1].temperature = 0.5


@pytest.mark.parametrize(
    ("top", "sampler"),
    [(halving, None), (relabelling, None), (freezing_and_cooling, ShufflesInPlace)],
)
def test_a_resume_has_what_the_loop_and_the_sampler_have_done(top, sampler):
    def work(world, folder, steps):
        cooled = Layer(lambda layer, x: x / layer.temperature, temperature=1.0)
        model, data = nn.Sequential(nn.BatchNorm1d(6).double(), cooled, mlp()), points(48)
        loader, optimizer = instep.Loader(data, 12, sampler=sampler and sampler()), sgd(model)
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader, run_dir=folder)
        for epoch in trainer.epochs(3, steps=steps):
            top(epoch, model, optimizer, data.tensors[1])
            for batch in epoch:
                trainer.step(batch)
        return model.state_dict()

    on_all(2, work, "broken", 6)
    assert_close(on_all(2, work, "broken", None), on_all(2, work, "whole", None)[0])


def test_a_loss_may_draw_from_a_numpy_generator_of_its_own():
    noise = np.random.default_rng(0)

    def noisy(model, batch):
        return cross_entropy(
            model, (batch[0] + torch.tensor(noise.normal(size=batch[0].shape)), batch[1])
        )

    assert Trial(noisy).run(2)[1] == []


def test_an_evaluation_with_a_collective_call_is_refused_before_it():
    def metrics(model, batch):
        torch.distributed.all_reduce(total := batch[0].sum())
        return {"total": total}

    loader = instep.Loader(points(36), 12)
    assert "a micro_batch" in error_on(2, instep.evaluate, mlp(), metrics, loader)


def test_an_evaluation_puts_back_a_buffer_with_the_number_that_describes_it():
    def work(world):
        model = Layer(growing, {"table": torch.ones(2)}, length=2)
        return instep.predict(world, model, lambda m, b: m(b[0]), instep.Loader(points(36), 12))

    assert on_all(2, work)[0].equal(points(36).tensors[0] * torch.arange(6).double().cos())


@pytest.mark.parametrize(("is_lazy", "options"), [(True, {}), (False, {"tune": True})])
def test_so_do_the_passes_that_fill_lazy_layers_and_tune(is_lazy, options):
    def make():
        first = Layer(scaled_once, {"scale": torch.ones(())}, is_ready=False)
        last = nn.LazyLinear(3) if is_lazy else nn.Linear(4, 3)
        return nn.Sequential(
            first, nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 2, 2), nn.Flatten(), last
        )

    def work(world):
        trainer = Trial(make_model=lambda: make().double(), options=options).trainer(world)
        return train(trainer)["0.scale"].item(), trainer.model[-1].in_features

    assert on_all(2, work) == [(2, 4)] * 2
