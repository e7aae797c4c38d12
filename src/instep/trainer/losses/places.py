"""Where a script keeps values from one call of its loss to the next."""

import math
import operator
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress, islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from instep import internals
from instep.base.generators import names_in, objects_in
from instep.tensors import checksums
from instep.tracebacks import is_users

_CONTAINERS: tuple[type, ...] = (nn.Module, LRScheduler, dict, list, tuple, partial, MethodType)
_CONTAINERS += (SimpleNamespace, Namespace)
# A longer container holds data.
_MOST_ITEMS = 64
_MOST_ELEMENTS = 1 << 20

Address = tuple[int, Any]
#: The value of a place that does not exist.
ABSENT = object()


class Place(NamedTuple):
    """An attribute, an item or a variable, with the value that it had."""

    holder: Any
    key: Any
    label: str
    start: Any

    @property
    def address(self) -> Address:
        return id(self.holder), self.key

    def now(self) -> "Place":
        return self._replace(start=self.get())

    def getter(self) -> Callable[[], Any]:
        """A quicker `get`."""
        holder = self.holder
        table: Any = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
        is_quick = isinstance(table, dict) and dict.__contains__(table, self.key)
        return partial(dict.get, table, self.key, ABSENT) if is_quick else self.get

    def get(self) -> Any:
        holder, key = self.holder, self.key
        if isinstance(holder, dict):
            return dict.get(holder, key, ABSENT)
        try:
            return holder[key] if isinstance(holder, list) else getattr(holder, key)
        except (IndexError, AttributeError, ValueError):
            return ABSENT

    def put(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if value is ABSENT:
            if isinstance(holder, dict):
                holder.pop(key, None)
            elif key in getattr(holder, "__dict__", ()):  # A buffer would lose its registration.
                delattr(holder, key)
        elif isinstance(holder, dict | list):
            with suppress(IndexError):  # The list has become shorter.
                holder[key] = value
        else:
            setattr(holder, key, value)


class SavedPlaces:
    """The values that they have now, and what is in those of up to `most` elements."""

    def __init__(self, places: Iterable[Place], most: int = _MOST_ELEMENTS) -> None:
        self.places: dict[Address, Place] = {}
        self._copies: dict[Address, Any] = {}
        self._most = most
        self.save(places)

    def save(self, places: Iterable[Place]) -> None:
        for each in map(Place.now, places):
            value, address = each.start, each.address
            self.places[address] = each
            self._copies[address] = _copy(value) if is_small(value, self._most) else value

    def changed(self, among: Iterable[Place] | None = None) -> list[Place]:
        return [each for each, copy in self._with_copies(among) if _differ(each.get(), copy)]

    def restore(self, among: Iterable[Place] | None = None) -> None:
        for each, copy in self._with_copies(among):
            each.put(each.start)
            if _differ(each.start, copy):
                _refill(each.start, copy)

    def _with_copies(self, among: Iterable[Place] | None) -> list[tuple[Place, Any]]:
        addresses = self.places if among is None else (each.address for each in among)
        return [(self.places[at], self._copies[at]) for at in addresses if at in self.places]


class Stamps:
    """Tells which places have been assigned or changed in place, quickly enough for each step."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._places = list(places)
        self._getters = [each.getter() for each in self._places]
        self.renew()

    def renew(self) -> None:
        self._values = list(map(operator.call, self._getters))
        self._mutable = {n: v for n, v in enumerate(self._values) if type(v) in _STAMPS}
        self._stamps = self._of_mutable()

    def moved(self) -> list[Place]:
        """Since the last `renew`."""
        flags = list(map(operator.is_not, map(operator.call, self._getters), self._values))
        if self._mutable and (stamps := self._of_mutable()) != self._stamps:
            for number, before, now in zip(self._mutable, self._stamps, stamps, strict=True):
                flags[number] |= before != now
        return list(compress(self._places, flags))

    def _of_mutable(self) -> list[int]:
        return [_STAMPS[type(each)](each) for each in self._mutable.values()]


_STAMPS: dict[type, Callable[[Any], int]] = {torch.Tensor: internals.version, list: len, deque: len}


def places_in(modules: nn.Module, loss_fn: Any, *more: Any) -> list[Place]:
    """Those in the modules, in the `more` holders, and in what they or the function can reach."""
    holders = (*modules.modules(), *objects_in(loss_fn, modules, among=_is_the_scripts), *more)
    found = [place for holder in holders for place in _places_of(holder)]
    named = [each.start for each in found if issubclass(type(each.start), type)]
    for kind in filter(_is_own, dict.fromkeys([*named, *map(type, holders)])):
        found += [Place(kind, k, f"{kind.__name__}.{k}", v) for k, v in vars(kind).items()]
    return distinct(each for each in found if not _is_code_or_table(each.start))


def distinct(places: Iterable[Place]) -> list[Place]:
    return list({each.address: each for each in places}.values())


def restore(places: Iterable[Place]) -> None:
    for each in places:
        each.put(each.start)


def is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or issubclass(type(value), np.number)


def is_array(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor and checksums.is_plain(value) and not value.is_nested
    return is_tensor or type(value) is np.ndarray


def is_small(value: Any, most: int = _MOST_ELEMENTS) -> bool:
    if type(value) in (list, deque):
        return len(value) <= most
    return is_array(value) and math.prod(value.shape) <= most


def _places_of(holder: Any) -> Iterator[Place]:
    kind = type(holder).__name__
    if isinstance(holder, FunctionType):
        script, names = holder.__globals__, names_in(holder.__code__)
        files = [vars(each) for each in map(script.get, names) if _is_own_file(each)]
        for table in (script, *files):
            yield from (Place(table, k, k, table[k]) for k in names if k in table)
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


def _is_code_or_table(value: Any) -> bool:
    """A dict's items are places themselves."""
    return callable(value) or issubclass(type(value), dict | set) or hasattr(type(value), "__get__")


def _is_the_scripts(value: Any) -> bool:
    """A library's objects are left alone, and instep's too."""
    if type(value) is FunctionType:
        return is_users(value.__code__.co_filename)
    return issubclass(type(value), _CONTAINERS) or _is_own(type(value))


def _is_own_file(value: Any) -> bool:
    file = vars(value).get("__file__") if type(value) is ModuleType else None
    return is_users(file) if file else False


def _is_own(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users(file) if file else kind.__module__ == "__main__"


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def _differ(first: Any, second: Any) -> bool:
    return first is not second and _contents(first) != _contents(second)


def _contents(value: Any) -> Any:
    if type(value) in (list, deque):
        return list(map(id, value))
    return checksums.of_value(value) if is_number(value) or is_small(value) else id(value)


def _refill(value: Any, copy: Any) -> None:
    if type(value) in (list, deque):
        value.clear()
        value.extend(copy)
    else:
        (value.data if isinstance(value, torch.Tensor) else value)[...] = copy
