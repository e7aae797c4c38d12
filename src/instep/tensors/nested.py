"""Batches of any structure: making them from samples, moving them, and joining outputs."""

import copy
import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from instep.errors import DataError, UsageError

_CONTAINERS = (tuple, list, dict, OrderedDict, defaultdict, deque)
_MOST_FIELDS = 64
_STACKED = (torch.Tensor, np.ndarray, np.number, np.bool_, int, float)


def fields_of(value: Any) -> dict[Any, Any] | None:
    """The parts of a mapping, tuple or dataclass. None for anything else, lists included."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [
            *(each.name for each in dataclasses.fields(value)),
            *getattr(value, "__dict__", ()),
        ]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def rebuilt(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, dict | UserDict):
        same_class = copy.copy(like)
        for (
            key,
            value,
        ) in fields.items():  # A `Counter`'s update adds, and a `ModelOutput`'s raises.
            same_class[key] = value
        return same_class
    if isinstance(like, Mapping):
        return fields
    if hasattr(like, "n_fields"):  # Such as what `torch.topk` returns.
        return type(like)(tuple(fields.values()))
    if isinstance(like, tuple):
        return type(like)(*fields.values()) if hasattr(like, "_fields") else tuple(fields.values())
    record = copy.copy(like)  # `dataclasses.replace` would run `__post_init__` a second time.
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


def _by_field(values: Sequence[Any], merge: Callable[[list[Any], str], Any], path: str) -> Any:
    """Records of one shape as one record of merged fields. None if they are not records."""
    records = [fields_of(value) for value in values]
    first = records[0]
    if first is None or any(r is None or r.keys() != first.keys() for r in records):
        return None
    merged = {k: merge([r[k] for r in records if r], f"{path}[{k!r}]") for k in first}
    return rebuilt(values[0], merged)


def collate(samples: Sequence[Any]) -> Any:
    """Stack tensors and numbers, field by field. Anything else becomes a list of rows.

    torch's own rule transposes lists when their lengths happen to be equal, which would make a
    batch's structure depend on how it was cut. Here a list is always one row's value, unless it
    is the whole sample and holds an array, as in `[image, label]`.
    """
    first = samples[0]
    if isinstance(first, list) and any(isinstance(x, torch.Tensor | np.ndarray) for x in first):
        samples = [tuple(sample) for sample in samples]
    return _collate(list(samples), "sample")


def _collate(rows: list[Any], path: str) -> Any:
    kinds = set(map(type, rows))
    if kinds == {tuple} and len(set(map(len, rows))) == 1:
        columns = enumerate(zip(*rows, strict=True))
        return tuple(_collate(list(column), f"{path}[{i}]") for i, column in columns)
    if not all(issubclass(kind, _STACKED) for kind in kinds):
        record = _by_field(rows, _collate, path)
        return rows if record is None else record
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        raise DataError(
            f"Cannot stack {path} into a batch: {error}. Give the Loader a collate_fn that pads "
            "the samples or keeps them as a list."
        ) from None


def flatten(value: Any) -> tuple[list[Any], Hashable]:
    """What is inside nested tuples, lists and dicts, and a key for the way they are nested."""
    if type(value) is tuple and all(type(item) is torch.Tensor for item in value):
        return list(value), tuple  # The usual batch, which a captured step flattens each time.
    if type(value) not in _CONTAINERS and not hasattr(value, "_fields"):
        return [value], None
    items = value.items() if isinstance(value, dict) else enumerate(value)
    parts = [(key, *flatten(item)) for key, item in items]
    structure = type(value), *((key, inner) for key, _, inner in parts)
    return [leaf for _, leaves, _ in parts for leaf in leaves], structure


def map_tensors(value: Any, move: Callable[[Any], Any]) -> Any:
    """`value` with `move` applied to each tensor, and to each object that has its own `to`."""
    if hasattr(value, "to"):
        return move(value)
    if isinstance(value, list):
        return [map_tensors(item, move) for item in value]
    fields = fields_of(value)
    if fields is None:
        return value
    return rebuilt(value, {key: map_tensors(item, move) for key, item in fields.items()})


def cloned(value: Any) -> Any:
    """A copy for a function that may change it."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(cloned, value))
    is_opaque = isinstance(value, Mapping) and not isinstance(value, dict | UserDict)
    if not (is_opaque and hasattr(value, "to")) and (fields := fields_of(value)) is not None:
        return rebuilt(value, {key: cloned(item) for key, item in fields.items()})
    with suppress(Exception):  # An open file, say, has no copy.
        if isinstance(value, np.ndarray) or hasattr(type(value), "__deepcopy__"):
            return copy.deepcopy(value)
        if hasattr(value, "__dict__") and (made := copy.copy(value)) is not value:
            # Not all of it, since it may refer to a vocabulary or to the whole data set.
            own = vars(made)
            own |= {key: cloned(each) for key, each in own.items() if _is_of_a_batch(each)}
            return made
    return value


