"""Collectives between CPU workers, within each host through shared memory.

Each worker of a host adds one slice of the host's tensors. Where there are several hosts, it then
adds that slice with the worker in its place on each of the others. So a host sends what one
worker would, and the brackets stay as they are.
"""

import mmap
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from instep.comm.collectives.brackets import Brackets, Term, add_up, by_host, terms
from instep.comm.collectives.channel import Fill, Take, Tensors
from instep.comm.collectives.network_channel import NetworkChannel
from instep.comm.collectives.queues import WorkQueue
from instep.comm.collectives.shared_memory import HostMemory

# One worker's room for one chunk: small enough to stay in the cache between write and read.
_SLOT_BYTES = 1 << 20
# Up to here a second barrier costs more than adding everything on every worker.
_SMALL_BYTES = 1 << 19
# What a worker adds at a time where the tensors themselves are shared: for the cache, or the link.
_BLOCK_BYTES, _LINK_BLOCK_BYTES = 1 << 19, 16 << 20


def slot_bytes(workers: int) -> int:
    """Two sets, used in turn: a worker may write the next chunk while another reads the last."""
    return 2 * workers * _SLOT_BYTES


class Hosts(NamedTuple):
    """Where a group has several."""

    #: The members on each.
    members: list[list[int]]
    #: This host's place among them.
    place: int
    #: With the workers in this one's place on each host, unless one host has too few.
    across: NetworkChannel | None
    #: With all members.
    network: NetworkChannel
    #: Whether a value is true on all members.
    all_agree: Callable[[bool], bool]


class _Split(NamedTuple):
    #: This host's terms of the sum over the hosts. None is each worker's tensor, in any order.
    within: Sequence[Brackets | None]
    across: Brackets | None
    #: The most tensors that any worker of the group has.
    most: int


