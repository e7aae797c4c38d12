"""The recipes that are made of others: packing, mixing and repeating."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from instep.data.lanes.lane import Lane, Opening, Recipe
from instep.errors import DataError

Survey = list[dict[str, Any]]
_MOST_EMPTY = 100_000
_GOLDEN_RATIO = 0.6180339887498949


class Packed:
    def __init__(self, inner: Recipe, length: int, key: str, separator: int | None) -> None:
        self.inner, self.length, self.key, self.separator = inner, length, key, separator
        self.sources, self.survey = inner.sources, inner.survey
        self.description = f"{inner.description}, packed to {length} with separator {separator}"

    def open(self, opening: Opening, survey: Survey, position: Any) -> Lane:
        inner, left, is_keyed = position or (
            None,
            torch.zeros(0, dtype=torch.int64, device="cpu"),
            False,
        )
        return _PackedLane(self, self.inner.open(opening, survey, inner), left.numpy(), is_keyed)


class _PackedLane:
    def __init__(self, recipe: Packed, inner: Lane, left: np.ndarray, is_keyed: bool) -> None:
        self._recipe, self._inner, self._left, self._is_keyed = recipe, inner, left, is_keyed
        self._separator = np.array([recipe.separator] if recipe.separator is not None else [], int)

    def take(self, count: int) -> list[Any]:
        length, parts, held = self._recipe.length, [self._left], len(self._left)
        empty = 0
        while held < count * length and (documents := self._inner.take(1)):
            tokens = self._tokens(documents[0])
            empty = 0 if len(tokens) else empty + 1
            if empty > _MOST_EMPTY:  # An endless stream of them would never give a row.
                raise DataError(f"{_MOST_EMPTY:,} documents in a row have no tokens. Filter them.")
            if len(tokens):
                parts += [tokens, self._separator]
                held += len(tokens) + len(self._separator)
        joined = np.concatenate(parts, dtype=np.int64) if len(parts) > 1 else self._left
        used = min(count, held // length) * length
        self._left = joined[used:]
        rows = torch.from_numpy(joined[:used].reshape(-1, length).copy()).unbind()
        return [{self._recipe.key: row} for row in rows] if self._is_keyed else list(rows)

    def _tokens(self, document: Any) -> np.ndarray:
        key, self._is_keyed = self._recipe.key, isinstance(document, Mapping)
        if self._is_keyed and key not in document:
            raise DataError(f"A document has no {key!r} to pack, but {list(document)}. Pass key=.")
        tokens = document[key] if self._is_keyed else document
        array = np.frombuffer(tokens, np.uint8) if isinstance(tokens, bytes) else np.asarray(tokens)
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
            raise DataError(f"Packing needs a document's tokens as integers, not {tokens!r:.60}.")
        return array

    def position(self) -> Any:
        return [self._inner.position(), torch.tensor(self._left, device="cpu"), self._is_keyed]


class Mixed:
    def __init__(self, parts: Sequence[Recipe], weights: Sequence[float], until: str) -> None:
        self.parts, self.weights, self.until = parts, [w / sum(weights) for w in weights], until
        self.sources = sum(part.sources for part in parts)
        listed = (
            f"{w:.6g} of ({part.description})" for w, part in zip(self.weights, parts, strict=True)
        )
        self.description = f"a mix of {' and '.join(listed)}, until {until}"

    def survey(self, lanes: int) -> Survey:
        return [each for part in self.parts for each in part.survey(lanes)]

    def open(self, opening: Opening, survey: Survey, position: Any) -> Lane:
        positions, taken = position or ([None] * len(self.parts), [0] * len(self.parts))
        lanes, starts = [], [0, *accumulate(part.sources for part in self.parts)]
        for index, part in enumerate(self.parts):
            own = opening._replace(key=(*opening.key, "mix", index))
            lanes.append(
                part.open(own, survey[starts[index] : starts[index + 1]], positions[index])
            )
        return _MixedLane(self, lanes, list(taken), opening.lane)


class _MixedLane:
    """The source that is furthest behind its share comes next, so nothing is left to chance."""

    def __init__(
        self, recipe: Mixed, lanes: list[Lane], taken: list[int | None], lane: int
    ) -> None:
        #: For each source the rows so far, or None once it has ended.
        self._recipe, self._lanes, self._taken = recipe, lanes, taken
        # So that a rare source does not come in all lanes at the same step.
        self._phases = [(lane + 1) * (index + 1) * _GOLDEN_RATIO % 1 for index in range(len(lanes))]

    def take(self, count: int) -> list[Any]:
        rows: list[Any] = []
        while len(rows) < count and not (self._recipe.until == "first" and None in self._taken):
            due = [
                ((taken + self._phases[index]) / self._recipe.weights[index], index, taken)
                for index, taken in enumerate(self._taken)
                if taken is not None
            ]
            if not due:
                break
            _, index, taken = min(due)
            rows += (row := self._lanes[index].take(1))
            self._taken[index] = taken + 1 if row else None
        return rows

    def position(self) -> Any:
        return [[lane.position() for lane in self._lanes], list(self._taken)]


class Repeated:
    def __init__(self, inner: Recipe) -> None:
        self.inner, self.sources, self.survey = inner, inner.sources, inner.survey
        self.description = f"{inner.description}, repeated"

    def open(self, opening: Opening, survey: Survey, position: Any) -> Lane:
        return _RepeatedLane(self.inner, opening, survey, *(position or (0, None, False)))


class _RepeatedLane:
    def __init__(
        self,
        inner: Recipe,
        opening: Opening,
        survey: Survey,
        turn: int,
        position: Any,
        has_rows: bool,
    ) -> None:
        self._inner, self._opening, self._survey = inner, opening, survey
        self._begin(turn, position, has_rows)

    def _begin(self, turn: int, position: Any, has_rows: bool) -> None:
        opening = self._opening._replace(key=(*self._opening.key, "turn", turn))
        self._lane = self._inner.open(opening, self._survey, position)
        self._turn, self._has_rows = turn, has_rows

    def take(self, count: int) -> list[Any]:
        rows: list[Any] = []
        while True:
            rows += (more := self._lane.take(count - len(rows)))
            self._has_rows |= bool(more)
            if len(rows) == count or not self._has_rows:  # An empty lane has nothing to repeat.
                return rows
            self._begin(self._turn + 1, None, False)

    def position(self) -> Any:
        return [self._turn, self._lane.position(), self._has_rows]
