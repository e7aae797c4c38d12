"""Local SGD and DiLoCo: replicas train apart for a round, and are then averaged."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from instep.base import means
from instep.base.batches import LocalBatch
from instep.base.state import Restored, Snapshot
from instep.comm.collectives.compression import Compressor
from instep.comm.collectives.group import Group
from instep.parallel import drift
from instep.parallel.buffers import Buffers, SavedBuffers, merged
from instep.parallel.flat import Layout, flat_dtype
from instep.parallel.flat_reducers import BucketReducer
from instep.parallel.reducer import BufferSizes, Reducer
from instep.parallel.replica import Replica
from instep.parallel.strategy import OnSums, Strategy
from instep.parallel.sync import DiLoCo
from instep.world import World


class _Round(NamedTuple):
    """What some replicas did in a round."""

    weight: float
    #: For each pass.
    sums: list[means.Sums]
    #: For each replica, its weight and the buffers that are not averaged.
    buffers: list[tuple[float, dict[int, torch.Tensor]]]


def _joined(earlier: _Round, later: _Round) -> _Round:
    sums = [dict(each) for each in earlier.sums] or later.sums
    for into, theirs in zip(sums if earlier.sums else (), later.sums, strict=False):
        for name, (total, count) in theirs.items():
            means.add_to(into, name, total, count)
    return _Round(earlier.weight + later.weight, sums, earlier.buffers + later.buffers)


class LocalSgdStrategy(Strategy):
    def __init__(self, world: World, replica: Replica, on_sums: OnSums, settings: DiLoCo) -> None:
        super().__init__(world, replica, on_sums)
        self._settings, transport, ranks = settings, world.group.transport, range(world.size)
        replicas = world.hosts if settings.per_host else [[rank] for rank in ranks]
        self.group, self.replicas = Group(transport, replicas), len(replicas)
        # One worker of each replica crosses the link, and then sends to its neighbours.
        self._leaders = [members[0] for members in replicas]
        self._has_peers = len(replicas) > 1
        across = world.group
        if len(replicas) < world.size:
            others = [[rank] for rank in ranks if rank not in self._leaders]
            across = Group(transport, [self._leaders, *others])

        self._buffers = Buffers.of(replica.model, replica.buffer_rules)
        self._dtype = flat_dtype(replica.parameters)
        self._unaveraged = self._buffers.counters + self._buffers.added + self._buffers.others
        self._begin_round()
        self._parameter_count = sum(
            view.numel() for view in self._views()[: len(replica.parameters)]
        )
        self._velocity = torch.zeros_like(
            self._start[: self._parameter_count * bool(settings.momentum)]
        )
        self._inter_host, self._intra_host = across.channel(), self.group.channel()
        self._compressor = None
        if settings.compress and self._has_peers:
            link = across.network_channel()
            self._compressor = Compressor(
                settings.compress, link, self._start[: self._parameter_count]
            )
        self._unshared_sums: list[means.Sums] = []
        self._last_round_at = -1

    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer:
        layout = Layout(parameters, *buffers, self._replica.sparse_parameters())
        return BucketReducer(self.group, layout)

    def first_micro_batch(self, batch: LocalBatch) -> int | None:
        if not self._has_peers:
            return batch.first
        filled = [each for each in batch.micro_batches if each.samples] or batch.micro_batches
        return filled[0].number if self.group.index == 0 and filled else None

    def end_pass(self, sums: means.Sums, count: float) -> None:
        self._count += count
        self._passes += 1
        if self._has_peers:
            self._unshared_sums.append(sums)
        else:
            self._on_sums(sums)

    def end_round_if_due(self, steps: int, ends_epoch: bool = False) -> None:
        every = self._settings.every
        due = ends_epoch if every == "epoch" else not ends_epoch and steps % every == 0
        if due and steps != self._last_round_at:
            self._last_round_at = steps
            self._end_round(f"averaging (step {steps})")

    @contextmanager
    def averaged(self, call: str) -> Iterator[None]:
        self.deferred.catch_up()
        if not self._passes or not self._has_peers:
            drift.require_one_model(self._world.group, self._replica.model, call)
            yield
            return
        own, buffers = self._read(), SavedBuffers(self._unaveraged)
        self._write(self._start - self._mean_delta(call, None))
        try:
            yield
        finally:
            self._write(own)
            buffers.restore()

    def finish(self) -> None:
        self._end_round("finish")
        super().finish()

    def _end_round(self, call: str) -> None:
        self.deferred.catch_up()
        if not self._passes:
            return
        delta = self._mean_delta(call, self._compressor)
        outer, momentum = delta[: self._parameter_count], self._settings.momentum
        if momentum:
            self._velocity.mul_(momentum).add_(outer)
            outer.add_(self._velocity, alpha=momentum)
        outer.mul_(self._settings.lr)
        self._write(self._start - delta)
        self._begin_round()

    def _begin_round(self) -> None:
        #: The round's first weights, and the running statistics after them.
        self._start = self._read()
        self._count, self._passes = 0.0, 0
        slots = enumerate(self._unaveraged)
        self._buffer_starts = {i: slot.get().clone() for i, slot in slots if slot.rule}

    def _mean_delta(self, call: str, compressor: Compressor | None) -> torch.Tensor:
        """How far the replicas have moved this round. Other buffers are merged by their rules."""
        world = self._world
        leads = world.rank in self._leaders
        with world.group.calls(call):
            slots = enumerate(self._unaveraged)
            buffers = {i: slot.get() for i, slot in slots if world.is_main or slot.rule}
            mine = _Round(0.0, [], [])
            if leads:
                mine = _Round(
                    self._count, self._unshared_sums, [(self._count, buffers)] * bool(buffers)
                )
            count, sums, values = world.group.combine(call, mine, _joined)
            self._unshared_sums = []
            for each in sums:
                self._on_sums(each)
            for index, slot in enumerate(self._unaveraged):
                counts, theirs = zip(
                    *((n, each[index]) for n, each in values if index in each), strict=True
                )
                start = self._buffer_starts.get(index, slot.get())
                shares = [n / (count or 1) for n in counts]
                slot.put(merged(slot.rule, start, theirs, shares))
            share = self._count / count if count and leads else 0
            delta = (self._start - self._read()).mul_(share)
            if compressor and leads:
                compressor.sum(delta[: self._parameter_count])
            rest = delta[self._parameter_count :] if compressor else delta
            for channel, part in ((self._inter_host, rest), (self._intra_host, delta)):
                if len(part):
                    channel.sum(part)
        return delta

    def _views(self) -> list[torch.Tensor]:
        tensors = [*self._replica.parameters, *(slot.get() for slot in self._buffers.statistics)]
        return [torch.view_as_real(t.data) if t.is_complex() else t.data for t in tensors]

    def _read(self) -> torch.Tensor:
        return torch.cat([view.flatten() for view in self._views()]).to(self._dtype)

    def _write(self, values: torch.Tensor) -> None:
        views = self._views()
        for view, part in zip(views, values.split([v.numel() for v in views]), strict=True):
            view.copy_(part.view(view.shape))

    def save(self, snapshot: Snapshot) -> None:
        super().save(snapshot)
        residual = self._compressor and self._compressor.residual
        snapshot.own["round"] = {"count": self._count, "residual": residual}
        outer: dict[str, object] = {
            "start": self._start,
            "velocity": self._velocity,
            "passes": self._passes,
        }
        outer |= {"buffers": self._buffer_starts, "ended_at": self._last_round_at}
        snapshot.shared["round"] = outer
        snapshot.alike.add("round")

    def select(self, restored: Restored) -> None:
        if not self.keeps_replicas(restored):
            del restored.own["round"], restored.shared["round"]["start"]

    def load(self, restored: Restored) -> None:
        outer = restored.shared["round"]
        self._begin_round()
        self._velocity.copy_(outer["velocity"])
        if not self.keeps_replicas(restored):
            self._world.note(
                f"the run had {restored.manifest['replicas']} replicas and now has "
                f"{self.replicas}, so it starts a round from their average."
            )
            return
        self._start.copy_(outer["start"])
        self._last_round_at = outer.get("ended_at", -1)
        self._buffer_starts |= outer.get("buffers", {})
        self._count, self._passes = restored.own["round"]["count"], outer["passes"]
        if self._compressor:
            self._compressor.residual.copy_(restored.own["round"]["residual"])
