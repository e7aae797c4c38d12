"""The rendezvous: every worker writes a description of itself to the store, and reads all others'.

A launcher may keep one store over restarts, and its restart counts can differ between hosts. So
worker 0 gives each rendezvous a new name, and sends it only in answer to a worker's new nonce.
"""

import json
import secrets
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from instep.comm import network
from instep.comm.master import Retry, find_master, serve, wait_for_master
from instep.errors import InstepError, MismatchError, WorkerError, name_workers
from instep.topology.launchers import Topology

WorkerInfo = dict[str, Any]


@dataclass(frozen=True)
class Rendezvous:
    #: Empty at first, and private to this start of the job.
    store: dist.Store
    infos: list[WorkerInfo]
    #: The address at which the other workers can reach this one.
    address: str


def run_rendezvous(
    topology: Topology, info: WorkerInfo, timeout: float, prints: bool
) -> Rendezvous:
    if topology.size == 1:
        return Rendezvous(dist.HashStore(), [info], network.LOOPBACK)
    master = find_master(topology, timeout)
    retry = Retry(timeout, prints)
    source, target = wait_for_master(master.address, retry)
    try:
        listener, port = master.listener, master.address.port
        store: dist.Store = (
            serve(listener, topology.size) if listener else dist.TCPStore(target, port)
        )
        store.set_timeout(timedelta(seconds=timeout))
        store = dist.PrefixStore(f"instep/{topology.job or ''}", store)
        take_part = _collect if topology.rank == 0 else _register
        name, infos = take_part(store, topology, info | {"address": source}, retry)
    except dist.DistError:
        raise WorkerError(
            f"The master at {master.address} ended before the workers had met. "
            "Its own output says why."
        ) from None
    remote = [c["address"] for c in infos if not network.is_loopback(c["address"])]
    if remote and network.is_loopback(source):
        source = network.route_to(remote[0])
    return Rendezvous(dist.PrefixStore(name, store), infos, source)


def _absent(missing: list[int], size: int) -> str:
    return (
        f"{name_workers(missing)} of {size} did not arrive. Check that every host was started, "
        "each with its own -nr and the same master, and that its script reaches instep.init()."
    )


def _collect(
    store: dist.Store, topology: Topology, info: WorkerInfo, retry: Retry
) -> tuple[str, list[WorkerInfo]]:
    name, infos, welcomed = secrets.token_hex(8), {0: info}, 0
    try:
        while missing := [rank for rank in range(topology.size) if rank not in infos]:
            # One queue for all: where hosts disagree on the size, ranks clash or lie beyond it.
            queue = store.get("hello").split() if store.check(["hello"]) else []
            for nonce in queue[welcomed:]:
                store.set(f"welcome/{nonce.decode()}", f"{name} {topology.size}")
            welcomed = len(queue)
            for rank in missing:
                if store.check([f"{name}/info/{rank}"]):
                    infos[rank] = json.loads(store.get(f"{name}/info/{rank}"))
            if store.check([f"{name}/error"]):
                raise MismatchError(store.get(f"{name}/error").decode())
            if len(infos) < topology.size:
                retry.wait(_absent([r for r in missing if r not in infos], topology.size))
    except InstepError as error:
        store.set(f"{name}/error", str(error))
        time.sleep(0.5)  # The store may end with this worker, and the others poll it.
        raise
    ordered = [infos[rank] for rank in range(topology.size)]
    store.set(f"{name}/infos", json.dumps(ordered))
    return name, ordered


def _register(
    store: dist.Store, topology: Topology, info: WorkerInfo, retry: Retry
) -> tuple[str, list[WorkerInfo]]:
    nonce = secrets.token_hex(8)
    store.append("hello", f"{nonce} ")  # type: ignore[attr-defined]  # torch's stub lacks it
    while not store.check([f"welcome/{nonce}"]):
        retry.wait(_absent([0], topology.size))
    name, size = store.get(f"welcome/{nonce}").decode().split()
    if int(size) != topology.size:
        store.set(
            f"{name}/error",
            f"Worker 0 expects {size} workers, and worker {topology.rank} expects "
            f"{topology.size}. Give every host the same -n and -w.",
        )
    else:
        store.set(f"{name}/info/{topology.rank}", json.dumps(info))
    missing = list(range(1, topology.size))
    while not store.check([f"{name}/infos"]):
        if store.check([f"{name}/error"]):
            raise WorkerError(store.get(f"{name}/error").decode())
        missing = [rank for rank in missing if not store.check([f"{name}/info/{rank}"])]
        retry.wait(_absent(missing or [0], topology.size))
    return name, json.loads(store.get(f"{name}/infos"))