def _is_of_a_batch(value: Any) -> bool:
    is_short = type(value) in (list, tuple, dict) and len(value) <= _MOST_FIELDS
    return isinstance(value, torch.Tensor) or (is_short and bool(tensors(value)))


def tensors(value: Any) -> list[torch.Tensor]:
    """The tensors that `map_tensors` would visit, in its order."""
    if isinstance(value, torch.Tensor):
        return [value]
    items = value if isinstance(value, list) else (fields_of(value) or {}).values()
    return [tensor for item in items for tensor in tensors(item)]


def join(
    outputs: list[Any],
    order: list[int] | None = None,
    path: str = "the output",
    user: str = "predict",
) -> Any:
    """The outputs of consecutive micro-batches as one, with its rows taken in `order`."""
    first = outputs[0]
    if all(output is None for output in outputs):
        return None
    record = _by_field(outputs, lambda values, where: join(values, order, where, user), path)
    if record is not None:
        return record
    joined: Any
    if all(isinstance(output, list) for output in outputs):
        joined = [row for output in outputs for row in output]
    elif all(isinstance(o, torch.Tensor | np.ndarray) and o.ndim for o in outputs):
        shapes = {tuple(output.shape[1:]) for output in outputs}
        if len(shapes) > 1:
            raise UsageError(
                f"The rows of {path} have different shapes ({sorted(shapes)[:2]}), so {user} "
                "cannot join them. Return list(tensor) instead, or pad them alike."
            )
        joined = torch.cat(outputs) if isinstance(first, torch.Tensor) else np.concatenate(outputs)
    else:
        raise UsageError(
            f"{user} cannot join {path} (a {type(first).__name__} with no rows). Return a tensor "
            "or a list with a row for each sample, or a tuple or dict of them."
            + " For means, use evaluate."
            * (user == "predict")
        )
    if order is None:
        return joined
    if len(joined) != len(order):
        raise UsageError(
            f"{path} has {len(joined)} rows for {len(order)} samples, so predict cannot put the "
            "sampler's order back into the data set's. Return one row for each sample."
        )
    return [joined[i] for i in order] if isinstance(joined, list) else joined[order]


def movable(value: Any) -> list[Any]:
    """All that `map_tensors` visits."""
    found: list[Any] = []

    def note(each: Any) -> Any:
        found.append(each)
        return each

    map_tensors(value, note)
    return found


def on_cpu(value: Any) -> list[bool]:
    """For each of those, whether it is a tensor on the CPU."""
    return [getattr(each, "is_cpu", False) for each in movable(value)]


def moved_back(value: Any, was_on_cpu: list[bool], device: torch.device) -> Any:
    """After a journey on the CPU, what was on a GPU goes to `device`."""
    stays = iter(was_on_cpu)
    return (
        value
        if all(was_on_cpu)
        else map_tensors(value, lambda t: t if next(stays) else t.to(device))
    )
