"""The memory into which a worker copies its part of a snapshot."""

import ctypes
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from instep.device import Mark, pins_memory
from instep.storage.tensor_files import TensorType
from instep.topology.hardware import LINUX

_ALIGNMENT = 64
_MADV_WIPEONFORK = 18
_LEAST_TO_KEEP = 16 << 20


class Staging:
    """Getting new pages takes several times as long as the copy, so they are got ahead and kept.

    Between two saves the kernel may take them back if it runs short. Beside a GPU they are pinned
    and torch keeps them, and the loop does not wait for the copies.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_pinned = device, pins_memory(device)
        self._memory: mmap.mmap | None = None
        self._filling: threading.Thread | None = None

    def prepare(self, size: int) -> None:
        """Get about that much in the background."""
        if size >= _LEAST_TO_KEEP and self._memory is None and not self._is_pinned:
            self._memory = _new_memory(size)
            self._filling = threading.Thread(target=_touch, args=[self._memory, size], daemon=True)
            self._filling.start()

    def copies(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """They are valid from `wait` until `finish`."""
        places = self._places(list(map(TensorType.of, tensors)))
        for place, tensor in zip(places, tensors, strict=True):
            place.copy_(tensor, non_blocking=self._is_pinned)
        self._copied = Mark(self._device)
        return places

    def wait(self) -> None:
        self._copied.wait()

    def _places(self, types: Sequence[TensorType]) -> list[torch.Tensor]:
        sizes = [-(-each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in types]
        if self._filling:
            self._filling.join()
        if self._is_pinned or sum(sizes) < _LEAST_TO_KEEP:
            empty = partial(torch.empty, device="cpu", pin_memory=self._is_pinned)
            return [empty(each.shape, dtype=each.dtype) for each in types]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = _new_memory(sum(sizes))
        parts = torch.frombuffer(self._memory, dtype=torch.uint8, count=sum(sizes)).split(sizes)
        pairs = zip(parts, types, strict=True)
        return [part[: each.nbytes].view(each.dtype).view(each.shape) for part, each in pairs]

    def finish(self) -> None:
        _advise(self._memory, "MADV_FREE")

    def release(self) -> None:
        self._memory = None


def _new_memory(size: int) -> mmap.mmap:
    # Room to spare costs nothing until it is used.
    memory = mmap.mmap(-1, size + size // 4 + _LEAST_TO_KEEP, mmap.MAP_PRIVATE)
    _advise(memory, "MADV_HUGEPAGE")
    if LINUX:  # Or after a loader process is forked, each page would be copied again.
        with suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
    return memory


def _touch(memory: mmap.mmap, size: int) -> None:
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(memory)), 0, size)
    _advise(memory, "MADV_FREE")


def _advise(memory: mmap.mmap | None, advice: str) -> None:
    if memory is not None:
        with suppress(AttributeError, OSError):  # Not every system has each.
            memory.madvise(getattr(mmap, advice))
