"""The fast path for a `TensorDataset`: its tensors are indexed a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from instep import internals
from instep.data.indexed import IndexedSource
from instep.data.loader import Loader
from instep.data.orders import ComputedOrder
from instep.data.plan import LocalBatch, MicroBatch
from instep.device import free_memory

_BLOCK_BYTES, _BLOCK_STEPS = 1 << 20, 64
Tensors = Sequence[torch.Tensor]


def resident_tensors(loader: Loader) -> tuple[Tensors, torch.Tensor | None] | None:
    """The tensors of a plain TensorDataset, and the rows that any Subset takes of them."""
    dataset, rows = loader.dataset, None
    while type(dataset) is Subset:
        inner = torch.as_tensor(dataset.indices)
        dataset, rows = dataset.dataset, inner if rows is None else inner[rows]
    if (
        getattr(type(dataset), "__getitem__", None) is not TensorDataset.__getitem__
        or loader.collate_fn
        or loader.sizes is not None
    ):
        return None
    return dataset.tensors, None if rows is None else rows.where(rows >= 0, rows + len(dataset))


class TensorSource(IndexedSource):
    def _load(self, skip: int) -> Iterator[LocalBatch]:
        found, device = resident_tensors(self._loader), self._world.device
        if found is None or self._drawing:  # The data set was replaced, or the order is not known.
            return super()._load(skip)
        tensors, subset = found
        if device.type != "cpu":
            tensors = self._loader.prepared.setdefault(device, DeviceCopies(device)).of(tensors)
        rows: Any = self._indices
        if isinstance(rows, ComputedOrder):
            rows = rows if subset is None else _OfSubset(rows, subset)
        else:
            rows = torch.as_tensor(rows, dtype=torch.int64)
            rows = (rows if subset is None else subset[rows]).to(tensors[0].device)
        # Small batches are indexed many steps at a time, as the call costs more than the copy.
        row_bytes = sum(tensor.shape[1:].numel() * tensor.itemsize for tensor in tensors)
        steps = min(_BLOCK_STEPS, _BLOCK_BYTES // max(1, row_bytes * self._bounds[:2][-1]))
        # A micro-batch's alignment in memory can change a kernel's bits. Exact mode gives each its
        # own allocation, and otherwise a resume starts at the same block as the first time.
        steps = 1 if self._world.exact else max(1, steps)
        batches = _indexed(tensors, rows, self._by_position(skip - skip % steps), steps)
        return islice(batches, skip % steps, None)

    def _by_position(self, skip: int) -> Iterator[LocalBatch]:
        """The batches from `skip` on, with positions in the epoch as each micro-batch's data."""
        positions, bounds = range(len(self._indices)), self._bounds
        for number in range(skip, len(bounds) - 1):
            start, stop = bounds[number], bounds[number + 1]
            yield self._split(number, start, positions[start:stop])


@dataclass
class _OfSubset:
    order: ComputedOrder
    subset: torch.Tensor

    def __getitem__(self, span: slice) -> torch.Tensor:
        return self.subset[self.order[span]]


def _indexed(
    tensors: Tensors, rows: torch.Tensor, plans: Iterator[LocalBatch], steps: int
) -> Iterator[LocalBatch]:
    def take(rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.index_select(0, rows.to(tensor.device)) for tensor in tensors)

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
            if sum(t.nbytes for t in tensors if not t.is_cuda) < free_memory(self._device) / 4:
                self._copies = [tensor.to(self._device) for tensor in tensors]
        return self._copies
