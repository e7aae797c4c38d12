"""Joining a job: from the launcher's variables to a group with its watchdog running."""

import atexit
import os
import secrets
from dataclasses import asdict, dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from instep import hardware
from instep.comm import network
from instep.comm.group import Group, Transport, require_same
from instep.comm.idle import IdleWatch
from instep.comm.rendezvous import Rendezvous, WorkerInfo, run_rendezvous
from instep.comm.watchdog import Reporter, Watchdog
from instep.device import CPU, gpu_uuids
from instep.errors import UsageError
from instep.hardware import Resources
from instep.topology.launchers import Topology, detect, refuse_unused_allocation


@dataclass(frozen=True)
class Job:
    """This worker's connection to the others. A process has one."""

    launcher: str
    resources: list[Resources]
    #: For each worker, a name for its host that tells it from the others.
    host_names: list[str]
    addresses: list[str]
    group: Group
    watchdog: Watchdog | None
    idle: IdleWatch
    timeout: float


def join(device: torch.device | None, timeout: float) -> Job:
    adopted = dist.is_initialized()
    if adopted:
        topology = Topology("env", dist.get_rank(), dist.get_world_size(), None)
    else:
        refuse_unused_allocation(os.environ)
        topology = detect(os.environ)
    info = _my_info(topology, device)
    if adopted:
        rendezvous = _adopt_existing_group(topology, info)
    else:
        prints = topology.rank == 0 or os.environ.get("LOCAL_RANK") == "0"
        rendezvous = run_rendezvous(topology, info, timeout, prints)
    resources = [Resources(**info["resources"]) for info in rendezvous.infos]
    hosts = hardware.workers_by_host(resources)
    addresses = [each.get("address", network.LOOPBACK) for each in rendezvous.infos]
    names = _host_names(resources, addresses)
    polls = hardware.share_cores(resources)[topology.rank] >= 1
    transport = Transport(topology.rank, hosts, CPU, "gloo", polls)

    watchdog = None
    if topology.size > 1:
        watchdog = Watchdog(topology.rank, names, transport.calls, timeout, _reporter(topology))
        watchdog.start(rendezvous.store, rendezvous.address)
    with transport.calls("init"):
        _choose_device(transport, rendezvous.infos, resources)
        if not adopted:
            _start_default_group(topology, rendezvous, transport.backend, timeout)
        group = Group(transport, [range(topology.size)])
    atexit.register(_leave, os.getpid(), watchdog, adopted)
    launcher = "an existing process group" if adopted else topology.launcher
    idle = IdleWatch(
        timeout, watchdog.nobody_waits if watchdog else lambda: True, runs=topology.rank == 0
    )
    return Job(launcher, resources, names, addresses, group, watchdog, idle, timeout)


def _reporter(topology: Topology) -> Reporter:
    if topology.launcher == "instep":
        return "worker"
    own_output = topology.launcher in ("torchrun", "env") and os.environ.get("LOCAL_RANK") == "0"
    return "host" if own_output else "job"


def _my_info(topology: Topology, device: torch.device | None) -> WorkerInfo:
    on_gpu = torch.cuda.is_available() if device is None else device.type == "cuda"
    gpus = gpu_uuids() if on_gpu else []
    return {
        "resources": asdict(hardware.local_resources(topology.host_index, gpus)),
        "device": "cuda" if on_gpu else "cpu",
        "gpu": None if device is None else device.index,
    }


def _adopt_existing_group(topology: Topology, info: WorkerInfo) -> Rendezvous:
    infos: list[WorkerInfo] = [{}] * topology.size
    mine = network.my_addresses()
    group: Any = dist.new_group(backend="gloo")  # The existing one may be NCCL's alone.
    dist.all_gather_object(infos, info | {"all": mine, "nonce": secrets.token_hex(8)}, group=group)
    foreign = [each for each in infos if each["resources"]["host"] != info["resources"]["host"]]
    address = network.LOOPBACK
    if foreign:
        address = network.route_to(network.choose_address(foreign[0]["all"], mine))
    store = dist.PrefixStore(f"instep/{infos[0]['nonce']}", group.get_group_store())
    return Rendezvous(store, infos, address)


def _host_names(resources: list[Resources], addresses: list[str]) -> list[str]:
    """Host names, with the address added where several hosts go by one name."""
    if len({each.name for each in resources}) == len({each.host for each in resources}):
        return [each.name for each in resources]
    return [f"{each.name} ({address})" for each, address in zip(resources, addresses, strict=True)]


def _choose_device(transport: Transport, infos: list[WorkerInfo], workers: list[Resources]) -> None:
    require_same({r: {"their kind of device": info["device"]} for r, info in enumerate(infos)})
    if infos[0]["device"] == "cpu":
        return
    indices = [info["gpu"] for info in infos]
    if None in indices or not all(each.gpus for each in workers):
        indices = hardware.assign_gpus(workers)
    for rank, (each, index) in enumerate(zip(workers, indices, strict=True)):
        if index >= len(each.gpus):
            raise UsageError(
                f"Worker {rank} asked for cuda:{index}, but it sees {len(each.gpus)} GPUs. "
                'Pass device="cuda" to give each worker its own.'
            )
    used = {(each.machine, each.gpus[index]) for each, index in zip(workers, indices, strict=True)}
    # NCCL refuses two workers on one GPU.
    transport.backend = "nccl" if len(used) == len(workers) else "gloo"
    transport.device = torch.device("cuda", indices[transport.rank])
    torch.cuda.set_device(transport.device)


def _start_default_group(
    topology: Topology, rendezvous: Rendezvous, backend: str, timeout: float
) -> None:
    """The group for the user's own calls. It also sets the interface for all later groups."""
    # Left alone, gloo would advertise whatever the host's name resolves to.
    interface = network.interface_of(rendezvous.address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if backend == "nccl":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if backend == "nccl" else "gloo",
        store=rendezvous.store,
        rank=topology.rank,
        world_size=topology.size,
        timeout=timedelta(seconds=timeout),
    )


def _leave(process: int, watchdog: Watchdog | None, adopted: bool) -> None:
    if os.getpid() != process:
        return
    if watchdog:
        watchdog.leave()
    if dist.is_initialized() and not adopted:
        dist.destroy_process_group()
