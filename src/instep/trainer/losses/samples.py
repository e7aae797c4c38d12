"""Some samples of a global batch, as one batch and as two parts of it."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from instep.base import rng
from instep.base.batches import MicroBatch, loaded
from instep.base.generators import generators_in
from instep.comm.collectives.group import Group
from instep.data.collation import collated
from instep.data.fetching import rows_aside
from instep.data.loader import Loader
from instep.device import CPU
from instep.tensors import checksums, nested
from instep.trainer.handles import Batch

# Parts of two and three samples are uneven, and neither meets code that fails on one alone.
_FEWEST, _MOST = 5, 16


class Part(NamedTuple):
    data: Any
    samples: int


class Samples:
    """The first `middle` of the `rows` are one part, and the rest the other."""

    def __init__(self, batch: Batch, loader: Loader, rows: list[Any], middle: int) -> None:
        self._source, self._loader, self._rows, self._middle = batch.source, loader, rows, middle
        self._forked = rng.ForkedRng(CPU, generators_in(loader.collate_fn))
        #: Collating draws random numbers, and may mix the samples.
        self.is_random = False

    def whole_and_parts(self, in_order: bool) -> list[Part]:
        """Otherwise the whole has another order, which shows a loss that pairs neighbours."""
        rows, middle = self._rows, self._middle
        whole = self._load(ordered := rows if in_order else rows[::2] + rows[1::2])
        if self._loader.collate_fn or self._loader.batch_transform:
            again = (self._load(ordered, seed).data for seed in (1, 2, 3))
            self.is_random = len(set(map(checksums.of_value, [whole.data, *again]))) > 1
        if self.is_random:  # It cannot be redone for a part, but most batches can be cut.
            with suppress(ValueError):
                spans = [(0, middle), (middle, whole.samples)]
                parts = [Part(_sliced(whole.data, whole.samples, a, b), b - a) for a, b in spans]
                self.is_random = False
                return [whole, *parts]
        # Collating a part by itself also shows what its padding does.
        return [whole, self._load(rows[:middle]), self._load(rows[middle:])]

    def copies_of_one(self) -> list[Part]:
        """Mixing such samples with each other changes nothing."""
        sizes = len(self._rows), self._middle, len(self._rows) - self._middle
        return [self._load(self._rows[-1:] * size) for size in sizes]

    def _load(self, rows: list[Any], seed: int = 0) -> Part:
        with self._forked:
            self._forked.seed("check", seed)
            made = collated(MicroBatch(0, 0, 0, None), nested.cloned(rows), self._loader.collate_fn)
        made = self._source.finished(made, ("check", seed))
        return Part(loaded(made.data), made.samples)


def samples_of(
    group: Group,
    loader: Loader,
    batch: Batch,
    with_rows: Sequence[MicroBatch],
    suspect: MicroBatch | None = None,
    turn: int = 0,
    full_size: bool = False,
) -> Samples:
    """The same on all of the group's workers, each of which must call it.

    They are spread over the global batch, and one part is of the `suspect` micro-batch, if any.
    Each `turn` gives others. With `full_size` each part is as large as a micro-batch. A stream's
    come from `with_rows`.
    """
    local = batch.local
    largest = -(-local.global_samples // local.global_micro_batches)
    wanted = 2 * largest if full_size or largest <= 2 else min(_MOST, max(_FEWEST, largest))
    first: list[Any] = []
    if (indices := batch.indices) is None:
        each = -(-2 * wanted // local.global_micro_batches)
        mine = [
            (m.number, nested.cloned(m.rows[:each]))
            for m in with_rows
            if m.rows and m.number < 2 * wanted
        ]
        gathered = sorted(
            group.combine("checking the loss", mine, lambda a, b: a + b), key=lambda e: e[0]
        )
        rows = [row for _, theirs in gathered for row in theirs]
        first = (suspect and suspect.rows) or []
    else:
        rows = indices
        if suspect is not None:
            start = suspect.position - (batch.source.start_of(local.number) or 0)
            first = indices[start : start + suspect.samples]
    first = _spread(first, wanted // 2)
    shuffled = random.Random(turn).sample(rows, min(wanted, len(rows))) if turn else rows
    rows = first + _spread(shuffled, wanted - len(first))
    rows = [
        row for row in (rows if indices is None else rows_aside(loader, rows)) if row is not None
    ]
    middle = len(rows) // 2 if full_size else max(min(2, len(rows) // 2), len(rows) // 3)
    return Samples(batch, loader, rows, len(first) or middle)


def _spread(items: list[Any], count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[place * len(items) // count] for place in range(count)]


def _sliced(data: Any, samples: int, start: int, stop: int) -> Any:
    """Rows of a batch, each part of which must have a row for each sample or be a scalar."""
    if isinstance(data, torch.Tensor) and data.ndim:
        if len(data) != samples:
            raise ValueError("not all of the batch's tensors have a row for each sample")
        return data[start:stop]
    if isinstance(data, list):
        is_fields = all(
            isinstance(each, torch.Tensor) and each.shape[:1] == (samples,) for each in data
        )
        if len(data) == samples and not is_fields:
            return data[start:stop]
        return [_sliced(each, samples, start, stop) for each in data]
    if (fields := nested.fields_of(data)) is not None:
        return nested.rebuilt(
            data, {k: _sliced(v, samples, start, stop) for k, v in fields.items()}
        )
    if hasattr(data, "to") and not isinstance(data, torch.Tensor):
        raise ValueError(f"a {type(data).__name__} cannot be cut")
    return data
