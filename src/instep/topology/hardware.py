"""What a worker has to run on, and how the workers of one machine share it."""

import ctypes
import math
import os
import platform
import resource
import signal
import socket
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from instep.errors import UsageError

LINUX = sys.platform == "linux"
USUAL_DESCRIPTORS = 96
_CGROUP = Path("/sys/fs/cgroup")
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
    #: The physical cores among `cpus`.
    cores: float
    #: The UUIDs of the GPUs that it may use.
    gpus: list[str]
    #: The cores' worth of time that its container allows, and a name that is that container's own.
    quota: float = math.inf
    container: str = ""


def local_resources(host_index: int | None, gpus: list[str]) -> Resources:
    name = socket.gethostname()
    machine, network, cpus = name, 0, list(range(os.cpu_count() or 1))
    quota, container = math.inf, ""
    if LINUX:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = os.stat("/proc/self/ns/net").st_ino
        cpus = sorted(os.sched_getaffinity(0))
        quota, container = cpu_quota(_CGROUP), _container(_CGROUP)
    logical = psutil.cpu_count() or 1
    cores = len(cpus) * (psutil.cpu_count(logical=False) or logical) / logical
    host = f"{machine}/{network}/{host_index}"
    return Resources(name, machine, host, cpus, cores, gpus, quota, container)


def _container(cgroup: Path) -> str:
    """Each container sees its own cgroup at the same path, but as another folder."""
    return str([each.stat().st_ino for each in (cgroup, cgroup / "cpu") if each.exists()])


def cpu_quota(cgroup: Path) -> float:
    """The cores' worth of time that a container allows, under cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return int(quota) / int(period)
    return math.inf


def memory_limit(cgroup: Path = _CGROUP) -> int:
    """The bytes that new processes could get, on this machine and in its container."""
    files = (cgroup / name for name in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = [file.read_text().strip() for file in files if file.exists()]
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    return min([free, *(int(limit) for limit in limits if limit.isdecimal())])


def share_cores(workers: Sequence[Resources]) -> list[float]:
    """Each worker's cores: divided among those that may run on them, and its quota likewise."""
    masks: dict[str, Counter[frozenset[int]]] = defaultdict(Counter)
    for each in workers:
        masks[each.machine][frozenset(each.cpus)] += 1
    containers = Counter((each.machine, each.container) for each in workers)

    def share(mine: Resources) -> float:
        sharers = sum(
            n for mask, n in masks[mine.machine].items() if not mask.isdisjoint(mine.cpus)
        )
        return min(mine.cores / sharers, mine.quota / containers[mine.machine, mine.container])

    return list(map(share, workers))


def allow_descriptors(count: int) -> bool:
    """Raise this process's limit so that it may open that many beside the usual, if it can."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + USUAL_DESCRIPTORS
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except ValueError:
            return False
    return True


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
