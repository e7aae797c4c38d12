"""The source seam: a worker's micro-batches from a position in an epoch, and that position."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

from instep.base import rng
from instep.base.batches import Cut, LoadFailure, LocalBatch, MicroBatch
from instep.base.generators import generators_in
from instep.base.speeds import Speeds
from instep.base.state import Restored, Snapshot
from instep.data.collation import holds_lists_of_numbers
from instep.data.loader import Loader
from instep.data.plan import Splitter
from instep.device import to_device
from instep.errors import DataError
from instep.tensors import nested
from instep.world import World


class Source(ABC):
    """The position is the source's own, and a part of each checkpoint. The loop never reads it."""

    def __init__(
        self,
        world: World,
        loader: Loader,
        training: bool,
        min_samples: int,
        interleaves: bool,
        speeds: Speeds | None = None,
    ) -> None:
        self._world, self._loader, self._training = world, loader, training
        self._rng = rng.ForkedRng(world.device, generators_in(loader.batch_transform))
        self._cut: Cut = "micro_batch" if loader.micro_batch else "workers"
        self._cut = self._cut if loader.sizes is None else "sizes"
        self._may_note = training and loader.collate_fn is None
        micro_batch = loader.micro_batch
        if world.exact and micro_batch is None:
            micro_batch = loader.global_batch or 2**62  # Whole batches ignore the worker count.
        self._split = Splitter(
            micro_batch,
            world.size,
            world.rank,
            min_samples,
            not training,
            interleaves,
            world.exact,
            speeds,
        )
        #: Batches that the loop has taken. Those that are only prefetched do not count.
        self._taken = 0
        #: Those of the earlier epochs.
        self._before = 0
        self.next_epoch()

    @abstractmethod
    def _load(self, skip: int) -> Iterator[LocalBatch]:
        """This worker's part of each global batch after the first `skip`."""

    def begin(self, epoch: int) -> str | None:
        """Fix an epoch's order. Returns a digest of it, if the workers must compare theirs."""
        self._epoch = epoch
        self._seed = (self._world.seed, "train" if self._training else "evaluate", epoch)
        return None

    def batches(self) -> Generator[LocalBatch, None, None]:
        """The rest of that epoch, on the device. The position moves past each as it is taken."""
        is_ready = self._world.device.type == "cpu" and self._loader.batch_transform is None
        for batch in self._load(self._taken):
            if self._may_note:
                self._note_lists(batch)
            if not is_ready:
                batch.micro_batches[:] = [
                    self.finished(each, self._seed) for each in batch.micro_batches
                ]
            self._taken = batch.number + 1
            yield batch if self._cut == batch.cut else batch._replace(cut=self._cut)
        if self._training and not self._taken:
            raise DataError(
                f"Epoch {self._epoch} has no batch. A stream or sampler must start afresh each "
                "time it is iterated, and with drop_last give at least one whole batch."
            )

    def finished(self, micro_batch: MicroBatch, key: rng.Key) -> MicroBatch:
        """A collated micro-batch on the device, after the loader's `batch_transform`."""
        data, device = micro_batch.data, self._world.device
        if not micro_batch.samples or type(data) is LoadFailure:
            return micro_batch
        try:
            if device.type != "cpu":
                data = nested.map_tensors(data, partial(to_device, device=device))
            if self._loader.batch_transform is not None:
                with self._rng:
                    self._rng.seed(*key, "transform", micro_batch.position)
                    data = self._loader.batch_transform(data)
        except Exception as error:
            data = LoadFailure(error)
        return micro_batch._replace(data=data)

    def indices(self, number: int) -> list[Any] | None:
        """The data set's indices of one of this epoch's global batches, if it has any."""
        return None

    def start_of(self, number: int) -> int | None:
        """The position of that batch's first sample, where `indices` knows its samples."""
        return None

    def _note_lists(self, batch: LocalBatch) -> None:
        self._may_note = False
        if any(holds_lists_of_numbers(each.data) for each in batch.micro_batches[:1]):
            self._world.note(
                "a sample holds a list of numbers, which stays a list with a row for each sample. "
                "For torch's rule, which makes a tensor of each position, pass "
                "collate_fn=default_collate to the Loader."
            )

    def move(self, batches: int) -> None:
        """Move the position, as to before the last batch where that was not trained on."""
        self._taken += batches

    def next_epoch(self) -> None:
        """Move the position to the start of the next epoch."""
        self._before, self._taken = self._before + self._taken, 0

    def join(self, outputs: list[tuple[int, Any]]) -> Any:
        """All workers' outputs, each with its micro-batch's position, in the data set's order."""
        return self.join_batch(outputs)

    def join_batch(self, outputs: list[tuple[int, Any]]) -> Any:
        """The same for one global batch, in the order in which the loader gave its samples."""
        return nested.join([output for _, output in sorted(outputs, key=lambda each: each[0])])

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared |= {"batch": self._taken, "samplers": [], "order": None}
        snapshot.shared["earlier_batches"] = self._before

    def select(self, restored: Restored) -> None:  # noqa: B027 (most have nothing to leave out)
        pass

    def load(self, restored: Restored) -> None:
        self._taken = restored.shared["batch"]
        self._before = restored.shared.get("earlier_batches", 0)
