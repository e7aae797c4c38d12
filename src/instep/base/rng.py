"""Seeds that depend on a place in the training, never on the worker that is there."""

import hashlib
import pickle
import random
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from instep.device import default_generators

#: What a seed is derived from, such as (the run's seed, "shuffle", the epoch).
Key = tuple[int | str, ...]

_THREE_SEEDS = struct.Struct("<QII")
_STRIDE, _WORD = 0x9E3779B1, 2**32 - 1
_WATCHED = 256
_FIRST_DRAWS = np.random.RandomState(0).random_sample(), random.Random(0).random()


def _seeds(key: Key) -> tuple[int, int, int]:
    # All three libraries use a Mersenne Twister, so one seed would give them related draws.
    return _THREE_SEEDS.unpack(hashlib.blake2b(repr(key).encode(), digest_size=16).digest())


def generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(_seeds(key)[0])


def seed_everything(seed: int) -> None:
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


class ForkedRng:
    """Like `torch.random.fork_rng`, for the global generators of torch, NumPy and `random`.

        with forked:
            forked.seed(0, "sample", epoch, position)
            ...

    It runs in every step, so it avoids the slow calls: `torch.manual_seed` visits every kind of
    device, and NumPy copies its state a word at a time, so a spare generator is swapped in instead.
    """

    def __init__(self, device: torch.device, own: Sequence[Any] = ()) -> None:
        """`own` are generators that the user's objects hold, which are treated alike."""
        self._device, self.own = device, own
        self._spare: Any = None

    def __enter__(self) -> None:
        self._torch = default_generators(self._device)
        self._torch_states = [g.get_state() for g in self._torch]
        self._python_state = random.getstate()
        self._numpy = get_bit_generator()
        self._spare = self._spare or np.random.MT19937(0)
        set_bit_generator(self._spare)
        self._own_states = list(map(_state_of, self.own))

    def seed(self, *key: int | str) -> None:
        for_torch, for_numpy, for_python = _seeds(key)
        for torch_generator in self._torch:
            torch_generator.manual_seed(for_torch)
        np.random.seed(for_numpy)
        random.seed(for_python)
        _seed_own(self.own, for_torch)

    def __exit__(self, *_: object) -> None:
        for torch_generator, state in zip(self._torch, self._torch_states, strict=True):
            torch_generator.set_state(state)
        random.setstate(self._python_state)
        set_bit_generator(self._numpy)
        for each, state in zip(self.own, self._own_states, strict=True):
            _set_state_of(each, state)


def _state_of(own: Any) -> Any:
    if isinstance(own, np.random.Generator):
        return own.bit_generator.state
    return own.getstate() if isinstance(own, random.Random) else own.get_state()


def _set_state_of(own: Any, state: Any) -> None:
    if isinstance(own, np.random.Generator):
        own.bit_generator.state = state
    else:
        (own.setstate if isinstance(own, random.Random) else own.set_state)(state)


def _seed_own(generators: Sequence[Any], seed: int) -> None:
    for number, own in enumerate(generators):
        its_seed = _seeds(("own", number, seed))[1]
        if isinstance(own, np.random.Generator):
            own.bit_generator.state = type(own.bit_generator)(its_seed).state
        else:
            (own.manual_seed if isinstance(own, torch.Generator) else own.seed)(its_seed)


class ForkedOnSeeding(ForkedRng):
    """For a block that draws nothing before it seeds, and that may do neither."""

    _is_forked = False

    def __enter__(self) -> None:
        pass

    def seed(self, *key: int | str) -> None:
        if not self._is_forked:
            super().__enter__()
            self._is_forked = True
        super().seed(*key)

    def __exit__(self, *_: object) -> None:
        if self._is_forked:
            self._is_forked = False
            super().__exit__()


class SampleSeeds:
    """Loads each sample under seeds of its own. Use it within `ForkedRng`.

    Seeding NumPy and `random` costs more than loading a row of a tensor. So the first samples are
    watched, and if none draws from those two, they are only checked after each micro-batch. One
    that has drawn from them after all is loaded again, and from then on all are seeded.
    """

    def __init__(self) -> None:
        self._to_watch, self._draws = _WATCHED, False

    def load(
        self, dataset: Any, indices: Sequence[Any], key: Key, positions: range, own: Sequence[Any]
    ) -> list[Any]:
        for_torch, for_numpy, for_python = _seeds((*key, "samples"))
        # An odd stride never repeats a 32-bit seed within an epoch.
        offsets = range(positions.start * _STRIDE, positions.stop * _STRIDE, _STRIDE)
        seed_torch, rows = torch.default_generator.manual_seed, []
        if not self._draws and not self._to_watch and not own:
            np.random.seed(0)
            random.seed(0)
            for index, offset in zip(indices, offsets, strict=True):
                seed_torch((for_torch + offset) & _WORD)
                rows.append(dataset[index])
            if _next_draws() == _FIRST_DRAWS:
                return rows
            self._draws, rows = True, []
        for index, offset in zip(indices, offsets, strict=True):
            numpy_seed, python_seed = (for_numpy + offset) & _WORD, (for_python + offset) & _WORD
            seed_torch((for_torch + offset) & _WORD)
            np.random.seed(numpy_seed)
            random.seed(python_seed)
            _seed_own(own, for_torch + offset)
            rows.append(dataset[index])
            if self._to_watch and not self._draws:
                self._to_watch -= 1
                found = _next_draws()
                np.random.seed(numpy_seed)
                random.seed(python_seed)
                self._draws = found != _next_draws()
        return rows


def _next_draws() -> tuple[float, float]:
    return np.random.random(), random.random()


def python_states(own: Sequence[Any] = ()) -> tuple[Any, ...]:
    """They are equal again only if nothing has drawn from NumPy or `random`."""
    theirs = [_state_of(each) for each in own if not isinstance(each, torch.Generator)]
    return random.getstate(), pickle.dumps((np.random.get_state(legacy=False), theirs))


def seed_for_a_check() -> None:
    torch.default_generator.manual_seed(0)
    np.random.seed(0)
    random.seed(0)


def has_drawn() -> bool:
    """From any global generator, since `seed_for_a_check`."""
    after = torch.default_generator.get_state()
    has_moved = not torch.equal(after, torch.default_generator.manual_seed(0).get_state())
    return has_moved or _next_draws() != _FIRST_DRAWS


def get_state(device: torch.device) -> dict[str, Any]:
    """The user's global generators, as values that load with `weights_only=True`."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"] = {k: np.asarray(v).tolist() for k, v in numpy_state["state"].items()}
    torch_states = [g.get_state() for g in default_generators(device)]
    return {"torch": torch_states, "numpy": numpy_state, "python": random.getstate()}


def set_state(saved: dict[str, Any], device: torch.device) -> None:
    # Not strict: a run may move between the CPU and a GPU.
    for torch_generator, state in zip(default_generators(device), saved["torch"], strict=False):
        torch_generator.set_state(state)
    np.random.set_state(saved["numpy"])
    random.setstate(saved["python"])
