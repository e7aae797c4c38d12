import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep.engine.precision import Precision
from tests.processes import error_on, on_all, rows
from tests.reference import cross_entropy, mlp, points, sgd, train

pytestmark = [pytest.mark.warm, pytest.mark.any_device]
DATA = TensorDataset(points(24).tensors[0].float(), points(24).tensors[1])


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_the_forward_pass_is_low_precision_and_the_gradient_unscaled(precision, dtype):
    def loss_fn(model, batch):
        assert model(batch[0]).dtype == dtype
        return cross_entropy(model, batch)

    def work(world):
        model, loader = mlp().float(), instep.Loader(DATA, 24, micro_batch=6)
        trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader, precision=precision)
        trainer.backward(next(iter(next(epochs := trainer.epochs(1)))))
        epochs.close()
        return model[0].weight.grad

    model = mlp().float()
    cross_entropy(model, DATA[:]).backward()
    for gradient in on_all(2, work):
        torch.testing.assert_close(gradient, model[0].weight.grad, atol=3e-3, rtol=0)


def overflowing(world, folder, steps):
    """Only one micro-batch overflows, so the workers would not find one scale by themselves."""
    model = nn.Linear(1, 1, bias=False)
    data = TensorDataset(torch.tensor([[1e-3], [1e-3], [1e-3], [40.0]]))
    loader = instep.Loader(data, 4, micro_batch=1)
    trainer = instep.Trainer(
        world,
        model,
        sgd(model),
        lambda m, b: m(b[0]).float().mean(),
        loader,
        precision="fp16",
        run_dir=folder,
    )
    train(trainer, steps)
    return (
        trainer.engine.state_dict()["shared"]["precision"]["scale"],
        instep.fingerprint(model),
        trainer.steps,
    )


def test_the_loss_scale_is_shared_and_survives_a_resume():
    unbroken = on_all(3, overflowing, "whole", 8, exact=True)
    # A micro-batch's gradient is 40 / 4 * scale, which fits fp16's 65,504 from 2**12 down.
    assert unbroken == [(2**12, unbroken[0][1], 8)] * 3
    assert [row.get("skipped", False) for row in rows("whole")] == [True] * 4 + [False] * 4
    on_all(2, overflowing, "broken", 2, exact=True)
    assert on_all(1, overflowing, "broken", 8, exact=True)[0] == unbroken[0]


def test_the_scale_grows_after_clean_steps_and_is_not_blamed_for_ever():
    precision = Precision("fp16", torch.device("cpu"))
    blamed = [precision.update_scale(0.0, False, 1).value() for _ in range(17)]
    assert blamed == [True] * 16 + [False]
    for _ in range(2000):
        assert precision.scale == 1
        precision.update_scale(0.0, True, 1)
    assert precision.scale == 2


def test_an_unknown_precision_is_refused():
    def work(world):
        model = mlp()
        instep.Trainer(
            world, model, sgd(model), cross_entropy, instep.Loader(DATA, 4), precision="16"
        )

    assert '"bf16"' in error_on(1, work)


def skipped_with_a_half_loss(world):
    model = nn.Linear(1, 1, bias=False).to(world.device)
    loader = instep.Loader(TensorDataset(torch.ones(2, 1)), 2)
    trainer = instep.Trainer(
        world, model, sgd(model), lambda m, b: m(b[0]).mean(), loader, precision="fp16", run_dir="a"
    )
    train(trainer, 3)
    return [row.get("skipped", False) for row in rows("a")]


def test_a_scale_that_a_half_loss_cannot_hold_backs_off():
    assert on_all(1, skipped_with_a_half_loss) == [[True, False, False]]
