"""Ordinary code on a sharded model, against the plain loop in float64."""

import copy
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import instep
from tests import transformer
from tests.processes import error_on, on_all
from tests.reference import (
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    sizes,
    train,
)

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]

DATA = points(29)


def whole_state(model):
    state = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state}


def trainer_for(world, model, loss_fn=cross_entropy, optimizer=adamw, micro_batch=3, **options):
    loader = instep.Loader(DATA, 14, micro_batch=micro_batch)
    return instep.Trainer(
        world, model, optimizer(model), loss_fn, loader, progress=False, **options
    )


def assert_as_plain(workers, make_model, units, loss_fn=cross_entropy, optimizer=adamw, **options):
    def work(world):
        model = instep.shard(world, make_model(), units)
        train(trainer := trainer_for(world, model, loss_fn, optimizer, **options), 2)
        assert trainer.summary["warnings"] == []
        return whole_state(model)

    model = make_model()
    expected = plain_loop(model, optimizer(model), loss_fn, in_order(DATA, 14, 2))
    assert_close(on_all(workers, work), expected)


@sizes
@pytest.mark.slow
def test_a_transformer_with_clipping_has_the_plain_loops_weights(workers, transport):
    def make_model():
        torch.manual_seed(0)
        return transformer.Transformer(dropout=0.0).double()

    def work(world):
        model, norms = instep.shard(world, make_model(), [transformer.Block]), []
        loader = instep.Loader(transformer.sentences(), 14, micro_batch=3)
        trainer = instep.Trainer(world, model, optimizer(model), transformer.loss_fn, loader)
        for batch in (batch for epoch in trainer.epochs(1) for batch in epoch):
            trainer.backward(batch)
            norms.append(trainer.clip_grad_norm(0.3))
            trainer.update()
        return whole_state(model) | {"norms": torch.stack(norms)}

    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)

    plain, norms = optimizer(model := make_model()), []
    for batch in in_order(transformer.sentences(), 14):
        plain.zero_grad()
        transformer.plain_loss(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
        plain.step()
    assert_close(on_all(workers, work), dict(model.state_dict()) | {"norms": torch.stack(norms)})


class Experts(nn.Module):
    """Which units a micro-batch runs depends on its rows. One never runs."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(6, 3).double() for _ in range(5))

    def forward(self, inputs):
        return torch.stack([self.experts[int(row[:4].argmax())](row) for row in inputs])


@pytest.mark.parametrize("exact", [False, True])
def test_workers_may_run_different_units_in_different_orders(exact):
    def work(world):
        model = instep.shard(world, Experts(), nn.Linear)
        train(trainer_for(world, model), 2)
        return whole_state(model)

    expected = plain_loop(model := Experts(), adamw(model), cross_entropy, in_order(DATA, 14, 2))
    assert_close(on_all(3, work, exact=exact), expected)


def changed_in_place():
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 3)), nn.Linear(3, 4), nn.ReLU(True), nn.Linear(4, 4), nn.ReLU(True)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3)).double()


def test_a_units_output_may_be_changed_in_place():
    assert_as_plain(2, changed_in_place, nn.Linear)


def test_a_loss_may_call_parts_of_the_model_and_read_what_is_in_no_unit():
    def loss_fn(model, batch):
        logits = model[2](model[1](model[0](batch[0])))
        return F.cross_entropy(logits, batch[1]) + model[2].weight.square().mean()

    assert_as_plain(3, mlp, (), loss_fn)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.AdamW, lr=0.01, fused=True),
        partial(torch.optim.AdamW, lr=0.01, foreach=True),
        partial(torch.optim.RMSprop, lr=0.01, momentum=0.5),
    ],
    ids=["fused", "foreach", "RMSprop"],
)
def test_optimizers_also_over_a_resume(optimizer):
    def make(model):
        return optimizer(model.parameters())

    def work(world, epochs):
        model = instep.shard(world, mlp(), nn.Linear)
        train(trainer_for(world, model, optimizer=make, run_dir="run"), epochs)
        return whole_state(model)

    on_all(2, work, 1)
    expected = plain_loop(model := mlp(), make(model), cross_entropy, in_order(DATA, 14, 2))
    assert_close(on_all(3, work, 2), expected)


def with_batch_norm():
    model = mlp()
    return model.insert(1, nn.BatchNorm1d(8).double())


def test_buffers_and_unfreezing_are_as_for_a_whole_model():
    def work(world, shards):
        model = with_batch_norm()
        model[0].requires_grad_(False)
        if shards:
            instep.shard(world, model, [nn.Linear, nn.BatchNorm1d])
        loader = instep.Loader(DATA, 14, micro_batch=4, drop_last=True)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader)
        for epoch in trainer.epochs(3):
            model[0].requires_grad_(epoch.index == 1)
            for batch in epoch:
                trainer.step(batch)
        return whole_state(model)

    assert_close(on_all(3, work, True, exact=True), on_all(1, work, False, exact=True)[0], 0)


@pytest.mark.slow
def test_two_optimizers_and_a_sharded_teacher_whose_average_is_saved():
    def work(world, epochs, shards, folder):
        model, teacher = mlp(), mlp(1).requires_grad_(False)
        for each in (model, teacher) if shards else ():
            instep.shard(world, each, nn.Linear)

        def distil(model, batch):
            return (model(batch[0]) - teacher(batch[0])).square().mean()

        first, second, best = adamw(model[0]), adamw(model[2]), {}
        loader, state = instep.Loader(DATA, 14, micro_batch=3), {"teacher": teacher, "best": best}
        trainer = instep.Trainer(
            world, model, [first, second], distil, loader, state=state, run_dir=folder
        )
        for epoch in trainer.epochs(epochs):
            for batch in epoch:
                trainer.step(batch, optimizer=first)
                trainer.step(batch, loss_fn=cross_entropy, optimizer=second)
                with torch.no_grad():
                    for average, now in zip(teacher.parameters(), model.parameters(), strict=True):
                        average.lerp_(now, 0.1)
            if epoch.index == 0:
                best.update(copy.deepcopy(model.state_dict()))
        trainer.export(f"{folder}/teacher.safetensors", model=teacher)
        model.load_state_dict(best)
        return instep.fingerprint(teacher), instep.fingerprint(model)

    on_all(2, work, 1, True, "run", exact=True)
    (expected,) = on_all(1, work, 2, False, "whole", exact=True)
    assert on_all(3, work, 2, True, "run", exact=True) == [expected] * 3
    assert_close([load_file("run/teacher.safetensors")], load_file("whole/teacher.safetensors"), 0)


@pytest.mark.parametrize("fault", ["forward", "backward", "nan"])
def test_one_workers_failure_is_raised_on_all_and_the_loop_can_go_on(fault):
    def work(world):
        model, raised = instep.shard(world, mlp(), nn.Linear), []

        def fail(*_):
            raise KeyError("planted")

        def faulty(model, batch):
            hidden = model[0](batch[0])
            if world.rank == 1 and fault != "nan":
                fail() if fault == "forward" else hidden.register_hook(fail)
            elif world.rank == 1:
                hidden.register_hook(lambda gradient: gradient * torch.nan)
            return F.cross_entropy(model[2](model[1](hidden)), batch[1])

        trainer = trainer_for(world, model)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                try:
                    trainer.backward(batch, loss_fn=faulty)
                except (KeyError, instep.NonFiniteError) as error:
                    raised.append(type(error))
                trainer.step(batch)
        assert raised == [instep.NonFiniteError if fault == "nan" else KeyError] * 2
        return whole_state(model)

    assert_close(
        on_all(3, work), plain_loop(model := mlp(), adamw(model), cross_entropy, in_order(DATA, 14))
    )


def test_predict_may_call_the_model_as_often_as_each_batch_needs():
    def generate(model, batch):
        rows = batch[0]
        for _ in range(1 + int(batch[1][0])):
            rows = model(rows).repeat(1, 2)
        return rows

    def work(world):
        model = instep.shard(world, mlp(), nn.Linear)
        found = instep.predict(world, model, generate, instep.Loader(DATA, 7, micro_batch=1))
        with torch.no_grad():  # Every worker may also call it itself.
            return {"predicted": found, "called": model(DATA[:][0])}

    with torch.no_grad():
        predicted = torch.cat([generate(mlp(), batch) for batch in in_order(DATA, 1)])
        assert_close(on_all(3, work), {"predicted": predicted, "called": mlp()(DATA[:][0])})


@pytest.mark.parametrize(
    ("alone", "call"),
    [(lambda m: m(DATA[:][0]), "a call of the"), (instep.fingerprint, "fingerprint")],
)
def test_what_needs_all_shards_is_named_when_one_worker_does_it_alone(alone, call):
    def work(world):
        model = instep.shard(world, mlp(), nn.Linear)
        if world.is_main:
            alone(model)
        world.barrier()

    message = error_on(2, work)
    assert "different calls" in message and f"worker 0: {call}" in message


class Clamping(nn.Linear):
    def forward(self, inputs):
        self.weight.data.clamp_(-0.1, 0.1)
        return super().forward(inputs)


def test_what_is_not_supported_is_refused_by_name():
    def work(world):
        def refusal(call):
            with pytest.raises(instep.UsageError) as caught:
                call()
            return str(caught.value)

        def training(**options):
            return refusal(lambda: trainer_for(world, instep.shard(world, mlp()), **options))

        def sharding(model, *units):
            return refusal(lambda: instep.shard(world, model, *units))

        assert "LocalSGD" in training(sync=instep.LocalSGD(2))
        assert "DiLoCo" in training(sync=instep.DiLoCo(2))
        assert "compress" in training(sync=instep.AllReduce("bf16"))
        assert "capture" in training(capture=True)
        assert "fused SGD" in training(
            optimizer=lambda m: torch.optim.SGD(m.parameters(), fused=True)
        )
        assert "sparse" in sharding(nn.Embedding(4, 4, sparse=True))
        assert "max_norm" in sharding(nn.Embedding(4, 4, max_norm=1))
        assert "lazy" in sharding(nn.LazyLinear(3))
        assert "no module of the units ['Conv2d']" in sharding(mlp(), nn.Conv2d)
        assert "classes of modules" in sharding(mlp(), ["Linear"])
        assert "sharded already" in sharding(instep.shard(world, mlp()))
        early = adamw(model := mlp())
        instep.shard(world, model)
        assert "before instep.shard" in refusal(
            lambda: trainer_for(world, model, optimizer=lambda _: early)
        )
        writing = instep.shard(world, nn.Sequential(Clamping(6, 3)).double(), Clamping)
        assert "of 0 writes to a parameter" in refusal(lambda: train(trainer_for(world, writing)))
        world = instep.init(exact=True)
        assert "fused Adam in exact" in training(
            optimizer=lambda m: torch.optim.Adam(m.parameters(), fused=True)
        )

    on_all(2, work)


@pytest.mark.slow
@pytest.mark.long
def test_compile():
    assert_as_plain(2, mlp, nn.Linear, compile=True)


@pytest.mark.parametrize("early", [False, True])
def test_a_parameters_gradient_hook_runs(early):
    def masked(model):
        model[0].weight.register_hook(lambda gradient: gradient * torch.eye(8, 6))
        return model

    def work(world):
        model = instep.shard(world, masked(mlp()) if early else mlp(), nn.Linear)
        train(trainer_for(world, model if early else masked(model)))
        return whole_state(model)

    model = masked(mlp())
    assert_close(
        on_all(2, work), plain_loop(model, adamw(model), cross_entropy, in_order(DATA, 14))
    )


def test_whole_weights_load_into_a_sharded_model():
    def work(world):
        model = instep.shard(world, mlp(), nn.Linear)
        model.load_state_dict(mlp(1).state_dict())
        train(trainer_for(world, model))
        return whole_state(model)

    model = mlp(1)
    assert_close(
        on_all(3, work), plain_loop(model, adamw(model), cross_entropy, in_order(DATA, 14))
    )


def test_code_that_takes_a_shard_for_the_whole_is_stopped():
    def work(world):
        def trainer_with(penalty=lambda weight: 0):
            def loss_fn(model, batch):
                return cross_entropy(model, batch) + penalty(model[0].weight)

            return trainer_for(world, instep.shard(world, mlp(), nn.Linear), loss_fn, micro_batch=7)

        with pytest.raises(instep.UsageError, match="The loss uses a shard"):
            train(trainer_with(lambda weight: weight.to_local().sum()))
        with pytest.raises(instep.UsageError, match="whole only within that unit"):
            train(trainer_with(lambda weight: weight.square().sum()))
        model = (trainer := trainer_with()).model
        for message, call in {
            "log's norm comes from a shard": lambda: trainer.log(norm=model[0].weight.norm()),
            "The metric 'sum' comes": lambda: trainer.evaluate(
                lambda model, _: {"sum": model[0].weight.sum()}, trainer.loader
            ),
            "trainer.export": lambda: torch.save(model.state_dict(), f"{world.rank}.pt"),
            "cannot be copied": lambda: copy.deepcopy(model),
            "before shard": lambda: train(trainer_for(world, instep.shard(world, mlp()).float())),
        }.items():
            with pytest.raises(instep.UsageError, match=message):
                call()
        model[0].weight.data = model[0].weight.data.clamp(-0.1, 0.1)
        with pytest.raises(instep.UsageError, match="does nothing to a shard"):
            train(trainer)

    on_all(2, work)


@pytest.mark.slow
def test_the_watchdog_names_a_worker_that_is_stuck_between_two_units():
    def work():
        world = instep.init(timeout=4)

        def stuck(model, batch):
            hidden = model[0](batch[0])
            time.sleep(600 * world.rank)
            return model[2](hidden).mean()

        train(trainer_for(world, instep.shard(world, mlp(), nn.Linear), stuck))

    with pytest.raises(
        instep.WorkerError, match=r"worker 1 on \S+ is stuck or slow at .*time\.sleep"
    ):
        instep.launch(work, workers=2)
