"""`Engine` under a plain loop."""

import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint import state_dict as whole
from torch.utils.data import DataLoader, TensorDataset

import instep
from tests.processes import error_on, on_all, rows, slow
from tests.reference import adamw, assert_close, cross_entropy, mlp, plain_loop, points, sgd, sizes

pytestmark = [pytest.mark.warm, pytest.mark.sampled(2)]
INPUTS, LABELS = points(53).tensors
PADDED = TensorDataset(INPUTS, LABELS.masked_fill(torch.arange(53) % 10 < 4, -100))


def counted(model, batch):
    return instep.Mean(cross_entropy(model, batch), (batch[1] >= 0).sum())


def cut(batch, size=3):
    return list(zip(*(each.split(size) for each in batch), strict=True))


MICRO_BATCHES = cut(points(20)[:])


def engine_for(world, model=None, **options):
    model = model or mlp()
    return instep.Engine(world, model, sgd(model), **options)


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_a_loop_over_a_data_loader_has_the_one_process_loops_weights(workers):
    def loader():
        return DataLoader(PADDED, 20, shuffle=True, generator=torch.Generator().manual_seed(0))

    def work(world):
        model = mlp(seed=world.rank)  # All start from worker 0's.
        engine, losses = instep.Engine(world, model, adamw(model)), []
        for batch in [*loader(), *loader()]:
            losses.append(engine.step(counted, cut(batch)).item())
        return model.state_dict(), losses, engine.steps

    weights, losses, steps = zip(*on_all(workers, work), strict=True)
    model = mlp()
    first = cross_entropy(model, next(iter(loader()))).item()
    assert_close(weights, plain_loop(model, adamw(model), cross_entropy, [*loader()] * 2), 1e-12)
    assert losses[0][0] == pytest.approx(first, abs=1e-12) and steps == (6,) * workers


def dropping():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Dropout(0.3), nn.Tanh(), nn.Linear(9, 3)).double()