class HostChannel:
    def __init__(
        self, memory: HostMemory, slots: mmap.mmap, queue: WorkQueue, hosts: Hosts | None = None
    ) -> None:
        self._memory, self._queue, self._hosts = memory, queue, hosts
        self._index, self._size = memory.index, memory.size
        self.name = f"shared memory and {hosts.network.name}" if hosts else "shared memory"
        self.overlaps = queue.overlaps
        self._slots = torch.frombuffer(slots, dtype=torch.uint8).view(2, self._size, _SLOT_BYTES)
        self._members = hosts.members if hosts else [list(range(self._size))]
        self._adders = min(map(len, self._members))
        self._rows = {m: row for host in self._members for row, m in enumerate(host)}
        #: The memory of all workers' tensors from `zeros`, by the address of this one's.
        self._shared: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()
        self._written = self._turn = 0
        self._small: Any = (None,)
        self._split = lru_cache(maxsize=64)(self._split_by_host)

    @property
    def bytes_sent(self) -> int:
        """With one host, what this worker has written for the others. Else what it has sent."""
        if self._hosts is None:
            return self._written
        return sum(each.bytes_sent for each in (self._hosts.across, self._hosts.network) if each)

    def zeros(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        room = -(-length * dtype.itemsize // mmap.PAGESIZE) * mmap.PAGESIZE
        self.wait()
        memory = (
            self._memory.allocate(room * self._size) if room * self._size > _SMALL_BYTES else None
        )
        if (self._hosts and not self._hosts.all_agree(memory is not None)) or memory is None:
            return torch.zeros(length, dtype=dtype, device=device)
        mine = torch.frombuffer(memory, dtype=dtype, count=length, offset=room * self._index)
        self._shared[mine.data_ptr()] = memory
        return mine

    def sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        self._queue.wait()
        self._add(tensors, brackets)

    def start_sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        self._queue.submit(partial(self._add, tensors, brackets))

    def wait(self) -> None:
        (self._hosts.network if self._hosts else self._queue).wait()  # They have one queue.

    def _add(self, tensors: Tensors, brackets: Brackets | None) -> None:
        first, split = tensors[0], self._split(brackets)
        is_small = first.nbytes * self._size * split.most <= _SMALL_BYTES
        if is_small and self._hosts is None and first.dtype != torch.bfloat16:
            self._add_small(tensors, brackets, split.most)
            return
        memory = self._shared.get(first.untyped_storage().data_ptr())
        if memory is not None and split.most == 1:
            rows = torch.frombuffer(memory, dtype=first.dtype).view(self._size, 1, -1)
            self._add_rows(
                rows.narrow(2, int(first.storage_offset()), len(first)), split, len(first)
            )
            return
        room = _SLOT_BYTES // first.itemsize // split.most
        for start in range(0, len(first), room):
            chunks = [tensor[start : start + room] for tensor in tensors]
            rows = self._next_slots(first.dtype, split.most, len(chunks[0]))
            torch.stack(chunks, out=rows[self._index, : len(chunks)])
            self._written += (len(chunks) - 1) * chunks[0].nbytes
            self._add_rows(rows, split, len(first))
            chunks[0].copy_(rows[self._index, 0])

    def _add_rows(self, rows: torch.Tensor, split: _Split, whole: int) -> None:
        """`rows` is by worker and tensor. Each worker's first becomes the sum."""
        length, hosts = rows.shape[2], self._hosts
        start, stop = (length * i // self._adders for i in (self._index, self._index + 1))
        block = (_LINK_BLOCK_BYTES if hosts else _BLOCK_BYTES) // rows.itemsize
        self._memory.barrier(whole)
        for begin in range(start, min(stop, length), block):
            parts = rows[:, :, begin : min(stop, begin + block)]
            sums = [self._add_within(each, parts) for each in split.within]
            if hosts and hosts.across:
                hosts.across.add(sums, split.across)
            parts[:, 0] = sums[0]
        self._written += length * rows.itemsize
        self._memory.barrier(whole)

    def _add_within(self, brackets: Brackets | None, parts: torch.Tensor) -> torch.Tensor:
        if brackets is None:
            # In turn: the order in which `sum` adds many rows follows from where a slice begins.
            first = parts[0, 0] + parts[1, 0] if self._size > 1 else parts[0, 0].clone()
            return reduce(torch.Tensor.add_, parts[2:, 0], first)
        out = parts.new_empty(parts.shape[2])
        return add_up(brackets, lambda term: parts[self._rows[term.member], term.number], out)

    def _add_small(self, tensors: Tensors, brackets: Brackets | None, most: int) -> None:
        """A small model's whole exchange, in NumPy, whose calls cost less than torch's."""
        first = tensors[0]
        if first is not self._small[0] or most != self._small[1]:
            by_turn = self._slots_by_turn(first.dtype, most, len(first)).numpy()
            self._small = first, most, first.numpy(), [list(map(list, turn)) for turn in by_turn]
        self._turn ^= 1
        _, _, values, turns = self._small
        rows = turns[self._turn]
        rows[self._index][0][:] = values
        for row, tensor in zip(rows[self._index][1:], tensors[1:], strict=False):
            row[:] = tensor.numpy()
        self._written += len(tensors) * values.nbytes
        self._memory.barrier(len(values))
        with np.errstate(all="ignore"):  # An overflow is the trainer's to report.
            if brackets is not None:
                values[:] = _add_arrays(brackets, lambda term: rows[term.member][term.number])
                return
            np.add(rows[0][0], rows[1][0], out=values)
            for row in rows[2:]:
                values += row[0]

    def _split_by_host(self, brackets: Brackets | None) -> _Split:
        if brackets is None:
            return _Split([None], None, 1)
        host_of = {member: index for index, host in enumerate(self._members) for member in host}
        across, within = by_host(brackets, host_of)
        most = 1 + max(term.number for term in terms(brackets))
        return _Split(within[self._hosts.place if self._hosts else 0], across, most)

    def _slots_by_turn(self, dtype: torch.dtype, count: int, length: int) -> torch.Tensor:
        return self._slots.view(dtype)[:, :, : count * length].unflatten(2, (count, length))

    def _next_slots(self, dtype: torch.dtype, count: int, length: int) -> torch.Tensor:
        """By worker, room for `count` tensors of that length."""
        self._turn ^= 1
        return self._slots_by_turn(dtype, count, length)[self._turn]

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        if self._hosts:
            self._hosts.network.all_gather(mine, out)
            return
        sent = mine.view(torch.uint8)
        into = None if out is None else out.view(torch.uint8).view(self._size, -1)
        self._written += len(sent)
        for start in range(0, len(sent), _SLOT_BYTES):
            part = sent[start : start + _SLOT_BYTES]
            slots = self._next_slots(torch.uint8, 1, len(part))[:, 0]
            slots[self._index] = part
            self._memory.barrier(len(sent))
            if into is not None:
                into[:, start : start + _SLOT_BYTES] = slots

    def start_scatter(
        self,
        like: torch.Tensor,
        senders: Sequence[int],
        fill: Fill | None,
        take: Take,
        adds: bool = False,
    ) -> None:
        if self._hosts:
            self._hosts.network.start_scatter(like, senders, fill, take)
            return
        room = _SLOT_BYTES // like.itemsize // self._size
        for start in range(0, len(like), room):
            boxes = self._next_slots(like.dtype, self._size, min(room, len(like) - start))
            if fill:
                fill(boxes[self._index], start)
                self._written += boxes[self._index, 1:].nbytes
            self._memory.barrier(len(like))
            take([boxes[sender, self._index] for sender in senders], start)


def _add_arrays(brackets: Brackets, value: Callable[[Term], np.ndarray]) -> np.ndarray:
    if isinstance(brackets, Term):
        return value(brackets)
    return _add_arrays(brackets.sides[0], value) + _add_arrays(brackets.sides[1], value)
