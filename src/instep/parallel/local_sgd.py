"""Local SGD and DiLoCo: replicas train apart for a round, and are then averaged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from instep import means, weights
from instep.checkpoint.parts import Restored, Snapshot
from instep.comm.compression import Compressor
from instep.comm.group import Group
from instep.data.plan import LocalBatch
from instep.parallel import drift
from instep.parallel.backlog import Backlog
from instep.parallel.buffers import Buffers, SavedBuffers, merged
from instep.parallel.flat import Layout, flat_dtype
from instep.parallel.flat_reducers import BucketReducer
from instep.parallel.reducer import BufferSizes, Reducer
from instep.parallel.replica import ReplicaState
from instep.parallel.strategy import OnSums
from instep.parallel.whole import WholeModel
from instep.world import World

if TYPE_CHECKING:
    from instep.parallel.sync import DiLoCo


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


class LocalSgdStrategy(WholeModel):
    def __init__(
        self,
        world: World,
        state: ReplicaState,
        on_sums: OnSums,
        backlog: Backlog,
        settings: "DiLoCo",
    ) -> None:
        self._backlog = backlog
        self._world, self._state, self._on_sums, self._settings = world, state, on_sums, settings
        transport, ranks = world.group.transport, range(world.size)
        replicas = world.hosts if settings.per_host else [[rank] for rank in ranks]
        self.replica = Group(transport, replicas)
        # One worker of each replica crosses the link, and then sends to its neighbours.
        self._leaders = [replica[0] for replica in replicas]
        self._has_peers = len(replicas) > 1
        across = world.group
        if len(replicas) < world.size:
            others = [[rank] for rank in ranks if rank not in self._leaders]
            across = Group(transport, [self._leaders, *others])

        self._buffers, self._dtype = (
            Buffers.of(state.model, state.buffer_rules),
            flat_dtype(state.parameters),
        )
        self._unaveraged = self._buffers.counters + self._buffers.added + self._buffers.others
        #: The round's first weights, and the running statistics after them.
        self._start = self._read()
        self._parameter_count = sum(view.numel() for view in self._views()[: len(state.parameters)])
        self._velocity = torch.zeros_like(
            self._start[: self._parameter_count * bool(settings.momentum)]
        )
        self._inter_host, self._intra_host = across.channel(), self.replica.channel()
        self._compressor = None
        if settings.compress and self._has_peers:
            link = across.network_channel()
            self._compressor = Compressor(
                settings.compress, link, self._start[: self._parameter_count]
            )
        self._count, self._passes = 0.0, 0
        self._unshared_sums: list[means.Sums] = []
        self._dropped_round, self._last_round_at = False, -1

    def start(self) -> None:
        self._state.broadcast(self._world.group)
        self._begin_round()

    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer:
        self._state.note_trained(parameters)
        return BucketReducer(
            self.replica, Layout(parameters, *buffers, self._state.sparse_parameters())
        )

    def first_micro_batch(self, batch: LocalBatch) -> int | None:
        if not self._has_peers:
            return batch.first
        filled = [each for each in batch.micro_batches if each.samples] or batch.micro_batches
        return filled[0].number if self.replica.index == 0 and filled else None

    def end_pass(self, sums: means.Sums, count: float) -> None:
        self._count += count
        self._passes += 1
        if self._has_peers:
            self._unshared_sums.append(sums)
        else:
            self._on_sums(sums)

    def end_failed_pass(self, error: Exception) -> bool:
        return self._has_peers

    def end_round_if_due(self, epoch: int, steps: int, ends_epoch: bool = False) -> None:
        every = self._settings.every
        due = ends_epoch if every == "epoch" else not ends_epoch and steps % every == 0
        if due and steps != self._last_round_at:
            self._last_round_at = steps
            self._end_round(f"averaging (epoch {epoch}, step {steps})")

    def requests_due(self, mine: int, received: int) -> int:
        # A replica's gradient does not reach the others, so the watchdog's connection serves.
        watchdog = self._world.job.watchdog
        return watchdog.schedule(mine) if watchdog and self._has_peers else received

    @contextmanager
    def averaged(self, call: str) -> Iterator[None]:
        self._backlog.catch_up()
        if not self._passes or not self._has_peers:
            drift.repair(self._world, self._world.group, self._state.model, call)
            yield
            return
        own, buffers = self._read(), SavedBuffers(self._unaveraged)
        self._write(self._start - self._mean_delta(call, None))
        try:
            yield
        finally:
            self._write(own)
            buffers.restore()

    def finish(self, final_weights: Callable[[], dict[str, Any] | None]) -> None:
        self._end_round("finish")
        drift.repair(self._world, self._world.group, self._state.model, "finish")
        # A run that had ended took an outer step which its last checkpoint does not hold.
        if self._dropped_round and (ended := final_weights()):
            weights.load_plain_state_dict(self._state.model, ended)

    def _end_round(self, call: str) -> None:
        self._backlog.catch_up()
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
        self._start, self._count, self._passes = self._read(), 0.0, 0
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
                start, shares = (
                    self._buffer_starts.get(index, slot.get()),
                    [n / (count or 1) for n in counts],
                )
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
        tensors = [*self._state.parameters, *(slot.get() for slot in self._buffers.statistics)]
        return [torch.view_as_real(t.data) if t.is_complex() else t.data for t in tensors]

    def _read(self) -> torch.Tensor:
        return torch.cat([view.flatten() for view in self._views()]).to(self._dtype)

    def _write(self, values: torch.Tensor) -> None:
        views = self._views()
        for view, part in zip(views, values.split([v.numel() for v in views]), strict=True):
            view.copy_(part.view(view.shape))

    def save(self, snapshot: Snapshot) -> None:
        self._backlog.catch_up()
        snapshot.manifest["replicas"] = len(self._leaders)
        residual = self._compressor and self._compressor.residual
        snapshot.own["round"] = {"count": self._count, "residual": residual}
        outer = {"start": self._start, "velocity": self._velocity, "passes": self._passes}
        snapshot.shared["round"] = outer | {
            "buffers": self._buffer_starts,
            "ended_at": self._last_round_at,
        }
        snapshot.alike.add("round")
        with self.averaged("checkpoint"):
            self._state.save_shared(snapshot, copy=self._has_peers)
        if self._has_peers and self.replica.index == 0:
            snapshot.own["replica"] = self._state.state_dict()

    def _drops_round(self, restored: Restored) -> bool:
        before, now = restored.manifest["replicas"], len(self._leaders)
        return before != now or (restored.resized and now > 1)

    def select(self, restored: Restored) -> None:
        restored.own.pop("replica", None)
        if self._drops_round(restored):
            del restored.own["round"], restored.shared["round"]["start"]
        elif self._has_peers:
            restored.shared.update(restored.workers[self.replica.members[0]].get("replica", {}))

    def load(self, restored: Restored) -> None:
        self._dropped_round, outer = self._drops_round(restored), restored.shared["round"]
        if self._dropped_round:
            self._world.note(
                f"the run had {restored.manifest['replicas']} replicas and now has "
                f"{len(self._leaders)}, so it starts a round from their average."
            )
        self._state.load(restored)
        self._begin_round()
        self._velocity.copy_(outer["velocity"])
        if not self._dropped_round:
            self._start.copy_(outer["start"])
            self._last_round_at = outer.get("ended_at", -1)
            self._buffer_starts |= outer.get("buffers", {})
            self._count, self._passes = restored.own["round"]["count"], outer["passes"]
            if self._compressor:
                self._compressor.residual.copy_(restored.own["round"]["residual"])
