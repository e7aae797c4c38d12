"""A place in one iterable, to which a resume can come back."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from instep.base import rng
from instep.data.lanes import hugging_face
from instep.tensors import checksums

_ROWS_AT_ONCE = 32


class Cursor:
    """It reads a block of rows at a time, each under a seed of its own.

    An iterable with a state dict resumes at the start of the block before, and any other is
    replayed. Up to its first row an iterable draws under `first_key`, also after a resume, so that
    the lanes of a function can shuffle one list alike and then divide it.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        forked: rng.ForkedRng,
        first_key: rng.Key,
        key: rng.Key,
        position: dict[str, Any] | None,
    ) -> None:
        self._rng, self._first_key, self._key = forked, first_key, key
        forked.seed(*first_key)
        self._iterable = iterable = make()
        _refuse_unseeded_shuffle(iterable)
        is_dataset = hugging_face.is_dataset(iterable)
        self.has_state = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
        if is_dataset:
            self._iterable = iterable = hugging_face.own_copy(iterable)
            self.has_state = hugging_face.resumes_exactly(iterable)
        #: The current block's number, the count of rows before it, and how many of it are used.
        self._number, self._before, self._used = -1, 0, 0
        #: The number, the rows before and the state at the start of the last two blocks.
        self._starts: deque[list[Any]] = deque(maxlen=2)
        self._rows: list[Any] = []
        self._is_opened, self._checksum = False, 0
        if position and position["start"]:
            number, self._before, state = position["start"]
            iterable.load_state_dict(copy.deepcopy(state))
            self._number = number - 1
            self._starts.append(position["start"])
        blocks = hugging_face.blocks(iterable) if is_dataset else None
        self._blocks = blocks or self._in_blocks(iter(iterable))
        while position and self._number < position["block"]:
            self._next_block()
        # Format 2 took the sum of the whole row.
        whole = 0 if self.has_state else checksums.of_value(self._rows[:1], opens_objects=False)
        self.is_where_it_was = not position or position["checksum"] in (self._checksum, whole)
        if position:
            if len(self._rows) < position["used"] or self._before != position["before"]:
                raise EOFError("it has fewer rows than when the checkpoint was written")
            self._used = position["used"]

    def _in_blocks(self, rows: Iterator[Any]) -> Iterator[list[Any]]:
        while block := list(islice(rows, _ROWS_AT_ONCE if self._number else 1)):
            yield block

    def _next_block(self) -> bool:
        self._number, self._before, self._used = self._number + 1, self._before + len(self._rows), 0
        if not self._is_opened:
            self._rng.seed(*self._first_key, "first")
        else:
            if self.has_state:
                state = copy.deepcopy(self._iterable.state_dict())
                self._starts.append([self._number, self._before, state])
            self._rng.seed(*self._key, self._number)
        block, self._is_opened = next(self._blocks, None), True
        self._rows = block or []
        if not self.has_state:
            self._checksum = checksums.of_value([*map(_without_path, self._rows[:1])], False)
        return block is not None

    def take(self, count: int, first: int, step: int) -> list[Any]:
        """Of every `step`th row from the row `first` on. They are fewer only at the end."""
        parts, missing = [], count
        while missing and (self._used < len(self._rows) or self._next_block()):
            start = self._used + (first - self._before - self._used) % step
            parts.append(self._rows[start : start + missing * step : step])
            missing -= len(parts[-1])
            self._used = len(self._rows) if missing else start + (len(parts[-1]) - 1) * step + 1
        return parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))

    def position(self) -> dict[str, Any]:
        place = {"block": self._number, "before": self._before, "used": self._used}
        start = self._starts[0] if len(self._starts) == 2 else None
        return place | {"start": start, "checksum": self._checksum}


def _without_path(row: Any) -> Any:
    """webdataset's rows name their file, whose folder may have moved."""
    if not isinstance(row, dict):
        return row
    return {key: value for key, value in row.items() if key not in ("__url__", "__local_path__")}


def _refuse_unseeded_shuffle(iterable: Any) -> None:
    is_webdataset = type(iterable).__module__.startswith("webdataset")
    for stage in getattr(iterable, "pipeline", ()) if is_webdataset else ():
        is_shuffle = getattr(getattr(stage, "f", None), "__name__", "") == "_shuffle"
        if is_shuffle and stage.kw.get("seed") is None and stage.kw.get("rng") is None:
            raise ValueError(
                "webdataset's shuffle has another order each time, so rows would be lost and "
                "repeated. Leave it out, and pass shuffle=True to the Loader."
            )
