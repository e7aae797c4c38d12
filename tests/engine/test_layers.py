"""Layers that do more in a pass than compute: the plain loop's weights, or a stop."""

import dataclasses
import os
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import instep
from tests import devices
from tests.processes import error_on, on_all, outcome, slow, summary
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
from tests.trials import Trial

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(3)]


def seeded(make):
    return lambda: (torch.manual_seed(0), make().double())[1]


def words(vocabulary, count=30):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        torch.randint(vocabulary, (count,), generator=generator), points(count)[:][1]
    )


@sizes
def test_an_embedding_with_max_norm(workers):
    make = seeded(lambda: nn.Sequential(nn.Embedding(20, 6, max_norm=1.0), nn.Linear(6, 3)))
    Trial(make_model=make, data=words(20)).assert_right(workers)


@sizes
def test_a_forward_pass_that_clamps_a_parameter(workers):
    def loss_fn(model, batch):
        model[2].bias.data.clamp_(-0.05, 0.05)
        return cross_entropy(model, batch)

    Trial(loss_fn, data=points(26)).assert_right(workers)  # The last batch leaves workers idle.


@sizes
def test_a_forward_pass_that_writes_its_data_to_a_parameter_is_stopped(workers):
    def loss_fn(model, batch):
        model[0].bias.data[:6] += 0.01 * batch[0].mean(0)
        return cross_entropy(model, batch)

    assert "writes to the parameter 0.bias" in Trial(loss_fn).stop(workers)


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.register_buffer("seen", torch.tensor(2**60))
        for name in ("total", "centre", "high", "low"):
            self.register_buffer(name, torch.zeros(6, dtype=torch.float64))

    def forward(self, inputs):
        shifted = inputs - self.total / 99 - self.centre + self.high / 9 + self.low / 9
        self.seen += len(inputs)
        self.total = self.total + inputs.sum(0)
        self.centre.lerp_(inputs.mean(0), 0.1)
        self.high.copy_(self.high.maximum(inputs.amax(0)))
        self.low.copy_(self.low.minimum(inputs.amin(0)))
        return self.net(shifted)


RULES = {"*.centre": "mean", "high": "max", "low": "min", "*": "sum"}


@sizes
def test_buffers_that_accumulate_are_stopped_and_the_argument_is_named(workers):
    message = Trial(make_model=Tally).stop(workers)
    assert "the buffer seen, total" in message and 'buffers={"seen": "sum"}' in message


@sizes
def test_with_rules_they_have_the_plain_loops_values(workers):
    trial = Trial(make_model=Tally, batch=11, options={"buffers": RULES})
    trial.assert_right(workers)
    assert trial.run(workers)[0][0]["seen"] == 2**60 + 60


def test_rules_keep_exact_modes_bits_and_hold_between_replicas():
    trial = Trial(make_model=Tally, batch=11, micro_batch=2, options={"buffers": RULES})
    assert_close(trial.run(3, exact=True)[0], trial.run(1, exact=True)[0][0], tolerance=0)
    options = {"buffers": RULES, "sync": instep.LocalSGD(1)}
    Trial(make_model=Tally, make_optimizer=sgd, options=options).assert_right(2)


def test_buffers_that_every_micro_batch_changes_alike_need_no_rule():
    make = seeded(lambda: nn.Sequential(spectral_norm(nn.Linear(6, 3))))
    Trial(make_model=make).assert_right(2)


def normalising(kind, **options):
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Unflatten(1, (4, 2)), kind(4, **options)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))


@sizes
@pytest.mark.parametrize("options", [{}, {"momentum": None, "affine": False}], ids=str)
def test_sync_batch_norm_normalises_over_the_global_batch(workers, options):
    make = seeded(lambda: normalising(nn.SyncBatchNorm, **options))
    plain = seeded(lambda: normalising(nn.BatchNorm1d, **options))
    # The batches of 11 split unevenly, and the last of 4 leaves a third worker idle.
    Trial(make_model=make, data=points(26), batch=11, micro_batch=None).assert_right(
        workers, None, plain
    )


def test_a_subclass_of_sync_batch_norm_keeps_its_own_forward():
    def activated(kind):
        class Activated(kind):
            def forward(self, values):
                return super().forward(values).relu()

        return seeded(lambda: normalising(Activated))

    trial = Trial(make_model=activated(nn.SyncBatchNorm), micro_batch=None)
    trial.assert_right(2, None, activated(nn.BatchNorm1d))


