"""The LAUNCH flags: whether this process starts workers or is one."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial, reduce, wraps
from typing import Any

import click

from instep.comm import network
from instep.errors import UsageError, notice
from instep.launcher.function import pickled
from instep.launcher.limits import check_room
from instep.launcher.server import Server
from instep.launcher.supervisor import Plan, supervise
from instep.launcher.worker import Script
from instep.topology import hardware
from instep.topology.launchers import by_launcher, detect, platform_of, refuse_unused_allocation
from instep.topology.platforms import Platform
from instep.topology.variables import Address, parse_hosts
from instep.tracebacks import show_briefly

POSITIVE, FROM_ZERO = click.IntRange(min=1), click.IntRange(min=0)
DEVICES = ["cpu", "cuda", "xpu", "mps"]
Command = Callable[..., Any]


@dataclass(frozen=True)
class LaunchFlags:
    workers: int | None = None
    gpus: int | None = None
    nodes: str | None = None
    node_rank: int | None = None
    master: str | None = None
    max_restarts: int | None = None

    @property
    def count(self) -> int | None:
        return self.workers or self.gpus


def option(names: str, kind: Any, metavar: str | None, help: str, **more: Any) -> Command:
    """`kind` is a type, a list of choices, or `bool` for a flag."""
    if kind is bool:
        return click.option(*names.split(), is_flag=True, help=help, **more)
    kind = click.Choice(kind) if isinstance(kind, list) else kind
    return click.option(*names.split(), type=kind, metavar=metavar, help=help, **more)


def with_options(*options: Command) -> Command:
    return lambda command: reduce(lambda inner, add: add(inner), reversed(options), command)


def launch_options(command: Command) -> Command:
    """Add the flags, and hand them to the command as its argument `launch`."""
    restarts = "Restart from the last checkpoint after a failure, this often.  [default: 0]"

    @option("-w --workers", POSITIVE, "N", "Workers on this host.  [default: one a GPU, else 1]")
    @option("-g --gpus", POSITIVE, "N", "As -w, but they must be GPUs.")
    @option("-n --nodes", str, "N|MIN:MAX", "Hosts. With a range they may leave and join.")
    @option("-nr --nr --node-rank node_rank", FROM_ZERO, "R", "This host's number, from 0.")
    @option("--master", str, "HOST:PORT", "Host 0's address, and a free port on it.")
    @option("--max-restarts", FROM_ZERO, "K", restarts)
    @wraps(command)
    def collect(**values: Any) -> Any:
        flags = {name: values.pop(name) for name in LaunchFlags.__dataclass_fields__}
        return command(launch=LaunchFlags(**flags), **values)

    return collect


def make_plan(
    flags: LaunchFlags, env: Mapping[str, str], default: Callable[[], int]
) -> Plan | None:
    """What to start on this host, or None where a launcher has made this process a worker."""
    if flags.workers and flags.gpus and flags.workers != flags.gpus:
        raise UsageError(f"-w {flags.workers} contradicts -g {flags.gpus}. Give one of them.")
    given = parse_hosts("-n", flags.nodes) if flags.nodes else None
    master = Address.parse(flags.master) if flags.master else None
    outer, index = by_launcher(env), flags.node_rank
    least, most = given or (1, 1)
    # With -n and all that goes with it, the platform's variables have nothing to add.
    says_all = given is not None and (most == 1 or (master and (index is not None or least < most)))
    platform = None if says_all else platform_of(env)
    one_task_a_host = outer.launcher == "srun" and outer.local_size == 1
    if platform:
        return _on_platform(flags, platform, given, master, default)
    if one_task_a_host and not given and env.get("SLURM_STEP_NUM_NODES") == str(outer.size):
        least = most = outer.size
    if one_task_a_host and outer.size > 1 and least <= outer.size <= most:
        # `srun --ntasks-per-node=1 instep run`: a launcher on each host.
        index = outer.rank if index is None else index
        if master is None and outer.master:
            master = outer.master._replace(host=network.slurm_address(outer.master.host))
    elif outer.size > 1 or outer.launcher not in ("none", "srun"):
        _check_against_launcher(flags, most, outer.launcher, outer.size, outer.local_size)
        return None
    elif flags.count is None and not says_all:
        refuse_unused_allocation(env)
    if most > 1 and master is None:
        raise UsageError(f"-n {flags.nodes} needs --master HOST:PORT, the same on every host.")
    if index is None and least == most > 1:
        raise UsageError(f"-n {most} needs -nr, from 0 to {most - 1}: another on each host.")
    if index is not None and index >= most:
        raise UsageError(f"-nr {index} is too large for -n {flags.nodes or 1}: it counts from 0.")
    index = index if least < most else index or 0
    return Plan(flags.count or default(), least, most, index, master, flags.max_restarts or 0)


def _on_platform(
    flags: LaunchFlags,
    platform: Platform,
    given: tuple[int, int] | None,
    master: Address | None,
    default: Callable[[], int],
) -> Plan:
    """Each flag replaces what the platform says of the same thing."""
    least, most = given or (platform.hosts, platform.most_hosts)
    index = platform.host_index if flags.node_rank is None else flags.node_rank
    if platform.source == "WORLD_SIZE" and not given and index is None and most == flags.count:
        least = most = 1  # It was exported for this host's workers.
    master = master or platform.master_for_host(index)
    said = f"{'-n' if given else platform.source} says that there are {most} hosts"
    remedy = "To train on this host alone, pass -n 1."
    if most > 1 and master is None:
        raise UsageError(f"{said}, but not where. Set MASTER_ADDR, or pass --master. {remedy}")
    if index is None and least == most > 1 and not platform.numbers_hosts:
        raise UsageError(f"{said}, but not which this is. Set NODE_RANK, or pass -nr. {remedy}")
    if index is not None and index >= most:
        raise UsageError(f"{said}, so none has the number {index}: they count from 0.")
    restarts = platform.max_restarts if flags.max_restarts is None else flags.max_restarts
    workers = flags.count or platform.workers or default()
    if most == 1:
        return Plan(workers, max_restarts=restarts)
    return Plan(workers, least, most, index, master, restarts)


def doubt_about_hosts(flags: LaunchFlags, env: Mapping[str, str], plan: Plan) -> str | None:
    """Beside NODE_RANK, some of Lightning's pages have WORLD_SIZE count hosts, and some workers."""
    platform = None if flags.nodes or env.get("RANK") else platform_of(env)
    fewer, rest = divmod(plan.hosts, plan.workers)
    could_be_workers = plan.workers > 1 and not rest and (plan.host_index or 0) < fewer
    if not (platform and platform.source == "WORLD_SIZE" and could_be_workers):
        return None
    return (
        f"WORLD_SIZE is taken for {plan.hosts} hosts of {plan.workers} workers. If it counts "
        f"workers, pass -n {fewer}."
    )


