"""Optimizers that need whole tensors, and sharded models that only teach."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

import instep
from tests.parallel.sharded.test_training import whole_state
from tests.processes import error_on, on_all, slow
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, sgd, train


class Trusting(torch.optim.SGD):
    """As LARS and LARC, it scales each gradient by its tensor's norm. Its name shows nothing."""

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.grad.mul_(each.detach().norm() / each.grad.norm())
        super().step()


class Late(Trusting):
    """As Shampoo, it looks at whole tensors only after some steps."""

    def step(self):
        group = self.param_groups[0]
        group["calls"] = group.get("calls", 0) + 1
        super().step() if group["calls"] > 4 else torch.optim.SGD.step(self)


class Plain(torch.optim.Optimizer):
    """It works by element, and its state is no shard."""

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state.setdefault("momentum", torch.zeros(each.shape, dtype=each.dtype))
            each.sub_(state["momentum"].mul_(0.9).add_(each.grad), alpha=0.01)


class Normalising(torch.optim.SGD):
    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


def muon_and_adamw(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == is_2d] for is_2d in (1, 0))
    return [torch.optim.Muon(matrices, 0.02), torch.optim.AdamW(rest, 0.02)]


OPTIMIZERS = {
    "muon and adamw": muon_and_adamw,
    "muon": lambda model: muon_and_adamw(model)[:1],
    "adafactor": lambda model: [torch.optim.Adafactor(model.parameters())],
    "late": lambda model: [Late(model.parameters(), 0.01)],
    "plain state": lambda model: [Plain(model.parameters(), {})],
    "by norm": lambda model: [Trusting(model.parameters(), 0.01, momentum=0.9)],
}


def trained(world, name, sharded, run_dir=None, epochs=2):
    model = instep.shard(world, mlp(), nn.Linear) if sharded else mlp()
    loader, optimizers = instep.Loader(points(22), 10, micro_batch=2), OPTIMIZERS[name](model)
    trainer = instep.Trainer(world, model, optimizers, cross_entropy, loader, run_dir=run_dir)
    for batch in (batch for epoch in trainer.epochs(epochs) for batch in epoch):
        trainer.step(batch)
    return instep.fingerprint(model), None if sharded else model.state_dict()


@pytest.mark.parametrize("name", [name if "and" in name else slow(name) for name in OPTIMIZERS])
@pytest.mark.slow
def test_sharded_they_have_the_unsharded_bits_also_over_a_resume(name):
    ((bits, weights),) = on_all(1, trained, name, False, exact=True)
    on_all(2, trained, name, True, "run", 1, exact=True)
    assert on_all(3, trained, name, True, "run", exact=True)[0][0] == bits
    assert on_all(1, trained, name, True, exact=True)[0][0] == bits
    optimizers = OPTIMIZERS[name](model := mlp())
    for batch in [*DataLoader(points(22), 10)] * 2:
        model.zero_grad()
        cross_entropy(model, batch).backward()
        for each in optimizers:
            each.step()
    assert_close([weights], model.state_dict(), 1e-9)


@pytest.mark.parametrize("kind", ["across parameters", slow("8 bits")])
def test_what_no_owner_could_compute_is_refused_before_an_update(kind):
    def work(world):
        model = instep.shard(world, mlp().float(), nn.Linear)
        make = Normalising if kind != "8 bits" else __import__("torchao.optim").optim.AdamW8bit
        engine = instep.Engine(world, model, make(model.parameters(), 0.1))
        engine.step(lambda m, x: instep.Sum(m(x).sum()), [points(2).tensors[0].float()] * 2)

    assert ("quantised" if kind == "8 bits" else "depends on the others") in error_on(2, work)


