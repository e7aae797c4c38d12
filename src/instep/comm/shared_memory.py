"""Sums between CPU workers of one host, through shared memory.

The memory is an anonymous file whose descriptor travels over Unix sockets. It has no name, so
no other user can open it, /dev/shm's size does not limit it, and a killed job leaves nothing.
The same sockets are the barrier: a system call orders memory on every processor, and a dead
worker shows as a closed socket.
"""

import ctypes
import mmap
import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from instep.comm import network
from instep.comm.channel import BUCKET_BYTES, Combine, Fill, Take, Tensors

# One worker's room for one chunk: small enough to stay in the cache between write and read.
_SLOT_BYTES = 1 << 20
# Waking a sleeping core takes longer than most waits for a worker that is in step.
_POLL_SECONDS = 2e-3
# Up to here a second barrier costs more than adding everything on every worker.
_SMALL_BYTES = 1 << 19
_MFD_CLOEXEC = 1


def _anonymous_file() -> int:
    """Asked of the C library, because conda's Python is built without `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    descriptor: int = create(b"instep", _MFD_CLOEXEC) if create else -1
    if descriptor < 0:
        raise OSError("memfd_create is missing or refused")
    return descriptor


def _add_in_order(parts: Tensors, out: torch.Tensor) -> None:
    torch.add(parts[0], parts[1], out=out)
    for part in parts[2:]:
        out.add_(part)


class SharedMemoryChannel:
    name = "shared memory"
    bucket_bytes = BUCKET_BYTES

    def __init__(self, index: int, peers: list[socket.socket], memory: int, polls: bool) -> None:
        self._index, self._size, self._peers, self._polls = index, len(peers) + 1, peers, polls
        # Two sets of slots, used in turn: a worker may write the next chunk while another reads.
        # The last slot of a set takes the result.
        mapped = torch.frombuffer(mmap.mmap(memory, 0), dtype=torch.uint8)
        self._slots = mapped.view(2, self._size + 1, _SLOT_BYTES)
        #: What this worker has written for the others to read.
        self.bytes_sent = 0
        self._turn = 0
        self._pending: list[torch.Tensor] = []
        self._small: Any = (None,)
        self._views: dict[Any, tuple[list[torch.Tensor], int, torch.Tensor]] = {}

    def start_sum(self, tensor: torch.Tensor) -> None:
        self._pending.append(tensor)

    def wait(self) -> None:
        while self._pending:
            tensor = self._pending.pop(0)
            if tensor is self._small[0] or tensor.nbytes * self._size <= _SMALL_BYTES:
                self._sum_small(tensor)
            else:
                self.reduce_with([tensor], (1,) * self._size, _add_in_order)

    def _sum_small(self, tensor: torch.Tensor) -> None:
        """A small model's whole exchange, in NumPy, whose calls cost less than torch's."""
        if tensor is not self._small[0]:
            slots = self._slots.view(tensor.dtype)[:, : self._size, : len(tensor)].numpy()
            self._small = tensor, tensor.numpy(), [list(turn) for turn in slots]
        self._turn ^= 1
        _, values, slots = self._small
        parts = slots[self._turn]
        parts[self._index][:] = values
        self.bytes_sent += values.nbytes
        self._barrier()
        with np.errstate(all="ignore"):  # An overflow is the trainer's to report.
            np.add(parts[0], parts[1], out=values)
            for part in parts[2:]:
                values += part

    def reduce_with(self, tensors: Tensors, counts: Sequence[int], combine: Combine) -> None:
        room = _SLOT_BYTES // tensors[0].element_size() // max(counts)
        if tensors[0].numel() <= room:
            self._reduce_chunk(tensors, counts, combine)
            return
        for chunks in zip(*(tensor.split(room) for tensor in tensors), strict=True):
            self._reduce_chunk(chunks, counts, combine)

    def _reduce_chunk(self, chunks: Tensors, counts: Sequence[int], combine: Combine) -> None:
        out = chunks[0]
        self._turn ^= 1
        parts, mine, result = self._places(out, tuple(counts))
        for offset, chunk in enumerate(chunks):
            parts[mine + offset].copy_(chunk)
        self.bytes_sent += len(chunks) * out.nbytes
        self._barrier()
        if self._size == 2 or out.nbytes * len(parts) <= _SMALL_BYTES:
            combine(parts, out)
            return
        start, stop = (out.numel() * i // self._size for i in (self._index, self._index + 1))
        combine([part[start:stop] for part in parts], result[start:stop])
        self.bytes_sent += (stop - start) * out.itemsize
        self._barrier()
        out.copy_(result)

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        sent = mine.view(torch.uint8)
        into = None if out is None else out.view(torch.uint8).view(self._size, -1)
        self.bytes_sent += len(sent)
        for start in range(0, len(sent), _SLOT_BYTES):
            self._turn ^= 1
            part = sent[start : start + _SLOT_BYTES]
            slots = self._slots[self._turn, : self._size, : len(part)]
            slots[self._index] = part
            self._barrier()
            if into is not None:
                into[:, start : start + _SLOT_BYTES] = slots

    def scatter(
        self, like: torch.Tensor, senders: Sequence[int], fill: Fill | None, take: Take
    ) -> None:
        room = _SLOT_BYTES // like.itemsize // self._size
        for start in range(0, len(like), room):
            self._turn ^= 1
            length = min(room, len(like) - start)
            slots = self._slots[self._turn].view(like.dtype)[: self._size, : self._size * length]
            boxes = slots.unflatten(1, (self._size, length))
            if fill:
                fill(boxes[self._index], start)
                self.bytes_sent += (self._size - 1) * length * like.itemsize
            self._barrier()
            take([boxes[sender, self._index] for sender in senders], start)

    def _places(
        self, like: torch.Tensor, counts: tuple[int, ...]
    ) -> tuple[list[torch.Tensor], int, torch.Tensor]:
        """Views for every tensor, the position of this worker's first, and one for the result."""
        key = (self._turn, like.dtype, like.numel(), counts)
        if key not in self._views:
            slots, length = self._slots[self._turn].view(like.dtype), like.numel()
            parts = [
                slots[member, index * length : (index + 1) * length]
                for member, count in enumerate(counts)
                for index in range(count)
            ]
            self._views[key] = parts, sum(counts[: self._index]), slots[-1, :length]
        return self._views[key]

    def _barrier(self) -> None:
        for peer in self._peers:
            peer.send(b".")
        deadline = time.perf_counter() + _POLL_SECONDS * self._polls
        for peer in self._peers:
            while True:
                flags = socket.MSG_DONTWAIT if time.perf_counter() < deadline else 0
                try:
                    if not peer.recv(1, flags):
                        raise ConnectionResetError("Another worker of this host has ended.")
                    break
                except BlockingIOError:
                    os.sched_yield()


