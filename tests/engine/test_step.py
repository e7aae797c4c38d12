"""The weights after training, against a plain one-process loop in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import instep
from tests.processes import error_on, on_all, rows, slow
from tests.reference import (
    adamw,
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

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(3)]


def matches_plain_loop(
    workers, make_model, loss_fn, data, batch, plain_loss=None, micro_batches=(None, 3)
):
    def work(world):
        results = []
        for micro_batch in micro_batches:
            model, loader = make_model(), instep.Loader(data, batch, micro_batch=micro_batch)
            results.append(train(instep.Trainer(world, model, adamw(model), loss_fn, loader), 2))
        return results

    model = make_model()
    expected = plain_loop(model, adamw(model), plain_loss or loss_fn, in_order(data, batch, 2))
    for results in zip(*on_all(workers, work), strict=True):
        assert_close(results, expected)
    return results[0]


@pytest.mark.cpu_only
def test_the_transports_are_the_ones_that_they_claim_to_be(transport):
    def work(world):
        return world.group.channel().name

    assert on_all(2, work) == [transport] * 2


def sequences():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor([0, 2, 9, 40, 0, 0, 40, 0, 9, 2, 0])
    targets = torch.randint(3, (11, 40), generator=generator)
    targets[torch.arange(40) >= lengths[:, None]] = -100
    return TensorDataset(torch.randn(11, 40, 6, generator=generator).double(), targets)


def token_loss(model, batch):
    """Divides by hand, so that a micro-batch with no tokens has a NaN gradient too."""
    inputs, targets = batch
    losses = F.cross_entropy(model(inputs).transpose(1, 2), targets, reduction="none")
    mask = targets != -100
    return (losses * mask).sum() / mask.sum()


@sizes
def test_sequences_of_any_length_give_the_mean_over_tokens(workers, transport):
    def loss_fn(model, batch):
        return instep.Mean(token_loss(model, batch), (batch[1] != -100).sum())

    matches_plain_loop(workers, mlp, loss_fn, sequences(), 4, token_loss, (None, 1, 2, 3))


def test_a_tensor_with_dimensions_counts_each_element_once():
    def per_token(model, batch):
        inputs, targets = batch
        mask = targets != -100
        return F.cross_entropy(model(inputs)[mask], targets[mask], reduction="none")

    matches_plain_loop(3, mlp, per_token, sequences(), 4, token_loss, (None, 1))


@pytest.mark.cpu_only  # A device learns of it a step later, and then says so.
def test_a_step_with_nothing_to_count_changes_nothing():
    def work(world):
        model, loader = mlp(), instep.Loader(points(4), 4)
        trainer = instep.Trainer(world, model, adamw(model), lambda m, b: instep.Mean(0, 0), loader)
        return train(trainer)

    assert_close(on_all(2, work), mlp().state_dict(), tolerance=0)


class Heads(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.trunk = mlp(outputs=width, hidden=width)
        self.spare = nn.Linear(1, 1).double()  # It shares a bucket with a layer that is used.
        self.common, self.rare, self.unused = (nn.Linear(width, width).double() for _ in range(3))

    def forward(self, inputs, is_rare):
        features = self.trunk(inputs)
        outputs = self.common(features)
        if is_rare.any():
            outputs = outputs + is_rare[:, None] * self.rare(features)
        return outputs


# At 800 each large layer fills a bucket, and the unused one holds up the others.
@pytest.mark.parametrize(("workers", "width"), [(1, 800), (2, 8), (2, 800), (3, 8), slow(3, 800)])
@pytest.mark.thinned(4)
def test_a_head_that_few_samples_use_and_one_that_none_does(workers, transport, width):
    data = TensorDataset(*points(18).tensors, torch.arange(18) == 11)

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0], batch[2]), batch[1])

    trained = matches_plain_loop(workers, lambda: Heads(width), loss_fn, data, 6)
    assert torch.equal(trained["unused.weight"], Heads(width).unused.weight)


@pytest.mark.cpu_only
def test_channels_last_tied_frozen_sparse_and_checkpointed_parameters():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.conv, self.table = nn.Conv2d(2, 3, (1, 3)), nn.Embedding(3, 3, sparse=True)
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight
            self.first.bias.requires_grad = False
            self.double().to(memory_format=torch.channels_last)

        def forward(self, inputs):
            hidden = self.conv(inputs.view(-1, 2, 1, 3)).flatten(1)
            hidden = hidden + self.table((inputs[:, 0] > 0).long())
            return self.second(checkpoint(self.first, hidden, use_reentrant=True).tanh())

    def work(world):
        model, loader = Mixed(), instep.Loader(points(20), 8, micro_batch=3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        return train(instep.Trainer(world, model, optimizer, cross_entropy, loader))

    model = Mixed()
    assert_close(
        on_all(2, work), plain_loop(model, sgd(model), cross_entropy, in_order(points(20), 8))
    )


@pytest.mark.cpu_only
def test_parameters_of_several_types_share_the_buffer():
    class Types(nn.Module):
        def __init__(self):
            super().__init__()
            kinds = (torch.bfloat16, torch.float32, torch.complex128)
            self.values = nn.ParameterList(torch.ones(3, dtype=kind) for kind in kinds)

    def loss_fn(model, batch):
        return sum((value * value.conj()).real.sum() for value in model.values) * batch[0].mean()

    data = TensorDataset(torch.tensor([0.25, 0.75, 0.5, 0.5]))

    def work(world):
        model = Types()
        return train(instep.Trainer(world, model, sgd(model), loss_fn, instep.Loader(data, 2)))

    model = Types()
    assert_close(on_all(2, work), plain_loop(model, sgd(model), loss_fn, in_order(data, 2)), 1e-6)


@sizes
def test_a_gans_two_losses_and_optimizers(workers, transport):
    data = points(21)

    def make():
        gan = nn.ModuleDict({"maker": mlp(0, outputs=6), "judge": mlp(1, outputs=1)})
        return gan, adamw(gan.judge), adamw(gan.maker)

    def judge_loss(gan, batch):
        fake = gan.maker(batch[0].flip(1))
        return F.softplus(-gan.judge(batch[0])).mean() + F.softplus(gan.judge(fake)).mean()

    def maker_loss(gan, batch):
        return F.softplus(-gan.judge(gan.maker(batch[0].flip(1)))).mean()

    def work(world):
        gan, for_judge, for_maker = make()
        loader = instep.Loader(data, 8, micro_batch=3)
        trainer = instep.Trainer(
            world, gan, [for_judge, for_maker], judge_loss, loader, run_dir="run"
        )
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch, optimizer=for_judge)
                trainer.step(batch, loss_fn=maker_loss, optimizer=for_maker)
        assert trainer.steps == 6
        return gan.state_dict()

    gan, for_judge, for_maker = make()
    for batch in in_order(data, 8, 2):
        plain_loop(gan, for_judge, judge_loss, [batch])
        plain_loop(gan, for_maker, maker_loss, [batch])
    assert_close(on_all(workers, work), gan.state_dict())
    assert [list(row) for row in rows("run")] == [["step", "epoch", "loss", "loss_2"]] * 6


@pytest.mark.cpu_only
@sizes
def test_clipping_a_schedule_unfreezing_and_a_parameter_outside_the_model(workers):
    data = points(30)

    def make():
        model, temperature = mlp(), nn.Parameter(torch.ones((), dtype=torch.float64))
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW([*model.parameters(), temperature], lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)
        return (
            model,
            optimizer,
            scheduler,
            lambda m, b: F.cross_entropy(m(b[0]) * temperature, b[1]),
        )

    def work(world):
        model, optimizer, scheduler, loss_fn = make()
        trainer = instep.Trainer(world, model, optimizer, loss_fn, instep.Loader(data, 7))
        history = []
        for epoch in trainer.epochs(2):
            model[0].requires_grad_(epoch.index == 1)
            for batch in epoch:
                trainer.backward(batch)  # Replaced by the next, not added to.
                optimizer.zero_grad()
                loss = trainer.backward(batch)
                norm = trainer.clip_grad_norm(0.3)
                trainer.update()
                scheduler.step()
                history += [loss.item(), norm.item(), *scheduler.get_last_lr()]
        return model.state_dict(), history

    model, optimizer, scheduler, loss_fn = make()
    history = []
    for step, batch in enumerate(in_order(data, 7, 2)):
        model[0].requires_grad_(step >= 5)
        optimizer.zero_grad()
        (loss := loss_fn(model, batch)).backward()
        norm = nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.3)
        optimizer.step()
        scheduler.step()
        history += [loss.item(), norm.item(), *scheduler.get_last_lr()]
    results = on_all(workers, work)
    assert_close([weights for weights, _ in results], model.state_dict())
    assert all(theirs == pytest.approx(history, abs=1e-9) for _, theirs in results)


def test_the_rest_of_a_loss_dict_is_weighed_and_logged():
    data = TensorDataset(*points(9).tensors, torch.arange(9.0))

    def loss_fn(model, batch):
        values = {"loss": cross_entropy(model, batch[:2])}
        values |= {f"index {n}": batch[2] + n for n in range(20)}  # More than the buffer lists.
        return values | ({"late": 1.5} if 7 in batch[2] else {})

    def work(world):
        model, loader = mlp(), instep.Loader(data, 4)
        train(instep.Trainer(world, model, sgd(model), loss_fn, loader, run_dir="run"))

    on_all(3, work)
    log = rows("run")
    for n in (0, 19):
        assert [row[f"index {n}"] for row in log] == [1.5 + n, 5.5 + n, 8 + n]
    assert [row.get("late") for row in log] == [None, 1.5, None]
    assert log[0]["loss"] == pytest.approx(cross_entropy(mlp(), data[:4][:2]).item())


class ModelOutput(dict):
    pass


@pytest.mark.parametrize(
    ("returns", "words"),
    [
        (lambda loss: None, "What loss_fn returned is None"),
        (lambda loss: loss.item(), "without .item()"),
        (lambda loss: (loss, loss), "is a tuple"),
        (lambda loss: {"cost": loss}, 'needs "loss"'),
        (lambda loss: ModelOutput(loss=loss), "instep.Mean(output.loss"),
        (lambda loss: instep.Mean(loss, torch.ones(2)), "count is not one number"),
        (lambda loss: instep.Mean(loss, -1), "0 or more"),
        (lambda loss: instep.Mean(loss.repeat(2), 2), "Give Mean a scalar"),
    ],
)
def test_a_loss_fn_that_returns_the_wrong_thing(returns, words):
    def work(world):
        model, loader = mlp(), instep.Loader(points(4), 4)
        loss_fn = lambda model, batch: returns(cross_entropy(model, batch))  # noqa: E731
        train(instep.Trainer(world, model, sgd(model), loss_fn, loader))

    assert words in error_on(2, work, kind=instep.UsageError)
