"""The rendezvous: every worker describes itself to worker 0, which tells each its place.

A launcher may keep one store over restarts, and its restart counts can differ between hosts. So
worker 0 gives each rendezvous a new name, and sends it only in answer to a worker's new nonce.
A worker makes a few requests and then polls one key, however many workers there are.
"""

import hashlib
import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from instep.comm.joining.master import Retry, find_master, serve, wait_for_master
from instep.comm.secret import SIGNATURE_BYTES, VARIABLE, Secret
from instep.errors import InstepError, MismatchError, WorkerError, name_workers
from instep.topology.launchers import Topology

Json = dict[str, Any]
#: From every worker's description to what all are told, and what each is.
Decide = Callable[[list[Json]], tuple[Json, list[Json]]]
# Seconds for which worker 0 serves an error: to those that are a little late, and to a slow reader.
_SHORTEST_STAY, _LONGEST_STAY = 2.0, 10.0
_STRANGER = (
    "A process without this job's secret was turned away. If it belongs to the job, set "
    f"{VARIABLE} to the same random text for every worker."
)


class Met(NamedTuple):
    #: New for each start of the job.
    name: str
    shared: Json
    own: Json
    #: This start's, if every worker has shown that it has the same.
    secret: Secret | None


class _Arrival(NamedTuple):
    info: Json
    nonce: str
    is_signed: bool


def open_store(topology: Topology, timeout: float, retry: Retry) -> tuple[dist.Store, str]:
    """The job's store, and this worker's address on the way to it."""
    master = find_master(topology, timeout)
    source, target = wait_for_master(master.address, retry)
    listener, port = master.listener, master.address.port
    store = serve(listener, topology.size) if listener else dist.TCPStore(target, port)
    store.set_timeout(timedelta(seconds=timeout))
    return dist.PrefixStore(f"instep/{topology.job or ''}", store), source


def meet(
    store: Any, rank: int, size: int, info: Json, decide: Decide, retry: Retry, secret: Secret
) -> Met:
    if rank:
        return _register(store, rank, size, info, retry, secret)
    name = secrets.token_hex(8)
    try:
        arrivals = _collect(store, name, size, retry, secret.only_for(name))
        shared, own = decide([info, *(each.info for each in arrivals)])
    except InstepError as error:
        if size > 1:
            _tell_all(store, name, error)
        raise
    outcome = {"shared": shared, "all_signed": all(each.is_signed for each in arrivals)}
    # With the worker's nonce and the outcome in it, an answer cannot be an earlier job's.
    digest = _digest(written := json.dumps(outcome))
    answers = {
        f"{name}/own/{rank}": _signed([own[rank], digest], secret.only_for(each.nonce + name))
        for rank, each in enumerate(arrivals, 1)
    }
    store.multi_set(list(answers), list(answers.values()))
    store.set(f"{name}/outcome", written)
    return Met(name, shared, own[0], secret.only_for(name) if outcome["all_signed"] else None)


def _tell_all(store: Any, name: str, error: InstepError) -> None:
    """The store may end with this worker, so it stays until the others have read the error."""
    store.set(f"{name}/outcome", json.dumps({"error": str(error)}))
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST_STAY:
        _welcome(store, name, 0)
        if waited > _SHORTEST_STAY and store.add(f"{name}/told", 0) >= _arrived(store, name):
            return
        time.sleep(0.05)


def _welcome(store: Any, name: str, welcomed: int) -> int:
    """Answer those after the first so many. Returns how many have said hello."""
    # One queue for all: where hosts disagree on the size, ranks clash or lie beyond it.
    queue = store.get("hello").decode(errors="replace").split() if store.check(["hello"]) else []
    if keys := [f"welcome/{nonce}" for nonce in queue[welcomed:]]:
        store.multi_set(keys, [name] * len(keys))
    return len(queue)


def _arrived(store: Any, name: str) -> int:
    return store.add(f"{name}/arrived", 0)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _signed(value: Any, secret: Secret) -> bytes:
    data = json.dumps(value).encode()
    return secret.sign(data) + data


def _opened(message: bytes, secret: Secret) -> tuple[Any, bool]:
    """Its value and whether it is signed. A stranger's is not read, and has the value None."""
    signature, data = message[:SIGNATURE_BYTES], message[SIGNATURE_BYTES:]
    is_signed = secret.has_signed(data, signature)
    with suppress(ValueError):
        if is_signed or not secret.is_required:
            return json.loads(data), is_signed
    return None, False


def _absent(missing: list[int], size: int) -> str:
    return (
        f"{name_workers(missing)} of {size} did not arrive. Check that every host was started, "
        "each with its own -nr and the same master, and that its script reaches instep.init()."
    )


def _collect(store: Any, name: str, size: int, retry: Retry, secret: Secret) -> list[_Arrival]:
    """Of the workers from 1 on."""
    arrivals: dict[int, _Arrival] = {}
    welcomed, read, met_a_stranger = 0, 0, False

    def absent() -> str:
        missing = [rank for rank in range(1, size) if rank not in arrivals]
        return _absent(missing, size) + f" {_STRANGER}" * met_a_stranger

    while len(arrivals) < size - 1:
        welcomed, arrived = _welcome(store, name, welcomed), _arrived(store, name)
        keys = [f"{name}/info/{number}" for number in range(read + 1, arrived + 1)]
        if keys and store.check(keys):
            for message in store.multi_get(keys):
                match _opened(message, secret):
                    case [rank, theirs, _, _, _], _ if theirs != size:
                        raise MismatchError(
                            f"Worker 0 expects {size} workers, and worker {rank} expects {theirs}. "
                            "Give every host the same -n and -w."
                        )
                    case [rank, _, info, nonce, insists], is_signed if rank in range(1, size) and (
                        is_signed or not insists
                    ):
                        arrivals[rank] = _Arrival(info, nonce, is_signed)
                    case _:
                        met_a_stranger = True
            read = arrived
            if len(arrivals) < size - 1:
                store.set(f"{name}/absent", absent())
        if len(arrivals) < size - 1:
            retry.wait(absent)
    return [arrivals[rank] for rank in range(1, size)]


def _register(store: Any, rank: int, size: int, info: Json, retry: Retry, secret: Secret) -> Met:
    nonce = secrets.token_hex(8)
    store.append("hello", f" {nonce} ")
    while not store.check([f"welcome/{nonce}"]):
        retry.wait(lambda: _absent([0], size))
    name = store.get(f"welcome/{nonce}").decode(errors="replace")
    number = store.add(f"{name}/arrived", 1)
    arrival = [rank, size, info, nonce, secret.is_required]
    store.set(f"{name}/info/{number}", _signed(arrival, secret.only_for(name)))

    def absent() -> str:
        is_known = store.check([f"{name}/absent"])
        return store.get(f"{name}/absent").decode() if is_known else _absent([0], size)

    while not store.check([f"{name}/outcome"]):
        retry.wait(absent)
    outcome = json.loads(written := store.get(f"{name}/outcome").decode())
    if "error" in outcome:
        store.add(f"{name}/told", 1)
        raise WorkerError(outcome["error"])
    answer, _ = _opened(store.get(f"{name}/own/{rank}"), secret.only_for(nonce + name))
    if answer is None or answer[1] != _digest(written):
        raise WorkerError(f"Worker {rank} cannot join. {_STRANGER}")
    common = secret.only_for(name) if outcome["all_signed"] else None
    return Met(name, outcome["shared"], answer[0], common)
