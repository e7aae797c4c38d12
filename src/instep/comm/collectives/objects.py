"""Objects that travel up and down a group's spanning tree."""

import pickle
import zlib
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import torch

from instep.comm.collectives.links import Links
from instep.comm.plain_data import reduce_array, reduce_tensor
from instep.comm.secret import SIGNATURE_BYTES, Secret
from instep.comm.spanning import node_of
from instep.errors import WorkerError

# Most objects fit in a first message of this size. A longer one follows it.
_FIRST_BYTES, _LENGTH_BYTES = 1024, 8
_HEAD_BYTES = _LENGTH_BYTES + SIGNATURE_BYTES
_ROOM = _FIRST_BYTES - _HEAD_BYTES


class _TensorsToCpu(pickle.Pickler):
    """A tensor that kept its device would open the sender's GPU in every worker."""

    def reducer_override(self, value: Any) -> Any:
        if (reduced := reduce_tensor(value)) is not NotImplemented:
            return reduced
        if isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return reduce_array(value)


def pickled(value: Any) -> memoryview:
    _TensorsToCpu(stream := BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getbuffer()


def as_received(value: Any) -> Any:
    """A copy of `value` as another worker would get it."""
    return pickle.loads(pickled(value))


class Messenger:
    """One member's connections to its parent and its children. It names members by their index."""

    def __init__(self, links: Links, members: Sequence[int], index: int, secret: Secret) -> None:
        self._links, self._members, self._secret = links, members, secret
        self.node = node_of(index, len(members))
        # Workers that are in calls of different groups wait, and the watchdog names them.
        self._tag = zlib.crc32(repr(members).encode()) >> 1 | 1 << 30

    def send(self, messages: Mapping[int, memoryview]) -> None:
        firsts, rests = [], []
        for member, data in messages.items():
            first = bytearray(len(data).to_bytes(_LENGTH_BYTES) + self._secret.sign(data))
            first += data if len(data) <= _ROOM else b""
            firsts.append((self._members[member], _as_tensor(first.ljust(_FIRST_BYTES))))
            rests += [(self._members[member], _as_tensor(data))] if len(data) > _ROOM else []
        for sends in filter(None, (firsts, rests)):
            self._links.exchange(sends, (), self._tag)

    def receive(self, members: Sequence[int]) -> list[memoryview]:
        ranks = [self._members[member] for member in members]
        firsts = {rank: bytearray(_FIRST_BYTES) for rank in ranks}
        self._fill(firsts)
        lengths = {rank: int.from_bytes(firsts[rank][:_LENGTH_BYTES]) for rank in ranks}
        rests = {rank: bytearray(length) for rank, length in lengths.items() if length > _ROOM}
        self._fill(rests)
        messages = [
            memoryview(rests.get(r) or firsts[r][_HEAD_BYTES:][: lengths[r]]) for r in ranks
        ]
        for rank, data in zip(ranks, messages, strict=True):
            if not self._secret.has_signed(data, bytes(firsts[rank][_LENGTH_BYTES:_HEAD_BYTES])):
                raise WorkerError(f"A message that claims to be worker {rank}'s is a stranger's.")
        return messages

    def _fill(self, buffers: Mapping[int, bytearray]) -> None:
        if buffers:
            self._links.exchange((), [(r, _as_tensor(b)) for r, b in buffers.items()], self._tag)

    def spread(self, data: memoryview | None, source: int) -> memoryview:
        """Member `source` has `data`, and all return it."""
        node = self.node
        toward = next((each.start for each in node.branches if source in each), node.parent)
        onward = [each for each in (node.parent, *node.children) if each is not None]
        if data is None:
            assert toward is not None
            (data,) = self.receive([toward])
            onward.remove(toward)
        self.send(dict.fromkeys(onward, data))
        return data


def _as_tensor(data: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
