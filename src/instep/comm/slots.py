"""Room in a host's shared memory, in which each worker writes what the others then read."""

import mmap

import torch

from instep.comm.shared_memory import HostMemory

#: One worker's room: small enough to stay in the cache between write and read.
SLOT_BYTES = 1 << 20


def slot_bytes(workers: int) -> int:
    """Two sets, used in turn: a worker may write the next while another reads the last."""
    return 2 * workers * SLOT_BYTES


class Slots:
    """Every worker of the host must make the same calls, with a barrier after each `next`."""

    def __init__(self, memory: HostMemory, mapped: mmap.mmap, polls: bool) -> None:
        self.index, self.size, self.barrier = memory.index, memory.size, memory.barrier
        #: This worker has a core to itself.
        self.polls, self.turn = polls, 0
        self._bytes = torch.frombuffer(mapped, dtype=torch.uint8).view(2, self.size, SLOT_BYTES)

    def by_turn(self, dtype: torch.dtype, count: int, length: int) -> torch.Tensor:
        return self._bytes.view(dtype)[:, :, : count * length].unflatten(2, (count, length))

    def next(self, dtype: torch.dtype, count: int, length: int) -> torch.Tensor:
        """By worker, room for `count` tensors of that length."""
        self.turn ^= 1
        return self.by_turn(dtype, count, length)[self.turn]

    def all_equal(self, number: int) -> bool:
        rows = self.next(torch.int64, 1, 1)
        rows[self.index] = number
        self.barrier(0)
        return len(set(rows.flatten().tolist())) == 1
