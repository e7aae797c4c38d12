"""Launchers that start one process for each worker, and a lone process on a platform."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from instep.errors import UsageError
from instep.topology.platforms import Platform, by_rank, detect_platform
from instep.topology.variables import (
    Address,
    Environment,
    given_master,
    number,
    optional_number,
    text,
)

Launcher = Literal["none", "instep", "torchrun", "env", "openmpi", "mpich", "srun", "pals", "pmix"]

# With one of these, RANK and WORLD_SIZE count workers. Without, they may count hosts.
_FOR_ONE_WORKER = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")
# Below Linux's range of ephemeral ports, so that no outgoing connection can be holding one.
_SLURM_PORTS = range(20_000, 30_000)
# Step numbers from here on are Slurm's own, such as that of the shell which salloc opens.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Topology:
    """What the launcher said. A field is None where it said nothing."""

    launcher: Launcher = "none"
    rank: int = 0
    size: int = 1
    local_size: int | None = 1
    host_index: int | None = None
    master: Address | None = None
    #: The launcher serves the store at `master`. Otherwise worker 0 has to.
    store_is_served: bool = False
    #: The same on all workers of one job, and different between jobs.
    job: str | None = None

    @property
    def one_host(self) -> bool:
        return self.size == 1 or self.local_size == self.size


def detect(env: Environment) -> Topology:
    """This process's place as a worker. On a platform, it is its host's only one."""
    found = by_launcher(env)
    if platform := platform_of(env):
        # The script may have started processes of its own, and numbered them.
        numbered = by_rank(env) if platform.workers in (None, 1) else None
        found = _alone_on_its_host(numbered or platform, env)
    if not 0 <= found.rank < found.size:
        raise UsageError(
            f"The launcher's variables give rank {found.rank} among {found.size} workers. "
            "Ranks count from 0: correct the variables, or unset them to run as one process."
        )
    return found


def platform_of(env: Environment) -> Platform | None:
    """The platform that has started this process for its whole host, if one has."""
    outer = by_launcher(env)
    if outer.launcher not in ("none", "srun") or outer.local_size != 1:
        return None
    platform = detect_platform(env)
    # A cloud launcher may reach its hosts through Slurm.
    is_behind_srun = platform and platform.is_named and platform.hosts == outer.size
    return platform if outer.size == 1 or is_behind_srun else None


def by_launcher(env: Environment) -> Topology:
    """Read the innermost launcher's variables: it inherits those of any launcher around it."""
    has_rank = "RANK" in env and "WORLD_SIZE" in env
    if has_rank and any(name in env for name in _FOR_ONE_WORKER):
        return _from_torch_variables(env)
    found = _by_mpi_or_slurm(env)
    # A wrapper script has translated that launcher's variables.
    return _from_torch_variables(env) if has_rank and found.size > 1 else found