def open_channel(
    index: int, size: int, gather: Callable[[Any], list[Any]], polls: bool
) -> SharedMemoryChannel | None:
    """Connect every member to every other. None, on all of them, if one cannot take part."""
    with socket.socket(socket.AF_UNIX) as listener:
        peers: list[socket.socket] = []
        memory, address = -1, None
        try:
            listener.bind("")
            listener.listen(size)
            if index == 0:
                memory = _anonymous_file()
                os.posix_fallocate(memory, 0, 2 * (size + 1) * _SLOT_BYTES)
            address = listener.getsockname()
        except OSError:
            pass
        addresses = gather(address)
        for earlier in addresses[:index] if all(addresses) else []:
            peer = socket.socket(socket.AF_UNIX)
            if peer.connect_ex(earlier) == 0 and network.peer_process(peer) is not None:
                peers.append(peer)
        channel = None
        if all(gather(all(addresses) and len(peers) == index)):
            peers += [network.accept_own_user(listener) for _ in range(index + 1, size)]
            if index == 0:
                for peer in peers:
                    socket.send_fds(peer, [b"."], [memory])
            else:
                memory = socket.recv_fds(peers[0], 1, 1)[1][0]
            channel = SharedMemoryChannel(index, peers, memory, polls)
    if memory >= 0:
        os.close(memory)
    return channel
