"""The strategy seam: which workers hold which weights, and when they agree."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from instep.checkpoint.parts import Part, Selector
from instep.comm.group import Group
from instep.data.plan import LocalBatch
from instep.means import Sums
from instep.parallel.reducer import BufferSizes, Reducer

#: Is called with the whole job's sums of each pass, in order, as soon as they are known.
OnSums = Callable[[Sums], None]


class Strategy(Part, Selector, Protocol):
    """Every worker must make the same calls. As a part, it saves the model and the optimizers."""

    #: The workers whose gradients are added at each step.
    replica: Group

    def start(self) -> None:
        """Begin a new run, from worker 0's weights."""

    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer: ...

    def in_a_pass(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The tensors that autograd knows as those parameters."""

    def clip(self, parameters: Sequence[torch.Tensor], most: float, order: float) -> torch.Tensor:
        """Clip their gradient's norm, and return it from before."""

    def update(self, optimizer: Optimizer) -> None: ...

    def first_micro_batch(self, batch: LocalBatch) -> int | None:
        """The number of the replica's first micro-batch. It may be None on the other workers."""

    def end_pass(self, sums: Sums, count: float) -> None:
        """Take the replica's sums of a backward pass, and what its gradient counted for."""

    def end_failed_pass(self, error: Exception) -> bool:
        """Whether it must count as a skipped step, because other replicas have gone on."""

    def end_round_if_due(self, epoch: int, steps: int, ends_epoch: bool = False) -> None:
        """Follows each step and each epoch, and may come twice for one."""

    def requests_due(self, mine: int, received: int) -> int:
        """The stop and save requests that all workers act on at this step boundary.

        `mine` are this worker's own, and `received` came with the replica's gradient.
        """

    def averaged(self, call: str) -> AbstractContextManager[None]:
        """Within the block, every worker's model is the job's one model."""

    def finish(self, final_weights: Callable[[], dict[str, Any] | None]) -> None:
        """Leave all workers with one model. `final_weights` are an earlier attempt's, if any."""