def _by_mpi_or_slurm(env: Environment) -> Topology:
    if "OMPI_COMM_WORLD_RANK" in env:
        place = _place(env, *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE")))
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
        return Topology("openmpi", *place, master=given_master(env), job=job)
    # `srun --mpi=pmi2` sets PMI_RANK too, but says more in Slurm's own variables.
    has_pmi = "PMI_RANK" in env and ("PMI_SIZE" in env or "PALS_RANKID" not in env)
    if has_pmi and ("MPI_LOCALNRANKS" in env or "SLURM_STEP_NUM_TASKS" not in env):
        place = _place(env, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
        return Topology("mpich", *place, master=given_master(env))
    if "SLURM_STEP_NUM_TASKS" in env and number(env, "SLURM_STEP_ID") < _SLURM_SPECIAL_STEPS:
        return _from_srun(env)
    if "PALS_RANKID" in env:
        return _without_size(env, "pals", "PALS_RANKID", env.get("PALS_APID"))
    if "PMIX_RANK" in env:
        return _without_size(env, "pmix", "PMIX_RANK", env.get("PMIX_NAMESPACE"))
    return Topology()


def _without_size(env: Environment, launcher: Launcher, name: str, job: str | None) -> Topology:
    """These launchers tell the number of workers only to the MPI library."""
    rank, size = number(env, name), optional_number(env, "PMI_SIZE", "WORLD_SIZE")
    local_size = optional_number(env, "PALS_LOCAL_SIZE")
    if size is None:
        remedy = "Install mpi4py for this launcher's MPI, or set WORLD_SIZE to their number."
        if (world := mpi_world()) is None:
            raise UsageError(
                f"{name} is set, but nothing says how many workers there are. {remedy}"
            )
        if world.rank != rank or world.size < (local_size or 1):
            raise UsageError(f"{name} is {rank}, but mpi4py sees other workers. {remedy}")
        size = world.size
    return Topology(launcher, rank, size, local_size, master=given_master(env), job=job)


def mpi_world() -> Any:
    """MPI's communicator of all workers, or None without mpi4py or its library."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return None
    return MPI.COMM_WORLD


def _alone_on_its_host(platform: Platform, env: Environment) -> Topology:
    hosts, index, workers = platform.most_hosts, platform.host_index, platform.workers or 1
    if hosts == 1 and workers == 1:
        return Topology(rank=index or 0)
    if workers > 1 or hosts > platform.hosts or (index is None and platform.numbers_hosts):
        raise UsageError(
            f"The platform ({platform.source}) expects this command to start its host's workers. "
            "Put `instep run` in place of `python`."
        )
    if index is None or platform.master is None:
        lacking = "RANK or NODE_RANK" if index is None else "MASTER_ADDR"
        raise UsageError(
            f"{platform.source} says that there are {hosts} workers, but {lacking} is not set, so "
            f"they cannot meet. Set it, or unset {platform.source} to train alone."
        )
    # Elsewhere, processes that were started by hand on one machine stay on loopback.
    master = (
        platform.master_for_host(index) if "KUBERNETES_SERVICE_HOST" in env else platform.master
    )
    return Topology("env", index, hosts, None, master=master)


def refuse_unused_allocation(env: Environment) -> None:
    """Stop a lone process in a Slurm allocation that was made for several tasks."""
    tasks = optional_number(env, "SLURM_NTASKS") or 1
    if tasks > 1 and by_launcher(env).launcher == "none" and not platform_of(env):
        raise UsageError(
            f"Slurm allocated {tasks} tasks, but this process was started without srun and would "
            "train alone. Put `srun` before the command, or use `instep run -w N` "
            "(`-w 1` to train alone on purpose)."
        )


def _from_torch_variables(env: Environment) -> Topology:
    size, master = number(env, "WORLD_SIZE"), given_master(env)
    if size > 1 and master is None:
        raise UsageError(
            f"WORLD_SIZE is {size}, but MASTER_ADDR and MASTER_PORT are not both set. "
            "Set them to worker 0's host and a free port."
        )
    launcher: Launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "env"
    return Topology(
        "instep" if "INSTEP_ATTEMPT" in env else launcher,
        *_place(env, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        optional_number(env, "GROUP_RANK"),
        master,
        store_is_served=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        job=env.get("INSTEP_ATTEMPT"),
    )


def _from_srun(env: Environment) -> Topology:
    job, step = number(env, "SLURM_JOB_ID"), number(env, "SLURM_STEP_ID")
    size, host_index = number(env, "SLURM_STEP_NUM_TASKS"), number(env, "SLURM_NODEID")
    tasks = tasks_per_host(text(env, "SLURM_STEP_TASKS_PER_NODE"))
    if host_index >= len(tasks):
        raise UsageError(f"SLURM_NODEID is {host_index}, but the step has {len(tasks)} nodes.")
    # Steps of one job, and jobs that follow each other, get different ports.
    port = _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)]
    master = Address(
        env.get("MASTER_ADDR") or first_host(text(env, "SLURM_STEP_NODELIST")),
        optional_number(env, "MASTER_PORT") or port,
    )
    rank = number(env, "SLURM_PROCID")
    return Topology("srun", rank, size, tasks[host_index], host_index, master, job=f"{job}.{step}")


def tasks_per_host(listed: str) -> list[int]:
    """Slurm's '2(x3),1' as [2, 2, 2, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    return [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]


def first_host(nodelist: str) -> str:
    """Slurm's 'n[001,007-015],x' starts with 'n001'."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _place(env: Environment, rank: str, size: str, local: str) -> tuple[int, int, int | None]:
    return number(env, rank), number(env, size), optional_number(env, local)
