"""Three reducers for a replicated model. Each adds up one flat buffer over the workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from instep.base.batches import LocalBatch, MicroBatch
from instep.base.means import Key
from instep.comm.collectives.channel import LocalChannel
from instep.comm.collectives.compression import Compressor
from instep.comm.collectives.group import Group
from instep.device import gradient_nodes
from instep.parallel import tree
from instep.parallel.accumulator import Arrivals, FlatAccumulator
from instep.parallel.flat import Layout
from instep.parallel.header import Header
from instep.parallel.reducer import PassEnd, Reduced
from instep.tensors import shards

Assignments = Iterator[tuple[MicroBatch, FlatAccumulator]]


class FlatReducer(ABC):
    """As in DDP, buckets are added over the workers while the last backward pass goes on.

    They are always sent in the same order. One that waits for an unused parameter holds up those
    behind it until the pass ends, so workers agree whatever each of them used.
    """

    def __init__(self, group: Group, layout: Layout, may_overlap: bool = True) -> None:
        self._group, self._layout, self._passes = group, layout, 0
        with group.call("connecting"):
            kind = layout.gradient_dtype, layout.length, *layout.tail
            group.require_same("connecting", {"the tensors to exchange": kind})
            self._channel, self._header = group.channel(), Header(group, layout)
            # A bucket and a sharded model's unit on their way at once could wait for each other.
            may_overlap = may_overlap and not shards.gathers
            self._overlaps = may_overlap and self._channel.overlaps and len(layout.buckets) > 1
            self._arrivals = Arrivals([] if self._overlaps else None)
            self._allocate()

    def _allocate(self) -> None:
        #: Holds this worker's first partial sum, and after the exchange the total.
        self._total = FlatAccumulator(
            self._layout, self._channel.zeros, self._header, self._arrivals
        )
        self._flat = self._total.flat

    @abstractmethod
    def _assign(self, batch: LocalBatch) -> Assignments: ...

    @abstractmethod
    def _add_up(self, segment: int, waits: bool) -> None:
        """Begin its sum over the workers. With `waits`, complete that and all before it."""

    def accumulate(self, batch: LocalBatch) -> Assignments:
        self._header.begin(batch)
        for parameter in self._layout.parameters:
            parameter.grad = None
        if self._passes == 1 and self._overlaps:
            self._follow_arrivals()
        has_hooks = len(self._layout.buckets) > 1
        self._nodes = gradient_nodes(self._layout.parameters) if has_hooks else []
        self._passes, self._sent = self._passes + 1, 0
        self._complete: set[int] = set()
        self._assignments = self._assign(batch)
        return self._assignments

    def _follow_arrivals(self) -> None:
        """Put the buckets in the order in which the first pass finished the parameters."""
        arrivals, layout = self._arrivals, self._layout
        mine = list(dict.fromkeys(arrivals.order or ())), arrivals.has_repeated
        with self._group.call("connecting"):
            order, arrivals.has_repeated = self._group.combine(
                "connecting", mine, lambda a, b: (a[0] or b[0], a[1] or b[1])
            )
            arrivals.order, before = None, list(layout.spans)
            if not arrivals.has_repeated and order != before[: len(order)]:
                layout.arrange(order)
                del self._total, self._flat  # So that two buffers are never held.
                self._allocate()

    def _sending_from(self, accumulator: FlatAccumulator, is_last: bool) -> FlatAccumulator:
        overlaps = is_last and self._overlaps and not self._arrivals.has_repeated
        accumulator.on_bucket = self._on_bucket if overlaps else None
        return accumulator

    def _on_bucket(self, bucket: int) -> None:
        self._complete.add(bucket)
        while self._sent in self._complete:
            self._add_up(self._sent, waits=False)
            self._sent += 1

    def reduce(self, end: PassEnd) -> Reduced:
        for _ in self._assignments if end.failed else ():  # The exchange needs all buffers there.
            pass
        self._nodes, last = [], len(self._flat.segments) - 1
        # Before the header: a worker that has sent these may be held up by its device until then.
        for segment in range(self._sent, last):
            self._add_up(segment, waits=False)
        self._header.write(self._flat, end)
        self._add_up(last, waits=True)
        return self._header.read(self._flat, end)

    def add_to_total(self, gradients: Sequence[torch.Tensor]) -> None:
        """For the first parameters, between the last micro-batch and `reduce`."""
        self._total.add_gradients(gradients, empty=False)

    def set_gradients(self, scale: float | torch.Tensor) -> None:
        sparse: dict[int, torch.Tensor] = {}
        for index, gradient in self._header.extras:
            gradient = gradient.to(self._layout.device)
            if index in self._layout.sparse:
                sparse[index] = sparse[index] + gradient if index in sparse else gradient
            else:
                self._flat.views[index].add_(gradient)
        if isinstance(scale, torch.Tensor) and self._flat.gradient.itemsize < 4:
            # With no dimension it would be rounded.
            self._flat.gradient.mul_(scale.float().view(1))
        elif isinstance(scale, torch.Tensor) or scale != 1:
            self._flat.gradient.mul_(scale)
        # A zero gradient is not None: AdamW would decay a parameter that no worker used.
        parameters = self._layout.parameters
        each = zip(parameters, self._flat.views, self._header.used_by_any, strict=True)
        for index, (parameter, view, used) in enumerate(each):
            if used and index not in self._layout.sparse:
                parameter.grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
        for index, gradient in sparse.items():
            parameters[index].grad = gradient.coalesce() * scale

    def discard(self) -> None:  # noqa: B027 (most keep nothing from pass to pass)
        pass

    def state_dict(self) -> dict[str, Any]:
        """A listed value rounds otherwise than an unlisted one, so the list is state too."""
        return {"listed": {tuple(key): slot for key, slot in self._header.listed.items()}}

    def load_state_dict(self, state: dict[str, Any], own: bool) -> None:
        self._header.listed = {_as_key(key): slot for key, slot in state["listed"].items()}


def _as_key(saved: str | tuple[str, bool]) -> Key:
    """A stored checkpoint may have a name alone, with a suffix for a `Sum`."""
    if isinstance(saved, str):
        return Key(saved.removesuffix("\0sum"), saved.endswith("\0sum"))
    return Key(*saved)


class BucketReducer(FlatReducer):
    def _assign(self, batch: LocalBatch) -> Assignments:
        self._total.clear()
        for each in batch.micro_batches:
            yield each, self._sending_from(self._total, each is batch.micro_batches[-1])

    def _add_up(self, segment: int, waits: bool) -> None:
        (self._channel.sum if waits else self._channel.start_sum)(self._total.complete(segment))


class CompressedReducer(FlatReducer):
    """Sends the gradient in fewer bits once the passes have ended, and the rest as it is."""

    def __init__(self, group: Group, layout: Layout, kind: str) -> None:
        super().__init__(group, layout, may_overlap=False)
        self._compressor = Compressor(kind, group.network_channel(), self._flat.gradient)

    def _assign(self, batch: LocalBatch) -> Assignments:
        self._flat.clear()  # All of it, since a NaN spreads over its block into the gaps.
        return ((micro_batch, self._total) for micro_batch in batch.micro_batches)

    def _add_up(self, segment: int, waits: bool) -> None:
        if waits:
            self._channel.sum(self._flat.tail)
            self._residual_before = self._compressor.residual.clone()
            self._compressor.sum(self._flat.gradient)

    def discard(self) -> None:
        self._compressor.residual.copy_(self._residual_before)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"residual": self._compressor.residual}

    def load_state_dict(self, state: dict[str, Any], own: bool) -> None:
        super().load_state_dict(state, own)
        residual = self._compressor.residual  # The rounding error of one worker's share.
        if own and "residual" in state and state["residual"].shape == residual.shape:
            residual.copy_(state["residual"])


class TreeReducer(FlatReducer):
    """Exact mode: the same additions in the same order, whoever makes them.

    Every partial sum starts from +0, so none is ever -0, and adding an idle worker's zeros or an
    unused parameter's changes no bit.
    """

    def __init__(self, group: Group, layout: Layout, interleaved: bool = False) -> None:
        super().__init__(group, layout)
        self._interleaved = interleaved

    def _follow_arrivals(self) -> None:
        super()._follow_arrivals()
        self._arrivals.forbids_repeats = not self._arrivals.has_repeated

    def _allocate(self) -> None:
        self._stack: list[FlatAccumulator] = []
        super()._allocate()
        self._stack.append(self._total)

    def _assign(self, batch: LocalBatch) -> Assignments:
        shape = batch.global_micro_batches, self._group.size, self._interleaved, batch.deal
        self._brackets = tree.brackets(*shape)
        nodes = tree.subtrees_by_worker(*shape)[self._group.index]
        # An idle worker sends one buffer too, for its flags.
        self._terms = len(nodes) or 1
        if not nodes:
            self._total.clear()
        self._merges: Sequence[int] = ()
        for micro_batch, leaf in zip(
            batch.micro_batches, tree.additions(tuple(nodes)), strict=True
        ):
            for segment in range(len(self._flat.segments) if self._merges else 0):
                self._merge(segment)
            if leaf.depth == len(self._stack):
                zeros = LocalChannel().zeros
                self._stack.append(
                    FlatAccumulator(self._layout, zeros, self._header, self._arrivals)
                )
            if leaf.is_first:
                self._stack[leaf.depth].clear()
            self._header.micro_batch, self._merges = micro_batch.number, leaf.merges
            # The first pass shows whether a parameter comes twice, which must not be sent early.
            is_last = micro_batch is batch.micro_batches[-1] and self._passes > 1
            yield micro_batch, self._sending_from(self._stack[leaf.depth], is_last)

    def _merge(self, segment: int) -> None:
        for depth in self._merges:
            self._stack[depth].complete(segment).add_(self._stack[depth + 1].complete(segment))

    def _add_up(self, segment: int, waits: bool) -> None:
        self._merge(segment)
        terms = [each.complete(segment) for each in self._stack[: self._terms]]
        (self._channel.sum if waits else self._channel.start_sum)(*terms, brackets=self._brackets)
