"""Who am I: a pure function from a launcher's environment variables to a frozen record."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from instep.errors import UsageError

Launcher = Literal["none", "instep", "torchrun", "env", "openmpi", "mpich", "srun"]

# Below Linux's range of ephemeral ports, so that no outgoing connection can be holding one.
_SLURM_PORTS = range(20_000, 30_000)
# Step numbers from here on are Slurm's own, such as that of the shell which salloc opens.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UsageError(f"{text!r} is not HOST:PORT, as in node1:29500.")
        return cls(host.strip("[]"), int(port))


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


def detect(env: Mapping[str, str]) -> Topology:
    """Read the innermost launcher's variables: it inherits those of any launcher around it."""
    if "RANK" in env and "WORLD_SIZE" in env:
        found = _from_torch_variables(env)
    elif "OMPI_COMM_WORLD_RANK" in env:
        place = _place(env, *(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_SIZE")))
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
        found = Topology("openmpi", *place, master=_given_master(env), job=job)
    # `srun --mpi=pmi2` sets PMI_RANK too, but says more in Slurm's own variables.
    elif "PMI_RANK" in env and ("MPI_LOCALNRANKS" in env or "SLURM_STEP_NUM_TASKS" not in env):
        place = _place(env, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
        found = Topology("mpich", *place, master=_given_master(env))
    elif "SLURM_STEP_NUM_TASKS" in env and _number(env, "SLURM_STEP_ID") < _SLURM_SPECIAL_STEPS:
        found = _from_srun(env)
    else:
        return Topology()
    if not 0 <= found.rank < found.size:
        raise UsageError(
            f"The launcher's variables give rank {found.rank} among {found.size} workers. "
            "Ranks count from 0: correct the variables, or unset them to run as one process."
        )
    return found


def refuse_unused_allocation(env: Mapping[str, str]) -> None:
    """Stop a lone process in a Slurm allocation that was made for several tasks."""
    tasks = _optional_number(env, "SLURM_NTASKS") or 1
    if tasks > 1 and detect(env).launcher == "none":
        raise UsageError(
            f"Slurm allocated {tasks} tasks, but this process was started without srun and would "
            "train alone. Put `srun` before the command, or use `instep run -w N` "
            "(`-w 1` to train alone on purpose)."
        )


def _from_torch_variables(env: Mapping[str, str]) -> Topology:
    size, master = _number(env, "WORLD_SIZE"), _given_master(env)
    if size > 1 and master is None:
        raise UsageError(
            f"WORLD_SIZE is {size}, but MASTER_ADDR and MASTER_PORT are not both set. "
            "Set them to worker 0's host and a free port."
        )
    launcher: Launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "env"
    return Topology(
        "instep" if "INSTEP_ATTEMPT" in env else launcher,
        *_place(env, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        _optional_number(env, "GROUP_RANK"),
        master,
        store_is_served=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        job=env.get("INSTEP_ATTEMPT"),
    )


def _from_srun(env: Mapping[str, str]) -> Topology:
    job, step = _number(env, "SLURM_JOB_ID"), _number(env, "SLURM_STEP_ID")
    size, host_index = _number(env, "SLURM_STEP_NUM_TASKS"), _number(env, "SLURM_NODEID")
    tasks = tasks_per_host(_text(env, "SLURM_STEP_TASKS_PER_NODE"))
    if host_index >= len(tasks):
        raise UsageError(f"SLURM_NODEID is {host_index}, but the step has {len(tasks)} nodes.")
    # Steps of one job, and jobs that follow each other, get different ports.
    port = _SLURM_PORTS[(job * 101 + step) % len(_SLURM_PORTS)]
    master = Address(
        env.get("MASTER_ADDR") or first_host(_text(env, "SLURM_STEP_NODELIST")),
        _optional_number(env, "MASTER_PORT") or port,
    )
    rank = _number(env, "SLURM_PROCID")
    return Topology("srun", rank, size, tasks[host_index], host_index, master, job=f"{job}.{step}")


def tasks_per_host(text: str) -> list[int]:
    """Slurm's '2(x3),1' as [2, 2, 2, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]


def first_host(nodelist: str) -> str:
    """Slurm's 'n[001,007-015],x' starts with 'n001'."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).split(",")[0]


def _place(env: Mapping[str, str], rank: str, size: str, local: str) -> tuple[int, int, int | None]:
    return _number(env, rank), _number(env, size), _optional_number(env, local)


def _given_master(env: Mapping[str, str]) -> Address | None:
    if not env.get("MASTER_ADDR") or not env.get("MASTER_PORT"):
        return None
    return Address(env["MASTER_ADDR"].strip("[]"), _number(env, "MASTER_PORT"))


def _text(env: Mapping[str, str], name: str) -> str:
    if name not in env:
        raise UsageError(f"The launcher's other variables are set, but {name} is not. Pass it on.")
    return env[name]


def _number(env: Mapping[str, str], name: str) -> int:
    text = _text(env, name).strip()
    if not text.isdecimal():
        raise UsageError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)


def _optional_number(env: Mapping[str, str], name: str) -> int | None:
    return _number(env, name) if env.get(name) else None
