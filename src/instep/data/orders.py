"""The order of an epoch's samples, for data sets too large to list."""

import hashlib
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from instep.base import rng
from instep.device import CPU

#: Up to this many samples, an epoch's order is a list.
MOST_LISTED = 10_000_000
_ROUNDS = 6
_DRAWN_AT_ONCE = 1 << 14


class ComputedOrder:
    """`length` indices below `total`, computed a slice at a time. With a key they are shuffled.

    The shuffle is a Feistel network over the next even number of bits. An index that it takes
    past the end goes through it again, which keeps it a permutation: see Black and Rogaway,
    "Ciphers with Arbitrary Finite Domains", 2002.
    """

    def __init__(self, total: int, key: rng.Key | None, length: int | None = None) -> None:
        self._total, self._length = total, total if length is None else length
        self._half, self._keys = np.uint64(-(-max(2, total - 1).bit_length() // 2)), None
        if key is not None:
            keys = torch.randint(2**62, [_ROUNDS], generator=rng.generator(*key), device="cpu")
            self._keys = keys.numpy().astype(np.uint64)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> torch.Tensor:
        values = np.arange(*span.indices(self._length), dtype=np.uint64)
        unsettled = np.full(len(values), self._keys is not None)
        while unsettled.any():
            values[unsettled] = self._permuted(values[unsettled])
            unsettled = values >= self._total
        return torch.from_numpy(values.astype(np.int64))

    def _permuted(self, values: np.ndarray) -> np.ndarray:
        assert self._keys is not None
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = values >> self._half, values & mask
        for key in self._keys:
            left, right = right, left ^ (_mixed(right + key) & mask)
        return left << self._half | right


def _mixed(values: np.ndarray) -> np.ndarray:
    """SplitMix64's last stage."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


class Drawing:
    """A sampler's items, drawn a block at a time, with the draws that it would make in one go."""

    def __init__(self, items: Iterator[Any], key: rng.Key, may_be_short: bool) -> None:
        self._items, self._rng = items, rng.ForkedRng(CPU)
        with self._rng:
            self._rng.seed(*key)
            self._state = rng.get_state(CPU)
        wanted = MOST_LISTED + 1 if may_be_short else _DRAWN_AT_ONCE
        self.first_block = self._block(wanted)
        self.is_whole = len(self.first_block) < wanted

    def _block(self, count: int | None = None) -> list[Any]:
        with self._rng:
            rng.set_state(self._state, CPU)
            block = list(islice(self._items, count or _DRAWN_AT_ONCE))
            self._state = rng.get_state(CPU)
        return block

    def __iter__(self) -> Iterator[Any]:
        """Only once."""
        return chain(self.first_block, chain.from_iterable(iter(self._block, [])))


def digest(items: list[Any]) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()