def exactly(world, sharded, stop, saved=None):
    """The fingerprint after `stop` steps, and a file of `torch.save` to go on from."""
    model, options = dropping(), whole.StateDictOptions(full_state_dict=True)
    if sharded:
        instep.shard(world, model, [nn.Linear])
    engine = instep.Engine(world, model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    if saved:
        state = torch.load(io.BytesIO(saved), weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        engine.load_state_dict(state["engine"])
    for batch in [*DataLoader(PADDED, 20)][engine.steps : stop]:
        noise = engine.map(lambda _, each: each[0] + torch.randn_like(each[0]), cut(batch))
        engine.step(counted, list(zip(noise, batch[1].split(3), strict=True)))
    weights = whole.get_model_state_dict(model, options=options) if sharded else model.state_dict()
    state = {"model": weights, "optimizer": optimizer.state_dict(), "engine": engine.state_dict()}
    torch.save(state, file := io.BytesIO())
    return instep.fingerprint(model), file.getvalue()


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_exact_mode_has_one_result_on_any_number_and_over_a_resume(workers, sharded):
    ((expected, _),) = on_all(1, exactly, False, 3, exact=True)
    assert on_all(workers, exactly, sharded, 3, exact=True)[0][0] == expected
    other, saved = on_all(workers, exactly, sharded, 2, exact=True)[0]
    assert (
        on_all(workers % 3 + 1, exactly, sharded, 3, saved, exact=True)[0][0] == expected != other
    )


@pytest.mark.parametrize(
    "sync",
    [instep.DiLoCo(3), instep.LocalSGD(3, compress="bf16"), instep.AllReduce("int8")],
    ids=repr,
)
def test_state_that_is_a_workers_own_comes_back_from_worker_0s_file(sync):
    def work(world, stop, saved=None):
        model = mlp()
        engine = instep.Engine(world, model, optimizer := adamw(model), sync=sync)
        if saved:
            states = torch.load(io.BytesIO(saved), weights_only=True)
            for each, state in zip((model, optimizer, engine), states, strict=True):
                each.load_state_dict(state)
        while engine.steps < stop:
            engine.step(counted, MICRO_BATCHES)
        torch.save([each.state_dict() for each in (model, optimizer, engine)], file := io.BytesIO())
        engine.finish()
        return instep.fingerprint(model), file.getvalue()

    _, saved = on_all(2, work, 4)[0]
    assert {each for each, _ in on_all(2, work, 7, saved)} == {on_all(2, work, 7)[0][0]}
    assert len({each for each, _ in on_all(3, work, 7, saved)}) == 1


def test_the_usual_state_may_be_taken_on_one_worker_alone():
    def work(world):
        (engine := engine_for(world, precision="fp16")).map(lambda *_: 0, [0])
        state = engine.state_dict() if world.is_main else None
        world.barrier()
        return state and state["shared"]["precision"]["scale"]

    assert on_all(2, work) == [2**16, None]


class Lazy:
    def __init__(self, items):
        self.items, self.indexed = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, number):
        self.indexed.append(number)
        return self.items[number]


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
@pytest.mark.parametrize("call", ["step", "a global loss", "map"])
def test_each_micro_batch_is_indexed_once_by_the_worker_whose_share_it_is(workers, call):
    def work(world):
        engine, lazy = engine_for(world), Lazy(MICRO_BATCHES)
        if call == "map":
            engine.map(cross_entropy, lazy)
        else:
            joint = instep.GlobalLoss(lambda m, b: m(b[0]), lambda _, rows: rows.std())
            engine.step(counted if call == "step" else joint, lazy)
        assert lazy.indexed == list(engine.share(len(lazy)))
        return lazy.indexed

    assert sorted(n for theirs in on_all(workers, work) for n in theirs) == list(range(7))


@sizes
def test_map_gives_every_worker_all_results_in_order_without_a_trace(workers):
    def work(world):
        model = nn.Sequential(nn.BatchNorm1d(6), mlp()).double()
        engine, before = engine_for(world, model), instep.fingerprint(model)

        def fn(model, batch):
            return {"logits": model(batch[0]), "n": [len(batch[0]), ("text", None)]}

        found = engine.map(fn, MICRO_BATCHES)
        assert instep.fingerprint(model) == before and engine.map(fn, []) == []
        return found

    model = nn.Sequential(nn.BatchNorm1d(6), mlp()).double()
    for found in on_all(workers, work):
        assert [each["n"] for each in found] == [[n, ("text", None)] for n in [3] * 6 + [2]]
        for each, (inputs, _) in zip(found, MICRO_BATCHES, strict=True):
            torch.testing.assert_close(each["logits"], model(inputs))
            assert not each["logits"].requires_grad


def test_each_call_and_each_step_draws_anew_and_alike_on_any_number():
    def work(world):
        engine, before = engine_for(world), torch.get_rng_state()
        draws = []
        for _ in range(2):
            for _ in range(2):
                draws += engine.map(
                    lambda *_: (torch.rand(()).item(), np.random.rand(), random.random()), range(3)
                )
            engine.step(counted, MICRO_BATCHES)
        assert torch.equal(before, torch.get_rng_state())
        return draws

    (alone,), together = on_all(1, work), on_all(3, work)
    assert together == [alone] * 3 and len({n for each in alone for n in each}) == 36


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("call", ["step", "map"])
@pytest.mark.parametrize("lengths", [(7, 6), (2, 5, 5)])
def test_sequences_of_different_lengths_are_named(call, exact, lengths, transport):
    def work(world):
        engine = engine_for(world)
        with pytest.raises(instep.MismatchError) as caught:
            getattr(engine, call)(counted, MICRO_BATCHES[: lengths[world.rank]])
        return str(caught.value), instep.fingerprint(engine.model)

    for message, weights in on_all(len(lengths), work, exact=exact):
        assert all(f"{n} micro-batches" in message for n in lengths)
        assert weights == instep.fingerprint(mlp())


@sizes
@pytest.mark.parametrize("call", ["step", "map"])
def test_an_error_in_loading_one_micro_batch_is_raised_on_every_worker(workers, call):
    def work(world):
        engine = engine_for(world)
        with pytest.raises(KeyError):
            getattr(engine, call)(counted, Lazy(dict(enumerate(MICRO_BATCHES[:6])) | {9: None}))
        engine.step(counted, MICRO_BATCHES)
        return engine.model.state_dict()

    model = mlp()
    assert_close(
        on_all(workers, work), plain_loop(model, sgd(model), cross_entropy, [points(20)[:]])
    )


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda e: e.step(cross_entropy, MICRO_BATCHES), "instep.Mean(loss, count)"),
        (lambda e: e.step(lambda *a: {"loss": cross_entropy(*a)}, MICRO_BATCHES), "instep.Sum("),
        (lambda e: e.step(counted, iter(MICRO_BATCHES)), "a sequence of micro-batches"),
        (lambda e: e.step(counted, {"x": INPUTS}), "a sequence of micro-batches"),
        (lambda e: e.step(counted, []), "at least one micro-batch"),
        (lambda e: e.update(), "Call backward before"),
        (lambda e: engine_for(e.world, nn.LazyLinear(3)), "Run the model once"),
        (
            lambda e: engine_for(e.world, sync=instep.LocalSGD("epoch")).step(counted, [0]),
            "no epochs",
        ),
    ],
)
def test_misuse_says_what_to_write(misuse, words):
    assert words in error_on(2, lambda world: misuse(engine_for(world)), kind=instep.UsageError)


