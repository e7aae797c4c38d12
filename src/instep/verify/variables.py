"""The script's own variables, to name the one that a resume or a split has changed."""

import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from instep.tensors import checksums
from instep.tracebacks import is_users, place
from instep.verify.records import Variable

_SIMPLE = (int, float, str, torch.Tensor, np.ndarray, list, tuple, dict)
_LONGEST = 2000


def of_script(model: nn.Module, ours: list[Any]) -> dict[str, Variable]:
    """Those on the stack, but for the objects in `ours` and the parts of the model."""
    skipped = {*map(id, ours), *map(id, model.modules()), *map(id, model.parameters())}
    shapes = {parameter.shape for parameter in model.parameters()}
    found: dict[str, Variable] = {}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(frame.f_code.co_filename):
            for name, value in _named(frame, model):
                items = value if type(value) in (list, tuple) and value else [value]
                is_ours = all(id(item) in skipped for item in items)
                state = None if is_ours or name in found else _state(value)
                if state is not None:
                    matters = _is_training_state(value, shapes)
                    line, checksum = _first_assignment(frame, name), checksums.of_value(state)
                    found[name] = Variable(type(value).__name__, line, checksum, matters)
    return found


def _named(frame: FrameType, model: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, value in [*frame.f_locals.items(), *frame.f_globals.items()]:
        if name.startswith("__") or isinstance(value, ModuleType | type):
            continue
        yield name, value
        # The attributes of an object of the script's own, such as a class that holds the training.
        module = sys.modules.get(type(value).__module__)
        is_own = type(value).__module__ == "__main__" or is_users(
            getattr(module, "__file__", "<") or "<"
        )
        if is_own and not type(value).__module__.startswith("builtins"):
            for attribute, inner in getattr(value, "__dict__", {}).items():
                if not attribute.startswith("_") or not isinstance(value, nn.Module):
                    yield f"{name}.{attribute}", inner


def _state(value: Any) -> Any:
    with suppress(Exception):  # Any object's own method may fail.
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        for method in ("state_dict", "get_state", "getstate"):
            if callable(getattr(value, method, None)):
                return [getattr(value, method)()]
        if isinstance(value, _SIMPLE) or type(value).__name__ == "deque":
            is_collection = hasattr(value, "__len__") and not hasattr(value, "shape")
            too_long = is_collection and len(value) > _LONGEST
            return [len(value) if too_long else value if isinstance(value, _SIMPLE) else [*value]]
    return None


def _is_training_state(value: Any, shapes: set[torch.Size]) -> bool:
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None  # A metric is a module without any.
    if isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)
        return shapes <= {item.shape for item in items if isinstance(item, torch.Tensor)}
    return hasattr(value, "optimizer") and hasattr(value, "state_dict")


def _first_assignment(frame: FrameType, name: str) -> str:
    filename, last = frame.f_code.co_filename, re.escape(name.rpartition(".")[2])
    assigns = re.compile(rf"\s*([\w.]+, *)*(\w+\.)?{last}(, *[\w.]+)*(: .*)? = ")
    numbers = (n for n, text in enumerate(linecache.getlines(filename), 1) if assigns.match(text))
    number = next(numbers, None)
    return place(filename, number) if number else Path(filename).name
