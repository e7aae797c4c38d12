"""Bare losses that read a plain number which their own passes change."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import instep
from tests.processes import error_on, on_all
from tests.reference import assert_close, cross_entropy, mlp, points, train
from tests.trainer.test_module_state import Layer
from tests.trials import Trial

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]


def warming_up(layer, x):
    layer.calls += 1
    return x * (1 + layer.calls / 100)


def cooling(layer, x):
    layer.temperature *= 0.9
    return x / layer.temperature


def switching_on(layer, x):
    layer.calls += 1
    return x * 2 if layer.calls > 3 else x


def reversing_gradients(layer, x):
    layer.calls += 1
    y = layer.linear(x)
    return y.detach() + (y - y.detach()) * -layer.calls / 10


def with_layer(function, **attributes):
    def make():
        torch.manual_seed(0)
        layer = Layer(function, linear=nn.Linear(6, 6).double(), **attributes)
        return nn.Sequential(layer, nn.Linear(6, 3).double())

    return make


@pytest.mark.parametrize(("workers", "micro_batch"), [(2, 4), (1, 4), (3, None), (3, 6)])
@pytest.mark.parametrize(
    "make",
    [
        with_layer(warming_up, calls=0),
        with_layer(warming_up, calls=0, buffers={"unused": torch.ones(2)}),
        with_layer(cooling, temperature=2.0),
        with_layer(switching_on, calls=0),
        with_layer(reversing_gradients, calls=0),
    ],
    ids=["a count", "beside a buffer", "a decay", "a threshold", "in the gradient alone"],
)
def test_a_count_of_calls_moves_once_a_step(make, workers, micro_batch):
    # The last batch is too small to split.
    Trial(make_model=make, data=points(25), micro_batch=micro_batch).assert_right(workers)


class Annealer:
    def __init__(self):
        self.calls = 0

    def __call__(self):
        self.calls += 1
        return min(1, self.calls / 10)


def annealed():
    annealer = Annealer()
    return lambda model, batch: F.cross_entropy(model(batch[0]) * annealer(), batch[1])


@pytest.mark.parametrize("options", [{}, {"capture": True}], ids=["eager", "captured"])
def test_so_does_one_in_an_object_that_the_loss_holds(options):
    weights = on_all(2, lambda w: train(Trial(annealed(), options=options).trainer(w), 2))
    assert_close(weights, Trial(annealed()).plain())


def counting_samples(layer, x):
    layer.seen += len(x)
    return x * (1 + layer.seen / 100)


def averaging(layer, x):
    scaled, layer.seen = x / layer.seen, 0.9 * layer.seen + 0.1 * x.abs().mean().item()
    return scaled


@pytest.mark.parametrize("function", [counting_samples, averaging])
def test_a_number_that_depends_on_the_samples_is_named(function):
    assert "reads Layer.seen" in Trial(make_model=with_layer(function, seen=1)).stop(2)


def test_so_is_a_count_that_micro_batches_later_move_in_different_ways():
    def skipping(layer, x):
        layer.calls += 1 if layer.calls < 4 else int(x[0, 0] > 0)
        return x * (1 + layer.calls / 100)

    trial = Trial(make_model=with_layer(skipping, calls=0))
    assert "reads Layer.calls" in error_on(2, lambda world: train(trial.trainer(world), 3))


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_so_is_one_that_an_evaluation_moves(call):
    def work(world):
        train(trainer := Trial(make_model=with_layer(warming_up, calls=0)).trainer(world))
        getattr(trainer, call)(lambda m, b: {"top": m(b[0]).amax(1)}, instep.Loader(points(36), 12))

    assert f"reads Layer.calls, which {call}" in error_on(2, work)


def test_numbers_that_the_loss_does_not_read_are_left_alone():
    def metering(layer, x):
        layer.seen += len(x)
        return x

    def work(world):
        make = lambda: nn.Sequential(Layer(metering, seen=0), mlp())  # noqa: E731
        train(trainer := Trial(cross_entropy, make).trainer(world), 2)
        return trainer.model[0].seen

    assert sum(on_all(2, work)) == 60
