"""Losses that are no bare mean over samples: the plain loop's weights, or one warning."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep
from tests.processes import error_on, on_all, rows
from tests.reference import assert_close, cross_entropy, mlp, points, sgd, sizes, train
from tests.trials import Trial

pytestmark = [pytest.mark.warm, pytest.mark.any_device]
INPUTS, LABELS = points(30).tensors
PADDED = TensorDataset(INPUTS, LABELS.masked_fill(torch.arange(30) % 12 < 2, -100))
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 10


def each(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def squares(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


@sizes
def test_a_summed_loss_gets_one_warning_with_its_line(workers):
    warning = Trial(summed, micro_batch=None).warning(workers)
    assert "instep.Sum(loss)" in warning and "test_reductions.py:" in warning
    assert "(return F.cross_entropy(" in warning


def test_a_warning_is_printed_once_and_outlasts_a_resume(capfd):
    def work(world, epochs):
        loss_fn = summed if epochs == 1 else cross_entropy
        trainer = Trial(loss_fn).trainer(world, run_dir="run")
        train(trainer, epochs)
        return len(trainer.summary["warnings"])

    assert on_all(3, work, 1)[0] == on_all(2, work, 2)[0] == 1
    assert capfd.readouterr().err.count("instep: warning: the loss at") == 1


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: each(m, b).sum(),
        lambda m, b: 0.5 * F.mse_loss(m(b[0]), b[0][:, :3], reduction="sum"),
        lambda m, b: cross_entropy(m, b) - 0.01 * torch.sum(1 - m(b[0]).square()),
        lambda m, b: {"loss": F.l1_loss(m(b[0]), b[0][:, :3], reduction="sum")},
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[0][:, :3] * 0, reduction="sum"),
    ],
)
@pytest.mark.parametrize("capture", [False, True])
def test_other_sums_are_found_too(loss_fn, capture):
    assert "instep.Sum(loss)" in Trial(loss_fn, options={"capture": capture}).warning(2)


@sizes
@pytest.mark.parametrize("exact", [False, True])
def test_with_sum_it_has_the_plain_loops_weights(workers, exact):
    Trial(lambda m, b: instep.Sum(summed(m, b))).assert_right(workers, summed, exact=exact)


def test_a_sum_under_local_sgd_at_every_step_and_under_capture():
    for options in ({"sync": instep.LocalSGD(1)}, {"capture": True}):
        trial = Trial(lambda m, b: instep.Sum(summed(m, b)), make_optimizer=sgd, options=options)
        trial.assert_right(2, summed)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_sums_gradient_is_unscaled_under_mixed_precision(precision):
    data = TensorDataset(INPUTS.float(), LABELS)
    trial = Trial(lambda m, b: instep.Sum(summed(m, b) / 10), lambda: mlp().float(), data)
    trial.options = {"precision": precision}
    assert_close(trial.run(2)[0], trial.plain(lambda m, b: summed(m, b) / 10), 1e-3)


def test_a_sum_is_logged_and_evaluated_as_a_total():
    def loss_fn(model, batch):
        values = {"loss": instep.Sum(summed(model, batch)), "rows": instep.Sum(len(batch[0]))}
        return values | ({"zeros": instep.Sum(batch[1] == 0)} if 0 in batch[1] else {})

    def work(world):
        trainer = Trial(loss_fn).trainer(world, run_dir="run")
        before = trainer.evaluate(loss_fn, instep.Loader(points(30), 7))
        train(trainer)
        return before

    total = summed(mlp(), (INPUTS, LABELS)).item()
    expected = {"loss": total, "rows": 30, "zeros": int((LABELS == 0).sum())}
    assert on_all(3, work) == [pytest.approx(expected)] * 3
    first, *log = rows("run")
    assert [row["rows"] for row in log] == [12, 12, 6] and first["eval/rows"] == 30
    assert [row["zeros"] for row in log] == [int((part == 0).sum()) for part in LABELS.split(12)]
    assert log[0]["loss"] == pytest.approx(summed(mlp(), (INPUTS[:12], LABELS[:12])).item())


def test_a_sum_for_some_micro_batches_only_is_refused():
    def loss_fn(model, batch):
        loss = summed(model, batch)
        return instep.Sum(loss) if torch.equal(batch[0], INPUTS[:4]) else loss

    assert "some micro-batches only" in error_on(2, lambda w: train(Trial(loss_fn).trainer(w)))


@sizes
def test_a_bare_mean_over_some_labels_gets_a_warning_that_names_mean(workers):
    assert "instep.Mean(loss, count)" in Trial(data=PADDED).warning(workers)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: F.cross_entropy(m(b[0]), b[1].clamp(min=0), CLASS_WEIGHTS.to(b[1].device)),
        lambda m, b: F.cross_entropy(m(b[0]), b[1], label_smoothing=0.1),
        lambda m, b: each(m, b).sum() / (b[1] >= 0).sum(),
        lambda m, b: each(m, b)[b[1] >= 0].mean(),
        lambda m, b: F.mse_loss(m(b[0])[b[1] >= 0], b[0][b[1] >= 0, :3]) + 0.1 * squares(m),
    ],
)
def test_other_denominators_are_found_too(loss_fn):
    assert "a mean over something other than samples" in Trial(loss_fn, data=PADDED).warning(3)


@pytest.mark.parametrize(
    "loss_fn",
    [
        cross_entropy,
        lambda m, b: each(m, b).sum() / len(b[0]),
        lambda m, b: each(m, b).sum() * (0.5 / len(b[0])),
        lambda m, b: m(b[0]).square().sum(1).mean(),
        lambda m, b: m(b[0]).square().sum() / 3 / len(b[0]),
        lambda m, b: F.cross_entropy(m(b[0]), b[0][:, :3].softmax(1), label_smoothing=0.1),
        lambda m, b: F.kl_div(
            m(b[0]).log_softmax(1), b[0][:, :3].softmax(1), reduction="batchmean"
        ),
        lambda m, b: cross_entropy(m, b) + 1e-3 * squares(m),
        lambda m, b: (
            cross_entropy(m, b) + torch.stack([p.norm() for p in m.parameters()]).sum() / 99
        ),
        lambda m, b: cross_entropy(m, b) + (m[0].weight @ m[0].weight.T).square().sum() / 99,
        lambda m, b: cross_entropy(m, b) + m[0].weight.abs().mean(),
        lambda m, b: cross_entropy(m, b) + (m[-1].weight @ m[0].weight).square().mean(),
        lambda m, b: each(m, b)[b[1] > 0].mean().nan_to_num() * (b[1] > 0).sum() / len(b[0]),
    ],
)
@pytest.mark.parametrize(("batch", "micro_batch"), [(16, 8), (11, 4)])
def test_a_right_loss_gets_no_warning(loss_fn, batch, micro_batch):
    Trial(loss_fn, batch=batch, micro_batch=micro_batch).assert_right(2)


def test_a_mixing_weight_drawn_for_each_micro_batch_gets_no_warning():
    def mixup(model, batch):
        share, logits = np.random.beta(1, 1), model(batch[0])
        other = F.cross_entropy(logits, batch[1].roll(1))
        return share * F.cross_entropy(logits, batch[1]) + (1 - share) * other

    assert Trial(mixup, batch=11).run(2)[1] == []


def test_the_checks_call_loss_fn_once_a_micro_batch():
    def work(world):
        calls = []
        train(Trial(lambda m, b: (calls.append(0), summed(m, b))[1]).trainer(world))
        return len(calls)

    assert sum(on_all(2, work)) == 3 + 3 + 2


@sizes
@pytest.mark.parametrize("zero", [lambda: torch.tensor(0.0), lambda: 0])
def test_a_micro_batch_with_nothing_to_learn_may_return_a_constant_zero(workers, zero):
    def loss_fn(model, batch):
        return each(model, batch).sum() / len(batch[0]) if (batch[1] >= 0).any() else zero()

    data = TensorDataset(INPUTS, LABELS.masked_fill(torch.arange(30) // 4 == 1, -100))
    Trial(loss_fn, data=data).assert_right(workers)


@sizes
def test_a_loss_dict_may_have_the_logs_own_keys(workers):
    trial = Trial(lambda m, b: {"loss": cross_entropy(m, b), "step": 0.5, "epoch": 7})
    on_all(workers, lambda world: train(trial.trainer(world, run_dir="run")))
    found = [(r["step"], r["epoch"], r["loss_fn/step"], r["loss_fn/epoch"]) for r in rows("run")]
    assert found == [(step, 0, 0.5, 7) for step in (1, 2, 3)]


@sizes
def test_a_loss_with_a_million_elements_trains_under_fp16(workers):
    def work(world):
        torch.manual_seed(0)
        model, images = nn.Conv2d(1, 1, 1), TensorDataset(torch.randn(3, 1, 600, 600))
        loss_fn = lambda m, b: (m(b[0]).float() - b[0]).square()  # noqa: E731
        loader, options = instep.Loader(images, 3), {"precision": "fp16", "run_dir": "run"}
        train(instep.Trainer(world, model, sgd(model), loss_fn, loader, **options), 8)

    on_all(workers, work)
    assert rows("run")[-1]["loss"] < 0.5 * rows("run")[0]["loss"]


@pytest.mark.slow
@sizes
def test_a_hugging_face_models_bare_loss_on_padded_batches_gets_a_warning(workers):
    from tests.test_docs import tiny_language_model, tokens

    trial = Trial(lambda m, b: m(**b).loss, tiny_language_model, tokens(), 6, 2)
    assert "instep.Mean(loss, count)" in trial.warning(workers)
