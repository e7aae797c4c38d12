"""Three reducers for a replicated model. Each adds up one flat buffer over the workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from instep.comm.compression import Compressor
from instep.comm.group import Group
from instep.data.plan import LocalBatch, MicroBatch
from instep.parallel import tree
from instep.parallel.accumulator import FlatAccumulator
from instep.parallel.flat import Header, Layout
from instep.parallel.reducer import PassId, Totals

Assignments = Iterator[tuple[MicroBatch, FlatAccumulator]]


class FlatReducer(ABC):
    def __init__(self, group: Group, layout: Layout) -> None:
        self._group, self._layout, self._header = group, layout, Header(group, layout)
        self._buckets = layout.buckets()
        with group.call("connecting"):
            group.require_same(
                "connecting", {"the tensors to exchange": (layout.dtype, *layout.sections)}
            )
            self._channel = group.channel()
            data = self._channel.zeros(sum(layout.sections), layout.dtype, layout.device)
        #: Holds this worker's first partial sum, and after the exchange the total.
        self._total = FlatAccumulator(layout, self._buckets, self._header, data)
        self._flat = self._total.flat

    @abstractmethod
    def _assign(self, batch: LocalBatch) -> Assignments: ...

    @abstractmethod
    def _exchange(self) -> None: ...

    def accumulate(self, batch: LocalBatch) -> Assignments:
        self._header.begin(batch)
        for parameter in self._layout.parameters:
            parameter.grad = None
        self._assignments = self._assign(batch)
        return self._assignments

    def reduce(self, pass_id: PassId, requests: int, checksum: int, failed: bool) -> Totals:
        for _ in self._assignments if failed else ():  # The exchange needs all buffers there.
            pass
        self._header.write(self._flat, pass_id, requests, checksum, failed)
        if not self._group.singleton:
            self._exchange()
        return self._header.read(self._flat, pass_id)

    def add_to_total(self, gradients: Sequence[torch.Tensor]) -> None:
        """For the first parameters, between the last micro-batch and `reduce`."""
        self._total.add_gradients(gradients, empty=False)

    def set_gradients(self, scale: float) -> None:
        sparse: dict[int, torch.Tensor] = {}
        for index, gradient in self._header.extras:
            gradient = gradient.to(self._layout.device)
            if index in self._layout.sparse:
                sparse[index] = sparse[index] + gradient if index in sparse else gradient
            else:
                self._flat.views[index].add_(gradient)
        if scale != 1:
            self._flat.gradient.mul_(scale)
        # A zero gradient is not None: AdamW would decay a parameter that no worker used.
        parameters = self._layout.parameters
        each = zip(parameters, self._flat.views, self._header.used_by_any, strict=True)
        for index, (parameter, view, used) in enumerate(each):
            if used and index not in self._layout.sparse:
                parameter.grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
        for index, gradient in sparse.items():
            parameters[index].grad = gradient.coalesce() * scale

    def state_dict(self) -> dict[str, Any]:
        """A listed value rounds otherwise than an unlisted one, so the list is state too."""
        return {"listed": dict(self._header.listed)}

    def load_state_dict(self, state: dict[str, Any], own: bool) -> None:
        self._header.listed = state["listed"]


class BucketReducer(FlatReducer):
    """As in DDP: buckets are all-reduced while the last backward pass goes on.

    They are always sent in the same order. One that waits for an unused parameter holds up those
    behind it until the pass ends, so workers agree whatever each of them used.
    """

    def __init__(self, group: Group, layout: Layout) -> None:
        super().__init__(group, layout)
        self._slices = [self._flat.data[bucket.start : bucket.stop] for bucket in self._buckets]

    def _assign(self, batch: LocalBatch) -> Assignments:
        self._flat.clear()
        self._complete: set[int] = set()
        self._sent = 0
        for micro_batch in batch.micro_batches:
            overlaps = micro_batch is batch.micro_batches[-1] and not self._total.saw_late_gradient
            self._total.on_bucket = self._send if overlaps else None
            yield micro_batch, self._total

    def _send(self, bucket: int) -> None:
        self._complete.add(bucket)
        # The last bucket has the header, which is not complete yet.
        while self._sent in self._complete and self._sent < len(self._slices) - 1:
            self._channel.start_sum(self._slices[self._sent])
            self._sent += 1

    def _exchange(self) -> None:
        for unsent in self._slices[self._sent : -1]:
            self._channel.start_sum(unsent)
        self._channel.sum(self._slices[-1])


class CompressedReducer(FlatReducer):
    """Sends the gradient in fewer bits once the passes have ended, and the rest as it is."""

    def __init__(self, group: Group, layout: Layout, kind: str) -> None:
        super().__init__(group, layout)
        link = group.network_channel()
        self._compressor = Compressor(kind, link, self._flat.gradient)
        self._rest = self._flat.data[len(self._flat.gradient) :]

    def _assign(self, batch: LocalBatch) -> Assignments:
        self._flat.clear()
        return ((micro_batch, self._total) for micro_batch in batch.micro_batches)

    def _exchange(self) -> None:
        self._channel.sum(self._rest)
        self._compressor.sum(self._flat.gradient)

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
        self._stack, self._interleaved = [self._total], interleaved

    def _assign(self, batch: LocalBatch) -> Assignments:
        self._root = range(batch.global_micro_batches)
        self._nodes = tree.subtrees_by_worker(len(self._root), self._group.size, self._interleaved)
        leaves = {each.number: each for each in batch.micro_batches}
        for depth, node in enumerate(self._nodes[self._group.index]):
            for micro_batch, into in self._add_up(node, depth, leaves):
                self._header.micro_batch = micro_batch.number
                yield micro_batch, into
        if not leaves:
            self._flat.clear()

    def _add_up(self, node: range, depth: int, leaves: dict[int, MicroBatch]) -> Assignments:
        if depth == len(self._stack):
            self._stack.append(FlatAccumulator(self._layout, self._buckets, self._header))
        into = self._stack[depth]
        if len(node) == 1:
            into.flat.clear()
            yield leaves[node.start], into
            return
        left, right = tree.halves(node)
        yield from self._add_up(left, depth, leaves)
        if len(right) == 1:
            yield leaves[right.start], into
        else:
            yield from self._add_up(right, depth + 1, leaves)
            into.flat.data += self._stack[depth + 1].flat.data

    def _exchange(self) -> None:
        # An idle worker sends one buffer too, for its flags.
        mine = [each.flat.data for each in self._stack[: len(self._nodes[self._group.index]) or 1]]
        brackets = tree.brackets(len(self._root), self._group.size, self._interleaved)
        self._channel.sum(*mine, brackets=brackets)
