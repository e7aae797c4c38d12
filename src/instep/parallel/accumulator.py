"""Moves the gradients that autograd makes into a flat buffer, a bucket at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from instep import internals
from instep.base.means import Values
from instep.errors import UsageError
from instep.parallel.flat import Layout, Zeros
from instep.parallel.header import Header
from instep.parallel.reducer import Empty


@dataclass
class Arrivals:
    """What backward passes have shown of the order in which they finish the parameters."""

    #: None once it is no longer wanted.
    order: list[int] | None = field(default_factory=list)
    #: One came twice in a pass, as a layer does that is shared under reentrant checkpointing.
    has_repeated: bool = False
    #: Exact mode has begun to send early, which would change how its two gradients are added.
    forbids_repeats: bool = False


class FlatAccumulator:
    """A large model's gradients are moved and freed as the pass goes, so none is held twice."""

    def __init__(self, layout: Layout, zeros: Zeros, header: Header, arrivals: Arrivals) -> None:
        self._parameters, self._buckets, self._header = layout.parameters, layout.buckets, header
        self.flat = layout.new_buffer(zeros)
        self.buffer_deltas, self.buffer_flags = self.flat.buffer_deltas, self.flat.buffer_flags
        #: If set, it is called with each bucket's number once the bucket is complete.
        self.on_bucket: Callable[[int], None] | None = None
        self._arrivals, self._sparse = arrivals, layout.sparse
        # Clearing a large buffer would take a CPU as long as filling it.
        self._overwrites = layout.device.type == "cpu" and len(layout.buckets) > 1
        #: The parameters whose place still has the last pass's values.
        self._stale: set[int] = set()

    def clear(self) -> None:
        """Call `complete` for a segment before it is read."""
        if self._overwrites:
            self._stale = set(range(len(self._parameters)))
            self.flat.tail.zero_()
        else:
            self.flat.clear()

    def complete(self, segment: int) -> torch.Tensor:
        if self._stale and segment < len(self._buckets):
            for index in self._stale.intersection(self._buckets[segment].parameters):
                self.flat.views[index].zero_()
                self._stale.remove(index)
        return self.flat.segments[segment]

    def collect(self, backward: Callable[[], None], empty: Empty) -> None:
        if len(self._buckets) == 1:
            backward()
            self._move(self._buckets[0].parameters, empty)
            return
        missing = [set(bucket.parameters) for bucket in self._buckets]
        last, order, seen = len(missing) - 1, self._arrivals.order, set()
        watches_all = order is not None or self._arrivals.forbids_repeats

        def arrived(number: int, index: int, _: torch.Tensor) -> None:
            if index in seen and self._arrivals.forbids_repeats:
                raise UsageError(
                    "A parameter got a second gradient in one backward pass, as a shared layer "
                    "does under reentrant checkpointing. For exact mode, pass use_reentrant=False."
                )
            self._arrivals.has_repeated |= index in seen
            seen.add(index)
            if order is not None:
                order.append(index)
            if number == last:
                return
            if not missing[number] and self.on_bucket:
                self._add_late(index, empty)
                return
            missing[number].discard(index)
            if not missing[number]:
                self._move(self._buckets[number].parameters, empty)
                if self.on_bucket:
                    self.on_bucket(number)

        # The hooks last for this pass only, so that the user's own backward calls see none.
        hooks = [
            self._parameters[i].register_post_accumulate_grad_hook(partial(arrived, number, i))
            for number, bucket in enumerate(self._buckets[: None if watches_all else -1])
            for i in bucket.parameters
            if self._parameters[i].requires_grad
        ]
        try:
            backward()
        finally:
            for hook in hooks:
                hook.remove()
        for bucket, waiting in zip(self._buckets, missing, strict=True):
            if waiting:
                self._move(bucket.parameters, empty)

    def add_gradients(self, gradients: Sequence[torch.Tensor | None], empty: Empty) -> None:
        self._add(enumerate(gradients), empty)

    def add_values(self, values: Values) -> None:
        self._header.add_values(values, self.flat)

    def _move(self, indices: Sequence[int], empty: Empty) -> None:
        parameters = self._parameters
        self._add([(index, parameters[index].grad) for index in indices], empty)
        for index in indices:
            parameters[index].grad = None

    def _add_late(self, index: int, empty: Empty) -> None:
        """Its bucket may be gone."""
        parameter: Any = self._parameters[index]
        if index in self._sparse:
            self._move([index], empty)
        elif empty is not True:
            self._header.extras.append((index, _masked(parameter.grad, empty)))
        parameter.grad = None

    def _add(self, gradients: Iterable[tuple[int, Any]], empty: Empty) -> None:
        views, used, places, addends = self.flat.views, self._header.used, [], []
        for index, gradient in gradients:
            if gradient is None:
                continue
            used[index] = 1
            if empty is True:
                continue
            if index in self._sparse:
                if not empty:
                    rows = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
                    self._header.extras.append((index, rows))
                continue
            if empty is not False or gradient.is_sparse:
                gradient = _masked(gradient, empty)
            if index in self._stale:
                self._stale.remove(index)
                torch.add(gradient, 0, out=views[index])  # As from a cleared buffer, with no -0.
            else:
                places.append(views[index])
                addends.append(gradient)
        if places:
            internals.add_each(places, addends)


def _masked(gradient: torch.Tensor, empty: Empty) -> torch.Tensor:
    gradient = gradient.to_dense() if gradient.is_sparse else gradient
    return gradient.masked_fill(empty, 0) if isinstance(empty, torch.Tensor) else gradient
