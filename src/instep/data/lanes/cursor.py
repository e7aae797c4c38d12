"""A place in one iterable, to which a resume can come back."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from instep import rng
from instep.data.lanes import hugging_face

_ROWS_AT_ONCE = 32


class Cursor:
    """It reads a block of rows at a time, each under a seed of its own.

    An iterable with a state dict resumes at the start of a block, and any other is replayed. Up to
    its first row an iterable draws under `first_key`, so that the lanes of a function can shuffle
    one list alike and then divide it.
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
        is_dataset = hugging_face.is_dataset(iterable)
        self._has_state = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
        if is_dataset:
            self._iterable = iterable = hugging_face.own_copy(iterable)
            self._has_state = hugging_face.resumes_exactly(iterable)
        #: The current block's number, the state and the count of rows before it, and what is used.
        self._number, self._state, self._before, self._used = -1, None, 0, 0
        self._rows: list[Any] = []
        if position and position["state"] is not None:
            iterable.load_state_dict(copy.deepcopy(position["state"]))
            self._number, self._state = position["block"] - 1, position["state"]
            self._before = position["before"]
        self._is_opened = False
        self._blocks = (is_dataset and hugging_face.blocks(iterable)) or self._in_blocks(
            iter(iterable)
        )
        while position and self._number < position["block"]:
            self._next_block()
        if position:
            if len(self._rows) < position["used"] or self._before != position["before"]:
                raise EOFError("it has fewer rows than when the checkpoint was written")
            self._used = position["used"]

    def _in_blocks(self, rows: Iterator[Any]) -> Iterator[list[Any]]:
        while block := list(islice(rows, _ROWS_AT_ONCE if self._number else 1)):
            yield block

    def _next_block(self) -> bool:
        if self._has_state and self._is_opened:
            self._state = copy.deepcopy(self._iterable.state_dict())
        self._number, self._before, self._used = self._number + 1, self._before + len(self._rows), 0
        if self._number:
            self._rng.seed(*self._key, self._number)
        else:
            self._rng.seed(*self._first_key, "first")
        block, self._is_opened = next(self._blocks, None), True
        self._rows = block or []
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
        return place | {"state": self._state}
