"""Moves the gradients that autograd makes into a flat buffer, a bucket at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from instep import internals
from instep.errors import UsageError
from instep.means import Values
from instep.parallel.flat import Bucket, Layout, new_flat_buffer
from instep.parallel.header import Header
from instep.parallel.reducer import Empty


class FlatAccumulator:
    """A large model's gradients are moved and freed as the pass goes, so none is held twice."""

    def __init__(self, layout: Layout, buckets: Sequence[Bucket], header: Header) -> None:
        self._parameters, self._buckets, self._header = layout.parameters, buckets, header
        self.flat = new_flat_buffer(layout)
        self.buffer_deltas, self.buffer_flags = self.flat.buffer_deltas, self.flat.buffer_flags
        #: If set, it is called with each bucket's number once the bucket is complete.
        self.on_bucket: Callable[[int], None] | None = None

    @contextmanager
    def collecting(self, empty: Empty) -> Iterator[None]:
        if len(self._buckets) == 1:
            yield
            self._collect(self._buckets[0], empty)
            return
        missing = [set(bucket.parameters) for bucket in self._buckets]

        def arrived(number: int, index: int, _: torch.Tensor) -> None:
            if not missing[number] and self.on_bucket:
                raise UsageError(
                    "A parameter got its gradient twice in one backward pass, after it was sent. "
                    "Pass use_reentrant=False to torch.utils.checkpoint."
                )
            missing[number].discard(index)
            if not missing[number]:
                self._collect(self._buckets[number], empty)
                if self.on_bucket:
                    self.on_bucket(number)

        # The hooks last for this pass only, so that the user's own backward calls see none.
        hooks = [
            self._parameters[i].register_post_accumulate_grad_hook(partial(arrived, number, i))
            for number, bucket in enumerate(self._buckets[:-1])
            for i in bucket.parameters
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        for bucket, waiting in zip(self._buckets, missing, strict=True):
            if waiting:
                self._collect(bucket, empty)

    def add_gradients(self, gradients: Sequence[torch.Tensor | None], empty: Empty) -> None:
        self._add(enumerate(gradients), empty)

    def add_values(self, values: Values) -> None:
        self._header.add_values(values, self.flat)

    def _collect(self, bucket: Bucket, empty: Empty) -> None:
        found = [(index, self._parameters[index].grad) for index in bucket.parameters]
        for index in bucket.parameters:
            self._parameters[index].grad = None
        self._add(found, empty)

    def _add(self, found: Iterable[tuple[int, torch.Tensor | None]], empty: Empty) -> None:
        views, gradients = [], []
        for index, gradient in found:
            if gradient is None:
                continue
            self._header.used[index] = 1
            if gradient.is_sparse:
                gradient = gradient.to_dense()
            if isinstance(empty, torch.Tensor):
                gradient = gradient.masked_fill(empty, 0)
            views.append(self.flat.views[index])
            gradients.append(gradient)
        if views and empty is not True:
            internals.add_each(views, gradients)
