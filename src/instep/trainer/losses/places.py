"""Where a script keeps values from one call of its loss to the next."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from instep.base.generators import names_in, objects_in
from instep.tensors import checksums
from instep.tracebacks import is_users

_CONTAINERS = (nn.Module, dict, list, tuple, partial, MethodType, SimpleNamespace, Namespace)
# A longer container holds data.
_MOST_ITEMS = 64


class Place(NamedTuple):
    """An attribute, an item or a variable, with the value that it had."""

    holder: Any
    key: Any
    label: str
    start: Any

    @property
    def address(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        with suppress(LookupError, AttributeError, ValueError):
            is_item = isinstance(self.holder, dict | list)
            return self.holder[self.key] if is_item else getattr(self.holder, self.key)

    def put(self, value: Any) -> None:
        if isinstance(self.holder, dict | list):
            with suppress(IndexError):  # The list has become shorter.
                self.holder[self.key] = value
        else:
            setattr(self.holder, self.key, value)


class SavedPlaces:
    """The values that they have now, and what is in those."""

    def __init__(self, places: Iterable[Place]) -> None:
        self.places = {each.address: each._replace(start=each.get()) for each in places}
        self._copies = {address: _copy(each.start) for address, each in self.places.items()}

    def changed(self) -> list[Place]:
        pairs = zip(self.places.values(), self._copies.values(), strict=True)
        return [each for each, copy in pairs if _contents(each.get()) != _contents(copy)]

    def restore(self, among: Iterable[Place] | None = None) -> None:
        addresses = self.places if among is None else (each.address for each in among)
        for each in filter(None, map(self.places.get, addresses)):
            each.put(each.start)
            if _contents(each.start) != _contents(copy := self._copies[each.address]):
                _refill(each.start, copy)


def places_in(modules: nn.Module, loss_fn: Any, wanted: Callable[[Any], bool]) -> list[Place]:
    holders = (*modules.modules(), *objects_in(loss_fn, modules, among=_is_the_scripts))
    found = [place for holder in holders for place in _places_of(holder)]
    named = [each.start for each in found if issubclass(type(each.start), type)]
    for kind in filter(_is_own, dict.fromkeys([*named, *map(type, holders)])):
        found += [Place(kind, k, f"{kind.__name__}.{k}", v) for k, v in vars(kind).items()]
    return list({each.address: each for each in found if wanted(each.start)}.values())


def restore(places: Iterable[Place]) -> None:
    for each in places:
        each.put(each.start)


def _places_of(holder: Any) -> Iterator[Place]:
    kind = type(holder).__name__
    if isinstance(holder, FunctionType):
        script = holder.__globals__
        yield from (
            Place(script, k, k, script[k]) for k in names_in(holder.__code__) if k in script
        )
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                yield Place(cell, "cell_contents", name, cell.cell_contents)
    if isinstance(holder, dict | list):  # A subclass's own methods may load every item.
        items = dict.items(holder) if isinstance(holder, dict) else enumerate(list.__iter__(holder))
        for key, value in list(islice(items, _MOST_ITEMS)):
            if type(key) in (str, int):
                yield Place(holder, key, f"the item {key!r} of a {kind}", value)
    else:
        buffers = holder.named_buffers(recurse=False) if isinstance(holder, nn.Module) else ()
        slots = ((k, getattr(holder, k, None)) for k in getattr(type(holder), "__slots__", ()))
        for name, value in [*getattr(holder, "__dict__", {}).items(), *buffers, *slots]:
            yield Place(holder, name, f"{kind}.{name}", value)


def _is_the_scripts(value: Any) -> bool:
    """A library's objects are left alone, and instep's too."""
    if type(value) is FunctionType:
        return is_users(value.__code__.co_filename)
    return issubclass(type(value), _CONTAINERS) or _is_own(type(value))


def _is_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users(file) if file else kind.__module__ == "__main__"


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value.copy() if type(value) in (list, deque, np.ndarray) else value


def _contents(value: Any) -> Any:
    return list(map(id, value)) if type(value) in (list, deque) else checksums.of_value(value)


def _refill(value: Any, copy: Any) -> None:
    if type(value) in (list, deque):
        value.clear()
        value.extend(copy)
    else:
        (value.data if isinstance(value, torch.Tensor) else value)[...] = copy
