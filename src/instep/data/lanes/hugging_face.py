"""A Hugging Face `IterableDataset` as files, for whose names `datasets` has no public call."""

import os
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

#: The steps of a pipeline that give the same rows if it is run on one file after another.
_BY_FILE = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_SPAN_FILES = ("with_indices", "drop_last_batch")
# These hold rows that their state does not, or stop by a count that is not part of it.
_LOSE_ROWS = ("Shuffled", "Cycling", "Interleaved", "Step")
_ROWS_AT_ONCE, _BLOCKS = 256, 32


def is_dataset(source: Any) -> bool:
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(source).__mro__)
    return ("datasets", "IterableDataset") in names


def _steps(step: Any) -> Iterator[Any]:
    yield step
    inner = (
        [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", ())
    )
    for each in inner:
        yield from _steps(each)


def own_copy(dataset: Any) -> Any:
    """A pipeline keeps its place in itself, so lanes cannot share one."""
    (other := dataset.shard(1, 0)).set_epoch(dataset.epoch)
    return other


class Shards:
    """`datasets` copies the list of all files for each shard, so they are cut in stages."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.count, self.paths = dataset, dataset.num_shards, paths(dataset)
        self._blocks: dict[int, Shards] = {}

    def __getitem__(self, index: int) -> Any:
        if self.count <= _BLOCKS:
            return self.dataset.shard(self.count, index)
        size, longer = divmod(self.count, _BLOCKS)
        starts = [block * size + min(block, longer) for block in range(_BLOCKS)]
        block = bisect(starts, index) - 1
        if block not in self._blocks:
            self._blocks[block] = Shards(self.dataset.shard(_BLOCKS, block))
        return self._blocks[block][index - starts[block]]


def is_split_by_node(dataset: Any) -> bool:
    return dataset._distributed is not None


def runs_by_file(dataset: Any) -> bool:
    return all(
        type(step).__name__ in _BY_FILE and not any(getattr(step, k, False) for k in _SPAN_FILES)
        for step in _steps(dataset._ex_iterable)
    )


def resumes_exactly(dataset: Any) -> bool:
    names = (type(step).__name__ for step in _steps(dataset._ex_iterable))
    return not any(word in name for name in names for word in _LOSE_ROWS)


def paths(dataset: Any) -> list[str]:
    """One for each shard of each reader in the pipeline, where it has any."""
    found: list[str] = []
    for step in _steps(dataset._ex_iterable):
        lists = (each for each in getattr(step, "kwargs", {}).values() if isinstance(each, list))
        found += next((each for each in lists if all(isinstance(p, str) for p in each)), [])
    return [str(path) for path in found]


def is_empty_parquet(path: str) -> bool:
    """`datasets` raises at a file whose only row group has no rows."""
    with suppress(OSError, ValueError):
        is_small = path.endswith(".parquet") and os.path.getsize(path) < 1 << 20
        return is_small and not import_module("pyarrow.parquet").read_metadata(path).num_rows
    return False


def blocks(dataset: Any) -> Iterator[list[Any]] | None:
    """Its rows, several at a time, if that is faster and gives the same rows."""
    if dataset._formatting is not None or not dataset._ex_iterable.iter_arrow:
        return None
    return (
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        for columns in dataset.iter(_ROWS_AT_ONCE)
    )
