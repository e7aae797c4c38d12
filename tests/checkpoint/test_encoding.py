"""Whatever `state` could hold in format 1 comes back from format 2, as the same type."""

import argparse
import math
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import instep
from tests.processes import on_all
from tests.reference import cross_entropy, mlp, points, sgd, train

pytestmark = pytest.mark.warm


def values():
    matrix = torch.arange(12.0).view(3, 4)
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2, torch.complex128]
    return {
        "numbers": [0, -(2**200), 0.1, -0.0, math.inf, math.nan, 1j, True, None],
        "text": ["", "é\0\n", "\udc80", b"\xff", bytearray(b"\0")],
        "containers": [(), ((1, [2]),), {1, (2, "3")}, Counter("aab"), torch.Size([2, 3])],
        "keys": {
            1: 0,
            1.5: 1,
            None: 2,
            (1, "a"): 3,
            "$tensor": 4,
            "a/b": matrix,
            "a": {"b": -matrix},
        },
        "keys of torch's": {torch.float16: torch.device("cpu"), "layout": torch.strided},
        "a module's": nn.BatchNorm1d(2).state_dict(),
        "dtypes": [matrix.to(dtype) for dtype in dtypes],
        "views": [matrix.T, matrix[1:, ::2], matrix[:1].expand(5, 4), (matrix * 1j).conj()],
        "shapes": [torch.tensor(3), torch.empty(0, 2), torch.empty(2, 0), torch.arange(3e6)],
        "marks": [
            nn.Parameter(matrix),
            nn.Parameter(matrix, False),
            matrix.clone().requires_grad_(),
        ],
        "sparse": matrix.to_sparse(),
        "registered": argparse.Namespace(rate=matrix),
    }


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.layout) == (expected.dtype, expected.layout)
        assert (found.shape, found.requires_grad) == (expected.shape, expected.requires_grad)
        assert torch.equal(*(each.to_dense().to(torch.complex128) for each in (found, expected)))
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
        if isinstance(expected, OrderedDict):
            assert vars(found) == vars(expected)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(found) == repr(expected) or found == expected != 0


def trainer_with(world, state):
    model, loader = mlp(), instep.Loader(points(8), 4)
    options = {"state": {"kept": state}, "run_dir": "run", "progress": False}
    return instep.Trainer(world, model, sgd(model), cross_entropy, loader, **options)


def test_every_kind_of_value_comes_back():
    def save(world):
        with torch.serialization.safe_globals([argparse.Namespace]):
            twice = torch.ones(2)
            train(trainer_with(world, values() | {"twice": [twice, twice], "numpy": np.float32(2)}))

    def load(world):
        with torch.serialization.safe_globals([argparse.Namespace]):
            trainer_with(world, found := {})
        first, second = found.pop("twice")
        assert first is second
        assert_same(found, values() | {"numpy": 2.0})

    on_all(2, save)
    on_all(3, load)


def test_what_would_need_code_to_load_is_refused_at_the_start():
    def work(world):
        (endless := []).append(endless)
        for value in (defaultdict(list), np.ones(2), lambda: 0, endless):
            with pytest.raises(instep.UsageError, match=r"state\['kept'\] holds"):
                trainer_with(world, {"value": value})

    on_all(1, work)
