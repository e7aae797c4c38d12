"""Tensor collectives. Each purpose has its own channel, so workers out of step never mix two."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
import torch.distributed as dist

Tensors = Sequence[torch.Tensor]
#: Adds slices of every worker's tensors, given in worker order, into its second argument.
Combine = Callable[[Tensors, torch.Tensor], None]
#: Writes a slice for each member into the rows of its first argument, given the slice's start.
Fill = Callable[[torch.Tensor, int], None]
#: Gets this member's slice from each sender, and the slice's start.
Take = Callable[[Tensors, int], None]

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

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        """Put every member's tensor into `out`, in order. A member with None only sends."""

    def scatter(
        self, like: torch.Tensor, senders: Sequence[int], fill: Fill | None, take: Take
    ) -> None:
        """Each of `senders` gives every member a tensor such as `like`, a slice at a time."""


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

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        if out is not None:
            out.copy_(mine)

    def scatter(
        self, like: torch.Tensor, senders: Sequence[int], fill: Fill | None, take: Take
    ) -> None:
        assert fill is not None
        outbox = like.new_empty(1, min(len(like), BUCKET_BYTES // like.itemsize))
        for start in range(0, len(like), outbox.shape[1]):
            fill(part := outbox[:, : len(like) - start], start)
            take([part[0]], start)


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

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        self.bytes_sent += mine.nbytes * (self.size - 1)
        if self.name == "nccl":
            whole = mine.new_empty(len(mine) * self.size) if out is None else out
            dist.all_gather_into_tensor(whole, mine, group=self._group)
            return
        # Straight into place, since gloo's own gather goes through a copy.
        sent = mine.view(torch.uint8).cpu()
        is_direct = out is not None and out.is_cpu
        whole = out if out is not None and is_direct else sent.new_empty(len(sent) * self.size)
        received = whole.view(torch.uint8).view(self.size, -1).unbind()
        self._swap(dict.fromkeys(range(self.size), sent), dict(enumerate(received)))
        if received[self.index].data_ptr() != sent.data_ptr():
            received[self.index].copy_(sent)
        if out is not None and not is_direct:
            out.view(torch.uint8).copy_(whole)

    def scatter(
        self, like: torch.Tensor, senders: Sequence[int], fill: Fill | None, take: Take
    ) -> None:
        room = max(1 << 18, self._CHUNK // self.size)
        for start in range(0, len(like), room):
            length = min(room, len(like) - start)
            outbox = like.new_empty(self.size if fill else 0, length)
            if fill:
                fill(outbox, start)
                self.bytes_sent += outbox[1:].nbytes
            sent = outbox.cpu() if self.name == "gloo" else outbox
            arriving = {each: sent.new_empty(length) for each in senders if each != self.index}
            self._swap(dict(enumerate(sent)), arriving)
            parts = (arriving[each] if each in arriving else outbox[each] for each in senders)
            take([part.to(like.device) for part in parts], start)

    def _swap(self, leaving: dict[int, torch.Tensor], arriving: dict[int, torch.Tensor]) -> None:
        """Both are by member. This one's own entries are passed over."""
        calls = [
            dist.P2POp(call, tensor, group=self._group, group_peer=member)
            for call, tensors in ((dist.irecv, arriving), (dist.isend, leaving))
            for member, tensor in tensors.items()
            if member != self.index
        ]
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()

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
