"""Data sets and collate functions as people write them."""

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, default_collate

import instep
from tests.processes import on_all
from tests.reference import (
    OneByOne,
    assert_close,
    cross_entropy,
    mlp,
    plain_loop,
    points,
    sgd,
    sizes,
    train,
)
from tests.trials import Trial

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]
DATA = points(30)
MISSING = {0, 1, 2, 12, 13, 14, 15, 29}


def without_none(rows):
    return default_collate([row for row in rows if row is not None])


def without_marked(rows):
    kept = [row for row in rows if row[1] >= 0]
    return default_collate(kept) if kept else None


@sizes
@pytest.mark.parametrize(
    ("collate_fn", "missing"),
    [(without_none, lambda row: None), (without_marked, lambda row: (row[0], torch.tensor(-1)))],
)
def test_a_micro_batch_weighs_what_collate_fn_has_kept(workers, collate_fn, missing):
    data = [missing(DATA[i]) if i in MISSING else DATA[i] for i in range(30)]
    Trial(data=data, collate_fn=collate_fn).assert_right(workers)

    def evaluated(world):
        loader = instep.Loader(data, 12, micro_batch=4, collate_fn=collate_fn)
        return instep.evaluate(world, mlp(), lambda m, b: {"x": cross_entropy(m, b)}, loader)["x"]

    kept = DATA[sorted(set(range(30)) - MISSING)]
    assert on_all(workers, evaluated)[0] == pytest.approx(cross_entropy(mlp(), kept).item())


class Table(Dataset):
    def __init__(self, draws=False, one_by_one=True):
        self.draws, self.one_by_one, self.fetched_alone = draws, one_by_one, 0

    def __len__(self):
        return 30

    def row(self, index):
        return DATA[index][0] + (np.random.rand() if self.draws else 0), DATA[index][1]

    def __getitem__(self, index):
        if not self.one_by_one:
            raise NotImplementedError
        self.fetched_alone += 1
        return self.row(index)

    def __getitems__(self, indices):
        return [self.row(index) for index in indices]


@sizes
def test_a_data_set_that_only_fetches_batches(workers):
    Trial(data=Table(one_by_one=False)).assert_right(workers)


def test_batches_are_fetched_once_the_first_has_agreed():
    def work(world):
        train(Trial(data=Subset(table := Table(), range(30))).trainer(world), 2)
        return table.fetched_alone

    assert on_all(1, work)[0] < 30  # Of 60, with those that the checks load one by one.


@pytest.mark.parametrize("one_by_one", [True, False])
def test_a_data_set_that_draws_keeps_each_samples_seed(one_by_one):
    class Released(Table):
        __getitems__ = None

    ours, _ = Trial(data=Table(True, one_by_one)).run(3, exact=True)
    released, _ = Trial(data=Released(True)).run(1, exact=True)
    torch.testing.assert_close(ours[0], released[0], rtol=0, atol=0)


@pytest.mark.parametrize("micro_batch", [1, 4])
def test_a_batched_fetch_that_gives_other_samples_is_not_used(micro_batch):
    class Shifted(Table):
        def __getitem__(self, index):
            return DATA[index][0] + 1, DATA[index][1]

    data = [Shifted()[index] for index in range(30)]
    torch.testing.assert_close(
        Trial(data=Shifted(), micro_batch=micro_batch).run(2)[0], Trial(data=data).run(2)[0]
    )


@sizes
def test_a_list_of_numbers_stays_a_list_and_one_note_names_torchs_rule(workers, capfd):
    def loss_fn(model, batch):
        return cross_entropy(model, (batch[0], torch.tensor(batch[1])[:, 0]))

    Trial(loss_fn, data=[(x, [int(y), 7]) for x, y in DATA]).run(workers)
    assert capfd.readouterr().err.count("collate_fn=default_collate") == 1


class Rows(IterableDataset):
    def __init__(self, order):
        self.order = order

    def __iter__(self):
        return (DATA[index] for index in self.order())


