"""Data sets too large to list, and micro-batches that are cut by their samples' sizes."""

import itertools
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, RandomSampler

import instep
from instep.base.speeds import Speeds
from instep.data import orders, plan
from tests.processes import on_all, outcome, rows
from tests.reference import assert_close, cross_entropy, mlp, plain_loop, points, sgd, sizes, train
from tests.release import program

pytestmark = pytest.mark.warm


@given(st.integers(1, 3000), st.integers(0, 3))
def test_a_computed_order_is_a_permutation_in_any_slices(total, epoch):
    order = orders.ComputedOrder(total, (0, epoch))
    whole = order[0:total]
    assert torch.equal(whole.sort().values, torch.arange(total))
    assert torch.equal(torch.cat([order[: total // 3], order[total // 3 : total + 5]]), whole)


def test_a_computed_order_is_well_mixed_and_stays_as_it_is():
    first, second = (orders.ComputedOrder(10**10, (0, epoch))[:20_000] for epoch in (0, 1))
    assert (first // 10**9).bincount().sub(2000).abs().max() < 170
    assert (first % 10).bincount().sub(2000).abs().max() < 170
    columns = torch.stack([first[1:], first[:-1], second[1:]]).double()
    assert (columns.corrcoef() - torch.eye(3)).abs().max() < 0.03
    assert first[:2].tolist() == [595531865, 5281925159]  # Stored runs go on in this order.


class Windows:
    def __len__(self):
        return 10**10

    def __getitem__(self, index):
        return torch.arange(6, dtype=torch.float64).add(index % 97).sin(), index % 3


class Endless:
    def __iter__(self):
        return (int(torch.randint(10**10, ())) for _ in itertools.count())


LOADERS = {
    "in order": lambda data: {"global_batch": 4},
    "shuffled": lambda data: {"global_batch": 4, "shuffle": True, "num_workers": 1},
    "RandomSampler": lambda data: {"global_batch": 4, "sampler": RandomSampler(data)},
    "with replacement": lambda data: {"global_batch": 4, "sampler": RandomSampler(data, True)},
    "endless": lambda data: {"global_batch": 4, "sampler": Endless()},
    "batches": lambda data: {"batch_sampler": BatchSampler(RandomSampler(data, True), 4, False)},
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.slow
def test_ten_billion_rows_are_trained_on_and_the_run_is_extended(kind):
    def work(world, folder, steps):
        model, loader = mlp(), instep.Loader(Windows(), micro_batch=2, **LOADERS[kind](Windows()))
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir=folder)
        with mock.patch.object(orders, "_DRAWN_AT_ONCE", 7):
            for batch in trainer.batches(steps):
                trainer.step(batch)
                trainer.log(indices=batch.indices)

    on_all(1, work, "one", 12, exact=True)
    on_all(2, work, "run", 5, exact=True)
    on_all(1, work, "run", 12, exact=True)
    indices = [index for row in rows("run") for index in row["indices"]]
    assert outcome("run") == outcome("one") and len(set(indices)) == 48
    assert indices == list(range(48)) if kind == "in order" else max(indices) > 5 * 10**9


@pytest.mark.parametrize("sampled", [False, True])
def test_past_the_limit_each_row_still_comes_once_and_a_sampler_gives_its_own_order(sampled):
    def work(world, most):
        data, model, found = points(30), mlp(), []
        options = {"sampler": RandomSampler(data, True)} if sampled else {"shuffle": True}
        trainer = instep.Trainer(
            world, model, sgd(model), cross_entropy, instep.Loader(data, 4, **options)
        )
        with mock.patch.multiple(orders, MOST_LISTED=most, _DRAWN_AT_ONCE=7):
            for batch in trainer.batches(16):
                assert torch.equal(batch.micro_batches[0][0], data[batch.indices][0])
                found += batch.indices
                trainer.step(batch)
        return found

    (computed,), (listed,) = (on_all(1, work, most) for most in (10, 100))
    assert (computed == listed) == sampled and computed[:30] != computed[30:]
    assert sampled or sorted(computed[:30]) == sorted(computed[30:]) == list(range(30))


def test_a_released_run_keeps_its_order_past_the_limit():
    def work(steps):
        with mock.patch.object(orders, "MOST_LISTED", 1):
            program.train("exact", "run", steps)

    stored = Path(__file__).parents[1] / "fixtures/4b6566c/exact"
    shutil.copytree(stored / "stopped", "run")
    for steps in (6, 11):
        instep.launch(work, steps)
    assert_close([torch.load("run/model.pt")], torch.load(stored / "unbroken/model.pt"))


@given(
    st.lists(st.integers(0, 50), min_size=1), st.integers(50, 200), st.none() | st.integers(1, 5)
)
def test_a_cut_by_size_has_each_row_once_and_keeps_the_budget(lengths, budget, most):
    cut = plan.cut_by_size(lengths, budget, most)
    assert (
        sorted(cut.order)
        == [row for span in cut.spans for row in span]
        == list(range(len(lengths)))
    )
    for span, cost in zip(cut.spans, cut.costs, strict=True):
        assert cost == len(span) * max(lengths[cut.order[row]] for row in span) <= budget
        assert len(span) <= (most or budget)
    dealt = Speeds(3).deal_freely(cut.costs)
    loads = [sum(cut.costs[number] for number in numbers) for numbers in dealt]
    assert sorted(itertools.chain(*dealt)) == list(range(len(cut.spans)))
    assert max(loads) - min(loads) <= max(cut.costs)


LENGTHS = [2 + number**3 % 23 for number in range(40)]
TEXTS = [torch.arange(number, number + length) % 7 for number, length in enumerate(LENGTHS)]


def padded(texts):
    return pad_sequence(texts, batch_first=True, padding_value=-100)


def next_token(model, texts):
    logits, labels = model(texts[:, :-1].clamp(min=0)), texts[:, 1:]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def table(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 7), nn.Dropout(dropout)).double()


def by_size(world, model, **options):
    def loss_fn(model, texts):
        assert texts.numel() <= 48
        return instep.Mean(next_token(model, texts), (texts[:, 1:] != -100).sum())

    loader = instep.Loader(TEXTS, 16, sizes=LENGTHS, micro_budget=48, collate_fn=padded, **options)
    return instep.Trainer(world, model, sgd(model), loss_fn, loader)


@sizes
def test_cutting_by_size_gives_the_plain_loops_weights_and_predicts_in_order(workers):
    def work(world):
        def unpadded(_, texts):
            return [text[text >= 0].tolist() for text in texts]

        state, handed = train(trainer := by_size(world, table())), []
        trainer.predict(unpadded, trainer.loader, each=handed.extend)
        assert trainer.predict(unpadded, trainer.loader) == [text.tolist() for text in TEXTS]
        assert not world.is_main or handed == [text.tolist() for text in TEXTS]
        return state

    batches = [padded(TEXTS[start : start + 16]) for start in range(0, 40, 16)]
    assert_close(
        on_all(workers, work), plain_loop(model := table(), sgd(model), next_token, batches)
    )


def test_cutting_by_size_has_the_same_bits_on_any_workers():
    def work(world):
        return train(by_size(world, table(0.3), shuffle=True), 2)

    assert_close(on_all(3, work, exact=True), on_all(1, work, exact=True)[0], 0)


def test_sizes_that_cannot_work_are_refused():
    for message, options in {
        "go together": {"sizes": LENGTHS},
        "each of the 40 samples": {"sizes": LENGTHS[1:], "micro_budget": 48},
        "has the size 24, which is over": {"sizes": LENGTHS, "micro_budget": 23},
    }.items():
        with pytest.raises(instep.UsageError, match=message):
            instep.Loader(TEXTS, 16, **options)


def test_a_sampler_with_no_length_is_listed_before_an_evaluation_can_disturb_it():
    class InPlace:
        def __init__(self):
            self.indices = list(range(30))

        def __len__(self):
            raise TypeError("no length")

        def __iter__(self):
            random.shuffle(self.indices)
            yield from self.indices

    def work(world):
        model, loader, found = mlp(), instep.Loader(points(30), 5, sampler=InPlace()), []
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader)
        with mock.patch.object(orders, "_DRAWN_AT_ONCE", 7):
            for batch in trainer.batches(6):
                found += batch.indices
                trainer.step(batch)
                trainer.evaluate(lambda *each: {"loss": cross_entropy(*each)}, loader)
        return sorted(found)

    assert on_all(1, work) == [list(range(30))]
