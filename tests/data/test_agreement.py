"""The workers, and a resume, have the script's own data."""

import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

import instep
from tests.processes import contents, error_on, on_all
from tests.reference import assert_close, cross_entropy, mlp, points, sgd, train
from tests.trials import Trial

pytestmark = pytest.mark.warm
SHARED = np.random.default_rng(0)


class Pipeline:
    def __init__(self, generator):
        self.steps = [lambda: generator.random()]


class Drawing(Dataset):
    def __init__(self):
        self.numpy, self.old = np.random.default_rng(0), np.random.RandomState(0)
        self.torch, self.pipeline = torch.Generator(), Pipeline(random.Random(0))

    def __len__(self):
        return 24

    def __getitem__(self, index):
        own = torch.rand((), generator=self.torch, dtype=torch.float64).item()
        draws = [
            self.numpy.random(),
            self.old.rand(),
            own,
            self.pipeline.steps[0](),
            SHARED.random(),
        ]
        return torch.tensor(draws, dtype=torch.float64)


def test_a_data_sets_own_generators_draw_anew_and_alike_on_any_number():
    def work(world, processes):
        model, seen, data = nn.Linear(1, 1), [], Drawing()

        def loss_fn(model, batch):
            seen.extend(batch.flatten().tolist())
            return instep.Sum(model.bias.sum())

        loader = instep.Loader(data, 12, micro_batch=4, num_workers=processes)
        train(instep.Trainer(world, model, sgd(model), loss_fn, loader), 2)
        assert data.numpy.random() == np.random.default_rng(0).random()
        return sorted(each for theirs in world.gather(seen) for each in theirs)

    (alone,) = on_all(1, work, 0)
    assert on_all(3, work, 0)[0] == on_all(2, work, 1)[0] == alone
    assert len(set(alone)) == 2 * 24 * 5


def test_so_does_one_that_is_made_at_its_first_use():
    class Late:
        generator = None

        def __call__(self, rows):
            self.generator = self.generator or np.random.default_rng(0)
            inputs, labels = default_collate(rows)
            return inputs + self.generator.normal(), labels

    def work(world):
        stated = Trial(lambda m, b: instep.Mean(cross_entropy(m, b), len(b[0])), collate_fn=Late())
        return train(stated.trainer(world))

    assert_close(on_all(2, work), on_all(1, work)[0])


def relabelled(shift):
    inputs, labels = points(30).tensors
    return TensorDataset(inputs, (labels + shift) % 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda world: Subset(points(60), range(world.rank, 60, 2)),
        lambda world: Subset(points(60), np.random.default_rng().permutation(60)[:48].tolist()),
        lambda world: relabelled(world.rank),
        lambda world: [(f"line {n * (1 + world.rank)}", 0) for n in range(30)],
        lambda world: [(Path(f"/data/{n + world.rank}/scan.nii"), 0) for n in range(30)],
        lambda world: [SimpleNamespace(x=x) for x in points(30).tensors[0].roll(world.rank, 0)],
        lambda world: TensorDataset(288 + 0.3 * points(30).tensors[0].roll(world.rank, 0)),
    ],
    ids=["by rank", "unseeded", "labels from a set", "text", "paths", "objects", "an offset"],
)
def test_workers_whose_data_sets_differ_are_stopped(make):
    def work(world):
        with pytest.raises(instep.MismatchError, match="data sets differ"):
            Trial(data=make(world)).trainer(world)
        with pytest.raises(instep.MismatchError, match="data sets differ"):
            instep.predict(world, mlp(), lambda *_: [], instep.Loader(make(world), 6))

    on_all(2, work)


class Varying(Dataset):
    """It differs between the workers in ways that change nothing, or that no seed reaches."""

    def __init__(self, rank):
        self.rank = rank

    def __len__(self):
        return 30

    def __getitem__(self, index):
        inputs, label = points(30)[index]
        flip = 1 if np.random.default_rng().random() < 0.5 else -1
        return (
            inputs * flip,
            label,
            inputs * (1 + 1e-6 * self.rank),
            f"/host{self.rank}/{index}.jpg",
            f"../mount{self.rank}/{index}/scan.nii",
        )


def test_rounding_folders_and_unseeded_draws_are_no_difference():
    def work(world):
        for _ in range(20):
            Trial(lambda m, b: cross_entropy(m, b[:2]), data=Varying(world.rank)).trainer(world)

    on_all(2, work)


def test_a_resume_on_other_data_of_the_same_length_is_refused_unless_it_is_meant():
    def work(world, shift, epochs, **options):
        train(
            trainer := Trial(data=relabelled(shift)).trainer(world, run_dir="run", **options),
            epochs,
        )
        return trainer.steps

    on_all(2, work, 0, 1)
    before = contents("run")
    assert "holds a run on other data" in error_on(2, work, 1, 2, kind=instep.CheckpointError)
    assert contents("run") == before
    assert on_all(2, lambda world: work(world, 1, 2, override="data")) == [6, 6]
    assert on_all(1, work, 1, 3) == [9]


@pytest.mark.parametrize("place", ["collate_fn", "stream"])
def test_labels_that_are_numbered_otherwise_are_stopped_where_no_sample_shows_it(place):
    def work(world, is_reversed, folder=None):
        names = ["cat", "dog", "fox"]
        numbers = {name: n for n, name in enumerate(names[::-1] if is_reversed else names)}
        rows = [(x, names[y]) for x, y in points(12)]

        def numbered(rows):
            return [(x, numbers[name]) for x, name in rows]

        trial = Trial(data=rows, collate_fn=lambda rows: default_collate(numbered(rows)))
        if place == "stream":
            trial = Trial(data=instep.Stream(lambda lane, lanes: numbered(rows[lane::lanes])))
        train(trial.trainer(world, run_dir=folder))

    assert "the dict that has 'cat'" in error_on(2, lambda world: work(world, world.rank))
    on_all(2, work, False, "run")
    assert "other data: the dict" in error_on(2, work, True, "run")
