"""Tensor collectives. Each purpose has its own channel, so workers out of step never mix two."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

Tensors = Sequence[torch.Tensor]
#: Adds slices of every worker's tensors, given in worker order, into its second argument.
Combine = Callable[[Tensors, torch.Tensor], None]

BUCKET_BYTES = 4 << 20


class Channel(Protocol):
    """Every member must make the same calls. Tensors are flat."""

    name: str
    bytes_sent: int
    #: The size of the gradient buckets that are sent during the backward pass.
    bucket_bytes: int

    def start_sum(self, tensor: torch.Tensor) -> None:
        """Begin to replace `tensor` by its sum over the members."""

    def wait(self) -> None:
        """Complete the sums that were begun."""

    def reduce_with(self, tensors: Tensors, counts: Sequence[int], combine: Combine) -> None:
        """Replace `tensors[0]` by the combination of all tensors; member i has `counts[i]`."""


class LocalChannel:
    """The channel of a group of one."""

    name = "nothing, as there is one worker"
    bytes_sent = 0
    bucket_bytes = BUCKET_BYTES

    def start_sum(self, tensor: torch.Tensor) -> None:
        pass

    def wait(self) -> None:
        pass

    def reduce_with(self, tensors: Tensors, counts: Sequence[int], combine: Combine) -> None:
        assert len(tensors) == 1, "a lone worker owns the whole tree"


class TorchChannel:
    """Through a process group of its own: NCCL between GPUs, and gloo otherwise."""

    # Elements of each tensor that `reduce_with` moves at a time, which bounds its spare memory.
    _CHUNK = 1 << 22
    # Up to here latency outweighs bytes, so every member gathers all tensors in one go.
    _SMALL_BYTES = 1 << 16

    def __init__(self, group: dist.ProcessGroup, backend: str) -> None:
        self.size, self.index = group.size(), group.rank()
        self.bytes_sent = 0
        self.bucket_bytes = 25 << 20 if backend == "nccl" else BUCKET_BYTES
        self._group, self.name = group, backend
        self._pending: list[dist.Work] = []

    def start_sum(self, tensor: torch.Tensor) -> None:
        self._pending.append(dist.all_reduce(tensor, group=self._group, async_op=True))
        self.bytes_sent += 2 * tensor.nbytes * (self.size - 1) // self.size

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).wait()

    def reduce_with(self, tensors: Tensors, counts: Sequence[int], combine: Combine) -> None:
        if tensors[0].nbytes * sum(counts) <= self._SMALL_BYTES:
            mine = torch.stack(list(tensors))
            combine(self.all_to_all([mine] * self.size, counts).unbind(), tensors[0])
            return
        # Each member combines one slice of all tensors, and then sends its slice to the others.
        for chunks in zip(*(tensor.split(self._CHUNK) for tensor in tensors), strict=True):
            slices = torch.stack(chunks).tensor_split(self.size, dim=1)
            total = torch.empty_like(slices[self.index][0])
            combine(self.all_to_all(slices, counts, total.shape).unbind(), total)
            chunks[0].copy_(self.all_to_all([total] * self.size, [s.shape[1] for s in slices]))

    def all_to_all(
        self, outgoing: Tensors, rows: Sequence[int], row_shape: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Send `outgoing[i]` to member i, and return the `rows[i]` rows from each, joined."""
        shape = outgoing[0].shape[1:] if row_shape is None else torch.Size(row_shape)
        sent = torch.cat([part.reshape(-1) for part in outgoing])
        device = sent.device
        if self.name == "gloo":
            sent = sent.cpu()
        received = sent.new_empty(sum(rows) * shape.numel())
        splits_in, splits_out = [n * shape.numel() for n in rows], [p.numel() for p in outgoing]
        dist.all_to_all_single(received, sent, splits_in, splits_out, group=self._group)
        self.bytes_sent += sent.nbytes - outgoing[self.index].nbytes
        return received.view(sum(rows), *shape).to(device)
