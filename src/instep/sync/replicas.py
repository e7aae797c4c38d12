"""What the trainer needs of a strategy, and the two things that provide it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from instep.comm.compression import Compressor
from instep.comm.group import Group
from instep.step.buffers import Slots, Snapshot
from instep.step.flat import flat_dtype
from instep.sync.strategies import DiLoCo
from instep.world import World


class OneReplica:
    """All-reduce: the workers agree at every step, so nothing is left to do between steps."""

    #: How many replicas there are.
    number = 1

    def __init__(self, world: World) -> None:
        #: The workers whose gradients are added at each step.
        self.group = world.group

    def count(self, loss_count: float) -> None:
        """Note what a pass's loss counted for."""

    def is_due(self, steps: int | None) -> bool:
        """Whether a round ends after this many steps, or with None, at an epoch's end."""
        return False

    def agree(self, call: str) -> None:
        """End the round. Every worker must call it."""

    @contextmanager
    def averaged(self, call: str) -> Iterator[None]:
        """Have the model hold the replicas' average for a while. Every worker must call it."""
        yield

    def shared_state(self) -> dict[str, Any]:
        return {}

    def own_state(self) -> dict[str, Any]:
        return {}

    def load(self, shared: dict[str, Any], own: dict[str, Any] | None) -> None:
        """Without `own`, begin a new round from the model as it is."""


class Rounds(OneReplica):
    """Local SGD and DiLoCo."""

    def __init__(
        self, world: World, model: nn.Module, parameters: Sequence[torch.Tensor], strategy: DiLoCo
    ) -> None:
        self._world, self._strategy = world, strategy
        transport, ranks = world.group.transport, range(world.size)
        replicas = world.hosts if strategy.per_host else [[rank] for rank in ranks]
        self.number = len(replicas)
        self.group = Group(transport, replicas)
        # One worker of each replica crosses the link, and then tells its neighbours.
        self._leaders = [replica[0] for replica in replicas]
        self._across = world.group
        if self.number < world.size:
            alone = [[rank] for rank in ranks if rank not in self._leaders]
            self._across = Group(transport, [self._leaders, *alone])

        self._slots = Slots.of(model)
        self._parameters = parameters
        self._dtype = flat_dtype(parameters)
        self._start = self._read()
        self._stepped = sum(view.numel() for view in self._views()[: len(parameters)])
        self._velocity = torch.zeros_like(self._start[: self._stepped * bool(strategy.momentum)])
        purpose = ("round", self._dtype, len(self._start))
        self._link, self._neighbours = self._across.channel(purpose), self.group.channel(purpose)
        self._compressor = None
        if strategy.compress and self.number > 1:
            link = self._across.network_channel((strategy.compress, *purpose))
            self._compressor = Compressor(strategy.compress, link, self._start[: self._stepped])
        self._count, self._passes = 0.0, 0

    def count(self, loss_count: float) -> None:
        self._count += loss_count
        self._passes += 1

    def is_due(self, steps: int | None) -> bool:
        every = self._strategy.every
        if every == "epoch":
            return steps is None and self._passes > 0
        return steps is not None and steps % every == 0 and self._passes > 0

    def agree(self, call: str) -> None:
        if not self._passes:
            return
        drift = self._mean_drift(call, self._compressor)
        outer = drift[: self._stepped]
        if self._strategy.momentum:
            self._velocity.mul_(self._strategy.momentum).add_(outer)
            outer.add_(self._velocity, alpha=self._strategy.momentum)
        outer.mul_(self._strategy.lr)
        self._write(self._start - drift)
        self._start, self._count, self._passes = self._read(), 0.0, 0

    @contextmanager
    def averaged(self, call: str) -> Iterator[None]:
        if not self._passes or self.number == 1:
            yield
            return
        own, buffers = self._read(), Snapshot(self._slots.counters + self._slots.others)
        self._write(self._start - self._mean_drift(call, None))
        try:
            yield
        finally:
            self._write(own)
            buffers.restore()

    def _mean_drift(self, call: str, compressor: Compressor | None) -> torch.Tensor:
        """How far the replicas have moved this round. Unaveraged buffers become worker 0's."""
        world, unaveraged = self._world, self._slots.counters + self._slots.others
        with world.group.calls(call):
            buffers = [slot.get() for slot in unaveraged] if world.is_main else None
            counts, values = zip(*world.group.gather(call, (self._count, buffers)), strict=True)
            for slot, value in zip(unaveraged, values[0], strict=True):
                slot.put(value)
            total = sum(counts[rank] for rank in self._leaders)
            leads = world.rank in self._leaders
            drift = (self._start - self._read()).mul_(self._count / total if total and leads else 0)
            if compressor and leads:
                compressor.sum(drift[: self._stepped])
            rest = drift[self._stepped :] if compressor else drift
            for channel, part in ((self._link, rest), (self._neighbours, drift)):
                if len(part):
                    channel.start_sum(part)
                    channel.wait()
        return drift

    def _views(self) -> list[torch.Tensor]:
        tensors = [*self._parameters, *(slot.get() for slot in self._slots.statistics)]
        return [torch.view_as_real(t.data) if t.is_complex() else t.data for t in tensors]

    def _read(self) -> torch.Tensor:
        return torch.cat([view.flatten() for view in self._views()]).to(self._dtype)

    def _write(self, values: torch.Tensor) -> None:
        views = self._views()
        for view, part in zip(views, values.split([v.numel() for v in views]), strict=True):
            view.copy_(part.view(view.shape))

    def shared_state(self) -> dict[str, Any]:
        return {"start": self._start, "velocity": self._velocity, "passes": self._passes}

    def own_state(self) -> dict[str, Any]:
        return {"count": self._count, "residual": self._compressor and self._compressor.residual}

    def load(self, shared: dict[str, Any], own: dict[str, Any] | None) -> None:
        self._start = self._read()
        if shared:
            self._velocity.copy_(shared["velocity"])
        if own is not None:
            self._start.copy_(shared["start"])
            self._count, self._passes = own["count"], shared["passes"]
            if self._compressor:
                self._compressor.residual.copy_(own["residual"])