@pytest.mark.parametrize(("constant", "capture"), [(True, False), (False, False), (True, True)])
def test_sync_batch_norm_where_one_worker_has_nothing_to_learn(constant, capture):
    def loss_fn(model, batch):
        loss, count = cross_entropy(model, batch), (batch[1] >= 0).sum()
        return instep.Mean(0, 0) if constant and not count else instep.Mean(loss, count)

    data = points(12)
    data.tensors[1][:6] = -100
    make = seeded(lambda: normalising(nn.SyncBatchNorm))
    plain = seeded(lambda: normalising(nn.BatchNorm1d))
    trial = Trial(loss_fn, make, data, micro_batch=None, options={"capture": capture})
    trial.assert_right(2, cross_entropy, plain)


def test_sync_batch_norm_keeps_exact_modes_bits_and_evaluates_as_usual():
    def work(world):
        trial = Trial(make_model=seeded(lambda: normalising(nn.SyncBatchNorm)), micro_batch=6)
        trainer = trial.trainer(world, run_dir=str(world.size))
        train(trainer, 2)
        return trainer.evaluate(lambda m, b: {"loss": cross_entropy(m, b)}, trainer.loader)

    assert on_all(2, work, exact=True)[0] == on_all(3, work, exact=True)[0]
    assert outcome("2") == outcome("3")


@pytest.mark.parametrize("workers", [1, 2])
def test_sync_batch_norm_with_several_micro_batches_on_a_worker_gives_the_remedy(workers):
    trial = Trial(make_model=seeded(lambda: normalising(nn.SyncBatchNorm)))
    message = error_on(workers, lambda w: train(trial.trainer(w)), kind=instep.UsageError)
    assert f"Leave out micro_batch or raise it to {12 // workers}" in message


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = (
            nn.Linear(6, 730),
            nn.Linear(730, 730),
            nn.Linear(730, 3),
        )

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(2):
            hidden = checkpoint(lambda each: self.again(each).tanh(), hidden, use_reentrant=True)
        return self.last(hidden)


@sizes
def test_a_layer_that_is_used_twice_under_reentrant_checkpointing(workers, transport):
    Trial(make_model=seeded(Looped), data=points(12), make_optimizer=sgd).assert_right(workers)


def sparse_adam(model):
    return torch.optim.SparseAdam(list(model.parameters()), 0.01)


