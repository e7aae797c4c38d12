"""A worker's connections for objects and tensors, and the choice of a group's channel."""

import os
import pickle
import secrets
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from operator import and_
from typing import Any, Protocol

import torch
import torch.distributed as dist

from instep.comm.collectives import shared_memory
from instep.comm.collectives.channel import Channel
from instep.comm.collectives.host_channel import HostChannel, Hosts, slot_bytes
from instep.comm.collectives.links import DeviceLinks, Links
from instep.comm.collectives.network_channel import DeviceChannel, NetworkChannel
from instep.comm.collectives.queues import InThread, Postponed, WorkQueue
from instep.comm.plain_data import load_plain_data
from instep.comm.secret import Secret
from instep.comm.watchdog.calls import Calls
from instep.device import CPU, SideStream
from instep.topology.hardware import LINUX

#: What each of a worker's threads that talk to the others gets links of its own for.
THREADS = ("main", "sums", "checkpoints")
# The backend ends the process at its timeout with no cause, so the watchdog must come first. It is
# still needed: the watchdog cannot see every wait for a device, as in a sharded pass's `.item()`.
_BACKEND_GRACE = 60


class Members(Protocol):
    """The workers that a channel is for, who agree through their group on how to open it."""

    partition: tuple[tuple[int, ...], ...]
    members: tuple[int, ...]
    size: int

    def combine(self, call: str, value: Any, merge: Callable[[Any, Any], Any]) -> Any: ...

    def broadcast(self, call: str, value: Any) -> Any: ...


@dataclass
class Transport:
    """All of a worker's groups share it."""

    rank: int
    hosts: list[list[int]]
    #: By thread. A lone worker has none.
    links: dict[str, Links]
    #: Every worker has a core to itself, so it may poll while it waits.
    polls: bool = False
    timeout: float = 600
    #: This job's, if all workers have one in common.
    secret: Secret | None = None
    device: torch.device = CPU
    #: The backend that moves tensors between the workers' devices, as NCCL does, if one can.
    backend: str | None = None
    calls: Calls = field(default_factory=Calls)
    #: A group has one for each device, however many reducers come and go.
    channels: dict[Hashable, Channel] = field(default_factory=dict)
    #: Runs before an exchange of objects. A sharded model's passes end there, on every worker.
    before_call: Callable[[], None] | None = None
    _thread: WorkQueue = field(default_factory=InThread)

    @property
    def bytes_sent(self) -> int:
        return sum(channel.bytes_sent for channel in set(self.channels.values()))

    @property
    def backend_timeout(self) -> timedelta:
        return timedelta(seconds=self.timeout + _BACKEND_GRACE * bool(self.backend))

    def loads(self, data: bytes | memoryview) -> Any:
        """Unpickle another worker's message. Only one that was signed may run code."""
        return pickle.loads(data) if self.secret else load_plain_data(data)

    def channel(self, group: Members, device: torch.device, over_network: bool) -> Channel:
        """Every worker must call it."""
        key = (group.partition, device, over_network or device != CPU)
        if key not in self.channels:
            with self.calls("connecting"):
                self.channels[key] = self._open(group, device, over_network)
        return self.channels[key]

    def _open(self, group: Members, device: torch.device, over_network: bool) -> Channel:
        if device == CPU:
            return (not over_network and self._on_hosts(group)) or self._over_gloo(group.members)
        if self.backend is None:
            return self._over_gloo(group.members, Postponed())
        parts = [list(part) for part in group.partition]
        mine, _ = dist.new_subgroups_by_enumeration(
            parts, timeout=self.backend_timeout, backend=self.backend
        )
        assert isinstance(mine, dist.ProcessGroup)
        # It connects at first use, which must block where the watchdog can see it.
        dist.all_reduce(torch.zeros(1, device=device), group=mine)
        links = DeviceLinks(mine, self.backend)
        return DeviceChannel(group.members, self.rank, links, SideStream(device))

    def _over_gloo(self, ranks: Sequence[int], queue: WorkQueue | None = None) -> NetworkChannel:
        links = self.links["main"], self.links["sums"]
        return NetworkChannel(ranks, self.rank, *links, queue or self._thread)

    def _on_hosts(self, group: Members) -> Channel | None:
        """None, on all members, unless each can share memory with those of its host."""
        index_of = {rank: index for index, rank in enumerate(group.members)}
        hosts = list(filter(None, ([r for r in host if r in index_of] for host in self.hosts)))
        here = next(host for host in hosts if self.rank in host)
        place = here.index(self.rank)

        def all_agree(mine: bool) -> bool:
            return bool(group.combine("connecting", mine, and_))

        allowed = LINUX and os.environ.get("INSTEP_SHARED_MEMORY") != "0"
        if not all_agree(allowed and len(hosts) < group.size):
            return None
        name = f"instep-{group.broadcast('connecting', secrets.token_hex(8))}-{here[0]}"
        # Polling for a worker that waits for the link would take the backward pass's core.
        polls = self.polls and len(hosts) == 1
        memory = shared_memory.connect(name, place, len(here), all_agree, polls)
        slots = memory.allocate(slot_bytes(len(here))) if memory else None
        if not all_agree(slots is not None) or memory is None or slots is None:
            return None
        if len(hosts) == 1:
            return HostChannel(memory, slots, Postponed())
        on_all = place < min(map(len, hosts))
        across = self._over_gloo([host[place] for host in hosts]) if on_all else None
        members = [[index_of[rank] for rank in host] for host in hosts]
        network = self._over_gloo(group.members)
        several = Hosts(members, hosts.index(here), across, network, all_agree)
        return HostChannel(memory, slots, self._thread, several)
