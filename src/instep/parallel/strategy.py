"""The strategy seam: which workers hold which weights, and when they agree.

The methods' bodies are those of a job that is one replica, whose workers each hold all of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.optim import Optimizer

from instep.base.batches import LocalBatch
from instep.base.means import Sums
from instep.base.state import Restored, Snapshot
from instep.parallel.deferred import DeferredWork
from instep.parallel.reducer import BufferSizes, Reducer
from instep.parallel.replica import Replica
from instep.world import World

#: Is called with the whole job's sums of each pass, in order, as soon as they are known.
OnSums = Callable[[Sums], None]


class Strategy(ABC):
    """Every worker must make the same calls."""

    #: How many copies of the weights train apart.
    replicas = 1
    #: Micro-batches are dealt in turn, and not in runs of neighbours.
    deals_in_turn = False

    def __init__(self, world: World, replica: Replica, on_sums: OnSums) -> None:
        self._world, self._replica, self._on_sums = world, replica, on_sums
        #: The workers whose gradients are added at each step.
        self.group = world.group
        self.deferred = DeferredWork()
        replica.broadcast(world.group)

    @abstractmethod
    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer: ...

    @abstractmethod
    def averaged(self, call: str) -> AbstractContextManager[None]:
        """Within the block, every worker's model is the job's one model."""

    def in_a_pass(self, parameters: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The tensors that autograd knows as those parameters."""
        return parameters

    def clip(self, parameters: Sequence[torch.Tensor], most: float, order: float) -> torch.Tensor:
        """Clip their gradient's norm, and return it from before."""
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not any(gradient.is_sparse for gradient in gradients):
            return nn.utils.clip_grad_norm_(parameters, most, order)
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        norm = nn.utils.get_total_norm(values, order)
        for gradient in gradients:
            gradient.mul_((most / (norm + 1e-6)).clamp(max=1))
        return norm

    def update(self, optimizer: Optimizer, step: Callable[[Optimizer], object]) -> None:
        """`step` is `Optimizer.step`, or a faster form of it for whole parameters."""
        step(optimizer)

    def first_micro_batch(self, batch: LocalBatch) -> int | None:
        """The number of the replica's first micro-batch. It may be None on the other workers."""
        return batch.first

    def end_pass(self, sums: Sums, count: float) -> None:
        """Take the replica's sums of a backward pass, and what its gradient counted for."""
        self._on_sums(sums)

    def explain(self, error: Exception) -> None:  # noqa: B027 (most have nothing to add)
        """Add a note to an exception that a pass has raised."""

    def end_round_if_due(self, steps: int, ends_epoch: bool = False) -> None:  # noqa: B027
        """Follows each step and each epoch, and may come twice for one."""

    def finish(self) -> None:
        """Leave all workers with one model."""
        with self.averaged("finish"):
            pass

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest["replicas"] = self.replicas

    def keeps_replicas(self, restored: Restored) -> bool:
        """Whether each replica has the workers that it had, and so can go on as it was."""
        before = restored.manifest["replicas"]
        return before == self.replicas and not (restored.resized and before > 1)

    def select(self, restored: Restored) -> None:  # noqa: B027
        """As `Selector.select`."""

    def load(self, restored: Restored) -> None:  # noqa: B027
        """It comes after the model and the optimizers have loaded."""
