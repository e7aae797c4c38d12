"""What a pass leaves for the next in no state dict, so that each worker would have its own."""

import io
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

from instep import internals
from instep.tensors import checksums
from instep.trainer.losses.gaps import Result, are_alike, are_apart
from instep.trainer.losses.places import SavedPlaces, places_in

REMEMBERS = (
    "reads {}, which its forward pass changes, so each worker would keep its own.\nMake it a "
    "persistent buffer with a rule in buffers=, or keep it in instep.carried(). For a count of "
    "steps, use trainer.steps, and read further data in the loop."
)
_MOST_ELEMENTS = 1 << 20

#: It computes the loss of the same samples each time, with the same draws and buffers.
Run = Callable[[], Result]


def remembered_object(modules: nn.Module, loss_fn: Any, run: Run) -> str | None:
    """The name of one through which a pass changes the next, such as an average or a queue."""
    saved = SavedPlaces(places_in(modules, loss_fn, is_small))
    stamps = [(each, _stamp(each.start)) for each in places_in(modules, loss_fn, _cannot_go_back)]
    first, changed = run(), saved.changed()
    lost = [each for each, stamp in stamps if _stamp(each.start) != stamp]
    if not (changed or lost) or not are_apart(first, run()):
        return None
    saved.restore(changed)
    suspects = changed if are_alike(first, run()) else lost
    # A list beside a tensor is more likely a log.
    return min(suspects, key=lambda s: isinstance(s.start, list)).label if suspects else None


def is_small(value: Any, most: int = _MOST_ELEMENTS) -> bool:
    if type(value) in (list, deque):
        return len(value) <= _MOST_ELEMENTS
    is_array = _is_tensor(value) or type(value) is np.ndarray
    return is_array and math.prod(value.shape) <= most


def _cannot_go_back(value: Any) -> bool:
    is_iterator = issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)
    return is_iterator or (_is_tensor(value) and not is_small(value))


def _is_tensor(value: Any) -> bool:
    return checksums.is_plain(value) and not (isinstance(value, nn.Parameter) or value.is_nested)


def _stamp(value: Any) -> Any:
    """Nothing shows whether an iterator has moved, so each counts as if it had."""
    return internals.version(value) if _is_tensor(value) else object()
