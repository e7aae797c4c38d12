"""What the loop gives the user: epochs, and their batches."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

from instep.base.batches import LocalBatch, loaded
from instep.data.source import Source
from instep.errors import UsageError


class Batch:
    """A global batch, to hand to `Trainer.step`. Its samples are spread over the workers."""

    def __init__(self, local: LocalBatch, source: Source) -> None:
        self.local, self.source = local, source

    @property
    def indices(self) -> list[Any] | None:
        """The data set's index of each sample of the global batch, or None for a stream. Local.

        Read it within the epoch that gave the batch.
        """
        return self.source.indices(self.local.number)

    @property
    def micro_batches(self) -> list[Any]:
        """This worker's part, as `loss_fn` gets it. `world.gather` of it gives all parts. Local."""
        return [loaded(each.data) for each in self.local.micro_batches if each.samples]

    def __iter__(self) -> Iterator[Any]:
        raise UsageError(
            "A batch is opaque: pass it to trainer.step, and unpack it in loss_fn. To look at it, "
            "use batch.indices and batch.micro_batches."
        )


class Epoch:
    """The batches that are left of one epoch."""

    def __init__(
        self,
        index: int,
        resumed: bool,
        batches: Callable[[], Generator[Batch, None, None]],
        undo_top: Callable[[], None] | None,
    ) -> None:
        self.index, self._undo_top, self._batches = index, undo_top, batches()
        #: The epoch goes on from its middle, so the code above its batch loop has run before.
        self.resumed = resumed

    def __iter__(self) -> Iterator[Batch]:
        undo, self._undo_top = self._undo_top, None
        if undo:
            undo()
        return self._batches

    def close(self) -> None:
        self._batches.close()

    def __repr__(self) -> str:
        return f"Epoch(index={self.index})"