@sizes
@pytest.mark.parametrize("own_backward", [False, True])
def test_a_pass_can_be_taken_a_micro_batch_at_a_time(workers, own_backward):
    def scaled(model, batch):
        (loss := F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 20).backward()
        return loss

    def work(world):
        engine = engine_for(world)
        with engine.open_pass(len(MICRO_BATCHES)) as this:
            for number in this:
                if own_backward:
                    this.collect(lambda n=number: scaled(engine.model, MICRO_BATCHES[n]))
                else:
                    this.backward(counted(engine.model, MICRO_BATCHES[number]))
        engine.update()
        return engine.model.state_dict(), this.loss.item()

    weights, losses = zip(*on_all(workers, work), strict=True)
    model = mlp()
    assert losses == pytest.approx([cross_entropy(model, points(20)[:]).item()] * workers)
    assert_close(weights, plain_loop(model, sgd(model), cross_entropy, [points(20)[:]]), 1e-12)


def test_a_pass_that_is_left_early_is_refused():
    def work(world):
        with engine_for(world).open_pass(4) as this:
            next(iter(this))

    assert "left before" in error_on(2, work, kind=instep.UsageError)


def test_the_rest_of_a_loss_dict_counts_as_the_loss_does():
    def loss_fn(model, batch):
        return {
            "loss": counted(model, batch),
            "mean": batch[0].mean(),
            "n": instep.Sum(len(batch[0])),
        }

    def work(world):
        (engine := engine_for(world)).step(loss_fn, MICRO_BATCHES)
        return engine.metrics

    inputs, _ = whole_batch = points(20)[:]
    expected = {
        "loss": cross_entropy(mlp(), whole_batch).item(),
        "mean": inputs.mean().item(),
        "n": 20,
    }
    assert on_all(3, work) == [pytest.approx(expected)] * 3


