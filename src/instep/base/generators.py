"""The random generators that a data set, a transform or a loss holds, as augmentation libraries do.

Each worker and loader process has a copy in the same state, so they would repeat each other's
draws. They are seeded with the global ones.
"""

import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from instep.tracebacks import is_users

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_GLOBAL = (np.random.random.__self__, random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]
_PLAIN = (str, bytes, int, float, type(None), torch.Tensor, np.ndarray, ModuleType, type)
_PASSED_OVER: Any = (*_PLAIN, *weakref.ProxyTypes)
# A longer container holds samples, and not the steps of a pipeline.
_MOST_ITEMS, _MOST_OBJECTS = 64, 2000


def generators_in(*holders: Any) -> list[Any]:
    """In an order that is the same on every worker."""
    found = (each for each in objects_in(*holders) if isinstance(each, _GENERATORS))
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def objects_in(*holders: Any, among: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """What they hold and what their code names, the nearest first."""
    unvisited, seen = deque(holders), {id(each) for each in _GLOBAL}
    while unvisited and len(seen) < _MOST_OBJECTS:
        value = unvisited.popleft()
        if not issubclass(type(value), _PASSED_OVER) and id(value) not in seen and among(value):
            seen.add(id(value))
            yield value
            if not isinstance(value, _GENERATORS):
                unvisited += _held_by(value)


def _held_by(value: Any) -> Iterator[Any]:
    kind = type(value)
    base: Any = next((each for each in (list, tuple, dict) if issubclass(kind, each)), None)
    if base and base.__len__(value) <= _MOST_ITEMS:  # A copy: another thread may be changing it.
        yield from list(dict.values(value) if base is dict else base.__iter__(value))
    if kind in (list, tuple, dict, OrderedDict):
        return
    if kind is ConcatDataset:
        yield from value.datasets
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType | BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif isinstance(value, FunctionType):
        names = names_in(value.__code__)
        for each in map(value.__globals__.get, names):
            yield each
            # A class that holds a script's settings, or another of the script's files.
            is_own = type(each) is ModuleType and is_users(vars(each).get("__file__") or "<string>")
            if is_own or issubclass(type(each), type):
                yield from (vars(each).get(name) for name in names)
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from (
            cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)
        )
    else:
        yield from list(getattr(value, "__dict__", {}).values())
        yield from (getattr(value, name, None) for name in getattr(kind, "__slots__", ()))
        names = ["__getitem__", "__call__", "__iter__"]
        for name in names:  # It grows by what those methods refer to.
            yield (method := getattr(kind, name, None))
            if isinstance(method, FunctionType):
                names += [each for each in names_in(method.__code__) if each not in names]


def names_in(code: CodeType) -> list[str]:
    """With those of its comprehensions and lambdas."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in names_in(each))]
