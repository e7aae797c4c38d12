"""The plain values in some objects' attributes: what a function has changed, and undoing it."""

import copy
import math
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

#: The name of an object, and then the keys that lead to a value.
Path = tuple[Any, ...]
_DEEPEST, _MOST_KEYS, _MOST_ITEMS = 5, 1000, 1 << 17
_OF_ANY_MODULE = frozenset(vars(nn.Module()))
_SIMPLE = (Number, str, bytes, tuple, type(None), np.generic)


class Held(NamedTuple):
    value: Any
    #: What it held at the time.
    content: Any


class Snapshot:
    """`roots` are dicts, such as `vars(trainer)`. Large values and other objects are left out."""

    def __init__(self, roots: Mapping[Any, dict[Any, Any]], any_size: bool = False) -> None:
        self._roots, self.held, self._any_size = roots, dict[Path, Held](), any_size
        for name, root in roots.items():
            self._add(root, (name,))

    def _add(self, container: dict[Any, Any], above: Path) -> None:
        for key, value in container.items():
            if len(above) == 1 and key in _OF_ANY_MODULE:
                continue
            path, kind = (*above, key), type(value)
            if kind in (int, float, bool, str) or isinstance(value, _SIMPLE):
                self.held[path] = Held(value, value)
            elif kind in (list, set, deque, np.ndarray) and self._is_small(value):
                self.held[path] = Held(value, copy.copy(value))
            elif kind is torch.Tensor and value.layout is torch.strided and not value.is_meta:
                if self._is_small(value):
                    self.held[path] = Held(value, value.detach().clone())
            elif isinstance(value, dict) and len(path) < _DEEPEST and len(value) <= _MOST_KEYS:
                self.held[path] = Held(value, None)
                self._add(value, path)

    def _is_small(self, value: Any) -> bool:
        size = math.prod(value.shape) if hasattr(value, "shape") else len(value)
        return self._any_size or size <= _MOST_ITEMS

    def changes(self) -> Iterator[tuple[Path, Held | None, Held | None]]:
        """Each path with what it had then and has now. A dict comes before its values."""
        now = Snapshot(self._roots, self._any_size).held
        for path in {**self.held, **now}:
            before, after = self.held.get(path), now.get(path)
            if after is None and locate(self._roots, path, _GONE) is not _GONE:
                continue  # It has grown too large, or is now another kind of object.
            if before is None or after is None or not _is_unchanged(before, after):
                yield path, before, after

    def restore(self, changes: list[tuple[Path, Held | None, Held | None]] | None = None) -> None:
        for path, before, _ in list(self.changes()) if changes is None else changes:
            container = locate(self._roots, path[:-1], {})
            if before is None:
                container.pop(path[-1], None)
            else:
                container[path[-1]] = refill(before.value, before.content)


_GONE = object()


def locate(roots: Mapping[Any, Any], path: Path, default: Any = None) -> Any:
    found: Any = roots
    for key in path:
        if not isinstance(found, Mapping) or key not in found:
            return default
        found = found[key]
    return found


def refill(value: Any, content: Any) -> Any:
    """`value` with that content, in place, since the script may hold it elsewhere too."""
    if isinstance(value, torch.Tensor | np.ndarray) and not equal(value, content):
        with torch.no_grad():
            value[...] = content
    elif isinstance(value, list | deque | set):
        value.clear()
        value.update(content) if isinstance(value, set) else value.extend(content)
    return value


def _is_unchanged(before: Held, after: Held) -> bool:
    if (
        isinstance(before.value, dict | torch.Tensor | np.ndarray)
        and before.value is not after.value
    ):
        return False
    if isinstance(before.value, list | deque):
        return starts_with(after.content, before.content) and len(after.content) == len(
            before.content
        )
    return before.content is after.content or equal(before.content, after.content)


def starts_with(items: Any, start: Any) -> bool:
    is_long_enough = isinstance(items, list | deque) and len(items) >= len(start)
    return is_long_enough and all(a is b for a, b in zip(items, start, strict=False))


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
