"""From the workers' descriptions to their hosts, cores and devices: a pure function."""

from collections.abc import Sequence
from typing import Any

from instep.comm import network
from instep.comm.collectives.group import require_same
from instep.comm.joining.rendezvous import Json
from instep.errors import InstepError, UsageError
from instep.topology import hardware
from instep.topology.hardware import Resources


def place(infos: list[Json]) -> tuple[Json, list[Json]]:
    """What all workers are told, and what each is. A refusal is raised once all can report it."""
    workers = [Resources(**info["resources"]) for info in infos]
    hosts = hardware.workers_by_host(workers)
    names = [workers[ranks[0]].name for ranks in hosts]
    if len(set(names)) < len(names):
        names = [
            f"{workers[r].name} ({infos[r]['address'] or network.LOOPBACK})" for r, *_ in hosts
        ]
    shared: Json = {"hosts": hosts, "names": names, "refusal": None}
    try:
        indices = _device_indices(infos, workers)
    except InstepError as error:
        shared["refusal"], indices = (type(error).__name__, str(error)), [None] * len(workers)
    used = {(w.machine, w.gpus[i]) for w, i in zip(workers, indices, strict=True) if i is not None}
    shared["own_devices"] = len(used) == len(workers)
    # For a worker that has reached the store through loopback, or through none of its own.
    remote = next(
        (i["address"] for i in infos if not network.is_loopback(i["address"] or "::1")), None
    )
    own = []
    for worker, cores, index in zip(workers, hardware.share_cores(workers), indices, strict=True):
        other = next(
            (ranks[0] for ranks in hosts[:2] if workers[ranks[0]].host != worker.host), None
        )
        foreign = None if other is None else infos[other]["addresses"]
        own.append({"cores": cores, "device": index, "remote": remote, "foreign": foreign})
    return shared, own


def _device_indices(infos: list[Json], workers: Sequence[Resources]) -> list[int | None]:
    require_same({r: {"their kind of device": info["device"]} for r, info in enumerate(infos)})
    if infos[0]["device"] == "cpu":
        return [None] * len(infos)
    indices: list[Any] = [info["index"] for info in infos]
    if None in indices or not all(each.gpus for each in workers):
        indices = list(hardware.assign_gpus(workers))
    for rank, (each, index) in enumerate(zip(workers, indices, strict=True)):
        if index >= len(each.gpus):
            kind = infos[0]["device"]
            raise UsageError(
                f"Worker {rank} asked for {kind}:{index}, but it sees {len(each.gpus)} GPUs. "
                f'Pass device="{kind}" to give each worker its own.'
            )
    return indices
