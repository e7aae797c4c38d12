"""Workers that act together: checked exchanges of objects, and channels for tensors."""

import os
import pickle
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial, reduce
from io import BytesIO
from typing import Any

import torch
import torch.distributed as dist

from instep.comm.channel import Channel, LocalChannel, TorchChannel
from instep.comm.diagnosis import different_calls
from instep.comm.shared_memory import open_channel
from instep.comm.watchdog import Calls
from instep.errors import MismatchError
from instep.hardware import LINUX
from instep.tracebacks import user_line

# The watchdog enforces the user's timeout. This one only has to fit in gloo's milliseconds.
_NEVER = timedelta(days=24)
# Most objects fit in the first exchange, which has this many bytes from each worker.
_FIRST_BYTES = 1024


@dataclass
class Transport:
    """One worker's place in the job and its open channels, which all of its groups share."""

    rank: int
    hosts: list[list[int]]
    device: torch.device
    #: The backend for tensors on `device`.
    backend: str
    #: Every worker has a core to itself, so it may poll while it waits.
    polls: bool
    calls: Calls = field(default_factory=Calls)
    channels: dict[Hashable, Channel] = field(default_factory=dict)
    #: Runs before an exchange of objects. A sharded model's passes end there, on every worker.
    before_call: Callable[[], None] | None = None

    @property
    def bytes_sent(self) -> int:
        return sum(channel.bytes_sent for channel in set(self.channels.values()))