@pytest.mark.cpu_only
@sizes
def test_a_sparse_embedding_sends_only_the_rows_that_it_touched(workers, monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")
    make = seeded(lambda: nn.Embedding(20_000, 3, sparse=True))
    trial = Trial(make_model=make, data=words(9), make_optimizer=sparse_adam)
    trial.options = {"run_dir": "run"}
    trial.assert_right(workers)
    assert summary("run")["bytes_sent"] < 20_000 * 3 * 8 / 2


@pytest.mark.cpu_only
def test_a_sparse_gradient_keeps_exact_modes_bits_and_can_be_clipped():
    def work(world):
        make = seeded(lambda: nn.Embedding(9, 3, sparse=True))
        trainer = Trial(cross_entropy, make, words(9), 12, 2, sparse_adam).trainer(world)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.backward(batch)
                assert trainer.clip_grad_norm(0.01) > 0.1
                assert trainer.model.weight.grad.to_dense().norm() == pytest.approx(0.01, rel=1e-3)
                trainer.update()
        return instep.fingerprint(trainer.model)

    assert len({*on_all(1, work, exact=True), *on_all(3, work, exact=True)}) == 1


@pytest.mark.cpu_only
@sizes
def test_lazy_modules_are_filled_from_the_first_micro_batch(workers):
    def make():
        torch.manual_seed(0)
        layers = nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(3)
        return nn.Sequential(*layers).double()

    def filled():
        (model := make())(points(1).tensors[0])
        return model

    Trial(make_model=make).assert_right(workers, None, filled)


@pytest.mark.cpu_only
def test_filling_lazy_modules_moves_no_statistic():
    def work(world):
        make = seeded(lambda: nn.Sequential(nn.BatchNorm1d(6), nn.LazyBatchNorm1d()))
        model = Trial(make_model=make).trainer(world).model
        return [(int(each.num_batches_tracked), each.running_mean.any().item()) for each in model]

    assert on_all(2, work) == [[(0, False)] * 2] * 2


def centred_over_all_workers(model, batch):
    total = torch.cat([batch[0].sum(0), batch[0].new_tensor([len(batch[0])])])
    if dist.is_initialized():
        dist.all_reduce(total)
    return F.cross_entropy(model(batch[0] - total[:6] / total[6]), batch[1])


@sizes
def test_a_layers_own_collectives_work_where_all_workers_make_as_many_passes(workers):
    Trial(centred_over_all_workers, micro_batch=None).assert_right(workers)


@pytest.mark.parametrize(("workers", "micro_batch"), [(2, 4), (3, 6)])
def test_otherwise_an_error_says_why(workers, micro_batch):
    trial = Trial(centred_over_all_workers, micro_batch=micro_batch)
    message = error_on(workers, lambda w: train(trial.trainer(w)), kind=instep.UsageError)
    assert "calls torch.distributed.all_reduce" in message and "do not divide" in message


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(6, 5), nn.Linear(5, 3)

    def forward(self, inputs, state):
        state = self.cell(inputs, state)
        return self.head(state[0]), state


def with_carried_state(model, batch):
    kept = instep.carried()
    logits, kept["state"] = model(batch[0], kept.get("state"))
    return F.cross_entropy(logits, batch[1])


@pytest.mark.cpu_only
def test_carried_state_follows_its_micro_batch_over_resumes_and_sizes():
    trial = Trial(with_carried_state, seeded(Recurrent), points(48))

    def work(world, steps):
        trainer = trial.trainer(world, run_dir="run")
        for epoch in trainer.epochs(2, steps=steps):
            for batch in epoch:
                trainer.step(batch)
        return trainer.model.state_dict()

    states = []

    def plain(model, batch):
        logits, state = model(batch[0], states[-1] if len(states) % 4 else None)
        states.append(tuple(each.detach() for each in state))
        return F.cross_entropy(logits, batch[1])

    for workers, steps in [(2, 1), (3, 2), (3, 2), (1, 6)]:
        on_all(workers, work, steps)
    assert_close(on_all(2, work, None), trial.plain(plain))


@pytest.mark.cpu_only
@pytest.mark.parametrize("workers", [1, 2])
def test_carried_state_is_not_lost_under_capture(workers):
    trial = Trial(with_carried_state, seeded(Recurrent), points(48))
    expected, trial.options = trial.run(workers)[0][0], {"tune": "capture"}
    assert_close(trial.run(workers)[0], expected)


def with_a_cache(model, batch, kept=None):
    """Its objects change in place, as a transformer's cache does."""
    kept = instep.carried() if kept is None else kept
    cache = kept.setdefault("cache", SimpleNamespace(steps=0, logits=deque([0], maxlen=2)))
    cache.steps += 1
    cache.logits.append(model(batch[0]) + sum(cache.logits) / cache.steps)
    return F.cross_entropy(cache.logits[-1], batch[1])


@pytest.mark.parametrize("workers", [slow(1), 2])
def test_carried_objects_are_detached_and_keep_no_trace_of_a_check(workers):
    trial, kept = Trial(with_a_cache, data=points(48)), {}

    def plain(model, batch):
        loss, cache = with_a_cache(model, batch, kept), kept["cache"]
        cache.logits[-1] = cache.logits[-1].detach()
        if cache.steps == 4:
            kept.clear()
        return loss

    assert_close(trial.run(workers)[0], trial.plain(plain))


def test_carried_state_needs_a_micro_batch():
    trial = Trial(with_carried_state, seeded(Recurrent), micro_batch=None)
    assert "Give the Loader a micro_batch" in error_on(1, lambda w: train(trial.trainer(w)))
    with pytest.raises(instep.UsageError, match="within loss_fn"):
        instep.carried()


class Activating(nn.BatchNorm1d):
    """As timm's layers do, it does more in `forward` than normalise."""

    def forward(self, inputs):
        return super().forward(inputs).relu()


@sizes
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, Activating])
@pytest.mark.parametrize("sharded", [False, True])
def test_without_a_micro_batch_batch_norm_normalises_over_the_global_batch(workers, kind, sharded):
    make = seeded(lambda: normalising(kind))
    trial = Trial(make_model=make, data=points(25), batch=11, micro_batch=None)

    def work(world):
        model = instep.shard(world, make(), [nn.Linear]) if sharded else make()
        state = train(dataclasses.replace(trial, make_model=lambda: model).trainer(world), 2)
        return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}

    if sharded and os.environ.get(devices.VARIABLE):
        pytest.skip("the stand-in device cannot shard")
    assert_close(on_all(workers, work), trial.plain())


