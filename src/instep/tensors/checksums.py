"""Quick checksums, to tell whether workers hold the same values or a value has changed."""

import ctypes
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from instep.tensors import shards
from instep.tensors.memory import raw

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
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if tensor.is_cpu:
        return xxhash.xxh3_64_intdigest(raw(tensor))
    rows = tensor.resolve_conj().reshape(len(tensor) if tensor.ndim > 1 else tensor.numel(), -1)
    words = rows.contiguous().view(-1).view(_WORDS.get(rows.itemsize, torch.int32))
    sums = words.view(len(rows), -1).sum(1)
    return (sums * torch.arange(1, len(rows) + 1, device=sums.device)).sum()


def of_memory(tensors: Iterable[torch.Tensor], turn: int | None) -> int:
    """One checksum of tensors on the CPU, quick enough for each step.

    With a `turn`, it reads one megabyte of each large tensor, and at the next turn the next.
    """
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        is_plain = type(tensor) in _PLAIN and tensor.layout == torch.strided
        if not is_plain or not (tensor.is_contiguous() or _is_channels_last(tensor)):
            continue
        start, size = tensor.data_ptr(), tensor.nbytes
        if size > _WINDOW and turn is not None:
            skipped = turn % -(-size // _WINDOW) * _WINDOW
            start, size = start + skipped, min(_WINDOW, size - skipped)
        if start:
            digest.update((ctypes.c_char * size).from_address(start))  # type: ignore[arg-type]
    return digest.intdigest()


def _is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last)


def of_model(model: nn.Module, own_rows: bool = False) -> dict[str, int]:
    """With `own_rows` a shard counts too, and the result is for this worker alone."""
    tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    values = map(shards.local, tensors.values()) if own_rows else tensors.values()
    return dict(zip(tensors, of_tensors(values), strict=True))


def of_value(value: Any) -> int:
    """Of tensors, arrays, numbers and text in any containers. Other objects count by their type."""
    if isinstance(value, torch.Tensor):
        described: Any = tuple(value.shape), of_tensors([value])
    elif isinstance(value, np.ndarray) and value.dtype != object:
        described = value.shape, zlib.crc32(value.tobytes())
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        described = value
    elif isinstance(value, Mapping):
        described = sorted((of_value(key), of_value(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        described = list(map(of_value, value))
    elif hasattr(value, "__array_interface__") and not isinstance(value, np.ndarray):
        return of_value(np.asarray(value))  # Such as an image.
    else:
        described = type(value).__name__
    return zlib.crc32(repr(described).encode())
