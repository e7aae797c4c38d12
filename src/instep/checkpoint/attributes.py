"""What a run changes in modules, and no state dict holds: a temperature, a count or a mode."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from instep import internals
from instep.tensors import checksums
from instep.tensors.weights import plain_name

#: A module's name, and its attribute's.
Place = tuple[str, str]
_TORCHS_OWN = set(vars(nn.Module())) - {"training"}
_MOST_ELEMENTS = 1 << 20


class Attributes:
    """`unsaved` are modules whose state dicts no checkpoint has, as a `loss_fn`'s. It is local."""

    def __init__(
        self, model: nn.Module, state: Mapping[str, Any], unsaved: Mapping[str, nn.Module]
    ) -> None:
        self._model, self._unsaved = model, unsaved
        self._roots = {k: v for k, v in state.items() if isinstance(v, nn.Module)} | dict(unsaved)
        self._first = {place: _mark(value) for place, value in self._values().items()}
        #: Flags that the first step has set. They stand for work that a new process must redo.
        self._once: set[Place] | None = None
        self.restored: set[Place] = set()

    def modules(self) -> dict[str, nn.Module]:
        """A named one has its own name, and a layer of the model a name with a leading dot."""
        layers = {
            f"{name}.{plain_name(path)}": layer
            for name, root in (self._roots | {"": self._model}).items()
            for path, layer in root.named_modules()
            if path or not name
        }
        return layers | self._roots

    def after_step(self) -> None:
        if self._once is None:
            self._once = set(self._changed()) - self.restored

    def to_save(self) -> dict[Place, Any]:
        changed, saved = self._changed(), self._tensors()
        # An integer or a flag may describe a cache, as its length, and must then be lost with it.
        with_cache = {place[0] for place, value in changed.items() if not _is_number(value)}
        for place, value in changed.items():
            name, key = place
            is_lazy = place not in self.restored if self._once is None else place in self._once
            if key == "training":
                counts = self._model.training and name.startswith(".")
            elif type(value) is torch.Tensor:  # A cache is replaced, and a mask changed in place.
                is_same = isinstance(first := self._first.get(place), tuple) and id(value) in first
                counts = is_same and _holds_tensors(value) and value.numel() <= _MOST_ELEMENTS
            elif isinstance(value, float | np.floating) or name in self._roots:
                counts = _is_number(value)
            else:
                counts = name not in with_cache and not (isinstance(value, bool) and is_lazy)
            if counts:
                saved[place] = value
        return saved

    def _values(self) -> dict[Place, Any]:
        return {
            (name, key): value
            for name, module in self.modules().items()
            for key, value in (vars(module) | _caches(module)).items()
            if key not in _TORCHS_OWN
        }

    def _changed(self) -> dict[Place, Any]:
        values = self._values().items()
        return {place: value for place, value in values if self._first.get(place) != _mark(value)}

    def _tensors(self) -> dict[Place, Any]:
        """A named module's, as an average's list of weights, and an unsaved one's buffers."""
        found = {
            (name, key): value
            for name, root in self._roots.items()
            for key, value in vars(root).items()
            if key not in _TORCHS_OWN and _holds_tensors(value)
        }
        saved = set(self._model.modules())
        for name, layer in self.modules().items():
            if name.partition(".")[0] in self._unsaved and layer not in saved:
                buffers = layer.named_buffers(recurse=False)
                found |= {(name, key): each for key, each in buffers if _holds_tensors(each)}
        return found


def _caches(module: nn.Module) -> dict[str, torch.Tensor]:
    persistent = internals.persistent_buffers(module)
    return {k: v for k, v in module.named_buffers(recurse=False) if k not in persistent}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float, bool) or isinstance(value, np.number)


def _holds_tensors(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    return bool(items) and all(
        checksums.is_plain(each) and not each.requires_grad for each in items
    )


def _mark(value: Any) -> Any:
    """It is another once the value has changed."""
    if type(value) is torch.Tensor:
        return id(value), internals.version(value)
    size = len(value) if type(value) in (list, dict, set) else None
    return value if _is_number(value) else (id(value), size)
