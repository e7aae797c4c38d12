"""Tensors as plain memory."""

import ctypes
import mmap
from contextlib import suppress

import torch

_LARGE, _HUGE_PAGE = 1 << 20, 2 << 20


def host_memory(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """An empty tensor on the CPU. A large one fills faster, and goes back to the system when freed.

    Most of the time of a copy into new memory goes to page faults, so its pages come in one call.
    Huge pages would be slower here: a virtual machine gives unused ones back to its host.
    """
    size = torch.Size(shape).numel() * dtype.itemsize
    if size < _LARGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))
    return torch.frombuffer(memory, dtype=dtype).view(shape)


def scratch(dtype: torch.dtype, length: int, device: torch.device) -> torch.Tensor:
    """An empty tensor for a short time. A large one on the CPU has huge pages, once it is used."""
    if device.type != "cpu" or length * dtype.itemsize < _HUGE_PAGE:
        return torch.empty(length, dtype=dtype, device=device)
    memory = mmap.mmap(-1, -(-length * dtype.itemsize // _HUGE_PAGE) * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=length)


def reserve(tensor: torch.Tensor, size: int) -> None:
    """Give a large tensor on the CPU, whose storage was freed, `size` bytes in huge pages."""
    if tensor.is_cpu and size >= 2 * _HUGE_PAGE:
        _advise(tensor.untyped_storage().resize_(size), "MADV_HUGEPAGE")


def discard(storage: torch.UntypedStorage) -> None:
    """Free the pages of a large `scratch` tensor that will not be read again, but is still held."""
    if storage.device.type == "cpu" and storage.nbytes() >= _HUGE_PAGE:
        _advise(storage, "MADV_DONTNEED")


def _advise(storage: torch.UntypedStorage, advice: str) -> None:
    skipped = -storage.data_ptr() % mmap.PAGESIZE
    start, size = ctypes.c_void_p(storage.data_ptr() + skipped), storage.nbytes() - skipped
    if hasattr(mmap, advice):
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), getattr(mmap, advice))


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it has no memory of its own, as a quantised tensor that holds codes and scales."""
    return hasattr(tensor, "__tensor_flatten__")


def raw(tensor: torch.Tensor) -> memoryview:
    """Its elements in order. For a contiguous tensor on the CPU that is its own memory.

    Not through `numpy()`, after which a tensor can never be resized, as FSDP2's must be.
    """
    if is_wrapper(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
        return memoryview(bytearray().join(map(raw, inner)))
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    array = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    vars(array)["owner"] = dense
    return memoryview(array).cast("B") if dense.nbytes else memoryview(bytearray())
