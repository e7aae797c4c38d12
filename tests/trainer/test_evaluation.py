import math
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import instep
from tests.processes import error_on, on_all
from tests.reference import OneByOne, cross_entropy, mlp, points, sgd, sizes

pytestmark = [pytest.mark.warm, pytest.mark.any_device]


def metrics(model, batch):
    inputs, labels = batch
    logits = model(inputs)
    zeros = labels == 0
    return {
        "scalar": F.cross_entropy(logits, labels),
        "elements": logits.argmax(1) == labels,
        "number": logits.mean().item(),
        "class 0": instep.Mean(logits[zeros, 0].mean(), zeros.sum()),
    }


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_each_sample_counts_once(workers):
    sizes = (1, 7, 101)

    def work(world):
        loaders = [instep.Loader(points(n), 10, shuffle=True, drop_last=True) for n in sizes]
        return [instep.evaluate(world, mlp(), metrics, loader) for loader in loaders]

    results = on_all(workers, work)
    assert all(repr(result) == repr(results[0]) for result in results)
    for size, means in zip(sizes, results[0], strict=True):
        inputs, labels = points(size).tensors
        logits = mlp()(inputs).detach()
        expected = {
            "scalar": F.cross_entropy(logits, labels).item(),
            "elements": (logits.argmax(1) == labels).double().mean().item(),
            "number": logits.mean().item(),
            "class 0": logits[labels == 0, 0].mean().item(),
        }
        assert means == pytest.approx(expected, abs=1e-12, nan_ok=True)


def test_exact_mode_gives_the_same_bits_without_a_micro_batch():
    def work(world):
        data = TensorDataset(points(101).tensors[0].float(), points(101).tensors[1])
        return instep.evaluate(world, mlp().float(), metrics, instep.Loader(data, 16))

    assert on_all(1, work, exact=True)[0] == on_all(3, work, exact=True)[2]


def test_evaluating_restores_modes_and_leaves_training_untouched():
    def work(world, evaluates):
        model = nn.Sequential(mlp(), nn.Dropout(0.5), nn.BatchNorm1d(3).double().eval())
        loader = instep.Loader(points(40), 8, micro_batch=4, shuffle=True)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader)

        def noisy(model, batch):
            assert not torch.is_grad_enabled() and not any(m.training for m in model.modules())
            return {"noise": torch.rand(len(batch[0]))}

        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                if evaluates:
                    trainer.evaluate(noisy, instep.Loader(OneByOne(points(9)), 4, num_workers=0))
        return instep.fingerprint(model), torch.rand(1).item(), [m.training for m in model]

    assert on_all(2, work, True) == on_all(2, work, False)


Pair = namedtuple("Pair", ["left", "right"])


def nested_sample(index):
    return {
        "x": torch.full((6,), float(index), dtype=torch.float64),
        "meta": {"name": f"row {index}", "pair": Pair(index, index / 2), "nothing": None},
        "tokens": list(range(index % 3)),
    }


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_nested_batches_keep_their_structure_and_rows(workers):
    samples = [nested_sample(index) for index in range(11)]

    def work(world):
        seen = []

        def loss_fn(model, batch):
            meta = batch["meta"]
            assert isinstance(meta["pair"], Pair)
            columns = batch["x"][:, 0].tolist(), meta["name"], meta["nothing"], batch["tokens"]
            seen.extend(zip(*columns, strict=True))
            return instep.Mean(model(batch["x"]).square().mean(), len(batch["x"]))

        model, loader = mlp(), instep.Loader(samples, 4)
        trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
        return seen, trainer.predict(lambda model, batch: batch, loader)

    results = on_all(workers, work)
    expected = [(i, f"row {i}", None, list(range(i % 3))) for i in range(11)]
    assert sorted(row for seen, _ in results for row in seen) == expected
    for _, joined in results:
        assert torch.equal(joined["x"], torch.stack([sample["x"] for sample in samples]))
        assert joined["tokens"] == [sample["tokens"] for sample in samples]
        assert joined["meta"]["name"] == [f"row {i}" for i in range(11)]
        assert joined["meta"]["nothing"] == [None] * 11
        assert joined["meta"]["pair"].left.tolist() == list(range(11))


class Counting(IterableDataset):
    def __iter__(self):
        return ((torch.tensor(i),) for i in range(7))


def test_predictions_come_in_data_set_order_whatever_the_loaders_order():
    def work(world):
        data = TensorDataset(torch.arange(7))
        loaders = [
            instep.Loader(data, 3, shuffle=True, drop_last=True),
            instep.Loader(data, batch_sampler=[[6, 2], [0, 5, 1], [4, 3]], micro_batch=1),
            instep.Loader(Counting(), 2),
        ]
        both = lambda _, batch: (batch[0], batch[0].tolist())  # noqa: E731
        return [instep.predict(world, mlp(), both, loader) for loader in loaders]

    for result in on_all(3, work):
        assert [(t.tolist(), rows) for t, rows in result] == [(list(range(7)),) * 2] * 3


def test_a_nan_shows_in_its_own_metric_only():
    def work(world):
        def fn(model, batch):
            return {"bad": batch[0] / batch[0], "good": batch[0]}

        return instep.evaluate(world, mlp(), fn, instep.Loader(TensorDataset(torch.arange(5.0)), 2))

    means = on_all(2, work)[1]
    assert math.isnan(means["bad"]) and means["good"] == 2


