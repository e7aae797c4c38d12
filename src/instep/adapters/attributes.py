"""The plain values in some objects' attributes: what a function has changed, and undoing it."""

import copy
import math
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

#: The name of an object, and then the keys that lead to a value.
Path = tuple[Any, ...]
# Up to these sizes, instep looks at each value in a dict, at each item in a list, and at a tensor.
_MOST_KEYS, _MOST_ITEMS, _MOST_ELEMENTS = 1000, 4096, 1 << 17
_DEEPEST, _MOST_INNER_LISTS = 5, 64
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_SIMPLE = (int, float, str, type(None), Number, bytes, tuple, np.generic)
_GONE = object()


class Held(NamedTuple):
    value: Any
    #: What it held at the time. For a long list that is its length, and for a small dict nothing.
    content: Any

    @property
    def is_a_length(self) -> bool:
        return type(self.value) is list and type(self.content) is int


Change = tuple[Path, Held | None, Held | None]


class Snapshot:
    """`roots` are dicts, such as `vars(trainer)`. Large tensors and other objects are left out."""

    def __init__(
        self,
        roots: Mapping[Any, dict[Any, Any]],
        any_size: bool = False,
        earlier: Mapping[Path, Held] | None = None,
    ) -> None:
        """What `earlier` has is held in the same way, whatever its size is now."""
        self._roots, self._any_size, self._earlier = roots, any_size, earlier
        self.held: dict[Path, Held] = {}
        for name, root in roots.items():
            for key, value in root.items():
                if key not in _OF_ANY_MODULE:
                    self._add((name, key), value)

    def _add(self, path: Path, value: Any) -> None:
        kind, before = type(value), self._earlier and self._earlier.get(path)
        before = before if before and before.value is value else None
        if isinstance(value, _SIMPLE):
            self.held[path] = Held(value, value)
        elif kind is list:
            is_long = len(value) > _MOST_ITEMS and not self._any_size and self._earlier is None
            is_long = before.is_a_length if before else is_long
            self.held[path] = Held(value, len(value) if is_long else list(value))
            # As for the outputs of several loaders. One that has been appended is an item.
            is_known = self._earlier is None or before
            for index, inner in enumerate(value[:_MOST_INNER_LISTS] if is_known else ()):
                was_there = self._earlier is None or (*path, index) in self._earlier
                if type(inner) in (list, dict) and was_there and len(path) == 2:
                    self._add((*path, index), inner)
        elif kind in (set, deque, np.ndarray) and self._is_small(value):
            self.held[path] = Held(value, copy.copy(value))
        elif kind is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            if self._is_small(value):
                self.held[path] = Held(value, value.detach().clone())
        elif isinstance(value, dict) and len(path) < _DEEPEST:
            is_large = before.content is not None if before else len(value) > _MOST_KEYS
            self.held[path] = Held(value, dict(value) if is_large else None)
            for key, inner in () if is_large else value.items():
                self._add((*path, key), inner)

    def _is_small(self, value: Any) -> bool:
        size = math.prod(value.shape) if hasattr(value, "shape") else len(value)
        return self._any_size or size <= _MOST_ELEMENTS

    def changes(self) -> Iterator[Change]:
        """Each path with what it had then and has now. A container comes before its values."""
        now = Snapshot(self._roots, self._any_size, self.held).held
        for path in {**self.held, **now}:
            before, after = self.held.get(path), now.get(path)
            is_in_a_list = type(getattr(self.held.get(path[:2]), "value", None)) is list
            if after is None and (
                locate(self._roots, path, _GONE) is not _GONE or (is_in_a_list and len(path) > 2)
            ):
                continue  # It is now something that is left out, or has gone with its list.
            if before is None or after is None or not _is_unchanged(before, after):
                yield path, before, after

    def restore(self, changes: list[Change] | None = None) -> None:
        for path, before, _ in list(self.changes()) if changes is None else changes:
            container = locate(self._roots, path[:-1], {})
            if before is None:
                container.pop(path[-1], None)
            else:
                container[path[-1]] = _refilled(before)


def locate(roots: Any, path: Path, default: Any = None) -> Any:
    for key in path:
        is_there = (
            key in range(len(roots))
            if type(roots) is list
            else isinstance(roots, Mapping) and key in roots
        )
        if not is_there:
            return default
        roots = roots[key]
    return roots


def _refilled(held: Held) -> Any:
    """Its value with its content, in place, since the script may hold it elsewhere too."""
    value, content = held
    if held.is_a_length:
        del value[content:]
    elif isinstance(value, torch.Tensor | np.ndarray) and not equal(value, content):
        with torch.no_grad():
            value[...] = content
    elif isinstance(value, list | deque | set | dict) and content is not None:
        value.clear()
        value.update(content) if isinstance(value, set | dict) else value.extend(content)
    return value


def _is_unchanged(before: Held, after: Held) -> bool:
    is_replaced = before.value is not after.value
    if isinstance(before.value, dict | torch.Tensor | np.ndarray) and is_replaced:
        return False
    if isinstance(before.value, dict):
        return before.content is None or not written_keys(before, after)
    if isinstance(before.value, list | deque):
        return appended(before, after) == []
    return before.content is after.content or equal(before.content, after.content)


def appended(before: Held | None, after: Held) -> list[Any] | None:
    """The new items of a list, or None if it has changed in another way."""
    if before and before.is_a_length:
        has_grown = after.value is before.value and len(after.value) >= before.content
        return after.value[before.content :] if has_grown else None
    start, items = (before and before.content) or [], after.content
    if not all(isinstance(each, list | deque) for each in (start, items)) or len(items) < len(
        start
    ):
        return None
    return list(items)[len(start) :] if all(map(is_, items, start)) else None


def written_keys(before: Held | None, after: Held) -> dict[Any, Any]:
    """Of a large dict, with their values."""
    old = (before and before.content) or {}
    return {key: value for key, value in after.content.items() if old.get(key, _GONE) is not value}


def equal(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, tuple | list | deque) and isinstance(b, tuple | list | deque):
        return len(a) == len(b) and all(map(equal, a, b))
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    return a is b or (type(a) is type(b) and bool(a == b))
