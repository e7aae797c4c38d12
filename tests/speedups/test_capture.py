import random

import pytest
import torch
from torch import nn

import instep
from instep.speedups.tape import Tape
from tests import exact_model
from tests.processes import error_on, on_all, outcome
from tests.reference import (
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    train,
)

pytestmark = pytest.mark.warm


def captured(world, loss_fn, samples=203):
    calls = []

    def counted(model, batch):
        calls.append(len(batch[0]))
        return loss_fn(model, batch)

    model = mlp()
    loader = instep.Loader(points(samples), 20, micro_batch=5)
    trainer = instep.Trainer(world, model, adamw(model), counted, loader, capture=True)
    return train(trainer, 3), calls


def expected(loss_fn, samples=203):
    model = mlp()
    return plain_loop(model, adamw(model), loss_fn, in_order(points(samples), 20, 3))


def with_a_literal(model, batch):
    inputs, labels = batch
    shift = torch.tensor([1.0, 0.0, -1.0], dtype=torch.float64).mul_(2)
    return -(model(inputs) + shift).log_softmax(1)[torch.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("loss_fn", [cross_entropy, with_a_literal])
def test_each_shape_is_taped_twice_and_then_replayed(workers, loss_fn):
    weights, calls = zip(*on_all(workers, captured, loss_fn), strict=True)
    assert_close(weights, expected(loss_fn))
    # Of 183 passes on one worker.
    assert len(calls[0]) <= 6 and calls[0].count(3) >= 2


def by_a_mask(model, batch):
    inputs, labels = batch
    return model(inputs)[labels > 0].square().sum() / len(labels)


def by_a_branch(model, batch):
    each = nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return sum(loss if loss > 1 else 2 * loss for loss in each) / len(each)


@pytest.mark.parametrize("loss_fn", [by_a_mask, by_a_branch])
def test_a_pass_that_reads_values_runs_as_usual(loss_fn, capfd):
    ((weights, _),) = on_all(1, captured, loss_fn)
    assert_close([weights], expected(loss_fn))
    assert capfd.readouterr().err.count("the pass reads a tensor's values") == 1


def test_a_python_value_that_changes_with_each_pass_is_not_frozen(capfd):
    def noisy(model, batch):
        return cross_entropy(model, batch) * own.random()

    own = random.Random(0)
    ((_, calls),) = on_all(1, captured, noisy, 200)
    assert len(calls) >= 3 * 40
    assert "no two passes run the same operators" in capfd.readouterr().err


def test_a_change_of_mode_is_followed():
    def work(world, capture):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(3).double(), nn.Dropout())
        loader = instep.Loader(points(40), 8)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, capture=capture)
        for epoch in trainer.epochs(3):
            model.train(epoch.index != 1)
            for batch in epoch:
                trainer.step(batch)
        return instep.fingerprint(model)

    assert on_all(1, work, True) == on_all(1, work, False)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.slow
def test_dropout_and_batch_norm_give_the_bits_of_uncaptured_passes(precision):
    def work(world, folder, epochs, capture):
        exact_model.train(world, folder, epochs, precision=precision, capture=capture)

    on_all(1, work, "plain", 3, False, exact=True)
    on_all(2, work, "captured", 1, True, exact=True)
    on_all(3, work, "captured", 3, True, exact=True)
    assert outcome("captured") == outcome("plain")


def test_compile_and_capture_exclude_each_other():
    def work(world):
        model, loader = mlp(), instep.Loader(points(8), 4)
        instep.Trainer(
            world, model, adamw(model), cross_entropy, loader, compile=True, capture=True
        )

    assert "Choose one" in error_on(1, work)


@pytest.mark.parametrize(
    ("operation", "obstacle"),
    [
        (lambda x: (x * 2 + torch.ones(3, device=x.device)).sum(), None),
        (lambda x: x * torch.ones(()), "uses a tensor on the CPU (aten.ones.default)"),
        (lambda x, w=torch.ones(()): x * w, "uses a tensor on the CPU (aten.mul.Tensor)"),  # noqa: B008
    ],
)
def test_a_pass_on_a_device_cannot_be_replayed_if_the_host_computes(operation, obstacle):
    inputs = torch.ones(3, device="meta")
    with Tape([inputs], inputs.device) as tape:
        operation(inputs)
    assert tape.obstacle == obstacle