@pytest.mark.parametrize(
    ("call", "fn", "words"),
    [
        (instep.evaluate, cross_entropy, "Return a dict"),
        (instep.evaluate, lambda m, b: {"name": "text"}, "'name' is a str"),
        (instep.predict, cross_entropy, "For means, use evaluate"),
        (instep.predict, lambda m, b: torch.zeros(1, len(b[0])), "Return list"),
    ],
)
def test_a_function_that_returns_the_wrong_thing(call, fn, words):
    assert words in error_on(1, lambda world: call(world, mlp(), fn, instep.Loader(points(7), 4)))


@sizes
def test_predict_hands_over_each_global_batch_as_it_comes(workers):
    def work(world):
        calls, handed = [], []

        def fn(_, batch):
            calls.append(len(handed))
            return {"inputs": batch[0], "labels": batch[1].tolist()}

        loader = instep.Loader(points(23), 7, micro_batch=2)
        assert instep.predict(world, mlp(), fn, loader, each=handed.append) is None
        assert not world.is_main or calls[-1] >= 2  # It did not wait for the end.
        with pytest.raises(ZeroDivisionError):
            instep.predict(world, mlp(), fn, loader, each=lambda _: 1 / 0)
        return handed

    handed, *others = on_all(workers, work)
    assert [len(each["labels"]) for each in handed] == [7, 7, 7, 2] and not any(others)
    assert torch.equal(torch.cat([each["inputs"] for each in handed]), points(23)[:][0])


@pytest.mark.parametrize("workers", [1, 3])
def test_a_sum_of_tables_is_a_table_and_a_sum_of_rows_a_number(workers):
    def metrics(model, batch):
        table = torch.bincount(3 * batch[1] + model(batch[0]).argmax(1), minlength=9).view(3, 3)
        return {"confusion": instep.Sum(table), "zeros": instep.Sum(batch[1] == 0)}

    data, loader = points(23), instep.Loader(points(23), 9)
    expected = metrics(mlp(), data[:])
    for found in on_all(workers, lambda world: instep.evaluate(world, mlp(), metrics, loader)):
        assert torch.equal(found["confusion"], expected["confusion"].value)
        assert found["zeros"] == expected["zeros"].value.sum()


def test_each_prediction_draws_anew():
    def work(world):
        model, loader = mlp(), instep.Loader(points(4), 4, micro_batch=2)
        trainer = instep.Trainer(
            world, model, torch.optim.SGD(model.parameters(), 0), lambda m, b: m(b[0]), loader
        )
        draw = lambda _, batch: torch.rand(len(batch[0]))  # noqa: E731
        found = [instep.predict(world, model, draw, loader) for _ in range(2)]
        for batch in trainer.batches(2):
            found += [trainer.predict(draw, loader) for _ in range(2)]
            trainer.step(batch)
        return torch.cat(found).tolist()

    (alone,) = on_all(1, work)
    assert on_all(2, work)[0] == alone and len(set(alone)) == 24


@pytest.mark.cpu_only
def test_an_error_in_one_workers_rows_for_a_global_loss_leaves_all_in_step():
    def work(world):
        def forward(model, batch):
            return {0: model(batch[0])}[world.rank]

        loss, loader = instep.GlobalLoss(forward, torch.std), instep.Loader(points(24), 8)
        with pytest.raises(KeyError):
            instep.evaluate(world, mlp(), loss, loader)
        return world.gather(world.rank)

    assert on_all(2, work) == [[0, 1]] * 2


@pytest.mark.cpu_only
def test_a_scalar_is_that_of_one_processs_batch_and_a_count_may_be_of_any_type():
    def values(model, batch):
        logits, kept = model(batch[0]), batch[1] > 0
        errors = F.cross_entropy(logits, batch[1], reduction="none")
        return {
            "summed": errors.sum().item(),
            "largest": errors.max(),
            "float mask": (errors * kept).sum() / kept.double().sum(),
            "booleans": ((errors < 1.1) & kept).sum() / kept.sum(),
        }

    def expected(rows):
        return {name: float(value) for name, value in values(mlp(), points(24)[rows]).items()}

    with torch.no_grad():
        first, second, wanted = map(expected, (slice(12), slice(12, 24), slice(24)))
    wanted |= {name: (first[name] + second[name]) / 2 for name in ("summed", "largest")}
    found = on_all(3, instep.evaluate, mlp(), values, instep.Loader(points(24), 12))
    assert found == [pytest.approx(wanted)] * 3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_mean_over_columns_counts_for_its_batchs_samples(workers):
    def values(model, batch):
        errors = model(batch[0]) - batch[0][:, :3]
        return {
            "twice": errors.square().mean(0).mean(),
            "scaled": (errors.abs().mean(dim=(0,)) * torch.arange(3, device=errors.device)).mean(),
            "of some rows": errors[batch[1] > 0].mean(1).mean(),
        }

    with torch.no_grad():
        wanted = {name: float(value) for name, value in values(mlp(), points(23)[:]).items()}
    found = on_all(workers, instep.evaluate, mlp(), values, instep.Loader(points(23), 10))
    assert found == [pytest.approx(wanted)] * workers


@pytest.mark.cpu_only
def test_a_sum_for_each_class_is_a_table_also_where_a_batch_has_as_many_samples():
    def counts(_, batch):
        hot = F.one_hot(batch[1], 3)
        return {"bins": instep.Sum(batch[1].bincount(minlength=3)), "hot": instep.Sum(hot.sum(0))}

    (found,) = on_all(1, instep.evaluate, mlp(), counts, instep.Loader(points(12), 3))
    expected = points(12).tensors[1].bincount().tolist()
    assert found["bins"].tolist() == found["hot"].tolist() == expected
