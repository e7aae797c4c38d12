import random

import numpy as np
import pytest
import torch

from instep.base import rng


class Drawing:
    def __init__(self, draw, when):
        self.draw, self.when, self.loads = draw, when, 0

    def __getitem__(self, index):
        self.loads += 1
        return torch.rand(()).item(), self.draw() if self.when(index) else None


def loaded(dataset, spans):
    seeds = rng.SampleSeeds()
    with rng.ForkedRng(torch.device("cpu")):
        return [row for span in spans for row in seeds.load(dataset, span, (0,), span, ())]


@pytest.mark.parametrize("draw", [random.random, np.random.random, np.random.randn])
@pytest.mark.parametrize(("first_drawer", "reloaded"), [(0, 0), (100, 0), (555, 10), (999, 0)])
@pytest.mark.slow
def test_a_samples_draws_do_not_depend_on_what_was_loaded_before(draw, first_drawer, reloaded):
    dataset = Drawing(draw, lambda index: index >= first_drawer)
    together = loaded(dataset, [range(start, start + 10) for start in range(0, 600, 10)])
    assert dataset.loads == 600 + reloaded
    assert together == [loaded(dataset, [range(index, index + 1)])[0] for index in range(600)]
    assert len({value for _, value in together[first_drawer:]}) == len(together[first_drawer:])
