"""What a run changes in modules, and no state dict holds: a temperature, a count or a mode."""

from collections import Counter
from collections.abc import Mapping
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import nn

from instep import internals
from instep.tensors import checksums
from instep.tensors.weights import plain_name

#: A module's name, and its attribute's.
Place = tuple[str, str]
_TORCHS_OWN = set(vars(nn.Module())) - {"training"}
_MOST_READ, _MOST_ITEMS = 1 << 20, 4096


class Attributes:
    """`unsaved` are modules whose state dicts no checkpoint has, as a `loss_fn`'s. It is local."""

    def __init__(
        self, model: nn.Module, state: Mapping[str, Any], unsaved: Mapping[str, nn.Module]
    ) -> None:
        self._model, self._unsaved = model, unsaved
        self._named = {k: v for k, v in state.items() if isinstance(v, nn.Module)}
        values = self._values()
        self._first = {place: _mark(value) for place, value in values.items()}
        self._floats = {place for place, value in values.items() if isinstance(value, float)}
        small = ((p, v) for p, v in values.items() if checksums.is_plain(v) and _is_small(v))
        self._tensors = WeakValueDictionary(small)
        #: What the first step has changed. A flag there stands for work that a resume must redo.
        self._at_once: set[Place] | None = None
        self.restored: set[Place] = set()

    def modules(self) -> dict[str, nn.Module]:
        """One of `state` has its own name, and a layer of the model a name with a leading dot."""
        roots = {**self._named, **self._unsaved, "": self._model}
        # Each under one name: the last, if the model is a part of another.
        names = {
            layer: f"{name}.{plain_name(path)}"
            for name, root in roots.items()
            for path, layer in root.named_modules()
        }
        names |= {module: name for name, module in self._named.items()}
        return {name: module for module, name in names.items()}

    def after_step(self) -> None:
        if self._at_once is None:
            self._at_once = set(self._changed()) - self.restored

    def to_save(self) -> dict[Place, Any]:
        changed, modules = self._changed(), self.modules()
        tensors = {p: v for p, v in changed.items() if _tensors_in(v)}
        saved = {p: v for p, v in tensors.items() if self._is_state(p, modules[p[0]], v)}
        with_cache = {name for name, _ in tensors.keys() - saved.keys()} - self._named.keys()
        numbers = {place: value for place, value in changed.items() if _is_number(value)}
        copies = Counter((place[0], numbers[place]) for place in numbers.keys() & self._floats)
        for place, value in numbers.items():
            # A cache's length, or a copy of the setting that it was made for, must be lost with it.
            is_a_setting = place in self._floats and copies[place[0], value] == 1
            counts = is_a_setting or place[1] == "training" or place[0] not in with_cache
            if counts and (type(value) is not bool or self._is_a_choice(place)):
                saved[place] = value
        return saved

    def _is_state(self, place: Place, module: nn.Module, value: Any) -> bool:
        """A cache is replaced, and a mask is changed in place. A named module has no caches."""
        name, key = place
        items = value.values() if type(value) is dict else value if type(value) is list else [value]
        if not all(checksums.is_plain(each) and not each.requires_grad for each in items):
            return False
        is_unsaved = name.partition(".")[0] in self._unsaved
        is_a_buffer = is_unsaved and key in internals.persistent_buffers(module)
        return name in self._named or is_a_buffer or self._tensors.get(place) is value

    def _is_a_choice(self, flag: Place) -> bool:
        """Whether the loop has set it, and not a layer that has got itself ready."""
        if flag[1] == "training":
            return self._model.training and flag[0].startswith(".")
        is_late = self._at_once is not None and flag not in self._at_once
        is_public = flag in self._first or not flag[1].startswith("_")
        return flag[0] in self._named or flag in self.restored or (is_late and is_public)

    def _values(self) -> dict[Place, Any]:
        found: dict[Place, Any] = {}
        for name, module in self.modules().items():
            own = vars(module) | dict(module.named_buffers(recurse=False))
            is_unsaved = name.partition(".")[0] in self._unsaved
            in_state_dict = () if is_unsaved else internals.persistent_buffers(module)
            elsewhere = _TORCHS_OWN.union(in_state_dict)
            found |= {(name, key): value for key, value in own.items() if key not in elsewhere}
        return found

    def _changed(self) -> dict[Place, Any]:
        values = self._values().items()
        return {place: value for place, value in values if self._first.get(place) != _mark(value)}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, np.number)


def _is_small(tensor: torch.Tensor) -> bool:
    return tensor.numel() <= _MOST_READ


def _tensors_in(value: Any, depth: int = 2) -> list[Any]:
    if isinstance(value, dict | list | tuple) and depth:
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return [each for item in items for each in _tensors_in(item, depth - 1)]
    is_tensor = isinstance(value, torch.Tensor | np.ndarray)
    return [value] if is_tensor and not isinstance(value, nn.Parameter) else []


def _mark(value: Any) -> list[Any]:
    """It is another once a number or a tensor has changed. A large tensor is not read."""
    return [repr(value)] if _is_number(value) else list(map(_mark_of_tensor, _tensors_in(value)))


def _mark_of_tensor(value: Any) -> Any:
    if not checksums.is_plain(value) or value.is_nested:
        return id(value)
    if _is_small(value):
        return checksums.of_value(value)
    return value.shape, value.data_ptr(), internals.version(value)
