"""Seeds that depend on a place in the training, never on the worker that is there."""

import hashlib
import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_THREE_SEEDS = struct.Struct("<QII")
_STRIDE, _WORD = 0x9E3779B1, 2**32 - 1


def _seeds(key: tuple[int | str, ...]) -> tuple[int, int, int]:
    # All three libraries use a Mersenne Twister, so one seed would give them related draws.
    return _THREE_SEEDS.unpack(hashlib.blake2b(repr(key).encode(), digest_size=16).digest())


def generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(_seeds(key)[0])


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


class Draws:
    """Borrows the global generators of torch, NumPy and `random`, and puts them back.

        with draws:
            draws.seed(0, "sample", epoch, position)
            ...

    It runs in every step, so it avoids the slow calls: `torch.manual_seed` visits every kind of
    device, and NumPy copies its state a word at a time, so a spare generator is swapped in instead.
    """

    def __init__(self, device: torch.device) -> None:
        self._torch = _torch_generators(device)
        self._spare = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._torch_states = [g.get_state() for g in self._torch]
        self._python_state = random.getstate()
        self._numpy = get_bit_generator()
        set_bit_generator(self._spare)

    def seed(self, *key: int | str) -> None:
        for_torch, for_numpy, for_python = _seeds(key)
        for torch_generator in self._torch:
            torch_generator.manual_seed(for_torch)
        np.random.seed(for_numpy)
        random.seed(for_python)

    def each(self, key: tuple[int | str, ...], positions: range) -> Iterator[None]:
        """Seed for one sample after another. It hashes once, as this is a loader's inner loop."""
        for_torch, for_numpy, for_python = _seeds((*key, "samples"))
        seed_torch, seed_numpy = torch.default_generator.manual_seed, np.random.seed
        for position in positions:
            # An odd stride never repeats a 32-bit seed within an epoch.
            offset = position * _STRIDE
            seed_torch((for_torch + offset) & _WORD)
            seed_numpy((for_numpy + offset) & _WORD)
            random.seed((for_python + offset) & _WORD)
            yield

    def __exit__(self, *_: object) -> None:
        for torch_generator, state in zip(self._torch, self._torch_states, strict=True):
            torch_generator.set_state(state)
        random.setstate(self._python_state)
        set_bit_generator(self._numpy)


def capture(device: torch.device) -> dict[str, Any]:
    """The user's global generators, as values that load with `weights_only=True`."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"] = {k: np.asarray(v).tolist() for k, v in numpy_state["state"].items()}
    return {
        "torch": [g.get_state() for g in _torch_generators(device)],
        "numpy": numpy_state,
        "python": random.getstate(),
    }


def restore(captured: dict[str, Any], device: torch.device) -> None:
    # Not strict: a run may move between the CPU and a GPU.
    for torch_generator, state in zip(_torch_generators(device), captured["torch"], strict=False):
        torch_generator.set_state(state)
    np.random.set_state(captured["numpy"])
    random.setstate(captured["python"])
