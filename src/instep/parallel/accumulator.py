"""Moves the gradients that autograd makes into a flat buffer, a bucket at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from instep.means import Values
from instep.parallel.flat import Bucket, Header, Layout
from instep.parallel.reducer import Empty


class FlatAccumulator:
    """A large model's gradients are moved and freed as the pass goes, so none is held twice."""

    def __init__(
        self,
        layout: Layout,
        buckets: Sequence[Bucket],
        header: Header,
        data: torch.Tensor | None = None,
    ) -> None:
        self._parameters, self._buckets, self._header = layout.parameters, buckets, header
        self.flat = layout.new_buffer(data)
        self.buffer_deltas, self.buffer_flags = self.flat.buffer_deltas, self.flat.buffer_flags
        #: If set, it is called with each bucket's number once the bucket is complete.
        self.on_bucket: Callable[[int], None] | None = None
        self.saw_late_gradient, self._sparse = False, layout.sparse

    @contextmanager
    def collecting(self, empty: Empty) -> Iterator[None]:
        if len(self._buckets) == 1:
            yield
            self._collect(self._buckets[0], empty)
            return
        missing = [set(bucket.parameters) for bucket in self._buckets]

        def arrived(number: int, index: int, _: torch.Tensor) -> None:
            if not missing[number] and self.on_bucket:
                # A layer that is used twice under reentrant checkpointing. Its bucket may be gone.
                self._add(index, self._parameters[index].grad, empty, late=True)
                self._parameters[index].grad, self.saw_late_gradient = None, True
                return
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
        for index, gradient in enumerate(gradients):
            self._add(index, gradient, empty)

    def add_values(self, values: Values) -> None:
        self._header.add_values(values, self.flat)

    def _collect(self, bucket: Bucket, empty: Empty) -> None:
        for index in bucket.parameters:
            self._add(index, self._parameters[index].grad, empty)
            self._parameters[index].grad = None

    def _add(self, index: int, gradient: Any, empty: Empty, late: bool = False) -> None:
        if gradient is None:
            return
        self._header.used[index] = 1
        if index in self._sparse:
            if not empty:
                rows = gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1)
                self._header.extras.append((index, rows))
            return
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if isinstance(empty, torch.Tensor):
            gradient = gradient.masked_fill(empty, 0)
        if empty is not True and late:
            self._header.extras.append((index, gradient))
        elif empty is not True:
            self.flat.views[index].add_(gradient)
