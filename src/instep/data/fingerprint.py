"""A few samples' outlines, which show whether the workers, and a resume, have one data set."""

import math
import os
import zlib
from collections.abc import Iterator
from itertools import count, islice
from numbers import Real
from typing import Any

import numpy as np
import torch

from instep.base.state import Restored, Snapshot
from instep.data.fetching import rows_aside
from instep.data.loader import Loader
from instep.errors import CheckpointError, MismatchError
from instep.tensors import nested
from instep.world import World

#: For each of some indices, a number for each field of that sample.
Outlines = dict[int, list[float]]
_SAMPLES, _MOST_FIELDS, _RELOADS = 8, 96, 4
# Another processor or image library may round a sample otherwise.
_TOLERANCE = 2e-3


class Fingerprint:
    """Every worker must make it, and all raise if their data sets differ."""

    def __init__(self, world: World, loader: Loader, may_change: bool = False) -> None:
        self._loader, self._may_change, self._outlines = loader, may_change, outlines(loader)
        first = world.group.broadcast("the data set", self._outlines)
        index = self._first_difference(first)
        differences = [] if index is None else [(world.rank, index)]
        for rank, index in world.group.combine("the data set", differences, lambda a, b: a or b):
            raise MismatchError(
                f"The workers' data sets differ: sample {index} is another on worker {rank} than "
                "on worker 0. Give every worker the whole data set, and instep splits it. Make it "
                "after instep.init(), which seeds all alike, and sort what comes from a set or "
                "from a folder's listing."
            )

    def _first_difference(self, other: Outlines) -> int | None:
        found = _differences(other, self._outlines)
        # A field that differs between two loads here, by a clock or an unseeded draw, says nothing.
        for _ in range(_RELOADS if found else 0):
            varying = {place for _, place in _differences(self._outlines, outlines(self._loader))}
            found = [each for each in found if each[1] not in varying]
        indices = sorted({index for index, _ in found})
        # One sample alone may be a rare draw.
        return indices[0] if len(indices) >= min(2, len(other)) > 0 else None

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["samples"] = self._outlines

    def select(self, restored: Restored) -> None:
        index = self._first_difference(restored.shared.get("samples", {}))
        if index is not None and not self._may_change:
            raise CheckpointError(
                f"{restored.run} holds a run on other data: sample {index} is not what it was. "
                "Sort what comes from a set or from a folder's listing, or give this run a folder "
                'of its own. If the change is on purpose, pass override=["data"] to Trainer.'
            )

    def load(self, restored: Restored) -> None:
        pass


def outlines(loader: Loader) -> Outlines:
    if loader.is_stream:
        return {}
    length = len(loader.dataset)
    indices = sorted({(length - 1) * each // (_SAMPLES - 1) for each in range(_SAMPLES)})
    rows = zip(indices, rows_aside(loader, indices), strict=True)
    fields = {index: list(islice(_fields(row), _MOST_FIELDS)) for index, row in rows}
    # Hosts may keep the same files in different folders, so a path counts only by its end.
    for place in range(_MOST_FIELDS):
        texts = [
            each for each in fields.values() if place < len(each) and type(each[place]) is bytes
        ]
        for each, end in zip(texts, _telling_ends([each[place] for each in texts]), strict=True):
            each[place] = float(zlib.crc32(end))
    return fields


def _telling_ends(paths: list[bytes]) -> list[bytes]:
    for parts in count(1):
        ends = [b"/".join(each.split(b"/")[-parts:]) for each in paths]
        if len(set(ends)) == len(set(paths)):
            break
    return ends


def _differences(a: Outlines, b: Outlines) -> list[tuple[int, int]]:
    """Each sample's index with the place of a number that differs."""
    return [
        (index, place)
        for index in a
        for place, (x, y) in enumerate(zip(a[index], b.get(index, ()), strict=False))
        if not math.isclose(x, y, rel_tol=_TOLERANCE, abs_tol=1e-6)
    ]


def _fields(value: Any) -> Iterator[Any]:
    """Numbers, and bytes for a text."""
    if isinstance(value, str | bytes | os.PathLike):
        yield os.fsencode(value)
    elif (fields := nested.fields_of(value)) is not None:
        for key in sorted(fields, key=str):
            yield from _fields(fields[key])
    elif isinstance(value, list) and not all(isinstance(each, Real) for each in value):
        for each in value[:_MOST_FIELDS]:
            yield from _fields(each)
    elif (values := _as_array(value)) is not None:
        # Sums of what is never negative, which rounding changes only by its own small share.
        weights, middle = 1 + np.arange(values.size) * 0.618 % 1, values.sum() / (values.size or 1)
        for part in (values.clip(0), -values.clip(None, 0), abs(values - middle)):
            yield float(part @ weights)
    else:  # Of an object's attributes, a time or a process's number need not be data.
        held = getattr(value, "__dict__", {}).items()
        yield from _fields({k: v for k, v in held if isinstance(v, torch.Tensor | np.ndarray)})


def _as_array(value: Any) -> np.ndarray | None:
    try:
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense().cpu().double()
        flat = np.asarray(value, dtype=np.float64).ravel()
    except (TypeError, ValueError, RuntimeError):  # An object of any other kind.
        return None
    return None if value is None else np.nan_to_num(flat, posinf=0, neginf=0)