@pytest.mark.slow
def test_8_bit_state_and_frozen_8_bit_weights_resume_replicated():
    def work(world, run_dir, epochs):
        from torchao import optim, quantization

        torch.compiler.set_stance("force_eager")
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 128))
        quantization.quantize_(model[0].requires_grad_(False), quantization.Int8WeightOnlyConfig())
        optimizer = optim.AdamW8bit(model[2].parameters(), 0.01)
        loader = instep.Loader(list(torch.randn(12, 64)), 6, micro_batch=2)
        loss_fn = lambda model, x: (model(x) - 1).square().mean()  # noqa: E731
        trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, run_dir=run_dir)
        for batch in (batch for epoch in trainer.epochs(epochs) for batch in epoch):
            trainer.step(batch)
        assert type(optimizer.state[model[2].weight]["exp_avg"]) is not torch.Tensor
        return instep.fingerprint(model[2])

    first = on_all(2, work, "run", 1, exact=True)[0]
    resumed, whole = (on_all(n, work, f, 3, exact=True)[0] for n, f in ((3, "run"), (1, "whole")))
    assert resumed == whole != first


def test_a_whole_student_learns_from_a_sharded_teacher_with_uneven_shares():
    def work(world):
        def distilling(teacher):
            return lambda model, batch: F.mse_loss(model(batch[0]), 2 * teacher(batch[0]))

        teacher, model = instep.shard(world, mlp(), nn.Linear).requires_grad_(False), mlp()
        loader = instep.Loader(points(21), 10, micro_batch=2)
        trainer = instep.Trainer(world, model, sgd(model), distilling(teacher), loader)
        ours, model = train(trainer), mlp()
        trainer.evaluate(lambda _, batch: {"a": teacher(batch[0]).sum(1)}, loader)
        loss_fn = distilling(mlp().requires_grad_(False))
        return ours, plain_loop(model, sgd(model), loss_fn, DataLoader(points(21), 10))

    for ours, plain in on_all(3, work):
        assert_close([ours], plain)


def test_a_teacher_may_be_sharded_late_called_in_part_and_serve_any_student():
    steps = [[points(21)[start : start + 2] for start in range(n, n + 6, 2)] for n in range(4)]

    def work(world, shards, options):
        engine = instep.Engine(world, model := mlp(), sgd(model), **options)
        teacher = nn.Sequential(mlp(1), mlp(2, inputs=3)).requires_grad_(False)
        if shards:
            instep.shard(world, teacher, nn.Tanh)

        def distil(model, batch):
            return instep.Mean(F.mse_loss(model(batch[0]), teacher[0](batch[0])), 2)

        for step in steps:
            engine.step(distil, step)
        return model.state_dict()

    def both(world):
        every = [{}, {"sync": instep.LocalSGD(2)}, {"capture": True}]
        return [[work(world, shards, each) for each in every] for shards in (False, True)]

    for whole, sharded in zip(*on_all(2, both)[0], strict=True):
        assert_close([sharded], whole)


def test_an_engines_sharded_state_is_saved_whole_and_loads_on_another_number():
    def work(world, steps, resumes):
        model = instep.shard(world, mlp(), nn.Linear)
        engine = instep.Engine(world, model, optimizers := muon_and_adamw(model))
        parts = [model, *optimizers, engine]
        for part, state in zip(parts, torch.load("state.pt") if resumes else (), strict=False):
            part.load_state_dict(state)
        for _ in range(steps):
            engine.step(lambda m, x: instep.Sum(m(x).square().sum()), list(points(5).tensors[0]))
        with pytest.raises(instep.UsageError, match="full_tensor"):
            torch.save(optimizers[1].state_dict(), io.BytesIO())
        states = tree_map_only(DTensor, DTensor.full_tensor, [each.state_dict() for each in parts])
        if world.is_main:
            torch.save(states, "state.pt")
        return instep.fingerprint(model)

    (whole,) = on_all(1, work, 4, False, exact=True)
    on_all(2, work, 2, False, exact=True)
    assert on_all(3, work, 2, True, exact=True) == [whole] * 3


def test_inference_mode_named_results_and_shared_memory():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(2)

    def work(world):
        model, x = nn.Sequential(Router(6, 3).double()), points(3).tensors[0]
        expected, tied = model(x).values.detach(), nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
        engine = instep.Engine(world, instep.shard(world, model, Router), sgd(model))
        with torch.inference_mode():
            torch.testing.assert_close(engine.map(lambda m, x: m(x), [x])[0].values, expected)
        engine.step(lambda model, x: instep.Sum(model(x).values.sum()), [x, x])
        tied[1].weight = nn.Parameter(tied[0].weight.t())
        with pytest.raises(instep.UsageError, match="share their memory"):
            instep.shard(world, tied)

    on_all(2, work)


