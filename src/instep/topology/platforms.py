"""Platforms that start one command on each host, and leave it to start the workers."""

import json
from dataclasses import dataclass

from instep.errors import UsageError
from instep.topology.variables import (
    Address,
    Environment,
    number,
    optional_number,
    parse_hosts,
    text,
)

# torchrun's, for a platform that names none.
_PORT, _RENDEZVOUS_PORT = 29500, 29400
_EVERY_INTERFACE = "0.0.0.0"


@dataclass(frozen=True)
class Platform:
    """What the variables say. A field is None where they say nothing."""

    #: The variable that gives the number of hosts, for messages.
    source: str
    hosts: int
    #: Above `hosts` where hosts may leave and join.
    most_hosts: int
    host_index: int | None
    master: Address | None
    workers: int | None = None
    max_restarts: int = 0
    #: The hosts need no numbers, as they get them when they meet.
    numbers_hosts: bool = False

    @property
    def is_named(self) -> bool:
        """Its variables are its own, and not ones that job scripts export for other ends."""
        return self.source.startswith(("PET_", "SKYPILOT_", "SM_"))

    def master_for_host(self, index: int | None) -> Address | None:
        """Kubeflow tells host 0 that the master is localhost, though the others must reach it."""
        if index == 0 and self.master and self.master.host == "localhost":
            return self.master._replace(host=_EVERY_INTERFACE)
        return self.master


def detect_platform(env: Environment) -> Platform | None:
    # First, since Kubeflow sets WORLD_SIZE beside these, and there it may count workers.
    if env.get("PET_NNODES"):
        return _for_torchrun(env)
    # The two below set no RANK, so whatever has set it runs within them.
    if found := by_rank(env):
        return found
    if env.get("SKYPILOT_NODE_RANK"):
        return _for_skypilot(env)
    if env.get("SM_HOSTS"):
        return _for_sagemaker(env)
    index = optional_number(env, "NODE_RANK")
    # Scripts use the first two names for ends of their own, so those count only beside a number.
    names = ["NNODES", "NUM_NODES"] * bool(env.get("NODE_RANK")) + ["WORLD_SIZE"]
    if source := next((name for name in names if env.get(name)), None):
        return _fixed(source, number(env, source), index, _master(env, None))
    if index:
        raise UsageError(
            f"NODE_RANK is {index}, so there are other hosts, but nothing says how many. Set "
            "WORLD_SIZE to their number, or pass -n."
        )
    return None


def by_rank(env: Environment) -> Platform | None:
    """Each process that has a RANK counts as a host, wherever it is."""
    if not (env.get("RANK") and env.get("WORLD_SIZE")):
        return None
    return _fixed("WORLD_SIZE", number(env, "WORLD_SIZE"), number(env, "RANK"), _master(env, None))


def _fixed(source: str, hosts: int, index: int | None, master: Address | None) -> Platform:
    if not hosts:
        raise UsageError(f"{source} gives no host. Correct it, or unset it.")
    return Platform(source, hosts, hosts, index, master)


def _master(env: Environment, default: str | None) -> Address | None:
    host = env.get("PET_MASTER_ADDR") or env.get("MASTER_ADDR") or default
    port = optional_number(env, "PET_MASTER_PORT", "MASTER_PORT", "SM_MASTER_PORT")
    return Address(host.strip("[]"), port or _PORT) if host else None


def _for_torchrun(env: Environment) -> Platform:
    least, most = parse_hosts("PET_NNODES", env["PET_NNODES"])
    index, master = optional_number(env, "PET_NODE_RANK", "NODE_RANK", "RANK"), _master(env, None)
    endpoint = env.get("PET_RDZV_ENDPOINT")
    if endpoint and (master is None or index is None):
        has_port = ":" in endpoint.rpartition("]")[2]
        master = Address.parse(endpoint if has_port else f"{endpoint}:{_RENDEZVOUS_PORT}")
    # "auto", "gpu" and the like leave the choice to the launcher.
    workers = env.get("PET_NPROC_PER_NODE", "").strip()
    count = int(workers) or None if workers.isdecimal() else None
    restarts = optional_number(env, "PET_MAX_RESTARTS") or 0
    return Platform("PET_NNODES", least, most, index, master, count, restarts, bool(endpoint))


def _for_skypilot(env: Environment) -> Platform:
    addresses = text(env, "SKYPILOT_NODE_IPS").split()
    hosts = optional_number(env, "SKYPILOT_NUM_NODES") or len(addresses)
    if hosts != len(addresses):
        raise UsageError(
            f"SKYPILOT_NUM_NODES is {hosts}, but SKYPILOT_NODE_IPS lists {len(addresses)}."
        )
    master = _master(env, next(iter(addresses), None))
    return _fixed("SKYPILOT_NODE_IPS", hosts, number(env, "SKYPILOT_NODE_RANK"), master)


def _for_sagemaker(env: Environment) -> Platform:
    me = text(env, "SM_CURRENT_HOST")
    try:
        names = sorted(json.loads(env["SM_HOSTS"]))
        index = names.index(me)
    except (ValueError, TypeError):
        raise UsageError(
            f"SM_HOSTS is {env['SM_HOSTS']!r}, which is not a JSON list with {me!r} in it."
        ) from None
    return _fixed("SM_HOSTS", len(names), index, _master(env, names[0]))
