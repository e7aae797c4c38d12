"""What a worker has to run on, and how the workers of one machine share it."""

import ctypes
import math
import os
import platform
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from instep.errors import UsageError

LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Resources:
    """What one worker runs on."""

    name: str
    #: Equal for workers that compete for the same cores.
    machine: str
    #: Equal for workers of one host. Network namespaces share a name but are separate hosts.
    host: str
    cpus: list[int]
    #: The physical cores' worth of time that `cpus` and the cgroup's quota allow.
    cores: float
    #: The UUIDs of the GPUs that it may use.
    gpus: list[str]


def local_resources(host_index: int | None, gpus: list[str]) -> Resources:
    name = socket.gethostname()
    machine, network, cpus = name, 0, list(range(os.cpu_count() or 1))
    if LINUX:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.stat("/proc/self/ns/net").st_ino
        cpus = sorted(os.sched_getaffinity(0))
    logical = psutil.cpu_count() or 1
    physical_share = (psutil.cpu_count(logical=False) or logical) / logical
    cores = min(len(cpus) * physical_share, cpu_quota(Path("/sys/fs/cgroup")))
    return Resources(name, machine, f"{machine}/{network}/{host_index}", cpus, cores, gpus)


def cpu_quota(cgroup: Path) -> float:
    """The cores' worth of time that a container allows, under cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return int(quota) / int(period)
    return math.inf


def cores_for(rank: int, workers: Sequence[Resources]) -> float:
    """A worker's cores, divided among the workers that may run on any of them."""
    mine = workers[rank]
    cpus = set(mine.cpus)
    sharers = sum(w.machine == mine.machine and not cpus.isdisjoint(w.cpus) for w in workers)
    return mine.cores / sharers


def workers_by_host(workers: Sequence[Resources]) -> list[list[int]]:
    hosts: dict[str, list[int]] = {}
    for rank, worker in enumerate(workers):
        hosts.setdefault(worker.host, []).append(rank)
    return list(hosts.values())


def assign_gpus(workers: Sequence[Resources]) -> list[int]:
    """For each worker, the index among its visible GPUs of one that no other worker takes.

    This covers workers that all see every GPU, and those that the launcher gave one each.
    """
    taken: set[tuple[str, str]] = set()
    indices = []
    for worker in workers:
        free = [i for i, gpu in enumerate(worker.gpus) if (worker.machine, gpu) not in taken]
        if not free:
            neighbours = [w for w in workers if w.machine == worker.machine]
            gpus = {gpu for w in neighbours for gpu in w.gpus}
            raise too_few_gpus(len(neighbours), len(gpus), worker.name)
        taken.add((worker.machine, worker.gpus[free[0]]))
        indices.append(free[0])
    return indices


def too_few_gpus(workers: int, gpus: int, host: str) -> UsageError:
    return UsageError(
        f"{workers} GPU worker{'s' * (workers != 1)} asked for, but {host} has {gpus} "
        f"GPU{'s' * (gpus != 1)}. Start at most one worker a GPU, or train on the CPU "
        '(-w N --device cpu, init(device="cpu"), or an empty CUDA_VISIBLE_DEVICES).'
    )


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if LINUX else 1)


def keep_freed_memory(below: int = 32 << 20) -> None:
    """Have glibc reuse a step's memory, and not hand it to the kernel and fault it in again.

    That is for blocks `below` this size, by default the most that glibc accepts. A user's own
    allocator settings are left as they are.
    """
    chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, below)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, by whatever cause."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