@sizes
def test_batch_transform_runs_without_autocast_in_training_and_in_evaluation(workers):
    def work(world):
        seen = set()

        def transform(batch):
            seen.add(torch.is_autocast_enabled("cpu"))
            return batch[0].float(), batch[1]

        def metrics(model, batch):
            return {"low": model(batch[0]).dtype == torch.bfloat16}

        model, loader = mlp().float(), instep.Loader(DATA, 9, batch_transform=transform)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, precision="bf16")
        train(trainer)
        return trainer.evaluate(metrics, loader), seen

    assert on_all(workers, work) == [({"low": 1}, {False})] * workers


def test_a_batch_shows_its_samples_indices_and_this_workers_data():
    def work(world):
        model, loader = mlp(), instep.Loader(DATA, 12, micro_batch=4, shuffle=True)
        trainer, seen = instep.Trainer(world, model, sgd(model), cross_entropy, loader), []
        for epoch in trainer.epochs(1):
            for batch in epoch:
                parts = [each[0] for theirs in world.gather(batch.micro_batches) for each in theirs]
                assert torch.equal(torch.cat(parts), DATA[batch.indices][0])
                seen += batch.indices
        return seen

    first, second = on_all(2, work)
    assert first == second != sorted(first) == list(range(30))


def test_an_evaluation_can_be_limited_to_its_first_batches():
    def work(world):
        def metrics(model, batch):
            return {"rows": instep.Sum(len(batch[0]))}

        endless = Rows(lambda: (index % 30 for index in range(10**9)))
        trainer = Trial().trainer(world)
        limited = trainer.evaluate(metrics, instep.Loader(endless, 7), batches=3)
        return limited, instep.evaluate(world, mlp(), metrics, trainer.loader, batches=9)

    assert on_all(2, work) == [({"rows": 21}, {"rows": 30})] * 2


def test_exact_mode_keeps_its_bits_where_a_sample_is_dropped():
    data = [None if index == 5 else DATA[index] for index in range(30)]
    trial = Trial(data=data, collate_fn=without_none)
    assert_close(trial.run(3, exact=True)[0], trial.run(1, exact=True)[0][0], tolerance=0)


@sizes
def test_the_samples_need_not_be_on_the_first_axis(workers):
    def collate(rows):
        inputs, labels = default_collate(rows)
        return inputs.T, labels[None], torch.ones(6, 6)

    trial = Trial(lambda m, b: cross_entropy(m, (b[0].T, b[1][0])), batch=11, collate_fn=collate)
    trial.assert_right(workers)


class Damaged(OneByOne):
    def __getitem__(self, index):
        if index == 22:
            raise OSError("planted")
        return self.inner[index]


def failing_on_22(rows):
    return default_collate([] if any(torch.equal(row[0], DATA[22][0]) for row in rows) else rows)


@sizes
@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize(
    ("data", "collate_fn", "kinds"),
    [(Damaged(DATA), None, [OSError]), (DATA, failing_on_22, [IndexError])],
)
def test_an_error_in_loading_is_raised_by_the_step_on_every_worker(
    workers, processes, data, collate_fn, kinds
):
    def work(world):
        model, caught = mlp(), []
        loader = instep.Loader(
            data, 12, micro_batch=4, collate_fn=collate_fn, num_workers=processes
        )
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                try:
                    trainer.step(batch)
                except kinds[0] as error:
                    caught.append(all(isinstance(error, kind) for kind in kinds))
        return model.state_dict(), caught

    weights, caught = zip(*on_all(workers, work), strict=True)
    model = mlp()
    assert_close(weights, plain_loop(model, sgd(model), cross_entropy, [DATA[:12], DATA[24:]]))
    assert caught == ([True],) * workers


@pytest.mark.parametrize(
    ("order", "words"),
    [
        (lambda world: np.random.default_rng().permutation(30), "give that one seed"),
        (lambda world: range(world.rank, 30, world.size), "sharded=True"),
    ],
)
def test_streams_that_differ_between_the_workers_are_stopped(order, words):
    def work(world):
        loader, model = instep.Loader(Rows(lambda: order(world)), 6), mlp()
        with pytest.raises(instep.MismatchError, match=words):
            instep.predict(world, model, lambda model, batch: batch[1], loader)
        with pytest.raises(instep.MismatchError, match=words):
            train(instep.Trainer(world, model, sgd(model), cross_entropy, loader))

    on_all(2, work)
