"""Joining a job: from the launcher's variables to a group with its watchdog running."""

import atexit
import os
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from instep import device, errors
from instep.comm import network
from instep.comm.collectives.group import Group
from instep.comm.collectives.links import GlooLinks, connecting_lazily
from instep.comm.collectives.transport import THREADS, Transport
from instep.comm.joining.master import Retry
from instep.comm.joining.placement import place
from instep.comm.joining.rendezvous import Json, Met, meet, open_store
from instep.comm.secret import Secret, find_secret
from instep.comm.watchdog.idle import IdleWatch
from instep.comm.watchdog.thread import Reporter, Watchdog
from instep.errors import InstepError, WorkerError
from instep.topology import hardware
from instep.topology.launchers import (
    Topology,
    by_launcher,
    detect,
    mpi_world,
    refuse_unused_allocation,
)
from instep.tracebacks import show_briefly

# Above this, the group for the user's own calls connects two workers only once they exchange.
_MOST_CONNECTED_AT_ONCE = 16
# NCCL passes over these unless it finds no other.
_UNLIKELY_INTERFACES = ("lo", "docker", "virbr")


@dataclass(frozen=True)
class Job:
    """This worker's connection to the others. A process has one."""

    launcher: str
    #: This worker's share of its machine's.
    cores: float
    #: For each worker, a name for its host that tells it from the others.
    host_names: list[str]
    group: Group
    watchdog: Watchdog | None
    idle: IdleWatch
    timeout: float


def join(wanted: torch.device | None, timeout: float) -> Job:
    adopted = dist.is_initialized()
    if adopted:
        topology = _adopted_topology()
    else:
        refuse_unused_allocation(os.environ)
        topology = detect(os.environ)
    rank, size = topology.rank, topology.size
    kind = device.default_kind() if wanted is None else wanted.type
    store, met, address = _meet(topology, _describe(topology, kind, wanted), adopted, timeout)
    names = host_names(met.shared)
    transport = Transport(rank, met.shared["hosts"], {}, met.own["cores"] >= 1, timeout, met.secret)

    watchdog = None
    if size > 1:
        watchdog = Watchdog(rank, names, transport.calls, timeout, _reporter(topology))
        watchdog.start(store, address, met.secret)
    else:
        sys.excepthook = partial(show_briefly, sys.excepthook)
    with transport.calls("init"):
        if refusal := met.shared["refusal"]:
            raise getattr(errors, refusal[0])(refusal[1])
        if kind != "cpu":
            transport.device = device.select(kind, met.own["device"])
            # NCCL refuses two workers on one GPU.
            transport.backend = device.backend_for(kind) if met.shared["own_devices"] else None
        _choose_interfaces(address, transport.backend)
        if not adopted:
            _start_default_group(store, transport, size)
        for thread in THREADS if size > 1 else ():
            transport.links[thread] = GlooLinks(dist.PrefixStore(thread, store), rank, size)
    atexit.register(_leave, os.getpid(), watchdog, adopted)
    launcher = "an existing process group" if adopted else topology.launcher
    idle = IdleWatch(timeout, watchdog.nobody_waits if watchdog else lambda: True, runs=rank == 0)
    group = Group(transport, [range(size)])
    return Job(launcher, met.own["cores"], names, group, watchdog, idle, timeout)


def _adopted_topology() -> Topology:
    """The launcher's word counts where the group is the one that it has described."""
    alone = Topology("env", dist.get_rank(), dist.get_world_size(), None)
    with suppress(InstepError):
        told = by_launcher(os.environ)
        if (told.rank, told.size) == (alone.rank, alone.size) and told.master:
            return told
    return alone


def host_names(shared: Json) -> list[str]:
    """By rank."""
    pairs = zip(shared["names"], shared["hosts"], strict=True)
    names = {rank: name for name, ranks in pairs for rank in ranks}
    return [names[rank] for rank in range(len(names))]


def _describe(topology: Topology, kind: str, wanted: torch.device | None) -> Json:
    resources = hardware.local_resources(topology.host_index, device.identities(kind))
    info = {"resources": asdict(resources), "device": kind, "index": wanted and wanted.index}
    return info | {"address": None, "addresses": network.my_addresses()}


def _meet(
    topology: Topology, info: Json, adopted: bool, timeout: float
) -> tuple[dist.Store, Met, str]:
    """An empty store, what worker 0 has decided, and where the others can reach this worker."""
    retry = Retry(timeout, prints=topology.rank == 0 or os.environ.get("LOCAL_RANK") == "0")
    store: Any = dist.HashStore()
    try:
        if adopted:
            store = dist.PrefixStore("instep", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        elif topology.size > 1:
            store, info["address"] = open_store(topology, timeout, retry)
        met = meet(store, topology.rank, topology.size, info, place, retry, _secret(topology))
    except dist.DistError:
        where = f" at {topology.master}" if topology.master else ""
        raise WorkerError(
            f"The master{where} ended before the workers had met. Its own output says why."
        ) from None
    address = info["address"] or network.LOOPBACK
    if adopted and met.own["foreign"] is not None:
        address = network.route_to(network.choose_address(met.own["foreign"], info["addresses"]))
    elif met.own["remote"] and network.is_loopback(address):
        address = network.route_to(met.own["remote"])
    return dist.PrefixStore(met.name, store), met, address


def _secret(topology: Topology) -> Secret:
    if topology.size == 1:
        return Secret(b"")
    # A launcher that serves the store gives its own host the loopback, whatever others there are.
    master = None if topology.store_is_served or dist.is_initialized() else topology.master
    is_local = topology.one_host or bool(master and network.is_loopback(master.host))
    secret = find_secret(os.environ, is_local)
    if topology.master is None and topology.launcher != "env" and not topology.one_host:
        # MPI has carried the master's address too.
        return Secret(mpi_world().bcast(secret.key), is_required=True)
    return secret


def _reporter(topology: Topology) -> Reporter:
    if topology.launcher == "instep":
        return "worker"
    is_first_on_host = os.environ.get("LOCAL_RANK") == "0"
    return "host" if topology.launcher in ("torchrun", "env") and is_first_on_host else "job"


def _choose_interfaces(address: str, backend: str | None) -> None:
    # Left alone, gloo would advertise whatever the host's name resolves to.
    interface = network.interface_of(address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    # NCCL prefers InfiniBand, which the route to the master need not take.
    if backend == "nccl" and interface.startswith(_UNLIKELY_INTERFACES):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")


def _start_default_group(store: dist.Store, transport: Transport, size: int) -> None:
    """For the user's own calls."""
    on_device = f"cpu:gloo,{transport.device.type}:{transport.backend}"
    with connecting_lazily() if size > _MOST_CONNECTED_AT_ONCE else nullcontext():
        dist.init_process_group(
            on_device if transport.backend else "gloo",
            store=store,
            rank=transport.rank,
            world_size=size,
            timeout=transport.backend_timeout,
        )


def _leave(process: int, watchdog: Watchdog | None, adopted: bool) -> None:
    if os.getpid() != process:
        return
    if watchdog:
        watchdog.leave()
    if dist.is_initialized() and not adopted:
        dist.destroy_process_group()
