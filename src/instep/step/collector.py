"""Moves the gradients that autograd makes into the flat buffer, a bucket at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch

from instep.errors import UsageError
from instep.step.flat import Bucket, Flat


class Collector:
    """A large model's gradients are moved and freed as the pass goes, so none is held twice."""

    def __init__(
        self, parameters: Sequence[torch.Tensor], buckets: Sequence[Bucket], used: np.ndarray
    ) -> None:
        self._parameters, self._buckets, self._used = parameters, buckets, used

    def backward(
        self,
        loss: torch.Tensor,
        weight: torch.Tensor,
        into: Flat,
        *,
        void: bool | torch.Tensor,
        only_mine: bool,
        finished: Callable[[int], None] | None,
    ) -> None:
        """Add the gradient of `weight * loss`, unless it is `void` (and then perhaps NaN)."""
        inputs = self._parameters if only_mine else None
        if len(self._buckets) == 1:
            torch.autograd.backward(loss, weight, inputs=inputs)
            self._collect(self._buckets[0], into, void)
            return
        missing = [set(bucket.parameters) for bucket in self._buckets]

        def arrived(number: int, index: int, _: torch.Tensor) -> None:
            if not missing[number] and finished:
                raise UsageError(
                    "A parameter got its gradient twice in one backward pass, after it was sent. "
                    "Pass use_reentrant=False to torch.utils.checkpoint."
                )
            missing[number].discard(index)
            if not missing[number]:
                self._collect(self._buckets[number], into, void)
                if finished:
                    finished(number)

        # The hooks last for this pass only, so that the user's own backward calls see none.
        hooks = [
            self._parameters[index].register_post_accumulate_grad_hook(
                partial(arrived, number, index)
            )
            for number, bucket in enumerate(self._buckets[:-1])
            for index in bucket.parameters
        ]
        try:
            torch.autograd.backward(loss, weight, inputs=inputs)
        finally:
            for hook in hooks:
                hook.remove()
        for bucket, waiting in zip(self._buckets, missing, strict=True):
            if waiting:
                self._collect(bucket, into, void)

    def _collect(self, bucket: Bucket, into: Flat, void: bool | torch.Tensor) -> None:
        found = [(index, self._parameters[index].grad) for index in bucket.parameters]
        for index in bucket.parameters:
            self._parameters[index].grad = None
        self.add(found, into, void)

    def add(
        self,
        found: Iterable[tuple[int, torch.Tensor | None]],
        into: Flat,
        void: bool | torch.Tensor,
    ) -> None:
        views, gradients = [], []
        for index, gradient in found:
            if gradient is None:
                continue
            self._used[index] = 1
            if gradient.is_sparse:
                gradient = gradient.to_dense()
            if isinstance(void, torch.Tensor):
                gradient = gradient.masked_fill(void, 0)
            views.append(into.views[index])
            gradients.append(gradient)
        if views and void is not True:
            torch._foreach_add_(views, gradients)
