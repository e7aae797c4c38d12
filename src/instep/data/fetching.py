"""Getting a micro-batch's samples from a map-style data set."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.utils.data import Subset

from instep.base import rng
from instep.base.generators import generators_in
from instep.data.loader import Loader
from instep.data.processes import load_ahead
from instep.device import CPU
from instep.tensors import checksums


class Fetcher:
    """Uses a data set's `__getitems__` for as long as that gives each sample's seeded result.

    That holds if it draws no random number and agrees with `__getitem__`, which the first
    micro-batch of several samples checks. Use it within `rng.ForkedRng`.
    """

    def __init__(self) -> None:
        self._seeds, self._in_batches, self._compared = rng.SampleSeeds(), True, False

    def fetch(
        self,
        dataset: Any,
        indices: Sequence[Any],
        key: rng.Key,
        positions: range,
        own: Sequence[Any],
    ) -> Any:
        """`own` are the generators that the data set holds."""
        if not _fetches_batches(dataset):
            return self._seeds.load(dataset, indices, key, positions, own)
        if not self._in_batches or len(indices) == 1 or own:
            return self._one_by_one(dataset, indices, key, positions, own)
        rows = self._fetch_batch(dataset, indices)
        if self._in_batches and self._compared:
            return rows
        one_by_one = self._one_by_one(dataset, indices, key, positions, own)
        self._in_batches &= checksums.of_value(rows) == checksums.of_value(one_by_one)
        self._compared = True
        return one_by_one

    def _one_by_one(self, dataset: Any, *which: Any) -> Any:
        try:
            return self._seeds.load(dataset, *which)
        except (NotImplementedError, TypeError):  # It has no other way to fetch.
            return self._seeds.load(_OneByOne(dataset), *which)

    def _fetch_batch(self, dataset: Any, indices: Sequence[Any]) -> Any:
        rng.seed_for_a_check()
        rows = dataset.__getitems__(list(indices))
        self._in_batches = not rng.has_drawn()
        return rows


class _OneByOne:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return self._dataset.__getitems__([index])[0]


def _fetches_batches(dataset: Any) -> bool:
    while type(dataset) is Subset:  # It always has the method, and passes it on.
        dataset = dataset.dataset
    return callable(getattr(type(dataset), "__getitems__", None))


def rows_aside(loader: Loader, indices: Sequence[Any]) -> list[Any]:
    """Some samples for a check, under seeds of their own. One that cannot be loaded is None.

    They are loaded where the training's are, since a data set may open a file at its first use
    that must not be shared with loader processes.
    """
    load = partial(_rows_aside, loader.dataset)
    (rows,) = load_ahead(load, [list(indices)], min(1, loader.num_workers), CPU)
    return list(rows)


def _rows_aside(dataset: Any, indices: list[Any]) -> list[Any]:
    rows, fetcher, forked = [], Fetcher(), rng.ForkedRng(CPU, generators_in(dataset))
    with forked:
        for index in indices:
            key = "aside", repr(index)
            try:
                rows += fetcher.fetch(dataset, [index], key, range(1), forked.own)
            except Exception:  # The step that trains on it will raise.
                rows.append(None)
    return rows