def _check_against_launcher(
    flags: LaunchFlags, hosts: int, launcher: str, size: int, local_size: int | None
) -> None:
    name = {"openmpi": "mpirun", "mpich": "mpirun", "env": "The launcher"}.get(launcher, launcher)
    clashes = {
        "-g" if flags.gpus else "-w": flags.count not in (None, local_size or int(size == 1)),
        "-n": flags.nodes is not None and hosts * (local_size or size // hosts) != size,
        "-nr": flags.node_rank is not None,
        "--master": flags.master is not None,
        "--max-restarts": bool(flags.max_restarts),
    }
    for flag in [flag for flag, clash in clashes.items() if clash]:
        raise UsageError(
            f"{name} has already started {size} worker{'s' * (size > 1)}, and this is one of them, "
            f"so {flag} cannot apply. Leave it out, or run instep without that launcher."
        )


def start(
    flags: LaunchFlags, target: Command, device: str | None = None, world_size: int | None = None
) -> None:
    """Run `target` on the workers that `flags` ask for, or here if this process is one."""
    if flags.gpus and device == "cpu":
        raise UsageError("-g contradicts --device cpu. Use -w for CPU workers.")
    # Planned once without a server, so that a wrong flag is reported at once.
    if (plan := make_plan(flags, os.environ, lambda: 1)) is None:
        _check_size(world_size, detect(os.environ).size)
        sys.excepthook = partial(show_briefly, sys.__excepthook__)
        target()
        return
    check_room(plan.workers)
    with closing(Server(not isinstance(target, Script) or target.imports_torch_first())) as server:
        plan = make_plan(flags, os.environ, lambda: (device != "cpu" and server.count_gpus()) or 1)
        assert plan is not None
        if (flags.gpus or device in ("cuda", "xpu")) and (
            gpus := server.count_gpus()
        ) < plan.workers:
            raise hardware.too_few_gpus(plan.workers, gpus, "this host")
        _check_size(world_size, plan.hosts * plan.workers)
        if doubt := doubt_about_hosts(flags, os.environ, plan):
            notice(doubt)
        if plan.is_elastic:
            from instep.launcher.elastic import supervise_elastic  # It imports torch.

            outcome = supervise_elastic(server, plan, pickled(target))
        else:
            outcome = supervise(server, plan, pickled(target))
    if outcome.error is not None:
        raise outcome.error
    sys.exit(outcome.status)


def _check_size(stated: int | None, actual: int) -> None:
    if stated not in (None, actual):
        raise UsageError(
            f"--world_size is {stated}, but the job has {actual} worker{'s' * (actual > 1)}. "
            "Correct it or leave it out."
        )
