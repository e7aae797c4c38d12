"""Loading one worker's micro-batches from tensors, a map-style data set or a stream."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from instep import hardware, rng
from instep.data import nested
from instep.data.loader import Loader
from instep.errors import DataError

_CPU = torch.device("cpu")
_BLOCK_BYTES, _BLOCK_STEPS = 1 << 20, 64


class Piece(NamedTuple):
    """One micro-batch."""

    #: Its place among the global batch's micro-batches.
    number: int
    #: The position in the epoch of its first sample.
    position: int
    samples: int
    #: The samples' positions at first, and the batch that the user's function gets once loaded.
    data: Any


class Work(NamedTuple):
    """One worker's part of one global batch."""

    #: The global batch's place in its epoch.
    number: int
    samples: int
    micro_batches: int
    pieces: list[Piece]


class Tensors:
    """The fast path: resident tensors, indexed a micro-batch at a time."""

    def __init__(self, tensors: Sequence[torch.Tensor], rows: torch.Tensor | None) -> None:
        self._tensors, self._rows = tensors, rows

    @classmethod
    def of(cls, loader: Loader, device: torch.device) -> "Tensors | None":
        """The fast path for a TensorDataset or a Subset of one, unless it was customised."""
        dataset, rows = loader.dataset, None
        while type(dataset) is Subset:
            inner = torch.as_tensor(dataset.indices)
            dataset, rows = dataset.dataset, inner if rows is None else inner[rows]
        if type(dataset).__getitem__ is not TensorDataset.__getitem__ or loader.collate_fn:
            return None
        tensors = dataset.tensors
        if rows is not None:
            rows = rows.where(rows >= 0, rows + len(dataset))
        if device.type == "cuda":
            tensors = loader.prepared.setdefault(device, Resident(device)).copies_of(tensors)
        return cls(tensors, rows)

    def steps_at_once(self, first_batch: Sequence[int]) -> int:
        """Small batches are indexed many steps at a time, as the call costs more than the copy."""
        row_bytes = sum(tensor[0].nbytes for tensor in self._tensors)
        steps = _BLOCK_BYTES // max(1, row_bytes * first_batch[-1])
        return min(steps, _BLOCK_STEPS) if steps > 1 else 0

    def load(self, indices: Any, plans: Iterator[Work], steps: int) -> Iterator[Work]:
        """With `steps` 0, each piece is indexed by itself."""
        rows = torch.as_tensor(indices, dtype=torch.int64)
        rows = (rows if self._rows is None else self._rows[rows]).to(self._tensors[0].device)
        while block := list(islice(plans, steps or 1)):
            spans = [rows[p.data.start : p.data.stop] for work in block for p in work.pieces]
            if steps and spans:
                sizes = [len(span) for span in spans]
                # Unlike split's views, these may be changed in place by a layer with a gradient.
                columns = [c.unsafe_split_with_sizes(sizes) for c in self._take(torch.cat(spans))]
                batches: Iterator[Any] = zip(*columns, strict=True)
            else:
                batches = map(self._take, spans)
            for work in block:
                work.pieces[:] = [Piece(*piece[:3], next(batches)) for piece in work.pieces]
            yield from block

    def _take(self, rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.index_select(0, rows.to(tensor.device)) for tensor in self._tensors)


class Resident:
    """A data set's tensors on a GPU where they fit, copied again only once they have changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stamps: list[tuple[int, int]] = []

    def copies_of(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        stamps = [(id(t), 0 if t.is_inference() else t._version) for t in tensors]
        if stamps != self._stamps:
            # Frees the old copies, and holds the originals so that no id is used again.
            self._stamps, self._originals, self._copies = stamps, tuple(tensors), tensors
            # Most of the memory is left for the model, which may not have run yet.
            if sum(t.nbytes for t in tensors if not t.is_cuda) < _free_memory(self._device) / 4:
                self._copies = [tensor.to(self._device) for tensor in tensors]
        return self._copies


def _free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


class Samples(Dataset[Work]):
    """Loads a `Work` from a map-style data set, each sample under a seed of its own."""

    def __init__(self, loader: Loader, key: tuple[int | str, ...], indices: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn or nested.collate
        self._key, self._indices = key, indices
        self._draws = rng.Draws(_CPU)
        self._seeds = loader.prepared.setdefault("seeds", rng.SampleSeeds())

    def __getitem__(self, work: Work) -> Work:
        pieces = []
        with self._draws:
            for piece in work.pieces:
                indices = self._indices[piece.data.start : piece.data.stop]
                indices = indices.tolist() if isinstance(indices, torch.Tensor) else indices
                rows = self._seeds.load(self._dataset, indices, self._key, piece.data)
                if self._collate is not nested.collate:
                    self._draws.seed(*self._key, "collate", piece.position)
                pieces.append(Piece(*piece[:3], self._collate(rows)))
        return Work(*work[:3], pieces)


class Stream(IterableDataset[Work]):
    """Reads a stream `rows` at a time under seeds, and collates the rows that `deal` keeps."""

    def __init__(
        self,
        loader: Loader,
        key: tuple[int | str, ...],
        shard: int,
        rows: int,
        skip: int,
        deal: Any,
    ) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn or nested.collate
        self._key, self._shard = key, shard
        self._rows, self._skip, self._deal = rows, skip, deal

    def __iter__(self) -> Iterator[Work]:
        draws = rng.Draws(_CPU)
        with draws:
            # Up to its first item all shards draw alike, so they can shuffle a list and split it.
            draws.seed(*self._key, "stream")
            items = iter(self._dataset)
            items = chain(list(islice(items, 1)), items)
        for number in count():
            with draws:
                draws.seed(*self._key, "stream", self._shard, number)
                rows = list(islice(items, self._rows))
                if not rows:
                    return
                if number < self._skip:
                    continue
                work = self._deal(number, number * self._rows, rows)
                for index, piece in enumerate(work.pieces):
                    draws.seed(*self._key, "collate", self._shard, piece.position)
                    work.pieces[index] = piece._replace(data=self._collate(piece.data))
            yield work


def in_processes(
    source: Samples | Stream, plans: Iterable[Work] | None, processes: int, device: torch.device
) -> Iterator[Work]:
    """Load ahead in torch's loader processes."""
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=plans,
        num_workers=processes,
        collate_fn=_unchanged,
        worker_init_fn=_start_loader_process,
        multiprocessing_context="fork" if hardware.LINUX else None,
        pin_memory=device.type == "cuda",
        # Without its own, a DataLoader draws a seed from the user's generator.
        generator=torch.Generator(),
    )
    try:
        yield from loader
    except DataError as error:
        # torch puts the loader process's whole traceback into the message.
        raise DataError(str(error).rpartition("DataError: ")[2].strip()) from None


def _unchanged(work: Any) -> Any:
    return work


def _start_loader_process(_: int) -> None:
    """Outlive a signal to the whole job, since the worker needs data for one more step."""
    hardware.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hardware.LINUX:
        return
    worker = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def end_when_the_worker_asks() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != worker:
            pass
        os._exit(0)

    threading.Thread(target=end_when_the_worker_asks, daemon=True).start()
