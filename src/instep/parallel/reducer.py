"""What a step needs in order to add its micro-batches up over the workers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from instep.base.batches import LocalBatch, MicroBatch
from instep.base.means import Key, Sums, Values
from instep.device import Mark

#: Whether a micro-batch's loss has a count of 0. Its gradient may then be NaN, and is dropped.
Empty = bool | torch.Tensor


class PassId(NamedTuple):
    """Which backward pass of the run this is. It seeds the pass, and shows workers out of step."""

    #: -1 under a loop that has no epochs, where `batch` counts the steps before this one.
    epoch: int
    batch: int
    #: Above 0 where a batch is stepped again, as in a GAN.
    repeat: int

    def __str__(self) -> str:
        again = f", backward pass {self.repeat + 1}" if self.repeat else ""
        if self.epoch < 0:
            return f"step {self.batch + 1}{again}"
        return f"step (epoch {self.epoch}, batch {self.batch}{again})"


class BufferSizes(NamedTuple):
    """The room for the statistics' changes, and for a flag for each other buffer."""

    deltas: int
    flags: int


class PassEnd(NamedTuple):
    """What a worker tells the others of its pass."""

    id: PassId
    #: Bits that are or-ed over the workers, such as requests to stop or save.
    requests: int
    checksum: int
    failed: bool
    #: The host needs the numbers at once, even if it has to wait for its device.
    reads_now: bool


class HostSums(NamedTuple):
    """A pass's loss and other values, added over the replica's workers."""

    values: Sums
    gradient_is_finite: bool
    buffer_flags: Sequence[float]


class PendingSums(NamedTuple):
    """The same while a device is still computing them. The next pass overwrites the tensors."""

    #: The total and the count, of a mean and of a `Sum`.
    losses: dict[Key, torch.Tensor]
    #: It is finite if the gradient is.
    check: torch.Tensor
    #: Waits for the device.
    read: Callable[[], HostSums]
    #: The end of this worker's own passes, and of the exchange.
    computed: Mark
    exchanged: Mark


class Reduced(NamedTuple):
    """What a reduction gives besides the gradient. It is equal on all workers of a replica."""

    sums: HostSums | PendingSums
    samples: float
    requests: int
    #: A worker's pass raised an exception, so the rest means nothing.
    failed: bool
    #: All workers gave the same `checksum`.
    equal: bool
    buffer_deltas: torch.Tensor


class Accumulator(Protocol):
    """Where the results of one micro-batch are added."""

    buffer_deltas: torch.Tensor
    buffer_flags: torch.Tensor

    def collect(self, backward: Callable[[], None], empty: Empty) -> None:
        """Run a backward pass, and add the gradients that it leaves in `.grad`."""

    def add_gradients(self, gradients: Sequence[torch.Tensor | None], empty: Empty) -> None:
        """Add a gradient, or None, for each parameter."""

    def add_values(self, values: Values) -> None: ...


class Reducer(Protocol):
    """Serves one list of parameters. Every worker of a replica calls the first three in order."""

    def accumulate(self, batch: LocalBatch) -> Iterator[tuple[MicroBatch, Accumulator]]:
        """Each micro-batch, with the place for its results."""

    def reduce(self, end: PassEnd) -> Reduced:
        """After a failure, `accumulate` need not have been iterated to its end."""

    def set_gradients(self, scale: float | torch.Tensor) -> None:
        """Put the summed gradient, times `scale`, into `.grad`."""

    def discard(self) -> None:
        """The pass that was just reduced counts for nothing."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], own: bool) -> None:
        """Unless it is `own`, another worker saved the state."""
