"""The reducer of a sharded model. No worker holds more than two units' whole gradients.

When a backward pass has finished a unit, each worker is sent its rows of that gradient, while the
pass goes on. The header, the buffers and the parameters that are not sharded go through a flat
reducer as usual.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from instep.base.batches import LocalBatch, MicroBatch
from instep.base.means import Values
from instep.comm.collectives.group import Group
from instep.device import gradient_nodes
from instep.errors import UsageError
from instep.parallel.accumulator import FlatAccumulator
from instep.parallel.flat import flat_dtype
from instep.parallel.flat_reducers import FlatReducer
from instep.parallel.reducer import Empty, PassEnd, Reduced
from instep.parallel.sharded import guards
from instep.parallel.sharded.sums import RunningSum, TreeSum
from instep.parallel.sharded.units import Unit
from instep.tensors import shards


class _Bucket:
    """A unit's trained parameters. Each has room for its largest shard, one after the other."""

    def __init__(
        self, unit: Unit, positions: Mapping[Any, int], dtype: torch.dtype, exact: bool
    ) -> None:
        self.unit = unit
        pairs = zip(unit.shards, unit.gathered, strict=True)
        #: By their position among the reducer's parameters.
        self.shards = {positions[shard]: shard for shard in unit.shards if shard in positions}
        self.gathered = {positions[shard]: whole for shard, whole in pairs if shard in positions}
        lengths = [unit.mesh.padded_length(shard) for shard in self.shards.values()]
        ends = list(accumulate(lengths))
        self._spans = {
            i: range(e - n, e) for i, n, e in zip(self.shards, lengths, ends, strict=True)
        }
        total = torch.zeros(ends[-1], dtype=dtype, device=unit.shards[0].device)
        self.sum: TreeSum | RunningSum = TreeSum(total) if exact else RunningSum(total)
        self._gradients: dict[int, torch.Tensor] = {}

    def gradient(self, index: int) -> torch.Tensor:
        shard, own = self.shards[index], shards.local(self.shards[index])
        if index not in self._gradients or shard.dtype != self.sum.total.dtype:
            rows = self.sum.total[self._spans[index].start :][: own.numel()].view(own.shape)
            self._gradients[index] = shards.from_rows(rows.to(shard.dtype), shard.shape, shard)
        return self._gradients[index]

    def fill(self, gradients: Mapping[int, torch.Tensor], outbox: torch.Tensor, start: int) -> None:
        """Row i of `outbox` becomes a slice of shard i."""
        for index, span in self._spans.items():
            low, high = max(start, span.start), min(start + outbox.shape[1], span.stop)
            if low >= high:
                continue
            into = outbox[:, low - start : high - start]
            wanted = slice(low - span.start, high - span.start)
            flat = gradients[index].view(-1) if index in gradients else into.new_empty(0)
            whole = len(flat) // len(span)
            into[:whole] = flat[: whole * len(span)].view(whole, len(span))[:, wanted]
            if whole < len(into):
                last = flat[whole * len(span) :][wanted]
                into[whole:] = 0
                into[whole, : len(last)] = last


