"""`init` and the `World` that it returns."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from instep.base import rng
from instep.comm.collectives.objects import as_received
from instep.comm.joining.job import Job, join
from instep.device import kinds, processor_name
from instep.errors import UsageError, notice, whole_number
from instep.tensors import nested

T = TypeVar("T")

_job: Job | None = None
_made_deterministic = False


class World:
    """The workers of one job, as one of them sees it. `init` makes it."""

    def __init__(self, job: Job, seed: int, exact: bool, device: torch.device) -> None:
        self.job = job
        self.group = job.group
        self.seed, self.exact, self.device = seed, exact, device
        self.rank, self.size = job.group.index, job.group.size
        #: The ranks of each host's workers.
        self.hosts = job.group.transport.hosts
        neighbours = next(host for host in self.hosts if self.rank in host)
        self.local_rank, self.local_size = neighbours.index(self.rank), len(neighbours)
        #: This worker's share of its machine's cores, or of its container's.
        self.cores = job.cores
        self.is_main = self.rank == 0
        #: The warnings so far, each under a key for its cause.
        self.warnings: dict[str, str] = {}
        #: Numbers the calls of `instep.predict`, each of which draws anew.
        self.predictions = count()
        #: Of `barrier`, `broadcast` and `gather`. A pass that makes one needs an even deal.
        self.calls_made = 0

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device={str(self.device)!r})"

    def print(self, *values: Any, **options: Any) -> None:
        """Print on worker 0 alone, clear of the progress bar. Local."""
        if self.is_main:
            with tqdm.external_write_mode(nolock=True):
                print(*values, **{"flush": True, **options})

    def note(self, text: str) -> None:
        """Like `print`, for a note on standard error. Local."""
        if self.is_main:
            with tqdm.external_write_mode(file=sys.stderr, nolock=True):
                notice(text)

    def warn(self, key: str, text: str) -> None:
        """Like `note`, but once for each `key`, and kept for the run's summary. Local."""
        if key not in self.warnings:
            self.warnings[key] = text
            self.note(f"warning: {text}")

    def barrier(self) -> None:
        """Wait for all workers. Every worker must call it."""
        self.calls_made += 1
        self.group.gather("barrier")

    def broadcast(self, obj: T) -> T:
        """Worker 0's `obj`. Tensors arrive on the CPU. Every worker must call it."""
        self.calls_made += 1
        return self.group.broadcast("broadcast", self._off_the_gpu(obj) if self.is_main else obj)

    def gather(self, obj: T, *, to_device: bool = False) -> list[T]:
        """Every worker's `obj`, by rank. Every worker must call it.

        Tensors arrive on the CPU, or with `to_device` on this worker's GPU if they were on one.
        """
        self.calls_made += 1
        if to_device and self.device.type != "cpu":
            sent = self.group.gather("gather", (obj, nested.on_cpu(obj)))
            return [nested.moved_back(value, was, self.device) for value, was in sent]
        return self.group.gather("gather", self._off_the_gpu(obj) if self.size == 1 else obj)

    def _off_the_gpu(self, obj: T) -> T:
        """For an object that stays in this process, which must look like one that travelled."""
        return obj if self.device.type == "cpu" else as_received(obj)

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Run the block on worker 0, then on the first worker of each other host, then on the rest.

        For downloads and caches. The waiting has no timeout, but ends if a worker dies. Every
        worker must enter the block, and make no call inside it that needs the others.
        """
        turn = 0 if self.is_main else 1 if self.local_rank == 0 else 2
        for earlier in range(turn):
            self.group.gather(f"main_first (turn {earlier + 1})", unlimited=True)
        yield
        for later in range(turn, 2):
            self.group.gather(f"main_first (turn {later + 1})", unlimited=True)

    def generator_state(self) -> dict[str, Any]:
        """Of the global generators of torch, NumPy and `random`, as for a checkpoint. Local."""
        return rng.get_state(self.device)

    def set_generator_state(self, state: dict[str, Any]) -> None:
        """Local."""
        rng.set_state(state, self.device)

    def arithmetic(self) -> dict[str, Any]:
        """What decides the bits that this worker computes, besides the program. Local."""
        processor, threads = processor_name(self.device), torch.get_num_threads()
        return {"torch": str(torch.__version__), "processor": processor, "threads": threads}


def init(
    seed: int | None = 0,
    *,
    exact: bool = False,
    device: str | torch.device | None = None,
    threads: int | None = None,
    timeout: float = 600,
) -> World:
    """Join the job under whichever launcher started this process. Every worker must call it.

    Args:
        seed: For torch, NumPy and `random`, and for all that instep draws. Equal on all workers.
            With None, all go on with worker 0's generators as the script has left them.
        exact: Give the same bits on any number of workers. Loaders then need a `micro_batch`.
        device: "cpu" or "cuda"; by default a GPU for each worker, where there are GPUs.
            With an index, as in "cuda:0", workers may share one.
        threads: For this worker's arithmetic. By default 1 in exact mode, else OMP_NUM_THREADS,
            else its share of the host's cores.
        timeout: Seconds that a worker waits for the others before the job ends.

    A later call in the same process seeds again, and keeps the first call's group and timeout.
    """
    global _job
    seed = None if seed is None else whole_number("seed", seed, least=0)
    if threads is not None:
        threads = whole_number("threads", threads)
    if not isinstance(timeout, int | float) or not 0 < timeout <= 2e6:
        raise UsageError(
            f"timeout must be a positive number of seconds up to 2e6, not {timeout!r}."
        )
    wanted = _parse_device(device)
    _set_deterministic(exact)
    if _job is None:
        _job = join(wanted, timeout)
    joined = _job.group.transport.device
    if wanted is not None and wanted.type != joined.type:
        raise UsageError(f"This process has joined on {joined}. Restart it to use {wanted}.")
    _job.group.require_same("init", {"init's seed": seed, "init's exact": exact})

    if seed is None:
        seed, state = _job.group.broadcast("init", (torch.initial_seed(), rng.get_state(joined)))
        rng.set_state(state, joined)
    else:
        rng.seed_everything(seed)
    world = World(_job, seed, exact, joined)
    torch.set_num_threads(threads or (1 if exact else _default_threads(world)))
    if exact:
        (_, first), *others = world.group.first_two("init", world.arithmetic()).items()
        for rank, theirs in others:
            world.note(
                f"worker 0 computes with {first} and worker {rank} with {theirs}, so the bits will "
                "depend on which worker gets a micro-batch."
            )
    return world


def _parse_device(device: str | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    if str(device).partition(":")[0] not in kinds():
        raise UsageError(f'device must be one of {kinds()}, or as in "cuda:0", not {device!r}.')
    return torch.device(device)


def _default_threads(world: World) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdecimal() and int(chosen):
        return int(chosen)
    return max(1, int(world.cores))


def _set_deterministic(exact: bool) -> None:
    global _made_deterministic
    if exact:
        # cuBLAS reads this when it starts, and is not deterministic without it.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
    if exact or _made_deterministic:
        torch.use_deterministic_algorithms(exact)
        # Filling every new tensor with NaN is a debugging aid that this mode turns on, at a cost.
        torch.utils.deterministic.fill_uninitialized_memory = not exact  # type: ignore[attr-defined]
        # torch leaves that kernel out wherever a pass is watched or a layer is sharded.
        torch.backends.mha.set_fastpath_enabled(not exact)
        _made_deterministic = exact
