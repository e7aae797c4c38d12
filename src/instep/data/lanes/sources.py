"""The recipes that read: a function of a lane or of a file, and a Hugging Face data set."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any

import torch

from instep.base import rng
from instep.data.lanes import dealing, hugging_face, survey
from instep.data.lanes.cursor import Cursor
from instep.data.lanes.dealing import Share
from instep.data.lanes.lane import Lane, Opening
from instep.errors import DataError, UsageError, name_some
from instep.extras import require_recent
from instep.tensors import checksums
from instep.tracebacks import describe

# With fewer files a lane than this, Parquet files are dealt by their row groups.
_FILES_A_LANE = 16
# Opening a shard takes time in step with their number.
_MOST_ROW_GROUPS = 20_000


class _Source(ABC):
    sources = 1

    @abstractmethod
    def read(self, file: int, opening: Opening, surveyed: dict[str, Any]) -> Any: ...

    @abstractmethod
    def name(self, file: int, surveyed: dict[str, Any]) -> str: ...

    def shares(self, opening: Opening, surveyed: dict[str, Any]) -> list[Share]:
        shares = dealing.deal(surveyed["weights"], opening.sizes)[opening.lane]
        if not opening.shuffles:
            return shares
        generator = rng.generator(*opening.key, "files", opening.lane)
        return [
            shares[index]
            for index in torch.randperm(len(shares), generator=generator, device="cpu")
        ]

    def first_key(self, file: int, opening: Opening) -> rng.Key:
        return *opening.key, "open", file

    def open(self, opening: Opening, survey: list[dict[str, Any]], position: Any) -> Lane:
        return _SharesLane(self, opening, survey[0], position)


class LaneFunction(_Source):
    description = "a function"

    def __init__(self, function: Callable[[int, int], Any]) -> None:
        self._function = function

    def survey(self, lanes: int) -> list[dict[str, Any]]:
        return [{"files": {}, "weights": [1] * lanes}]

    def shares(self, opening: Opening, surveyed: dict[str, Any]) -> list[Share]:
        return [Share(opening.lane)]

    def first_key(self, file: int, opening: Opening) -> rng.Key:
        return *opening.key, "open"

    def read(self, file: int, opening: Opening, surveyed: dict[str, Any]) -> Any:
        return self._function(opening.lane, len(opening.sizes))

    def name(self, file: int, surveyed: dict[str, Any]) -> str:
        return f"what {getattr(self._function, '__name__', 'the function')} gives"


class FileFunction(_Source):
    def __init__(self, function: Callable[[Any], Any], files: Sequence[Any], balance: bool) -> None:
        self._function, self._files, self._balance = function, files, balance
        self.description = "files" if balance else "files in turn"

    def survey(self, lanes: int) -> list[dict[str, Any]]:
        return [_surveyed([os.fspath(each) for each in self._files], self._balance)]

    def read(self, file: int, opening: Opening, surveyed: dict[str, Any]) -> Any:
        return self._function(self._files[file])

    def name(self, file: int, surveyed: dict[str, Any]) -> str:
        return os.fspath(self._files[file])


class Dataset(_Source):
    def __init__(self, dataset: Any, balance: bool) -> None:
        require_recent("datasets")
        if hugging_face.is_split_by_node(dataset):
            raise UsageError("The data set is split by node already. Leave that to the Stream.")
        self._whole, self._balance = dataset, balance
        self._cut: dict[bool, hugging_face.Shards] = {}
        self._is_divisible = hugging_face.runs_by_file(dataset)
        self.description = "a data set" if balance else "a data set in turn"

    def survey(self, lanes: int) -> list[dict[str, Any]]:
        surveyed: dict[str, Any] = {"row_groups": False}
        # Behind its own shuffle, `datasets` sleeps for seconds at the end of each Parquet shard.
        is_plain = self._is_divisible and hugging_face.resumes_exactly(self._whole)
        if is_plain and self._whole.num_shards < _FILES_A_LANE * lanes:
            # If a file cannot be divided, reading it says why, and in which lane.
            with suppress(Exception):
                shards = self._shards({"row_groups": True}).count
                surveyed["row_groups"] = self._whole.num_shards < shards <= _MOST_ROW_GROUPS
        surveyed |= _surveyed(self._shards(surveyed).paths, self._balance)
        if surveyed["row_groups"]:  # A file with no row group is one of the stream's too.
            surveyed["files"] = survey.describe(hugging_face.paths(self._whole))
        shards = self._shards(surveyed).count if self._is_divisible else 1
        if len(surveyed["weights"]) != shards:
            surveyed["weights"] = [1] * shards
        return [surveyed]

    def _shards(self, surveyed: dict[str, Any]) -> hugging_face.Shards:
        if (by_row_group := surveyed["row_groups"]) not in self._cut:
            dataset = self._whole.reshard() if by_row_group else self._whole
            self._cut[by_row_group] = hugging_face.Shards(dataset)
        return self._cut[by_row_group]

    def read(self, file: int, opening: Opening, surveyed: dict[str, Any]) -> Any:
        shards = self._shards(surveyed)
        if hugging_face.is_empty_parquet(self.name(file, surveyed)):
            return []
        return shards[file] if len(surveyed["weights"]) > 1 else shards.dataset

    def name(self, file: int, surveyed: dict[str, Any]) -> str:
        paths = self._shards(surveyed).paths
        if len(paths) == len(surveyed["weights"]):
            return paths[file].rpartition("::")[2]
        return f"shard {file} of the data set" + (f" ({name_some(paths)})" if paths else "")


def _surveyed(paths: Sequence[str], balance: bool) -> dict[str, Any]:
    """A file that is there several times is divided into that many shards."""
    files, names = survey.describe(paths), survey.short_names(paths)
    known = [size for size, _ in files.values() if size]
    usual, times = fmean(known) if known else 1, Counter(names)
    sizes = (usual if files[name][0] is None else files[name][0] for name in names)
    pairs = zip(names, sizes, strict=True)
    return {"files": files, "weights": [s / times[n] if balance else int(s > 0) for n, s in pairs]}


class _SharesLane:
    """A lane's shares of files, one after the other."""

    def __init__(
        self, source: _Source, opening: Opening, surveyed: dict[str, Any], position: Any
    ) -> None:
        self._source, self._opening, self._surveyed = source, opening, surveyed
        self._shares = source.shares(opening, surveyed)
        self._index: int = position[0] if position else 0
        self._saved: Any = position[1] if position else None
        self._cursor: Cursor | None = None

    def take(self, count: int) -> list[Any]:
        rows: list[Any] = []
        while len(rows) < count and self._index < len(self._shares):
            share = self._shares[self._index]
            try:
                self._cursor = self._cursor or self._open(share)
                rows += self._cursor.take(count - len(rows), share.first, share.step)
            except Exception as error:  # Each reader has classes of its own.
                name, lanes = (
                    self._source.name(share.file, self._surveyed),
                    len(self._opening.sizes),
                )
                raise DataError(
                    f"Lane {self._opening.lane} of {lanes} cannot read {name}:\n{describe(error)}"
                ) from None
            if len(rows) < count:
                self._index, self._saved, self._cursor = self._index + 1, None, None
        return rows

    def _open(self, share: Share) -> Cursor:
        source, opening, file = self._source, self._opening, share.file
        keys = source.first_key(file, opening), (*opening.key, "read", file)

        def opened(position: Any) -> Cursor:
            return Cursor(
                lambda: source.read(file, opening, self._surveyed), opening.rng, *keys, position
            )

        cursor = opened(self._saved)
        is_repeatable = cursor.is_where_it_was
        if share.step > 1 and not share.first and self._saved is None and not cursor.has_state:
            is_repeatable = (
                len({checksums.of_value(opened(None).take(4, 0, 1)) for _ in range(2)}) == 1
            )
            cursor = opened(None)
        if not is_repeatable:
            raise DataError(
                "Reading it again gave other samples, so a resume, or lanes that share the file, "
                "would lose and repeat rows. Draw only from the global generators, and give the "
                "Loader shuffle=True."
            )
        return cursor

    def position(self) -> Any:
        return [self._index, self._cursor.position() if self._cursor else self._saved]
