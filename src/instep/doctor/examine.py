"""Who is there, how fast the links are, and whether a sum comes out right."""

import os
import platform
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

import instep
from instep.doctor.trial import try_training
from instep.errors import MismatchError, name_workers
from instep.world import World

_PINGS = 20
_LARGE = 4 << 20
# Each host's link to every other is measured up to this many hosts; beyond, to host 0 only.
_ALL_PAIRS = 8
_FAST, _SLOW = 5e9, 5e8  # Bits a second.


def examine(device: str | None, timeout: float) -> None:
    world = instep.init(device=device, timeout=timeout)
    advice = _list_workers(world)
    speeds = _measure_links(world)
    _check_all_reduce(world)
    try_training(world)
    if speeds:
        advice.append(recommend(min(speeds)))
        advice.append(
            "The hosts talk through the interfaces above. If there is a faster one, name it in "
            "GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        )
    world.print("\nAdvice")
    for line in advice or ["Nothing needs setting."]:
        world.print(f"  {line}")


def recommend(bits_per_second: float) -> str:
    seconds = 10e6 * 32 / bits_per_second
    cost = f"All-reducing 10 M parameters takes about {seconds:.2g} s on the slowest link."
    if bits_per_second >= _FAST:
        return f"{cost} Keep the default, --sync allreduce."
    if bits_per_second >= _SLOW:
        return f"{cost} If a step is shorter than that, add --compress bf16 or use --sync diloco."
    return f"{cost} Use --sync diloco --sync-every 100 --per-host, or DiLoCo(100, per_host=True)."


def _list_workers(world: World) -> list[str]:
    versions = {"instep": instep.__version__, "Python": platform.python_version()}
    versions |= world.arithmetic()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "chosen by gloo")
    workers = world.gather((versions, str(world.device), interface))
    hosts = len(world.hosts)
    world.print(
        f"{world.size} worker{'s' * (world.size > 1)} on {hosts} host{'s' * (hosts > 1)}, "
        f"launcher: {world.job.launcher}\n"
    )
    for ranks in world.hosts:
        facts, _, interface = workers[ranks[0]]
        devices = ", ".join(dict.fromkeys(workers[rank][1] for rank in ranks))
        world.print(
            f"{world.job.host_names[ranks[0]]}: {name_workers(ranks)} on {devices}, interface "
            f"{interface}\n  {', '.join(f'{name} {value}' for name, value in facts.items())}"
        )
    differences: dict[str, str] = {}
    for rank, (facts, _, _) in enumerate(workers):
        for name in facts:
            if facts[name] != (first := workers[0][0][name]):
                differences.setdefault(
                    name,
                    f"{name} differs: {first} on worker 0, {facts[name]} on worker {rank}. "
                    "Exact mode needs equal torch versions, processors and threads.",
                )
    return list(differences.values())


def _measure_links(world: World) -> list[float]:
    """One link at a time, between the first workers of two hosts."""
    firsts = [ranks[0] for ranks in world.hosts]
    starts = firsts if len(firsts) <= _ALL_PAIRS else firsts[:1]
    speeds: list[float] = []
    for a, b in [(a, b) for a in starts for b in firsts if a < b]:
        measured: Any = None
        with world.group.calls("measuring a link"):
            if world.rank in (a, b):
                peer = a + b - world.rank
                trips = [_send_and_confirm(world.rank == a, peer, 1) for _ in range(_PINGS)]
                large = min(_send_and_confirm(world.rank == a, peer, _LARGE) for _ in range(2))
                measured = statistics.median(trips), 8 * _LARGE / large
        latency, speed = world.gather(measured)[a]
        names = world.job.host_names
        title = "" if speeds else "\nLinks\n"
        world.print(
            f"{title}  {names[a]} - {names[b]}   round trip {latency * 1e3:.2f} ms, "
            f"{speed / 1e6:.0f} Mbit/s"
        )
        speeds.append(speed)
    return speeds


def _send_and_confirm(sends: bool, peer: int, size: int) -> float:
    data, receipt = torch.zeros(size, dtype=torch.uint8), torch.zeros(1, dtype=torch.uint8)
    began = time.perf_counter()
    if sends:
        dist.send(data, peer)
        dist.recv(receipt, peer)
    else:
        dist.recv(data, peer)
        dist.send(receipt, peer)
    return time.perf_counter() - began


def _check_all_reduce(world: World) -> None:
    channel = world.group.channel()
    pattern = (torch.arange(_LARGE // 4, device=world.device) % 7).float()
    expected = pattern * (world.size * (world.size + 1) // 2)
    for _ in range(2):  # The first one sets up connections.
        values = pattern * (world.rank + 1)
        with world.group.calls("a checked all-reduce"):
            began = time.perf_counter()
            channel.sum(values)
            right = torch.equal(values, expected)
        seconds = time.perf_counter() - began
    if wrong := [rank for rank, theirs in enumerate(world.gather(not right or None)) if theirs]:
        raise MismatchError(
            f"An all-reduce gave a wrong sum on {name_workers(wrong)}. Suspect that hardware."
        )
    world.print(f"\nAll-reduce of 4 MB through {channel.name}: correct, {seconds * 1e3:.1f} ms")
