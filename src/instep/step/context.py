"""What a step tells its loss and its hooks about one backward pass over a global batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from instep.data.plan import LocalBatch, MicroBatch
from instep.parallel.merging import BufferMerger
from instep.parallel.reducer import PassId

LossFunction = Callable[[Any, Any], Any]


class Pass(NamedTuple):
    id: PassId
    #: The batches that this trainer has been given, with this one. A resume counts from 1 again.
    age: int
    batch: LocalBatch
    loss_fn: LossFunction
    #: The loss's total is multiplied by `scale` and divided by `divisor`. A `Sum` is not divided.
    scale: float
    divisor: int
    #: The number of the replica's first micro-batch. It may be None on the other workers.
    first: int | None
    buffers: BufferMerger
    #: Seeds the global generators from this pass and a key, such as a micro-batch's number.
    seed: Callable[..., None]
    #: The hooks that take part in this pass.
    hooks: list["Hook"]
    #: Values that the forward pass has shared with other workers, whose losses depend on them.
    #: The backward pass must reach them even where this worker has nothing to learn.
    shared: list[torch.Tensor]

    def enter(self, micro_batch: MicroBatch) -> None:
        """Call it before each forward pass."""
        self.seed(*self.id, micro_batch.number)
        for hook in self.hooks:
            hook.before_forward(micro_batch)


class Hook:
    """Work around the micro-batches that only some models or some steps need."""

    #: `begin` is not called before this `Pass.age`, unless the epoch or the batch's size changes.
    wakes_at: float = 0

    def begin(self, this: Pass) -> bool:
        """Whether it takes part in this pass. Every worker calls it, so it may be a collective."""
        return True

    def before_forward(self, micro_batch: MicroBatch) -> None:
        """A loss with two passes calls it twice."""

    def see_bare_loss(self, loss: torch.Tensor, micro_batch: MicroBatch) -> None:
        """A scalar that the user returned without a count, while it still has its graph."""

    def after_backward(self, micro_batch: MicroBatch) -> None:
        """The model's buffers are still as this micro-batch left them."""

    def end_micro_batches(self) -> Sequence[int]:
        """Also called after an error. Returns numbers that must be equal on all workers."""
        return ()

    def after_reduction(self, applied: bool | torch.Tensor, equal: bool) -> None:
        """Every worker calls it, unless the pass failed. `equal` is about those numbers.

        `applied` may be on a device, for which the host waits if it is read.
        """
