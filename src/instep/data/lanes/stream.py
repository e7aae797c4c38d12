"""`Stream`."""

import copy
import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any, Literal

from instep.data.lanes import combining, hugging_face, sources
from instep.data.lanes.lane import Recipe
from instep.errors import DataError, UsageError, whole_number


class Stream:
    """A data set for `Loader` that is read in order, and resumes on any number of workers.

        rows = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
        loader = instep.Loader(instep.Stream(rows), 256, micro_batch=32, shuffle=True)

    A lane feeds one micro-batch of every step, whatever the number of workers, and a worker opens
    only its own lanes. Fixed lanes are the canonical nodes of MosaicML Streaming. Making one is
    local, and reads nothing.

    Args:
        source: A Hugging Face `IterableDataset`, or a function `source(lane, lanes)` that returns
            that lane's samples as an iterable. With `files`, a function that returns one file's.
        window: With `shuffle=True`, samples are shuffled among this many, over all lanes.
        files: Paths or URLs, which are dealt to the lanes.
        balance: Deal files by their sizes, so that lanes end together. Otherwise in turn.
    """

    def __init__(
        self,
        source: Any,
        *,
        window: int = 10_000,
        files: Sequence[str | os.PathLike[str]] | None = None,
        balance: bool = True,
    ) -> None:
        self.window = whole_number("window", window)
        self.recipe: Recipe = _recipe_for(source, files, balance)
        #: For a number of lanes, what worker 0 has found out about the files.
        self.surveys: dict[int, list[dict[str, Any]]] = {}

    def __repr__(self) -> str:
        return f"Stream({self.recipe.description})"

    def packed(
        self, length: int, *, key: str = "input_ids", separator: int | None = None
    ) -> "Stream":
        """Join tokenised documents, each followed by `separator`, and cut them into rows.

        A document is integers or bytes, or a dict that has them under `key`, and a row is then a
        tensor or such a dict. The end of a lane that fills no row is left out.
        """
        separator = None if separator is None else whole_number("separator", separator, least=0)
        return _with(
            self, combining.Packed(self.recipe, whole_number("length", length), key, separator)
        )

    def repeated(self) -> "Stream":
        """Have each lane start again when it ends, with `shuffle=True` in a new order of files."""
        return _with(self, combining.Repeated(self.recipe))

    @staticmethod
    def mix(
        streams: Sequence["Stream"],
        weights: Sequence[float],
        *,
        until: Literal["first", "all"] = "first",
    ) -> "Stream":
        """Take rows from several streams in these proportions, with the largest of their windows.

        A lane ends with its `"first"` stream, or goes on with the others until `"all"` have ended.
        """
        if not streams or not all(isinstance(each, Stream) for each in streams):
            raise UsageError("mix takes a list of Streams.")
        is_weight = (isinstance(each, Real) and 0 < each < math.inf for each in weights)
        if len(weights) != len(streams) or not all(is_weight):
            raise UsageError(f"mix needs a positive weight for each stream, not {weights!r}.")
        if until not in ("first", "all"):
            raise UsageError(f'until must be "first" or "all", not {until!r}.')
        mixed = combining.Mixed([each.recipe for each in streams], weights, until)
        return _with(max(streams, key=lambda each: each.window), mixed)


def _with(stream: Stream, recipe: Recipe) -> Stream:
    other = copy.copy(stream)
    other.recipe, other.surveys = recipe, {}
    return other


def _recipe_for(source: Any, files: Sequence[Any] | None, balance: bool) -> Recipe:
    if files is not None:
        if isinstance(files, str | os.PathLike | set) or not callable(source):
            raise UsageError(
                "With files, a list in a fixed order, Stream takes a function of one file."
            )
        if not (files := list(files)):
            raise DataError("The Stream has no files. Check their folder and their pattern.")
        return sources.FileFunction(source, files, balance)
    if hugging_face.is_dataset(source):
        return sources.Dataset(source, balance)
    if not callable(source):
        raise UsageError(
            f"Stream got a {type(source).__name__}. It takes a function source(lane, lanes), or a "
            "Hugging Face IterableDataset: load_dataset(..., split=..., streaming=True)."
        )
    return sources.LaneFunction(source)