class ShardedReducer:
    """`make_flat` makes the reducer for a list of parameters that every worker has whole."""

    def __init__(
        self,
        group: Group,
        roots: list[Unit],
        units: Sequence[Unit],
        parameters: Sequence[torch.Tensor],
        exact: bool,
        gathers_in_bf16: bool,
        make_flat: Callable[[Sequence[torch.Tensor]], FlatReducer],
    ) -> None:
        self._group, self._roots, self.exchange = group, roots, roots[0].exchange
        self._exact, self._parameters, dtype = exact, parameters, flat_dtype(parameters)
        positions = {parameter: index for index, parameter in enumerate(parameters)}
        self.buckets = {
            unit: _Bucket(unit, positions, dtype, exact)
            for unit in units
            if not positions.keys().isdisjoint(unit.shards)
        }
        self.bucket_of = {i: bucket for bucket in self.buckets.values() for i in bucket.shards}
        self.replicated = [i for i in range(len(parameters)) if i not in self.bucket_of]
        # Its gradient is finite if those of all workers' shards are.
        self._marker = torch.zeros(1, dtype=dtype, device=parameters[0].device)
        self._flat = make_flat([self._marker, *(parameters[i] for i in self.replicated)])
        self._units, self._gathers_in_bf16 = units, gathers_in_bf16
        self._to_all, self._among_hosts = group.channel(), group.host_channel()

    def accumulate(self, batch: LocalBatch) -> Iterator[tuple[MicroBatch, "_Accumulator"]]:
        for unit in self._units:
            guards.check_before_passes(unit)
        self.used = [0.0] * len(self._parameters)
        for bucket in self.buckets.values():
            bucket.sum.begin(batch.global_micro_batches)
            for shard in bucket.shards.values():
                shard.grad = None
        self._nodes = gradient_nodes(whole for unit in self.buckets for whole in unit.gathered)
        self.exchange.open(self._roots, self._receive, self._gathers_in_bf16)
        return self._assign(self._flat.accumulate(batch))

    def _assign(self, flat: Iterator[Any]) -> Iterator[tuple[MicroBatch, "_Accumulator"]]:
        for micro_batch, into in flat:
            accumulator = _Accumulator(self, into, micro_batch.number, self._exact)
            yield micro_batch, accumulator
            accumulator.send_the_rest()
            self.exchange.wave += 1

    def _receive(self, unit: Unit, sending: Mapping[int, int], wave: int, gradients: Any) -> None:
        """In exact mode hosts that each have a copy still add up together, to keep the brackets."""
        bucket, mesh = self.buckets[unit], unit.mesh
        fill = None if gradients is None else partial(bucket.fill, gradients)
        channel, members = mesh.channel, mesh.group.members
        if self._exact and mesh.across:
            channel, members = self._to_all, self._group.members
            fill = fill and partial(_fill_for_all, fill, mesh.group.size, mesh.shard_of_rank)
        if senders := [index for index, rank in enumerate(members) if rank in sending]:
            take = bucket.sum.expect(
                [sending[members[i]] for i in senders], wave * self._group.size
            )
            channel.start_scatter(bucket.sum.total, senders, fill, take, adds=not self._exact)

    def reduce(self, end: PassEnd) -> Reduced:
        self._nodes = []
        self.exchange.close(end.failed)
        with self._group.calls("a sharded pass", shared=False):
            for channel in dict.fromkeys([self._to_all, *(unit.channel for unit in self.buckets)]):
                channel.wait()
        for bucket in self.buckets.values():
            bucket.sum.end()
            if (across := bucket.unit.mesh.across) and not self._exact:
                across.channel().sum(bucket.sum.total)
        self._among_hosts.sum(used := torch.tensor(self.used, dtype=torch.float32, device="cpu"))
        self.used = used.tolist()
        if not end.failed:
            zeros = (bucket.sum.total.sum() * 0 for bucket in self.buckets.values())
            self._flat.add_to_total([sum(zeros, self._marker)])
        return self._flat.reduce(end)

    def set_gradients(self, scale: float | torch.Tensor) -> None:
        self._flat.set_gradients(scale)
        for bucket in self.buckets.values():
            if isinstance(scale, torch.Tensor) or scale != 1:
                bucket.sum.total.mul_(scale)
            for index, shard in bucket.shards.items():
                shard.grad = bucket.gradient(index) if self.used[index] else None

    def discard(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return self._flat.state_dict()

    def load_state_dict(self, state: dict[str, Any], own: bool) -> None:
        self._flat.load_state_dict(state, own)


def _fill_for_all(
    fill: Any, count: int, of_rank: list[int], outbox: torch.Tensor, start: int
) -> None:
    fill(by_shard := outbox.new_empty(count, outbox.shape[1]), start)
    outbox.copy_(torch.stack([by_shard[index] for index in of_rank]))


class _Accumulator:
    """Holds one micro-batch's gradients until their unit is complete."""

    def __init__(
        self, reducer: ShardedReducer, flat: FlatAccumulator, number: int, exact: bool
    ) -> None:
        self._reducer, self._flat, self._number, self._exact = reducer, flat, number, exact
        self.buffer_deltas, self.buffer_flags = flat.buffer_deltas, flat.buffer_flags
        buckets = reducer.buckets.values()
        self._held: dict[_Bucket, dict[int, torch.Tensor]] = {bucket: {} for bucket in buckets}
        self._awaited = {bucket: set(bucket.shards) for bucket in buckets}

    def collect(self, backward: Callable[[], None], empty: Empty) -> None:
        hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrived, index, empty))
            for bucket in self._held
            for index, parameter in bucket.gathered.items()
        ]
        exchange = self._reducer.exchange
        exchange.is_backward = True
        try:
            self._flat.collect(backward, empty)
            guards.check_after_backward([s for b in self._held for s in b.shards.values()])
        finally:
            exchange.is_backward = False
            for hook in hooks:
                hook.remove()

    def _arrived(self, index: int, empty: Empty, parameter: torch.Tensor) -> None:
        bucket = self._reducer.bucket_of[index]
        awaited = self._awaited[bucket]
        if not awaited and self._exact:
            raise UsageError(
                "A sharded parameter got a second gradient in one backward pass, as a shared layer "
                "does under reentrant checkpointing. For exact mode, pass use_reentrant=False."
            )
        self._add(index, parameter.grad, empty)
        parameter.grad = None
        if index in awaited:
            awaited.remove(index)
            if not awaited:
                self._send(bucket)

    def add_gradients(self, gradients: Sequence[torch.Tensor | None], empty: Empty) -> None:
        if gradients:
            self._flat.add_gradients(
                [None, *(gradients[i] for i in self._reducer.replicated)], empty
            )
            for index in self._reducer.bucket_of:
                self._add(index, gradients[index], empty)

    def add_values(self, values: Values) -> None:
        self._flat.add_values(values)

    def _add(self, index: int, gradient: torch.Tensor | None, empty: Empty) -> None:
        if gradient is None:
            return
        bucket = self._reducer.bucket_of[index]
        self._reducer.used[index], held = 1, self._held[bucket]
        if isinstance(empty, torch.Tensor):
            gradient = gradient.masked_fill(empty, 0)
        if index in held:
            gradient = held[index].to(bucket.sum.total.dtype) + gradient
        if empty is not True:
            held[index] = gradient.to_dense().contiguous()

    def _send(self, bucket: _Bucket) -> None:
        gradients, self._held[bucket] = self._held[bucket], {}
        if gradients:
            bucket.unit.exchange.reduce(bucket.unit, self._number, gradients)

    def send_the_rest(self) -> None:
        """The units of which the pass did not use every parameter."""
        self._reducer.exchange.is_backward = True
        for bucket in reversed(self._held):
            self._send(bucket)
        self._reducer.exchange.is_backward = False
