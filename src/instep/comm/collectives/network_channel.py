"""Collectives from transfers between pairs of workers."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from instep.comm.collectives.brackets import (
    Brackets,
    Move,
    Round,
    one_term_each,
    rounds_of_gather,
    rounds_of_sum,
)
from instep.comm.collectives.channel import Fill, Take, Tensors
from instep.comm.collectives.links import DeviceLinks, Links, Transfer
from instep.comm.collectives.queues import Work, WorkQueue

# The elements of a tensor that are moved at a time, which bounds the spare memory.
_CHUNK = 1 << 22
# The same for a backend's reduce-scatter, over all members.
_BACKEND_CHUNK = 1 << 26
_TAGS = 2**31


class NetworkChannel:
    """A sum or a gather connects a member with logarithmically few others.

    Sums and scatters go through `for_sums` and may run in `queue`. All else goes through `links`.
    """

    def __init__(
        self, members: Sequence[int], rank: int, links: Links, for_sums: Links, queue: WorkQueue
    ) -> None:
        self.size, self.index = len(members), members.index(rank)
        self._members, self._links, self._for_sums, self._queue = members, links, for_sums, queue
        self.name, self.overlaps, self.bytes_sent = links.name, queue.overlaps, 0
        #: It holds the tensors that another stream may still be reading.
        self._scattering: Work | None = None

    def zeros(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.zeros(length, dtype=dtype, device=device)

    def sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        self.wait()
        self.add(tensors, brackets)

    def start_sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        self._queue.submit(partial(self.add, tensors, brackets))

    def wait(self) -> None:
        self._queue.wait()
        self._scattering = None

    def add(self, tensors: Tensors, brackets: Brackets | None) -> None:
        """A sum, for a caller that has seen to the queue."""
        brackets = brackets or one_term_each(self.size)
        for chunks in zip(*(tensor.split(_CHUNK) for tensor in tensors), strict=True):
            self._run(rounds_of_sum(brackets, self.index, len(chunks[0])), chunks, self._for_sums)

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        whole = mine.new_empty(len(mine) * self.size) if out is None else out
        whole.view(self.size, -1)[self.index].copy_(mine)
        self._run(rounds_of_gather(range(self.size), self.index, len(whole)), [whole], self._links)

    def _run(self, rounds: Sequence[Round], tensors: Tensors, links: Links) -> None:
        for each in rounds:
            wanted = each.stop - each.start if each.other is None else 0
            spare = self._room("spare", tensors[0], wanted)

            def place(move: Move, spare: torch.Tensor = spare, first: int = each.start) -> Transfer:
                if move.tensor is None:
                    return move.peer, spare[move.start - first : move.stop - first]
                return move.peer, tensors[move.tensor][move.start : move.stop]

            sends, receives = list(map(place, each.sends)), list(map(place, each.receives))
            self._exchange(sends, receives, links, tensors[0].nbytes)
            if each.start < each.stop:
                other = spare if each.other is None else tensors[each.other][each.start : each.stop]
                tensors[each.into][each.start : each.stop].add_(other)

    def start_scatter(
        self,
        like: torch.Tensor,
        senders: Sequence[int],
        fill: Fill | None,
        take: Take,
        adds: bool = False,
    ) -> None:
        self.wait()
        work = self._scatter_sum if adds else self._scatter
        self._scattering = partial(work, like, senders, fill, take)
        self._queue.submit(self._scattering)

    def _scatter(
        self, like: torch.Tensor, senders: Sequence[int], fill: Fill | None, take: Take
    ) -> None:
        room, others = max(1 << 18, _CHUNK // self.size), [i for i in senders if i != self.index]
        for start in range(0, len(like), room):
            length = min(room, len(like) - start)
            outbox = self._room("outbox", like, self.size * length * bool(fill)).view(-1, length)
            inbox = self._room("inbox", like, len(others) * length).view(-1, length)
            parts = dict(zip(others, inbox, strict=True))
            if fill:
                fill(outbox, start)
                parts[self.index] = outbox[self.index]
            self._with_all(list(enumerate(outbox)), list(parts.items()), self._for_sums)
            take([parts[i] for i in senders], start)

    _scatter_sum = _scatter

    def all_to_all(self, outgoing: Tensors, lengths: Sequence[int]) -> list[torch.Tensor]:
        """Send `outgoing[i]` to member i, and return the `lengths[i]` elements from each."""
        incoming = [outgoing[0].new_empty(length) for length in lengths]
        incoming[self.index] = outgoing[self.index]
        self._with_all(list(enumerate(outgoing)), list(enumerate(incoming)), self._links)
        return incoming

    def _room(self, use: str, like: torch.Tensor, length: int) -> torch.Tensor:
        """Memory that is good until the next call for that use."""
        return like.new_empty(length)

    def _with_all(
        self, sends: Sequence[Transfer], receives: Sequence[Transfer], links: Links
    ) -> None:
        others = ([(i, t) for i, t in d if i != self.index and len(t)] for d in (sends, receives))
        self._exchange(next(others), next(others), links, 0)

    def _exchange(
        self, sends: Sequence[Transfer], receives: Sequence[Transfer], links: Links, size: int
    ) -> None:
        """The tag has the size, so that workers that are out of step wait and mix nothing."""
        self.bytes_sent += sum(tensor.nbytes for _, tensor in sends)
        by_rank = ([(self._members[i], tensor) for i, tensor in each] for each in (sends, receives))
        links.exchange(next(by_rank), next(by_rank), size % _TAGS)


class DeviceChannel(NetworkChannel):
    """The backend's own collectives serve where the order of adding is free."""

    def __init__(
        self, members: Sequence[int], rank: int, links: DeviceLinks, queue: WorkQueue
    ) -> None:
        super().__init__(members, rank, links, links, queue)
        self._group = links.group
        self._rooms: dict[tuple[str, torch.dtype, int], torch.Tensor] = {}

    def _room(self, use: str, like: torch.Tensor, length: int) -> torch.Tensor:
        """NCCL keeps a freed tensor's memory until the device has sent it, and the host may be
        many transfers ahead. So each size is made once, and none is freed under another stream."""
        key = use, like.dtype, 1 << max(0, length - 1).bit_length()
        if key not in self._rooms:
            self._rooms[key] = like.new_empty(key[2])
        return self._rooms[key][:length]

    def add(self, tensors: Tensors, brackets: Brackets | None) -> None:
        if brackets is not None:
            super().add(tensors, brackets)
            return
        dist.all_reduce(tensors[0], group=self._group)
        self.bytes_sent += 2 * tensors[0].nbytes * (self.size - 1) // self.size

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        whole = mine.new_empty(len(mine) * self.size) if out is None else out
        # torch 2.13 renamed it, and warns of the old name.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(whole, mine, group=self._group)
        self.bytes_sent += mine.nbytes * (self.size - 1)

    def _scatter_sum(
        self, like: torch.Tensor, senders: Sequence[int], fill: Fill | None, take: Take
    ) -> None:
        reduce = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
        room = _BACKEND_CHUNK // self.size
        for start in range(0, len(like), room):
            inbox = self._room("inbox", like, min(room, len(like) - start))
            outbox = self._room("outbox", like, self.size * len(inbox))
            if fill:
                fill(outbox.view(self.size, -1), start)
            reduce(inbox, outbox if fill else outbox.zero_(), group=self._group)
            self.bytes_sent += inbox.nbytes * (self.size - 1)
            take([inbox], start)
