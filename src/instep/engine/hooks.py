"""What a loss and the hooks know of one backward pass over a global batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from instep.base.batches import LocalBatch, MicroBatch
from instep.engine.merging import BufferMerger
from instep.parallel.reducer import PassId

LossFunction = Callable[[Any, Any], Any]


def identity_of(function: Any) -> Any:
    """The same for a lambda or a partial that the loop makes anew at each step."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__code__", None) or type(function)


@dataclass(slots=True)
class Pass:
    id: PassId
    #: The steps that this process has begun, with this one.
    age: int
    batch: LocalBatch
    #: None where the loop runs the model itself.
    loss_fn: LossFunction | None
    #: The loss's total is multiplied by `scale` and divided by `divisor`. A `Sum` is not divided.
    scale: float | torch.Tensor
    divisor: int
    #: The number of the replica's first micro-batch. It may be None on the other workers.
    first: int | None
    buffers: BufferMerger
    #: Seeds the global generators from a key, such as this pass and a micro-batch's number.
    seed: Callable[..., None]
    #: The hooks that take part in this pass.
    hooks: list["Hook"] = field(default_factory=list)
    #: Whether the workers exchange values within the forward pass.
    exchanges: bool = False
    #: Whether `loss_fn` keeps state, as in `carried()`, which a replay would leave out.
    carries: bool = False
    #: Values that the forward pass has shared with other workers, whose losses depend on them.
    #: The backward pass must reach them even where this worker has nothing to learn.
    shared: list[torch.Tensor] = field(default_factory=list)
    #: The latest micro-batch's, after its backward pass.
    loss: torch.Tensor | None = None
    #: For a `GlobalLoss`, the rows that each micro-batch gave, by its number.
    rows: dict[int, int] = field(default_factory=dict)

    def enter(self, micro_batch: MicroBatch) -> None:
        """Call it before each forward pass."""
        self.seed(*self.id, micro_batch.number)
        for hook in self.hooks:
            hook.before_forward(micro_batch)


class Hook:
    """Work around the micro-batches that only some models or some steps need."""

    #: `begin` is not called before this `Pass.age`, unless the epoch or the batch's cut changes.
    wakes_at: float = 0

    def begin(self, this: Pass) -> bool:
        """Whether it takes part in this pass. Every worker calls it, so it may be a collective."""
        return True

    def before_forward(self, micro_batch: MicroBatch) -> None:
        """A loss with two passes calls it twice."""

    def between_passes(self) -> None:
        """A loss with two passes has ended its first, perhaps in an error."""

    def after_backward(self, micro_batch: MicroBatch) -> None:
        """The model's buffers are still as this micro-batch left them."""

    def end_micro_batches(self) -> Sequence[int]:
        """Also called after an error. Returns numbers that must be equal on all workers."""
        return ()

    def check(self, equal: bool) -> None:
        """After the reduction, on every worker. `equal` is about those numbers.

        It may refuse the pass, with the same error on all workers. Nothing is applied yet.
        """

    def commit(self, applied: bool | torch.Tensor) -> None:
        """The pass stands. `applied` may be on a device, for which the host waits if it is read."""

    def abandon(self) -> None:
        """The pass has failed or is refused."""


class Repeat(Exception):
    """A hook's `check` wants the pass run again. It counts for nothing, on any replica."""