@sizes
def test_running_statistics_are_weighed_by_the_losses_counts(workers):
    def work(world):
        (engine := engine_for(world, nn.Sequential(nn.BatchNorm1d(6), mlp()).double())).step(
            counted, MICRO_BATCHES
        )
        return engine.model[0].running_mean

    torch.testing.assert_close(on_all(workers, work), [0.1 * points(20)[:][0].mean(0)] * workers)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_leaves_the_unscaled_gradient(precision):
    def work(world):
        engine = engine_for(world, mlp().float(), precision=precision)
        batches = [(inputs.float(), labels) for inputs, labels in MICRO_BATCHES]
        engine.backward(counted, batches)
        return engine.model[0].weight.grad, engine.map(lambda m, b: m(b[0]), batches)[0].dtype

    cross_entropy(model := mlp(), points(20)[:]).backward()
    for gradient, dtype in on_all(2, work):
        torch.testing.assert_close(gradient.double(), model[0].weight.grad, atol=2e-3, rtol=0)
        assert dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]


@pytest.mark.parametrize("workers", [slow(2)])
def test_a_worker_that_stalls_under_an_engine_is_named(workers):
    def work(world):
        import time

        engine = engine_for(world)
        time.sleep(60 * world.rank)
        engine.step(counted, MICRO_BATCHES)

    with pytest.raises(instep.WorkerError, match=r"(?s)worker 1.*time\.sleep"):
        instep.launch(lambda: work(instep.init(timeout=3)), workers=workers)


@sizes
def test_a_trainer_maps_its_batch_and_trains_on_what_the_script_made_of_it(workers):
    def work(world, folder, steps):
        model, loader = mlp(), instep.Loader(points(20), 10, micro_batch=3)
        options = {"run_dir": folder, "progress": False}
        trainer = instep.Trainer(world, model, sgd(model), counted, loader, **options)
        for epoch in trainer.epochs(2, steps=steps):
            trainer.map(lambda *_: torch.rand(()), [0])
            for batch in epoch:
                noisy = trainer.map(lambda _, b: (b[0] + torch.randn_like(b[0]), b[1]), batch)
                trainer.step(noisy)
                trainer.log(first=noisy[0][0][0, 0])
        assert trainer.engine.steps == trainer.steps
        return instep.fingerprint(model)

    on_all(workers, work, "run", 3, exact=True)
    resumed = on_all(workers % 3 + 1, work, "run", None, exact=True)[0]
    log = rows("run")
    assert len({row["first"] for row in log}) == 4
    assert on_all(1, work, "whole", None, exact=True) == [resumed] and rows("whole") == log


def test_the_scripts_own_generators_draw_alike_on_any_number_in_map_evaluate_and_loading():
    def work(world):
        generator = torch.Generator().manual_seed(0)

        def draw(*_):
            return torch.rand(6, generator=generator, dtype=torch.float64)

        class Lazy:
            __getitem__ = draw

            def __len__(self):
                return 4

        engine, loader = engine_for(world), instep.Loader(points(8), 2)
        engine.step(lambda model, x: instep.Sum(model(x).sum()), Lazy())
        drawn = torch.cat(engine.map(draw, range(4))).tolist()
        means = instep.evaluate(world, engine.model, lambda *_: {"drawn": draw()}, loader)
        return instep.fingerprint(engine.model), drawn, means

    (alone,) = on_all(1, work, exact=True)
    assert on_all(2, work, exact=True) == [alone] * 2 and len(set(alone[1])) == 24


def test_an_embedding_with_max_norm_has_exact_modes_bits():
    def work(world):
        engine = engine_for(world, nn.Embedding(40, 16, max_norm=1.0))
        for tokens in torch.randint(40, (3, 6, 30)):
            engine.step(lambda model, x: instep.Sum(model(x).sin().sum()), list(tokens))
        return instep.fingerprint(engine.model)

    assert on_all(2, work, exact=True) == on_all(1, work, exact=True) * 2


def test_a_small_tensor_travels_in_its_layout():
    found = on_all(2, lambda world: world.broadcast(torch.ones(2, 3).T).stride())
    assert found == [(1, 3)] * 2