def test_a_call_on_one_worker_is_named_at_once():
    def work(world):
        model = instep.shard(world, mlp(), nn.Linear)
        engine, x = instep.Engine(world, model, sgd(model)), points(2).tensors[0]
        if world.is_main:
            model(x)
        engine.step(lambda model, x: instep.Sum(model(x).sum()), [x, x])

    assert "a call of the sharded model" in error_on(2, work, timeout=100)


def test_an_lstm_trains_sharded_and_a_weights_norm_is_the_whole_tensors():
    def work(world):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                torch.manual_seed(0)
                self.lstm = nn.LSTM(6, 3).double()

            def forward(self, x):
                return self.lstm(x[None])[0][0]

        found = []
        for model in (Net(), instep.shard(world, Net(), nn.LSTM)):
            loader = instep.Loader(points(8), 4, micro_batch=2)
            trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader)
            for batch in trainer.batches(3):
                trainer.step(batch)
            found.append(
                (instep.fingerprint(model), round(model.lstm.weight_ih_l0.norm().item(), 9))
            )
        return found

    for whole, sharded in on_all(2, work, exact=True):
        assert whole == sharded


@pytest.mark.parametrize("workers", [2, 3])
def test_a_large_adam_takes_the_fused_kernel_on_shards_and_on_an_empty_one(workers):
    def make():
        model = mlp(hidden=2048).float()
        model.insert(2, nn.Linear(2048, 2048)).append(nn.Linear(3, 2))
        model.scale = nn.Parameter(torch.tensor(2.0))
        return model

    def loss_fn(model, x):
        return instep.Sum((model(x) * model.scale).square().sum())

    def work(world, shards):
        model, kernels = make(), []
        if shards:
            instep.shard(world, model, nn.Linear)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-4)
        optimizer.register_step_pre_hook(lambda o, *_: kernels.append(o.param_groups[0]["fused"]))
        engine = instep.Engine(world, model, optimizer)
        for parts in torch.randn(3, 3, 2, 6, generator=torch.Generator().manual_seed(0)):
            engine.step(loss_fn, list(parts))
        assert kernels == [True] * 3
        return whole_state(model)

    assert_close(on_all(workers, work, True), on_all(1, work, False)[0], 1e-6)


class Marking(torch.optim.Optimizer):
    """It notes in its state which parameters get the update that needs them whole."""

    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {"lr": 0.05})
        for each in parameters:
            self.state[each]["normalises"] = each is parameters[0]

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            mean = state.setdefault("mean", torch.zeros_like(each)).lerp_(each.grad, 0.1)
            each.sub_(mean / mean.norm() if state["normalises"] else mean, alpha=0.05)


def test_an_optimizers_marks_count_in_its_trial_and_its_hooks_do_not_run_there():
    def work(world, sharded, folder, steps):
        model, calls = instep.shard(world, mlp(), nn.Linear) if sharded else mlp(), []
        (optimizer := Marking(model.parameters())).register_step_post_hook(
            lambda *_: calls.append(1)
        )
        loader = instep.Loader(points(24), 6, micro_batch=2)
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader, run_dir=folder)
        for batch in trainer.batches(steps):
            trainer.step(batch)
        return instep.fingerprint(model), len(calls)

    on_all(2, work, True, "run", 2, exact=True)
    ((expected, _),) = on_all(1, work, False, None, 4, exact=True)
    assert on_all(3, work, True, "run", 4, exact=True)[0] == (expected, 2)


def test_an_optimizer_that_wraps_muon_is_refused_with_the_remedy():
    class Both(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner
            super().__init__([group for each in inner for group in each.param_groups], {})

        def step(self):
            for each in self.inner:
                each.step()

    def work(world):
        model = instep.shard(world, mlp(), nn.Linear)
        loader = instep.Loader(points(8), 8)
        train(instep.Trainer(world, model, Both(muon_and_adamw(model)), cross_entropy, loader))

    assert "the list of those optimizers" in error_on(2, work)
