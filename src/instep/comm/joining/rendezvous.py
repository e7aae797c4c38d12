"""The rendezvous: every worker describes itself to worker 0, which tells each its place.

A launcher may keep one store over restarts, and its restart counts can differ between hosts. So
worker 0 gives each rendezvous a new name, and sends it only in answer to a worker's new nonce.
A worker makes a few requests and then polls one key, however many workers there are.
"""

import json
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from instep.comm.joining.master import Retry, find_master, serve, wait_for_master
from instep.errors import InstepError, MismatchError, WorkerError, name_workers
from instep.topology.launchers import Topology

Json = dict[str, Any]
#: From every worker's description to what all are told, and what each is.
Decide = Callable[[list[Json]], tuple[Json, list[Json]]]


class Met(NamedTuple):
    #: New for each start of the job.
    name: str
    shared: Json
    own: Json


def open_store(topology: Topology, timeout: float, retry: Retry) -> tuple[dist.Store, str]:
    """The job's store, and this worker's address on the way to it."""
    master = find_master(topology, timeout)
    source, target = wait_for_master(master.address, retry)
    listener, port = master.listener, master.address.port
    store = serve(listener, topology.size) if listener else dist.TCPStore(target, port)
    store.set_timeout(timedelta(seconds=timeout))
    return dist.PrefixStore(f"instep/{topology.job or ''}", store), source


def meet(store: Any, rank: int, size: int, info: Json, decide: Decide, retry: Retry) -> Met:
    if rank:
        return _register(store, rank, size, info, retry)
    name = secrets.token_hex(8)
    try:
        shared, own = decide(_collect(store, name, size, info, retry))
    except InstepError as error:
        store.set(f"{name}/outcome", json.dumps({"error": str(error)}))
        time.sleep(0.5)  # The store may end with this worker, and the others poll it.
        raise
    store.multi_set([f"{name}/own/{each}" for each in range(size)], list(map(json.dumps, own)))
    store.set(f"{name}/outcome", json.dumps({"shared": shared}))
    return Met(name, shared, own[0])


def _absent(missing: list[int], size: int) -> str:
    return (
        f"{name_workers(missing)} of {size} did not arrive. Check that every host was started, "
        "each with its own -nr and the same master, and that its script reaches instep.init()."
    )


def _collect(store: Any, name: str, size: int, info: Json, retry: Retry) -> list[Json]:
    infos, welcomed, read = {0: info}, 0, 0

    def absent() -> str:
        return _absent([rank for rank in range(size) if rank not in infos], size)

    while len(infos) < size:
        # One queue for all: where hosts disagree on the size, ranks clash or lie beyond it.
        queue = store.get("hello").split() if store.check(["hello"]) else []
        if keys := [f"welcome/{nonce.decode()}" for nonce in queue[welcomed:]]:
            store.multi_set(keys, [name] * len(keys))
        welcomed, arrived = len(queue), store.add(f"{name}/arrived", 0)
        keys = [f"{name}/info/{number}" for number in range(read + 1, arrived + 1)]
        if keys and store.check(keys):
            for rank, theirs, infos[rank] in map(json.loads, store.multi_get(keys)):
                if theirs != size:
                    raise MismatchError(
                        f"Worker 0 expects {size} workers, and worker {rank} expects {theirs}. "
                        "Give every host the same -n and -w."
                    )
            read = arrived
            if len(infos) < size:
                store.set(f"{name}/absent", absent())
        if len(infos) < size:
            retry.wait(absent)
    return [infos[rank] for rank in range(size)]


def _register(store: Any, rank: int, size: int, info: Json, retry: Retry) -> Met:
    nonce = secrets.token_hex(8)
    store.append("hello", f"{nonce} ")
    while not store.check([f"welcome/{nonce}"]):
        retry.wait(lambda: _absent([0], size))
    name = store.get(f"welcome/{nonce}").decode()
    number = store.add(f"{name}/arrived", 1)
    store.set(f"{name}/info/{number}", json.dumps([rank, size, info]))

    def absent() -> str:
        is_known = store.check([f"{name}/absent"])
        return store.get(f"{name}/absent").decode() if is_known else _absent([0], size)

    while not store.check([f"{name}/outcome"]):
        retry.wait(absent)
    outcome = json.loads(store.get(f"{name}/outcome"))
    if "error" in outcome:
        raise WorkerError(outcome["error"])
    return Met(name, outcome["shared"], json.loads(store.get(f"{name}/own/{rank}")))