def test_a_worker_that_fails_between_two_batch_norms_holds_up_no_other():
    def work(world):
        def loss_fn(model, batch):
            if world.rank and not trainer.steps and not caught:
                raise KeyError("planted")
            return cross_entropy(model, batch)

        make, caught = seeded(lambda: normalising(nn.BatchNorm1d)), []
        trainer = Trial(loss_fn, make, micro_batch=None).trainer(world)
        for batch in trainer.batches(2):
            try:
                trainer.step(batch)
            except KeyError as error:
                caught.append(str(error))
        return caught

    assert on_all(2, work) == [["'planted'"]] * 2


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(6, dtype=torch.float64))

    def forward(self, model, batch):
        loss = cross_entropy(model, (batch[0] - self.centre, batch[1]))
        self.centre = 0.9 * self.centre + 0.1 * batch[0].mean(0)
        return loss


@pytest.mark.cpu_only
@sizes
def test_the_buffers_of_a_module_outside_the_model_are_merged_or_stopped(workers):
    criterion = Centring()
    assert "a Centring that is no part of" in Trial(lambda m, b: criterion(m, b)).stop(workers)
    assert 'buffers={"loss_fn.centre"' in Trial(Centring()).stop(workers)
    trial = Trial(Centring(), options={"buffers": {"loss_fn.centre": "mean"}})
    assert_close(trial.run(workers)[0], trial.plain(Centring()))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 2e-3)])
def test_global_batch_norm_takes_a_gradient_penalty_and_inputs_far_from_zero(dtype, tolerance):
    def make(dtype):
        return nn.Sequential(nn.BatchNorm1d(6), *mlp()).to(dtype)

    def loss_fn(model, batch):
        x = (batch[0] + 300).to(model[0].weight.dtype).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return instep.Mean(slope.square().mean(), len(x))

    def work(world):
        model, loader = make(dtype), instep.Loader(points(22), 11)
        trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader, progress=False)
        return {name: each.double() for name, each in train(trainer, 1).items()}

    model, batches = make(torch.float64), in_order(points(22), 11, 1)
    plain = plain_loop(model, sgd(model), lambda *both: loss_fn(*both).value, batches)
    assert_close(on_all(3, work), {name: each.double() for name, each in plain.items()}, tolerance)


def test_global_batch_norm_within_a_global_loss_and_on_no_rows():
    def make():
        return nn.ModuleList(
            [mlp().append(nn.BatchNorm1d(3)), nn.BatchNorm1d(3), nn.BatchNorm1d(6)]
        ).double()

    loss_fn = instep.GlobalLoss(
        lambda model, batch: model[0](batch[0]) + model[2](batch[0][:0]).sum(),
        lambda model, rows: model[1](rows * rows).pow(3).mean(),
    )

    def work(world):
        model, loader = make(), instep.Loader(points(22), 11)
        return train(instep.Trainer(world, model, sgd(model), loss_fn, loader, progress=False), 1)

    plain = plain_loop(model := make(), sgd(model), loss_fn, in_order(points(22), 11, 1))
    assert_close(on_all(2, work), plain, 1e-9)


@pytest.mark.parametrize("layers", [1, 4])
def test_an_error_in_a_global_losss_first_pass_reaches_those_that_wait_in_batch_norm(layers):
    def work(world):
        def forward(model, batch):
            hidden = model[:layers](batch[0])
            if world.rank == 1:
                raise KeyError("a bad sample")
            return model[layers:](hidden)

        model, loader = mlp().append(nn.BatchNorm1d(3).double()), instep.Loader(points(9), 9)
        loss_fn = instep.GlobalLoss(forward, lambda _, rows: rows.pow(3).mean())
        with pytest.raises(KeyError, match="a bad sample"):
            train(instep.Trainer(world, model, sgd(model), loss_fn, loader, progress=False), 1)
        return True

    assert all(on_all(3, work))
