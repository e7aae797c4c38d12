"""A bare loss gives the plain loop's weights, or a stop before the first wrong update."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import instep
from tests.processes import error_on, on_all, outcome, rows, saved_steps
from tests.reference import (
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    sgd,
    sizes,
    train,
)
from tests.trials import Trial, momentum

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(3)]
INPUTS, LABELS = points(30).tensors
PADDED = TensorDataset(INPUTS, LABELS.masked_fill(torch.arange(30) % 12 < 2, -100))
CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 10


def each(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def squares(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: each(m, b).sum(),
        lambda m, b: 0.5 * F.mse_loss(m(b[0]), b[0][:, :3], reduction="sum"),
        lambda m, b: cross_entropy(m, b) * len(b[0]),
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[0][:, :3] * 0, reduction="sum"),
    ],
)
@pytest.mark.parametrize("capture", [False, True])
def test_sums(loss_fn, capture):
    Trial(lambda m, b: loss_fn(m, b) / 9, options={"capture": capture}).assert_right(2)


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
        return instep.Sum(loss) if torch.equal(batch[0], INPUTS[:4]) else instep.Mean(loss, 4)

    assert "some micro-batches only" in error_on(2, lambda w: train(Trial(loss_fn).trainer(w)))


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
@pytest.mark.parametrize("options", [{}, {"capture": True}, {"sync": instep.LocalSGD(1)}], ids=str)
def test_other_denominators(loss_fn, options):
    Trial(loss_fn, data=PADDED, make_optimizer=sgd, options=options).assert_right(3)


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
def test_means_over_the_samples(loss_fn, batch, micro_batch):
    Trial(loss_fn, batch=batch, micro_batch=micro_batch).assert_right(2)


def test_a_mixing_weight_drawn_for_each_micro_batch_is_not_stopped():
    def mixup(model, batch):
        share, logits = np.random.beta(1, 1), model(batch[0])
        other = F.cross_entropy(logits, batch[1].roll(1))
        return share * F.cross_entropy(logits, batch[1]) + (1 - share) * other

    assert Trial(mixup, batch=11).run(2)[1] == []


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


LATE = TensorDataset(*(torch.cat([each] * 6) for each in points(24).tensors))
LATE.tensors[1][120:123] = -100


@pytest.mark.parametrize("capture", [False, True])
def test_labels_that_are_first_ignored_between_two_checks(capture):
    Trial(data=LATE, options={"capture": capture}).assert_right(2)


@sizes
@pytest.mark.parametrize(
    ("loss_fn", "words"),
    [
        (lambda m, b: cross_entropy(m, b) - 0.01 * m(b[0]).square().sum(), "GlobalLoss("),
        (lambda m, b: cross_entropy(m, b) + m(b[0]).square().mean(), "GlobalLoss("),
        (lambda m, b: cross_entropy(m, b).sqrt(), "GlobalLoss("),
        (lambda m, b: (m(b[0]) @ m(b[0]).T).logsumexp(1), "GlobalLoss("),
        (lambda m, b: F.dropout(m(b[0]), 0.3).std(0).mean(), "GlobalLoss("),
        (lambda m, b: (m(b[0]) @ m(b[0] * np.random.rand()).T).logsumexp(1).mean(), "GlobalLoss("),
        (lambda m, b: cross_entropy(m, b).exp().log(), "instep.Mean(loss, count)"),
    ],
)
def test_a_loss_that_no_count_explains_is_stopped_with_its_line(workers, loss_fn, words):
    message = Trial(loss_fn, data=PADDED).stop(workers)
    assert words in message and "The loss at test_bare_losses.py:" in message


@pytest.mark.cpu_only
@sizes
def test_a_loss_that_goes_wrong_later_stops_at_that_step_with_the_one_before_saved(workers):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) + model(batch[0]).square().mean()

    def work(world):
        trainer = Trial(loss_fn, data=LATE).trainer(world, run_dir="run")
        with pytest.raises(instep.UsageError, match="different denominators"):
            train(trainer)
        return trainer.model.state_dict()

    weights, model = on_all(workers, work), mlp()
    assert_close(weights, plain_loop(model, momentum(model), loss_fn, in_order(LATE, 12)[:10]))
    assert saved_steps("run") == [10]

    def mended(world):
        stated = lambda m, b: instep.Mean(loss_fn(m, b), len(b[0]))  # noqa: E731
        train(trainer := Trial(stated, data=LATE).trainer(world, run_dir="run"))
        return trainer.steps

    assert on_all(2, mended) == [12, 12]


def test_a_step_that_is_not_split_is_not_checked_and_a_stated_loss_never_is():
    def calls(world, micro_batch, state):
        seen = itertools.count()  # A check could not put it back.
        loss_fn = lambda m, b: (next(seen), state(m(b[0]).std(0).mean()))[1]  # noqa: E731
        train(Trial(loss_fn, micro_batch=micro_batch).trainer(world))
        return next(seen)

    assert on_all(1, calls, None, lambda loss: loss) == [3]
    assert sum(on_all(2, calls, 4, lambda loss: instep.Mean(loss, 1))) == 3 + 3 + 2


@pytest.mark.cpu_only
def test_the_checks_leave_no_trace_and_exact_mode_keeps_its_bits():
    def work(world, folder, state, steps=None):
        def make():
            return nn.Sequential(mlp(), nn.BatchNorm1d(3).double(), nn.Dropout(0.2))

        loss_fn = lambda m, b: state((m(b[0]) + np.random.rand()).square().mean(), len(b[0]))  # noqa: E731
        trainer = Trial(loss_fn, make, LATE).trainer(world, run_dir=folder)
        for epoch in trainer.epochs(1, steps=steps):
            for batch in epoch:
                trainer.step(batch)
                trainer.log(drawn=torch.rand(()) + np.random.rand())

    on_all(1, work, "stated", instep.Mean, exact=True)
    on_all(2, work, "bare", lambda loss, _: loss, 5, exact=True)
    on_all(3, work, "bare", lambda loss, _: loss, exact=True)
    assert outcome("bare") == outcome("stated")


class Rows(IterableDataset):
    def __iter__(self):
        return (PADDED[index] for index in range(30))


@pytest.mark.cpu_only
@pytest.mark.parametrize("processes", [0, 1])
def test_a_streams_loss_is_read_and_checked_too(processes):
    def work(world, loss_fn):
        model, loader = mlp(), instep.Loader(Rows(), 12, micro_batch=4, num_workers=processes)
        return train(instep.Trainer(world, model, momentum(model), loss_fn, loader), 2)

    assert_close(on_all(2, work, summed), Trial(summed, data=PADDED).plain())
    assert "GlobalLoss(" in error_on(2, work, lambda m, b: m(b[0]).std(0).mean())


@sizes
def test_an_evaluation_counts_a_mean_for_what_it_is_a_mean_of(workers):
    def metrics(model, batch):
        logits, kept = model(batch[0]), batch[1] >= 0
        right = (logits.argmax(1) == batch[1]).double()
        return {
            "loss": 2 * F.cross_entropy(logits, batch[1]),
            "indexed": right[kept].mean(),
            "masked": (right * kept).sum() / kept.sum().clamp(min=1),
            "by sample": (right * kept).sum() / len(right),
        }

    loader = instep.Loader(PADDED, 7, micro_batch=2)
    expected = {name: value.item() for name, value in metrics(mlp(), PADDED[:]).items()}
    found = on_all(workers, lambda world: instep.evaluate(world, mlp(), metrics, loader))
    assert found == [pytest.approx(expected, abs=1e-12)] * workers


@pytest.mark.slow
@pytest.mark.cpu_only
def test_a_mixture_of_experts_with_its_balancing_loss_is_stopped():
    def make():
        import transformers

        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
        config = transformers.MixtralConfig(
            **sizes,
            **heads,
            output_router_logits=True,
            router_aux_loss_coef=0.02,
            initializer_range=0.2,
        )
        return transformers.MixtralForCausalLM(config)

    ids = TensorDataset(torch.randint(9, (24, 5), generator=torch.Generator().manual_seed(0)))
    assert "GlobalLoss(" in Trial(lambda m, b: m(b[0], labels=b[0]).loss, make, ids).stop(2)


@pytest.mark.cpu_only
def test_a_coupling_that_begins_later_is_found_at_the_next_check():
    def work(world):
        def loss_fn(model, batch):
            return cross_entropy(
                model, (batch[0] - batch[0].mean(0) * (trainer.steps >= 30), batch[1])
            )

        trainer = Trial(loss_fn).trainer(world)
        with pytest.raises(instep.UsageError, match="GlobalLoss"):
            train(trainer, 40)
        return trainer.steps

    assert on_all(2, work) == [64, 64]
