"""Which samples and draws the workers really get."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

import instep
from instep.data.tensors import DeviceCopies
from tests.processes import error_on, on_all
from tests.reference import (
    OneByOne,
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    sgd,
    train,
)

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]


def seen_by_step(world, loader, epochs):
    """For each epoch and step, the rows that loss_fn got, over all workers in order."""
    model, seen = mlp(), []

    def loss_fn(model, batch):
        seen[-1][-1].extend(batch[0].tolist())
        return instep.Mean(model[0].bias.sum(), 1)

    trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader)
    for epoch in trainer.epochs(epochs):
        seen.append([])
        for batch in epoch:
            seen[-1].append([])
            trainer.step(batch)
    everyone = world.gather(seen)
    return [
        [[row for theirs in everyone for row in theirs[e][s]] for s in range(len(seen[e]))]
        for e in range(epochs)
    ]


def flat(epoch):
    return [row for step in epoch for row in step]


def three_draws():
    return [random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()]


class Drawing(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (torch.tensor(three_draws(), dtype=torch.float64),)


def test_draws_differ_by_sample_and_epoch_and_not_by_layout():
    def work(world, processes):
        return seen_by_step(world, instep.Loader(Drawing(), 5, num_workers=processes), 2)

    first = on_all(1, work, 0)[0]
    assert len({draw for epoch in first for row in flat(epoch) for draw in row}) == 2 * 12 * 3
    for workers, processes in [(1, 2), (2, 0), (3, 0), (3, 2)]:
        assert on_all(workers, work, processes)[0] == first
    assert on_all(1, work, 0, seed=1)[0] != first


def test_collate_fn_and_batch_transform_draw_under_the_micro_batchs_seed():
    def work(world):
        loader = instep.Loader(
            list(range(10)),
            6,
            micro_batch=2,
            collate_fn=lambda rows: three_draws(),
            batch_transform=lambda drawn: (torch.tensor([drawn + three_draws()]),),
        )
        return seen_by_step(world, loader, 2)

    first = on_all(1, work)[0]
    assert len({draw for epoch in first for row in flat(epoch) for draw in row}) == 2 * 5 * 6
    assert on_all(3, work)[0] == first


@pytest.mark.slow
def test_each_epoch_has_its_own_complete_order_and_a_rerun_the_same():
    def work(world, wrap):
        data = wrap(TensorDataset(torch.arange(203)))
        return seen_by_step(world, instep.Loader(data, 2, shuffle=True), 3)

    epochs = on_all(2, work, lambda data: data)[0]
    assert all(sorted(flat(epoch)) == list(range(203)) for epoch in epochs)
    assert len({tuple(flat(epoch)) for epoch in epochs}) == 3
    assert on_all(3, work, OneByOne)[0] == epochs


def test_subsets_and_customised_tensor_data_sets_give_their_own_rows():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return (2 * self.tensors[0][index],)

    def work(world):
        nested = Subset(Subset(TensorDataset(torch.arange(10)), [9, 7, 5, -7]), [3, 0, -2])
        sets = nested, Doubled(torch.arange(3))
        return [flat(seen_by_step(world, instep.Loader(data, 2), 1)[0]) for data in sets]

    assert on_all(2, work)[0] == [[3, 9, 5], [0, 2, 4]]


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_samplers_give_the_references_weights(workers):
    data = points(40)
    buckets = [list(range(3)), list(range(3, 20)), [20], list(range(21, 40))]

    def weighted():
        generator = torch.Generator().manual_seed(3)
        return WeightedRandomSampler(torch.arange(1.0, 41), 33, generator=generator)

    def work(world):
        loaders = (
            instep.Loader(data, 8, sampler=weighted()),
            instep.Loader(data, batch_sampler=buckets),
        )
        models = mlp(), mlp()
        return [
            train(instep.Trainer(world, model, adamw(model), cross_entropy, loader), 2)
            for model, loader in zip(models, loaders, strict=True)
        ]

    sampler = weighted()
    drawn = [rows for _ in range(2) for rows in torch.tensor(list(sampler)).split(8)]
    results = on_all(workers, work)
    for index, batches in enumerate([drawn, buckets * 2]):
        model = mlp()
        expected = plain_loop(model, adamw(model), cross_entropy, [data[rows] for rows in batches])
        assert_close([result[index] for result in results], expected)


def test_a_sampler_runs_under_the_epochs_seed_after_set_epoch():
    class Sampler:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch, *WeightedRandomSampler([1.0] * 50, 9)])

    def work(world):
        torch.rand(world.rank + 1)
        loader = instep.Loader(TensorDataset(torch.arange(50)), 4, sampler=Sampler())
        return [flat(epoch) for epoch in seen_by_step(world, loader, 2)]

    first, second = on_all(1, work)[0]
    assert (first[0], second[0]) == (0, 1) and first[1:] != second[1:]
    assert on_all(3, work)[0] == [first, second]


def test_samplers_that_differ_between_workers_are_refused():
    def work(world):
        seen_by_step(world, instep.Loader(points(4), 2, sampler=[world.rank, 2, 3]), 1)

    assert "differ in the sampler's order" in error_on(2, work)


class Stream(IterableDataset):
    def __init__(self, data, rows):
        self.data, self.rows = data, rows

    def __iter__(self):
        return (self.data[row] for row in self.rows)


@pytest.mark.parametrize(("workers", "processes"), [(1, 0), (2, 2), (3, 0)])
def test_a_stream_with_no_length_gives_each_item_once(workers, processes):
    data = points(23)

    def work(world):
        model, loader = mlp(), instep.Loader(Stream(data, range(23)), 5, num_workers=processes)
        return train(instep.Trainer(world, model, adamw(model), cross_entropy, loader), 2)

    model = mlp()
    expected = plain_loop(model, adamw(model), cross_entropy, in_order(data, 5, epochs=2))
    assert_close(on_all(workers, work), expected)


@pytest.mark.parametrize("longer", [0, 1])
def test_a_sharded_stream_may_end_unevenly(transport, longer):
    data, shards = points(32), [range(20), range(20, 32)]

    def work(world):
        loader = instep.Loader(Stream(data, shards[world.rank != longer]), 8, sharded=True)
        model = mlp()
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader)
        weights = train(trainer, 2)
        assert trainer.steps == 10
        assert len(trainer.predict(lambda _, batch: batch[1], loader)) == 32
        return weights

    batches = [data[[*shards[0][i : i + 4], *shards[1][i : i + 4]]] for i in range(0, 20, 4)]
    model = mlp()
    assert_close(on_all(2, work), plain_loop(model, adamw(model), cross_entropy, batches * 2))


def test_a_stream_that_is_used_up_is_an_error_and_not_an_empty_epoch():
    def work(world):
        seen_by_step(world, instep.Loader(Stream(points(4), iter(range(4))), 2), 2)

    assert "Epoch 1 has no batch" in error_on(2, work, kind=instep.DataError)


@pytest.mark.parametrize("streams", [False, True])
def test_a_data_error_in_a_loader_process_is_its_message_alone(streams):
    def work(world):
        rows = [(torch.zeros(1),), (torch.zeros(2),)]
        seen_by_step(
            world, instep.Loader(Stream(rows, [0, 1]) if streams else rows, 2, num_workers=1), 1
        )

    message = error_on(1, work, kind=instep.DataError)
    assert message.startswith("Cannot stack sample[0]") and "Traceback" not in message


class SplitsItself(IterableDataset):
    def __init__(self, world, items):
        self.rank, self.size, self.items = world.rank, world.size, items

    def __iter__(self):
        items = list(range(self.items))
        random.shuffle(items)
        for item in items[self.rank :: self.size]:
            yield (item,)


def test_shards_that_shuffle_one_list_and_split_it_give_each_item_once():
    def work(world):
        return seen_by_step(world, instep.Loader(SplitsItself(world, 23), 6, sharded=True), 2)

    first, second = map(flat, on_all(3, work)[0])
    assert sorted(first) == sorted(second) == list(range(23)) and first != second


def test_drop_last_drops_only_each_shards_own_short_batch():
    def work(world):
        stream = Stream(TensorDataset(torch.arange(99)), [range(13), range(20, 25)][world.rank])
        return seen_by_step(world, instep.Loader(stream, 8, sharded=True, drop_last=True), 1)

    assert sorted(flat(on_all(2, work)[0][0])) == [*range(12), *range(20, 24)]


def test_a_sharded_stream_starts_its_epoch_again_at_another_size(capfd):
    def work(world, steps):
        model = mlp()
        stream = Stream(points(24), range(world.rank, 24, world.size))
        loader = instep.Loader(stream, 6, sharded=True)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir="run")
        for epoch in trainer.epochs(1, steps=steps):
            for batch in epoch:
                trainer.step(batch)
        return trainer.steps

    on_all(2, work, 3)
    assert on_all(3, work, None) == [3 + 4] * 3
    assert "so the epoch starts again" in capfd.readouterr().err


def test_a_batch_of_resident_tensors_may_be_changed_in_place():
    def loss_fn(model, batch):
        inputs, labels = batch
        inputs += model[0].bias[:6]
        return cross_entropy(model, (inputs, labels))

    def work(world):
        model = mlp()
        return train(instep.Trainer(world, model, sgd(model), loss_fn, instep.Loader(data, 4)), 2)

    data, model = points(12), mlp()
    batches = [(x.clone(), y) for x, y in in_order(data, 4, epochs=2)]
    assert_close(on_all(2, work), plain_loop(model, sgd(model), loss_fn, batches))


def rows_of_a_changing_data_set(world):
    tensors, model, seen = TensorDataset(torch.arange(4.0)), mlp().to(world.device), []
    subset = Subset(tensors, [0, 1])

    def loss_fn(model, batch):
        seen.append(batch[0].tolist())
        return instep.Mean(model[0].bias.sum(), 1)

    trainer = instep.Trainer(world, model, sgd(model), loss_fn, instep.Loader(subset, 2))
    for epoch in trainer.epochs(4):
        for batch in epoch:
            trainer.step(batch)
        if epoch.index == 0:
            tensors.tensors[0].add_(10)
        elif epoch.index == 1:
            tensors.tensors = (torch.arange(20.0, 24.0),)
        else:
            subset.indices = [3, 2]
    return seen


def test_tensors_that_change_between_epochs_are_followed():
    assert on_all(1, rows_of_a_changing_data_set) == [[[0, 1], [10, 11], [20, 21], [23, 22]]]


def test_resident_tensors_are_copied_again_only_after_a_change(monkeypatch):
    monkeypatch.setattr("instep.data.tensors.free_memory", lambda device: 4 * 40)
    resident, changing = DeviceCopies(torch.device("meta")), torch.zeros(4)
    with torch.inference_mode():
        features = torch.zeros(4)
    first = resident.of([changing, features])
    assert first[0].is_meta and resident.of([changing, features]) is first
    assert resident.of([changing.add_(1), features]) is not first
    assert resident.of([too_large := torch.zeros(10)])[0] is too_large
