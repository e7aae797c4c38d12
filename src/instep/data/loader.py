"""`Loader`: a description of the batches, with no mention of a rank."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from instep.base import rng
from instep.base.generators import generators_in
from instep.data import plan
from instep.data.lanes.stream import Stream
from instep.data.orders import MOST_LISTED
from instep.data.schedule import Schedule
from instep.device import CPU
from instep.errors import DataError, UsageError, whole_number
from instep.tensors import checksums

DATALOADER_REMEDY = (
    "Pass the data set itself, and instep splits it:\n"
    "  instep.Loader(dataset, global_batch=256, shuffle=True, collate_fn=..., num_workers=...)"
)


class Loader:
    """Describes the global batches of a data set. Making one is local, and loads nothing.

    Args:
        dataset: A `TensorDataset` (the fast path), any other map-style data set, a `Stream`,
            or an `IterableDataset`.
        global_batch: The samples in a step, over all workers. It need not divide by anything.
            A dict such as {0: 64, 1000: 256} gives it from each of those steps on.
        micro_batch: The most samples in one forward pass. With it, dropout masks and BatchNorm
            groups do not depend on the number of workers.
        shuffle: A new order in each epoch, drawn from the seed.
        drop_last: Leave out an epoch's last, smaller batch. Evaluation never does.
        sampler: An ordinary one-process sampler, which gives the global order.
        batch_sampler: Gives whole global batches, in place of `global_batch`.
        collate_fn: Makes a micro-batch from a list of samples.
        num_workers: Loader processes for each worker. An `IterableDataset` uses at most one.
        batch_transform: Runs on each micro-batch, on the device, under that micro-batch's seed.
        sharded: The stream has split itself among the workers, and may end unevenly.
        sizes: For each sample its size, such as its tokens.
        micro_budget: Cut micro-batches from samples of similar size, so that their number times
            the largest size is at most this.
    """

    def __init__(
        self,
        dataset: Any,
        global_batch: int | Mapping[int, int] | None = None,
        *,
        micro_batch: int | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        batch_transform: Callable[[Any], Any] | None = None,
        sharded: bool = False,
        sizes: Sequence[int] | np.ndarray | torch.Tensor | None = None,
        micro_budget: int | None = None,
    ) -> None:
        if isinstance(dataset, DataLoader):
            raise UsageError(f"Loader got a DataLoader. {DATALOADER_REMEDY}")
        if batch_sampler is None and global_batch is None:
            raise UsageError("Give Loader a global_batch (samples a step) or a batch_sampler.")
        self.dataset = dataset
        self.schedule = Schedule(global_batch) if isinstance(global_batch, Mapping) else None
        first = self.schedule.at(0) if self.schedule else global_batch
        self._global_batch = _optional_size("global_batch", first)
        self.micro_batch = _optional_size("micro_batch", micro_batch)
        self.shuffle, self.drop_last, self.sharded = bool(shuffle), bool(drop_last), bool(sharded)
        self.sampler, self.batch_sampler = sampler, batch_sampler
        self.collate_fn, self.batch_transform = collate_fn, batch_transform
        self.num_workers = whole_number("num_workers", num_workers, least=0)
        self.has_lanes = isinstance(dataset, Stream)
        self.is_stream = self.has_lanes or isinstance(dataset, IterableDataset)
        self.micro_budget = _optional_size("micro_budget", micro_budget)
        self.sizes = None if sizes is None else np.asarray(sizes)
        #: What was prepared from this description and is worth keeping, such as resident tensors.
        self.prepared: dict[Any, Any] = {}
        self._has_sampled = False
        self._check_options()
        self._check_dataset()
        self._check_sizes()

    @property
    def global_batch(self) -> int | None:
        """With a schedule, its first."""
        return self._global_batch

    @global_batch.setter
    def global_batch(self, size: int) -> NoReturn:
        raise UsageError(
            "A Loader's global_batch cannot be changed, since a resume would not know of it. Give "
            f"a schedule, as in global_batch={{0: {self._global_batch}, 1000: {size}}}."
        )

    @property
    def has_fixed_cut(self) -> bool:
        """Whether its micro-batches are the same on any number of workers."""
        return self.micro_batch is not None or self.micro_budget is not None

    def _check_sizes(self) -> None:
        sizes, budget = self.sizes, self.micro_budget
        if sizes is None and budget is None:
            return
        if sizes is None or not self.has_fixed_cut or self.is_stream:
            raise UsageError(
                "sizes and micro_budget go together, and need a data set with a length. A "
                "micro_batch may take the budget's place."
            )
        if sizes.shape != (len(self.dataset),) or sizes.dtype.kind not in "iu" or sizes.min() < 0:
            raise UsageError(
                f"sizes needs a whole number for each of the {len(self.dataset)} samples, not "
                f"{sizes.dtype}{list(sizes.shape)}."
            )
        self.micro_budget = budget = budget or max(1, int(sizes.max())) * (self.micro_batch or 1)
        if sizes.max() > budget:
            raise UsageError(
                f"Sample {sizes.argmax()} has the size {sizes.max()}, which is over the "
                f"micro_budget of {budget}. Raise that, or cut the sample."
            )
        self._sizes_digest = xxhash.xxh3_64_hexdigest(np.ascontiguousarray(sizes, np.int64).data)

    def _check_options(self) -> None:
        ordered = {"shuffle": self.shuffle, "sampler": self.sampler is not None}
        batched = {"global_batch": self.global_batch, "drop_last": self.drop_last}
        if self.batch_sampler is not None:
            for name in [name for name, given in (ordered | batched).items() if given]:
                raise UsageError(f"A batch_sampler gives whole batches, so leave out {name}.")
        if all(ordered.values()):
            raise UsageError("A sampler gives the order, so leave out shuffle.")
        if self.has_lanes and (self._samplers() or self.sharded):
            raise UsageError(
                "A Stream orders and splits itself, so it takes no sampler or sharded."
            )
        is_ordered = any(ordered.values()) or self.batch_sampler is not None
        if self.is_stream and not self.has_lanes and is_ordered:
            raise UsageError(
                "A stream has no indices, so it takes no shuffle, sampler or batch_sampler. "
                "Shuffle inside the stream, or use instep.Stream, which can be shuffled."
            )
        if self.schedule and self.is_stream and not self.has_lanes:
            raise UsageError("A schedule of batches needs a data set with a length, or a Stream.")
        if self.sharded and not self.is_stream:
            raise UsageError("sharded=True is for an IterableDataset that splits itself. Omit it.")
        for sampler in self._samplers():
            if isinstance(sampler, DistributedSampler):
                raise UsageError(
                    "A DistributedSampler would split the data a second time. Leave it out, and "
                    "pass shuffle=True."
                )
            if hasattr(sampler, "__next__"):
                raise UsageError("A sampler that is an iterator lasts one epoch. Pass a list.")

    def _check_dataset(self) -> None:
        if self.is_stream:
            return
        fetches = hasattr(self.dataset, "__getitem__") or hasattr(self.dataset, "__getitems__")
        if not isinstance(self.dataset, Sized) or not fetches:
            raise UsageError(
                f"Loader got a {type(self.dataset).__name__}. It needs a data set with __len__ "
                "and __getitem__, or an IterableDataset."
            )
        if len(self.dataset) == 0:
            raise DataError("The data set is empty. Check its path and any filter applied to it.")

    def __len__(self) -> int:
        """The steps in an epoch. A stream or sampler with no length has none either."""
        source = next(iter(self._samplers()), self.dataset)
        if self.sharded or not isinstance(source, Sized):
            raise TypeError("This Loader has no length, as its stream or sampler has none.")
        if self.schedule:
            raise TypeError("With a schedule, a Loader's epochs differ in length. Count steps.")
        if self.global_batch is None:
            return len(source)
        return plan.steps_in_epoch(len(source), self.global_batch, self.drop_last)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> NoReturn:
        raise UsageError(
            "A Loader only describes batches. Iterate over trainer.epochs(n), or pass it to "
            "evaluate or predict."
        )

    def _samplers(self) -> list[Any]:
        nested = getattr(self.batch_sampler, "sampler", None)
        return [s for s in (self.batch_sampler, nested, self.sampler) if s is not None]

    def generators(self) -> list[torch.Generator]:
        """The samplers' own generators, whose state carries from one epoch to the next."""
        found = (getattr(sampler, "generator", None) for sampler in self._samplers())
        return [each for each in found if isinstance(each, torch.Generator)]

    def sampled(self, seed: int, epoch: int) -> list[Any] | None:
        """What the sampler or batch sampler gives for an epoch, or None if there is neither."""
        if not self._samplers():
            return None
        with (forked := rng.ForkedRng(CPU)):
            forked.seed(seed, "sampler", epoch)
            return list(self.sampling(epoch))

    def catch_up(self, seed: int, epoch: int) -> None:
        """Take a script's sampler through the earlier epochs, if its state moves with them."""
        own = [each for each in self._samplers() if not type(each).__module__.startswith("torch.")]
        if not own or self._has_sampled or any(hasattr(each, "load_state_dict") for each in own):
            return
        with suppress(
            Exception
        ):  # It has no length and perhaps no end, or needs the script's loop.
            if len(self._samplers()[0]) > MOST_LISTED:
                return
            held = [getattr(each, "__dict__", {}) for each in own]
            before, draws = checksums.of_value(held, opens_objects=False), generators_in(*own)
            for earlier in range(epoch):
                self.sampled(seed, earlier)
                if not earlier and not draws and checksums.of_value(held, False) == before:
                    return

    def sampling(self, epoch: int) -> Iterator[Any]:
        """The same, as the sampler is asked. It draws from the global generators."""
        self._has_sampled = True
        for sampler in self._samplers():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        if self.batch_sampler is None:
            yield from map(_plain, self._samplers()[0])
        else:
            yield from filter(None, (list(map(_plain, batch)) for batch in self.batch_sampler))

    def for_processes(self) -> "Loader":
        """Without what loading does not need, which might not pickle where processes spawn."""
        bare = copy.copy(self)
        bare.sampler = bare.batch_sampler = bare.batch_transform = None
        return bare

    def facts(self) -> dict[str, Any]:
        """What must be equal on all workers, and over a resume."""
        has_length = isinstance(self.dataset, Sized) and not self.sharded
        more: dict[str, Any] = {}
        if self.has_lanes:
            more |= {"the stream": self.dataset.recipe.description, "window": self.dataset.window}
        if self.sizes is not None:
            more |= {"micro_budget": self.micro_budget, "a checksum of sizes": self._sizes_digest}
        return more | {
            "the data set's length": len(self.dataset) if has_length else None,
            "global_batch": str(self.schedule) if self.schedule else self.global_batch,
            "micro_batch": self.micro_batch,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
            "sharded": self.sharded,
            "whether there is a sampler": bool(self._samplers()),
        }


def require_loader(loader: Any) -> Loader:
    if not isinstance(loader, Loader):
        kind = type(loader).__name__
        raise UsageError(f"Expected an instep.Loader, but got a {kind}. {DATALOADER_REMEDY}")
    return loader


def _optional_size(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def _plain(index: Any) -> Any:
    return index.item() if hasattr(index, "item") else index
