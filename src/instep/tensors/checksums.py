"""Quick checksums, to tell whether workers hold the same values or a value has changed."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from instep.tensors import shards
from instep.tensors.memory import is_wrapper, raw

_WINDOW = 1 << 20
_PLAIN = (torch.Tensor, nn.Parameter)
_WORDS = {1: torch.uint8, 2: torch.int16}


def of_tensors(tensors: Iterable[torch.Tensor]) -> list[int]:
    """Computed on each tensor's device, from its bits. Swapping two rows changes it too.

    A shard counts as 0, since the workers' shards differ by design.
    """
    # All are started before any is read, so that a GPU is waited for once.
    return list(map(int, [_checksum(tensor) for tensor in tensors]))


def _checksum(tensor: torch.Tensor) -> torch.Tensor | int:
    if nn.parameter.is_lazy(tensor) or not tensor.numel() or tensor.is_meta:
        return 0
    if shards.is_distributed(tensor):
        return 0
    if is_wrapper(tensor):
        return xxhash.xxh3_64_intdigest(raw(tensor))
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_cpu:
        return xxhash.xxh3_64_intdigest(raw(tensor))
    rows = tensor.resolve_conj().reshape(len(tensor) if tensor.ndim > 1 else tensor.numel(), -1)
    words = rows.contiguous().view(-1).view(_WORDS.get(rows.itemsize, torch.int32))
    sums = words.view(len(rows), -1).sum(1)
    return (sums * torch.arange(1, len(rows) + 1, device=sums.device)).sum()


class MemoryChecksum:
    """One checksum of tensors on the CPU, quick enough for each step."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[memoryview] = []

    def __call__(self, tensors: Sequence[torch.Tensor], turn: int | None) -> int:
        """With a `turn`, it reads one window of each large tensor, and at the next the next."""
        # The views keep their memory alive, so an address is never another tensor's.
        if (addresses := list(map(torch.Tensor.data_ptr, tensors))) != self._addresses:
            ordered = [each.permute(each.dim_order()) for each in map(torch.Tensor.detach, tensors)]
            self._addresses, self._views = addresses, [raw(t) for t in ordered if t.is_contiguous()]
        digest = xxhash.xxh3_64()
        for view in self._views:
            if len(view) > _WINDOW and turn is not None:
                view = view[turn % -(-len(view) // _WINDOW) * _WINDOW :][:_WINDOW]
            digest.update(view)
        return digest.intdigest()


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose values are just its memory."""
    return type(value) in _PLAIN and value.layout is torch.strided


def of_model(model: nn.Module, own_rows: bool = False) -> dict[str, int]:
    """With `own_rows` a shard counts too, and the result is for this worker alone."""
    tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    values = map(shards.local, tensors.values()) if own_rows else tensors.values()
    return dict(zip(tensors, of_tensors(values), strict=True))


def of_value(value: Any, opens_objects: bool = True) -> int:
    """Of tensors, arrays, numbers and text in any containers. Other objects count by their type.

    Without `opens_objects`, so do sets, dataclasses and batches of a class of their own.
    """
    inner = partial(of_value, opens_objects=opens_objects)
    if isinstance(value, torch.Tensor):
        described: Any = tuple(value.shape), of_tensors([value])
    elif isinstance(value, np.ndarray) and value.dtype != object:
        described = value.shape, zlib.crc32(value.tobytes())
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        described = value
    elif isinstance(value, Mapping):
        described = sorted((inner(key), inner(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        described = list(map(inner, value))
    elif hasattr(value, "__array_interface__") and not isinstance(value, np.ndarray):
        return of_value(np.asarray(value))  # Such as an image.
    elif opens_objects and isinstance(value, set | frozenset):
        described = sorted(map(inner, value))
    elif opens_objects and (is_dataclass(value) or hasattr(value, "to")):
        described = inner(getattr(value, "__dict__", None))
    else:
        described = type(value).__name__
    return zlib.crc32(repr(described).encode())
