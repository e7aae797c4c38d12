"""Tensors as plain memory."""

import ctypes
import mmap
from contextlib import suppress

import torch

_HUGE_PAGE = 2 << 20


def host_memory(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """An empty tensor on the CPU. A large one fills faster, and goes back to the system when freed.

    Most of the time of a copy into new memory goes to page faults, which huge pages avoid.
    """
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, -(-size // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=size // dtype.itemsize).view(shape)


def scratch(dtype: torch.dtype, length: int, device: torch.device) -> torch.Tensor:
    """A large empty tensor for a short time."""
    if device.type == "cpu":
        return host_memory(dtype, (length,))
    return torch.empty(length, dtype=dtype, device=device)


def raw(tensor: torch.Tensor) -> memoryview:
    """Its elements in order. For a contiguous tensor on the CPU that is its own memory.

    Not through `numpy()`, after which a tensor can never be resized, as FSDP2's must be.
    """
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    array = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    vars(array)["owner"] = dense
    return memoryview(array).cast("B") if dense.nbytes else memoryview(bytearray())