class _TensorsToCpu(pickle.Pickler):
    """A tensor that kept its device would open the sender's GPU in every worker."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pickled(value: Any) -> bytes:
    stream = BytesIO()
    _TensorsToCpu(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


def as_received(value: Any) -> Any:
    """A copy of `value` as another worker would get it."""
    return pickle.loads(_pickled(value))


def _as_tensor(data: bytes, length: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)


class Group:
    """This worker's part of a partition of the job. All workers make their groups together."""

    def __init__(self, transport: Transport, partition: Sequence[Sequence[int]]) -> None:
        self.transport, self.calls = transport, transport.calls
        self._partition = tuple(tuple(part) for part in partition)
        self.members = next(part for part in self._partition if transport.rank in part)
        self.size, self.index = len(self.members), self.members.index(transport.rank)
        #: Every worker of the job is a group of one, so there is nobody to wait for.
        self.singleton = all(len(part) == 1 for part in self._partition)
        self._control = None if self.singleton else self._process_group("gloo")
        self._subgroups: dict[tuple[int, ...], Group] = {}
        self._background: Group | None = None

    def _process_group(self, backend: str) -> dist.ProcessGroup:
        with self.calls("connecting"):
            parts = [list(part) for part in self._partition]
            mine, _ = dist.new_subgroups_by_enumeration(parts, timeout=_NEVER, backend=backend)
        assert isinstance(mine, dist.ProcessGroup)
        return mine

    def call(self, name: str) -> AbstractContextManager[None]:
        """Mark a block in which this worker waits for the other members."""
        return nullcontext() if self.singleton else self.calls(name)

    def gather(self, call: str, value: Any = None, unlimited: bool = False) -> list[Any]:
        """Every member's value, in order. Raises on all if they are not all making `call`."""
        if self.singleton:
            return [value]
        with self.calls(call, unlimited):
            if self.transport.before_call:
                self.transport.before_call()
            messages = self._gather_bytes(_pickled((call, value)))
            calls, values = zip(*map(pickle.loads, messages), strict=True)
            if len(set(calls)) > 1:
                lines = self._gather_bytes(user_line(sys._getframe()).encode())
                places = zip(self.members, calls, map(bytes.decode, lines), strict=True)
                raise MismatchError(different_calls(list(places)))
        return list(values)

    def broadcast(self, call: str, value: Any, source: int = 0) -> Any:
        """Member `source`'s value, which may be large."""
        if self.singleton:
            return value
        with self.calls(call):
            data = _pickled(value) if self.index == source else b""
            length = self.gather(call, len(data))[source]
            payload = _as_tensor(data, length)
            dist.broadcast(payload, self.members[source], group=self._control)
        return value if self.index == source else pickle.loads(payload.numpy().data)

    def for_background(self) -> "Group":
        """The same workers, for another thread. The watchdog does not see its calls."""
        if self._background is None:
            transport = replace(self.transport, calls=Calls(), channels={}, before_call=None)
            with self.calls("connecting"):
                self._background = Group(transport, self._partition)
        return self._background

    def require_same(self, call: str, facts: Mapping[str, Any]) -> None:
        require_same(dict(zip(self.members, self.gather(call, dict(facts)), strict=True)))

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        def exchange(part: bytes, length: int) -> list[bytes]:
            parts = [torch.empty(length, dtype=torch.uint8) for _ in self.members]
            dist.all_gather(parts, _as_tensor(part, length), group=self._control)
            return [each.numpy().tobytes() for each in parts]

        message = len(data).to_bytes(8) + data
        messages = exchange(message[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [8 + int.from_bytes(each[:8]) for each in messages]
        if max(ends) > _FIRST_BYTES:
            rests = exchange(message[_FIRST_BYTES:], max(ends) - _FIRST_BYTES)
            messages = [start + rest for start, rest in zip(messages, rests, strict=True)]
        return [each[8:end] for each, end in zip(messages, ends, strict=True)]

    def sum_among(self, ranks: tuple[int, ...]) -> Callable[[torch.Tensor], torch.Tensor]:
        """A function that adds a small tensor, in order, over those members that are in `ranks`.

        Every worker must make this call, and only those in `ranks` call the function.
        """
        if self.singleton:
            return torch.clone
        if ranks not in self._subgroups:
            parts = [[rank for rank in part if rank in ranks] for part in self._partition]
            parts += [[rank] for part in self._partition for rank in part if rank not in ranks]
            self._subgroups[ranks] = Group(self.transport, list(filter(None, parts)))
        return self._subgroups[ranks].add_up

    def add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return tensor.clone()
        mine = tensor.detach().cpu().contiguous()
        parts = [torch.empty_like(mine) for _ in self.members]
        with self.calls("SyncBatchNorm", shared=False):
            dist.all_gather(parts, mine, group=self._control)
        return reduce(torch.add, parts).to(tensor.device)

    def channel(self, purpose: Hashable) -> Channel:
        """The fastest channel for tensors on this worker's device. Equal purposes share one."""
        if self.singleton:
            return LocalChannel()
        key = (self._partition, self.transport.device, purpose)
        if key not in self.transport.channels:
            with self.calls("connecting"):
                self.require_same("connecting", {"the tensors to exchange": purpose})
                # Made even where shared memory serves: torch needs all workers to make it.
                channel: Channel = self.network_channel(purpose)
                if self._shares_memory():
                    gather, polls = partial(self.gather, "connecting"), self.transport.polls
                    channel = open_channel(self.index, self.size, gather, polls) or channel
                self.transport.channels[key] = channel
        return self.transport.channels[key]

    def host_channel(self, purpose: Hashable) -> Channel:
        """For small tensors on the CPU, also where the workers' own are on a GPU."""
        if self._control is None or self.transport.device.type == "cpu":
            return self.channel(purpose)
        return TorchChannel(self._control, "gloo")

    def network_channel(self, purpose: Hashable) -> TorchChannel:
        key = (self._partition, self.transport.device, purpose, "network")
        if key not in self.transport.channels:
            backend = self.transport.backend
            with self.calls("connecting"):
                group = self._process_group(backend)
                if backend == "nccl":
                    # It connects at first use, which must block where the watchdog can see it.
                    dist.all_reduce(torch.zeros(1, device=self.transport.device), group=group)
            self.transport.channels[key] = TorchChannel(group, backend)
        channel = self.transport.channels[key]
        assert isinstance(channel, TorchChannel)
        return channel

    def _shares_memory(self) -> bool:
        on_one_host = any(set(self.members) <= set(host) for host in self.transport.hosts)
        allowed = LINUX and os.environ.get("INSTEP_SHARED_MEMORY") != "0"
        wanted = allowed and on_one_host and self.size > 1 and self.transport.device.type == "cpu"
        return all(self.gather("connecting", wanted))


def require_same(facts: Mapping[int, Mapping[str, Any]]) -> None:
    """Raise an error that names the first fact in which a worker differs from the lowest rank."""
    for rank, theirs in facts.items():
        if found := first_difference(facts[min(facts)], theirs):
            name, first, other = found
            raise MismatchError(
                f"The workers differ in {name}: {first} on worker {min(facts)}, but {other} on "
                f"worker {rank}. Give every worker the same; instep does the splitting."
            )


def first_difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    for name in {**a, **b}:
        if a.get(name, "none") != b.get(name, "none"):
            return name, a.get(name, "none"), b.get(name, "none")
    return None
