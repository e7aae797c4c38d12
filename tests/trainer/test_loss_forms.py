"""Bare losses that a check on a few samples could miss, and batches that a second pass meets."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset, default_collate

import instep
from tests.processes import on_all
from tests.reference import assert_close, cross_entropy, in_order, mlp, plain_loop, points, train
from tests.trials import Trial, momentum

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]
X, Y = points(48).tensors
PLACES = torch.arange(48)
MASKS = ((X[:, :3] > 0) | (torch.arange(3) == 0)).double()
SEQUENCES = [(X[i : i + 2 + i % 12 // 3], Y[i]) for i in range(36)]


def steps_before_a_stop(trial):
    """It is right for as long as it runs."""

    def work(world):
        trainer = trial.trainer(world)
        with pytest.raises(instep.UsageError, match="The loss at"):
            train(trainer)
        return trainer.steps, trainer.model.state_dict()

    (steps, weights), _ = on_all(2, work)
    model, batches = trial.make_model(), in_order(trial.data, trial.batch)[:steps]
    assert_close([weights], plain_loop(model, momentum(model), trial.loss_fn, batches))
    return steps


def in_batch(model, x):
    return F.cross_entropy(model(x) @ model(x.flip(-1)).T, torch.arange(len(x)))


def with_dice(model, batch):
    found = model(batch[0]).sigmoid()
    dice = (found * batch[1]).sum() / (found + batch[1]).sum()
    return F.binary_cross_entropy(found, batch[1]) - dice


def padding(batch_first):
    return lambda rows: pad_sequence([row[0] for row in rows], batch_first)


@pytest.mark.parametrize(
    ("loss_fn", "collate_fn"),
    [
        (lambda m, b: F.mse_loss(m(b), b[..., :3]), padding(True)),
        (lambda m, b: in_batch(m, b[0]), padding(False)),
        (
            lambda m, b: m(torch.cat(b[0])).abs().mean() + m(b[0][0][:1]).sum() / len(b[0]),
            lambda rows: tuple(zip(*rows, strict=True)),
        ),
    ],
)
def test_a_collate_function_hides_no_coupling(loss_fn, collate_fn):
    assert "The loss at" in Trial(loss_fn, data=SEQUENCES, collate_fn=collate_fn).stop(2)


@pytest.mark.parametrize(
    "draw", [lambda x: x.new_empty(len(x), 1).bernoulli_(1.0), lambda _: torch.rand([]) >= 0]
)
def test_nor_does_a_draw_for_each_sample_or_one_without_effect(draw):
    trial = Trial(lambda m, b: with_dice(m, (b[0] * draw(b[0]), b[1])))
    trial.data = TensorDataset(X, MASKS)
    assert "GlobalLoss(" in trial.stop(2)


def test_nor_does_a_loss_that_fails_on_a_few_samples():
    def hardest(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none").topk(8).values.mean()

    assert "GlobalLoss(" in Trial(hardest, data=points(64), batch=32, micro_batch=None).stop(2)


def test_a_term_is_checked_when_its_weight_leaves_zero():
    def warming_up(model, batch):
        return cross_entropy(model, batch[:2]) + int(batch[2][0]) // 24 * in_batch(model, batch[0])

    assert steps_before_a_stop(Trial(warming_up, data=TensorDataset(X, Y, PLACES))) == 2


def test_one_sample_of_a_large_micro_batch_can_give_the_loss_a_new_form():
    def with_a_rare_label(model, batch):
        rare = (model(batch[0]).square().sum(1) * batch[2]).sum() / batch[2].sum().clamp(min=1)
        return cross_entropy(model, batch[:2]) + rare

    data = TensorDataset(*points(512).tensors, (torch.arange(512) == 257).double())
    assert steps_before_a_stop(Trial(with_a_rare_label, data=data, batch=256, micro_batch=128)) == 1


def test_a_mean_that_crosses_its_clamp():
    def with_free_bits(model, batch):
        return 0.01 * F.mse_loss(model(batch[0]), batch[1]).clamp(min=16)

    data = TensorDataset(X, (10.0 * (PLACES // 4 != 3)).double()[:, None].expand(-1, 3))
    assert steps_before_a_stop(Trial(with_free_bits, data=data)) == 1


def test_a_large_model_whose_head_starts_at_zero():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 6)).double()
        for parameter in model[-1].parameters():
            nn.init.zeros_(parameter)
        return model

    def two_heads(model, batch):
        return sum(map(F.cross_entropy, model(batch[0]).chunk(2, 1), batch[1:]))

    data = TensorDataset(X, Y.masked_fill(PLACES % 12 == 1, -100), Y)
    assert "GlobalLoss(" in Trial(two_heads, make, data).stop(2)


def boxes(model, batch):
    kept = batch[1] > 0
    error = F.smooth_l1_loss(model(batch[0])[kept], batch[0][:, :3][kept], reduction="sum")
    return error / max(1, int(kept.sum()))


def two_tasks(model, batch):
    if batch[2][0] // 12 % 2:
        return F.mse_loss(model(batch[0]), batch[0][:, :3])
    return cross_entropy(model, batch[:2])


def over_time(model, batch):
    steps = range(2 + int(batch[2].max()) % 3)
    kept = [(batch[2] % 3 + 2 > step).double() for step in steps]
    errors = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return sum((errors * each).sum() for each in kept) / sum(each.sum() for each in kept)


def rewarded(model, batch):
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).sum() / 9


@pytest.mark.parametrize(
    ("loss_fn", "columns"),
    [
        (boxes, [MASKS * (PLACES // 4 != 0)[:, None]]),
        (boxes, [MASKS * (PLACES // 4 != 6)[:, None]]),
        (two_tasks, [Y.masked_fill(PLACES % 12 < 3, -100), PLACES]),
        (over_time, [Y, PLACES // 4]),
        (rewarded, [Y, X[:, 0].abs() * (PLACES >= 12)]),
        (rewarded, [Y, (PLACES % 12 == 5).double()]),
    ],
)
def test_empty_micro_batches_tasks_in_turn_and_late_rewards(loss_fn, columns):
    Trial(loss_fn, data=TensorDataset(X, *columns)).assert_right(2)


class WithItsOwnTo:
    def __init__(self, rows):
        self.x, self.y = default_collate(rows)

    def to(self, device):
        return self


@dataclass
class Scaled:
    x: torch.Tensor
    y: torch.Tensor

    def __post_init__(self):
        self.x = self.x / 4


@pytest.mark.parametrize("collate_fn", [WithItsOwnTo, lambda rows: Scaled(*default_collate(rows))])
def test_a_loss_may_change_a_batch_of_any_class(collate_fn):
    def centring(model, batch):
        batch.x = batch.x - 0.5
        return F.cross_entropy(model(batch.x), batch.y)

    trial, model = Trial(centring, collate_fn=collate_fn), mlp()
    batches = [collate_fn([trial.data[i] for i in rows]) for rows in torch.arange(30).split(12) * 2]
    assert_close(trial.run(2)[0], plain_loop(model, momentum(model), centring, batches))


def test_a_collate_function_that_draws_may_return_a_dataclass():
    def masking(rows):
        x, y = default_collate(rows)
        return Scaled(x * (torch.rand_like(x) > 0.3), y)

    assert Trial(lambda m, b: F.cross_entropy(m(b.x), b.y), collate_fn=masking).run(2)[1] == []


def test_a_short_last_batch_leaves_no_sample_alone():
    def squeezing(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0])[:, :1].squeeze(), batch[0][:, 0])

    Trial(squeezing, data=points(27), micro_batch=None).assert_right(2)


class WithItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, y):
        return F.cross_entropy(self.net(x), y)


@pytest.mark.slow
def test_a_model_that_the_script_has_compiled_may_return_its_loss():
    def make():
        (model := WithItsLoss()).compile(backend="aot_eager")
        return model

    data = TensorDataset(X, Y.masked_fill(PLACES == 30, -100))
    Trial(lambda m, b: m(*b), make, data).assert_right(2, plain_model=WithItsLoss)


def each(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def labelled(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1].where(batch[2] > 0, -100))


RARELY = TensorDataset(X, Y, (PLACES != 29).double())


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: labelled(m, b).mean(),
        lambda m, b: labelled(m, b)[None].sum(),
        lambda m, b: each(m, b) @ b[2] / b[2].sum(),
        lambda m, b: each(m, b).where(b[2] > 0, torch.nan).nanmean(),
        lambda m, b: (each(m, b) * b[2]).sum() / (b[2].sum() + 1e-10),
    ],
)
def test_a_count_is_read_through_a_mean_of_one_number_nanmean_and_an_epsilon(loss_fn):
    Trial(loss_fn, data=RARELY).assert_right(2)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: (each(m, b) * (b[2] / b[2].mean())).mean(),
        lambda m, b: (each(m, b) * b[2] / b[2].sum()).sum(),
        lambda m, b: torch.stack([each(m, b).mean(), labelled(m, b)]).sum(),
    ],
)
def test_a_count_that_cannot_be_read_is_stopped_at_the_first_odd_sample(loss_fn):
    assert steps_before_a_stop(Trial(loss_fn, data=RARELY)) == 2


@pytest.mark.parametrize("keep", [lambda n: max(1, n // 2), lambda n: min(n, 20)])
def test_the_hardest_samples_are_stopped(keep):
    def hardest(model, batch):
        return each(model, batch).topk(keep(len(batch[0]))).values.mean()

    assert steps_before_a_stop(Trial(hardest, data=points(64), batch=32, micro_batch=None)) == 0
