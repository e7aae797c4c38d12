"""The fast path for a `TensorDataset`, and its like: tensors are indexed a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from instep import internals
from instep.base.batches import LocalBatch, MicroBatch
from instep.data.indexed import IndexedSource
from instep.data.loader import Loader
from instep.data.orders import ComputedOrder
from instep.device import free_memory

_BLOCK_BYTES, _BLOCK_STEPS = 1 << 20, 64
_TRIED_ROWS = 8
Tensors = Sequence[torch.Tensor]
#: From indices to the batch of those samples.
Take = Callable[[torch.Tensor], tuple[torch.Tensor, ...]]
#: From a data set and some of its indices to its `Take`, if it has one.
Indexer = Callable[[Any, torch.Tensor], Take | None]


def resident_tensors(loader: Loader) -> tuple[Tensors, torch.Tensor | None] | None:
    """The tensors of a plain TensorDataset, and the rows that any Subset takes of them."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    is_plain = getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__
    if not is_plain or loader.collate_fn or loader.sizes is not None:
        return None
    return dataset.tensors, _within_subsets(loader.dataset)[1]


def _within_subsets(dataset: Any) -> tuple[Any, torch.Tensor | None]:
    rows = None
    while type(dataset) is Subset:
        inner = torch.as_tensor(dataset.indices, device="cpu")
        dataset, rows = dataset.dataset, inner if rows is None else inner[rows]
    return dataset, None if rows is None else rows.where(rows >= 0, rows + len(dataset))


class TensorSource(IndexedSource):
    def _load(self, skip: int) -> Iterator[LocalBatch]:
        found, device = resident_tensors(self._loader), self._world.device
        if found is None or self._drawing:  # The data set was replaced, or the order is not known.
            return super()._load(skip)
        tensors, subset = found
        if device.type != "cpu":
            tensors = self._loader.prepared.setdefault(device, DeviceCopies(device)).of(tensors)

        def take(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return tuple(tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors)

        return self._in_blocks(take, tensors, subset, skip)

    def _in_blocks(
        self, take: Take, like: Tensors, subset: torch.Tensor | None, skip: int
    ) -> Iterator[LocalBatch]:
        rows: Any = self._indices
        if subset is not None or not isinstance(rows, ComputedOrder):
            rows = torch.as_tensor(rows[:], dtype=torch.int64, device="cpu")
            rows = (rows if subset is None else subset[rows]).to(like[0].device)
        # Small batches are indexed many steps at a time, as the call costs more than the copy.
        row_bytes = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in like)
        first = self._bounds[len(self._bounds) > 1]
        steps = min(_BLOCK_STEPS, _BLOCK_BYTES // max(1, row_bytes * first))
        # A micro-batch's alignment in memory can change a kernel's bits. Exact mode gives each its
        # own allocation, and otherwise a resume starts at the same block as the first time.
        # A deal that follows the workers' speeds must not be made long ahead either.
        cut = self._split
        is_dealt_anew = cut.speeds and cut.micro_batch and first > cut.micro_batch * cut.workers
        steps = 1 if self._world.exact or is_dealt_anew else max(1, steps)
        batches = _indexed(take, rows, self._by_position(skip - skip % steps), steps)
        return islice(batches, skip % steps, None)

    def _by_position(self, skip: int) -> Iterator[LocalBatch]:
        """The batches from `skip` on, with positions in the epoch as each micro-batch's data."""
        positions, bounds = range(len(self._indices)), self._bounds
        for number in range(skip, len(bounds) - 1):
            start, stop = bounds[number], bounds[number + 1]
            yield self._split(number, start, positions[start:stop])


class TunedSource(TensorSource):
    """Asks at each epoch's start for a way to load a batch of any other data set in one call."""

    indexer: Indexer

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        loader = self._loader
        is_plain = not (loader.collate_fn or loader.num_workers or self._drawing)
        if not is_plain or loader.sizes is not None or resident_tensors(loader):
            return super()._load(skip)
        dataset, subset = _within_subsets(loader.dataset)
        first = self._indices[:_TRIED_ROWS]
        if not all(isinstance(index, int | torch.Tensor) for index in first):
            return super()._load(skip)
        rows = torch.as_tensor(first, dtype=torch.int64, device="cpu")
        rows = rows if subset is None else subset[rows]
        if (take := self.indexer(dataset, rows)) is None:
            return super()._load(skip)
        return self._in_blocks(take, take(rows[:1]), subset, skip)


def _indexed(
    take: Take, rows: torch.Tensor, plans: Iterator[LocalBatch], steps: int
) -> Iterator[LocalBatch]:
    while block := list(islice(plans, steps)):
        spans = [rows[m.data.start : m.data.stop] for batch in block for m in batch.micro_batches]
        loaded: Iterator[Any] = map(take, spans)
        if steps > 1 and spans:
            sizes = [len(span) for span in spans]
            # Unlike split's views, these may be changed in place by a layer with a gradient.
            columns = [each.unsafe_split_with_sizes(sizes) for each in take(torch.cat(spans))]
            loaded = zip(*columns, strict=True)
        for batch in block:
            batch.micro_batches[:] = [MicroBatch(*m[:3], next(loaded)) for m in batch.micro_batches]
        yield from block


class DeviceCopies:
    """A data set's tensors on a GPU where they fit, copied again only once they have changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stamps: list[tuple[int, int]] = []

    def of(self, tensors: Tensors) -> Tensors:
        stamps = [(id(tensor), internals.version(tensor)) for tensor in tensors]
        if stamps != self._stamps:
            # Frees the old copies, and holds the originals so that no id is used again.
            self._stamps, self._originals, self._copies = stamps, tuple(tensors), tensors
            # Most of the memory is left for the model, which may not have run yet.
            if sum(t.nbytes for t in tensors if t.is_cpu) < free_memory(self._device) / 4:
                self._copies = [tensor.to(self._device) for tensor in tensors]
        return self._copies
