"""Joining a job: from the launcher's variables to a group with its watchdog running."""

import atexit
import os
import secrets
import socket
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from instep import hardware
from instep.comm import network
from instep.comm.group import Fabric, Group, require_same
from instep.comm.hub import Hub
from instep.comm.meeting import Card, Meeting, meet
from instep.comm.watchdog import Voice, Watchdog
from instep.errors import UsageError
from instep.hardware import Seat
from instep.topology import Topology, detect, refuse_unused_allocation


@dataclass(frozen=True)
class Job:
    """This worker's connection to the others. A process has one."""

    launcher: str
    seats: list[Seat]
    #: For each worker, a name for its host that tells it from the others.
    host_names: list[str]
    addresses: list[str]
    group: Group
    watchdog: Watchdog | None


def join(device: torch.device | None, timeout: float) -> Job:
    adopted = dist.is_initialized()
    if adopted:
        topology = Topology("env", dist.get_rank(), dist.get_world_size(), None)
    else:
        refuse_unused_allocation(os.environ)
        topology = detect(os.environ)
    voice = _voice(topology)
    card = _my_card(topology, device)
    if adopted:
        meeting = _meet_in_existing_group(topology, card)
    else:
        speaks = topology.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
        meeting = meet(topology, card, timeout, speaks)
    seats = [Seat(**each["seat"]) for each in meeting.cards]
    hosts = hardware.workers_by_host(seats)
    addresses = [each.get("address", network.LOOPBACK) for each in meeting.cards]
    names = _host_names(seats, addresses)
    polls = hardware.cores_for(topology.rank, seats) >= 1
    fabric = Fabric(topology.rank, hosts, torch.device("cpu"), "gloo", polls)

    watchdog = None
    if topology.size > 1:
        watchdog = _start_watchdog(meeting, fabric, names, timeout, voice)
    with fabric.calls("init"):
        _choose_device(fabric, meeting.cards, seats)
        if not adopted:
            _start_default_group(topology, meeting, fabric.backend, timeout)
        group = Group(fabric, [range(topology.size)])
    atexit.register(_leave, os.getpid(), watchdog, fabric, adopted)
    launcher = "an existing process group" if adopted else topology.launcher
    return Job(launcher, seats, names, addresses, group, watchdog)


def _voice(topology: Topology) -> Voice:
    if topology.launcher == "instep":
        return "worker"
    own_output = topology.launcher in ("torchrun", "env") and os.environ.get("LOCAL_RANK") == "0"
    return "host" if own_output else "job"


def _my_card(topology: Topology, device: torch.device | None) -> Card:
    on_gpu = torch.cuda.is_available() if device is None else device.type == "cuda"
    count = torch.cuda.device_count() if on_gpu else 0
    gpus = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    return {
        "seat": asdict(hardware.my_seat(topology.host_index, gpus)),
        "device": "cuda" if on_gpu else "cpu",
        "gpu": None if device is None else device.index,
    }


def _meet_in_existing_group(topology: Topology, card: Card) -> Meeting:
    cards: list[Card] = [{}] * topology.size
    mine = network.my_addresses()
    group: Any = dist.new_group(backend="gloo")  # The existing one may be NCCL's alone.
    dist.all_gather_object(cards, card | {"all": mine, "nonce": secrets.token_hex(8)}, group=group)
    foreign = [each for each in cards if each["seat"]["host"] != card["seat"]["host"]]
    address = network.LOOPBACK
    if foreign:
        address = network.route_to(network.choose_address(foreign[0]["all"], mine))
    store = dist.distributed_c10d._get_default_store()
    return Meeting(dist.PrefixStore(f"instep/{cards[0]['nonce']}", store), cards, address)


def _host_names(seats: list[Seat], addresses: list[str]) -> list[str]:
    """Host names, with the address added where several hosts go by one name."""
    if len({seat.name for seat in seats}) == len({seat.host for seat in seats}):
        return [seat.name for seat in seats]
    return [f"{seat.name} ({address})" for seat, address in zip(seats, addresses, strict=True)]


def _start_watchdog(
    meeting: Meeting, fabric: Fabric, names: list[str], timeout: float, voice: Voice
) -> Watchdog:
    hub = None
    if fabric.rank == 0:
        listener = network.listen(meeting.address)
        hub = Hub(listener, names, timeout)
        meeting.store.set("hub", f"{meeting.address} {listener.getsockname()[1]} {hub.token}")
    host, port, token = meeting.store.get("hub").decode().split()
    connection = socket.create_connection((host, int(port)), timeout)
    watchdog = Watchdog(
        fabric.rank,
        names,
        connection,
        token,
        hub=hub,
        calls=fabric.calls,
        timeout=timeout,
        voice=voice,
    )
    # From here on a failure reaches every worker, as all of them are connected.
    if meeting.store.add("watching", 1) == len(names):
        meeting.store.set("all watching", "")
    meeting.store.wait(["all watching"])
    return watchdog


def _choose_device(fabric: Fabric, cards: list[Card], seats: list[Seat]) -> None:
    require_same([{"their kind of device": card["device"]} for card in cards])
    if cards[0]["device"] == "cpu":
        return
    indices = [card["gpu"] for card in cards]
    if None in indices or not all(seat.gpus for seat in seats):
        indices = hardware.assign_gpus(seats)
    for rank, (seat, index) in enumerate(zip(seats, indices, strict=True)):
        if index >= len(seat.gpus):
            raise UsageError(
                f"Worker {rank} asked for cuda:{index}, but it sees {len(seat.gpus)} GPUs. "
                'Pass device="cuda" to give each worker its own.'
            )
    used = {(seat.machine, seat.gpus[index]) for seat, index in zip(seats, indices, strict=True)}
    # NCCL refuses two workers on one GPU.
    fabric.backend = "nccl" if len(used) == len(seats) else "gloo"
    fabric.device = torch.device("cuda", indices[fabric.rank])
    torch.cuda.set_device(fabric.device)


def _start_default_group(
    topology: Topology, meeting: Meeting, backend: str, timeout: float
) -> None:
    """The group for the user's own calls. It also sets the interface for all later groups."""
    # Left alone, gloo would advertise whatever the host's name resolves to.
    interface = network.interface_of(meeting.address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if backend == "nccl":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo",
        store=meeting.store,
        rank=topology.rank,
        world_size=topology.size,
        timeout=timedelta(seconds=timeout),
    )


def _leave(process: int, watchdog: Watchdog | None, fabric: Fabric, adopted: bool) -> None:
    if os.getpid() != process:
        return
    if watchdog:
        watchdog.leave()
    for channel in fabric.channels.values():
        channel.close()
    if dist.is_initialized() and not adopted:
        dist.destroy_process_group()
