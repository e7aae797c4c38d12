"""`Dealer`: a torch `DataLoader`'s batches in steps, of which a worker loads only its share."""

import pickle
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from instep.base import rng
from instep.base.batches import Deal
from instep.base.generators import generators_in
from instep.data.fingerprint import Fingerprint
from instep.data.loader import Loader
from instep.data.processes import unchanged
from instep.device import CPU
from instep.tensors import checksums
from instep.world import World

_SETTINGS = (
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass
class Step(Sequence[Any]):
    """A step's micro-batches, as `Engine` takes them. Those of other workers are None."""

    epoch: int
    #: The place of its first batch in the epoch.
    first: int
    #: The number of samples in each batch, where the loader shows it.
    sizes: list[int | None]
    is_last: bool
    #: Of what every worker has seen of all its batches.
    checksum: int
    #: This worker's, by their number in the step.
    own: dict[int, Any]
    #: Every worker's share, as the engine dealt it when the step was planned.
    deal: Deal

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, number: Any) -> Any:
        return self.own.get(range(len(self))[number])


class Dealer:
    """Takes the batches of a one-process `loader` in steps of `micro_batches`, in its own order.

        dealer = instep.Dealer(engine, DataLoader(data, 8, shuffle=True), micro_batches=4)
        for step in dealer.epoch(0):
            engine.step(loss_fn, step)

    A worker loads and collates only its share, under seeds that follow from the batch's place.
    Every worker reads all rows of a stream, and all batches of an iterable that is no `DataLoader`.
    Every worker must make it and go through it, and all raise if their data differ.
    """

    def __init__(
        self, engine: Any, loader: Iterable[Any], micro_batches: int | Callable[[], int]
    ) -> None:
        self._engine, self._given = engine, loader
        self._count = micro_batches if callable(micro_batches) else lambda: micro_batches
        self._world: World = engine.world
        self._began: list[Any] | None = None
        plain: Any = loader
        self._is_plain = type(loader).__iter__ is DataLoader.__iter__ and (
            plain.batch_sampler is not None
        )
        self._is_indexed = self._is_plain and not isinstance(plain.dataset, IterableDataset)
        holders = [getattr(loader, name, None) for name in ("generator", "batch_sampler")]
        self._generators = [g for g in generators_in(*holders) if isinstance(g, torch.Generator)]
        self._loader: Any = loader
        self._sampler = _Restartable(partial(iter, ()))
        if not self._is_plain:
            return
        settings = {name: getattr(plain, name) for name in _SETTINGS}
        self._load = _Loading(plain, self._world.seed, self._is_indexed)
        if self._is_indexed:
            _require_one_data_set(self._world, plain.dataset)
            # A step is dealt when it is planned, so all workers must plan equally far ahead.
            processes, factor = min(
                self._world.gather((plain.num_workers, plain.prefetch_factor or 0))
            )
            ahead = {"num_workers": processes, "prefetch_factor": factor}
            settings = settings | ahead if processes else {"generator": plain.generator}
            if plain.worker_init_fn:
                settings["worker_init_fn"] = partial(_start, plain.worker_init_fn, plain.dataset)
            settings |= {"sampler": self._sampler, "batch_size": None}
            self._loader = DataLoader(self._load, collate_fn=unchanged, **settings)
        else:
            settings |= {"batch_size": plain.batch_size, "drop_last": plain.drop_last}
            self._loader = DataLoader(plain.dataset, collate_fn=unchanged, **settings)

    def epoch(
        self,
        index: int,
        *,
        start: int = 0,
        stop: int | None = None,
        state: dict[str, Any] | None = None,
    ) -> Iterator[Step]:
        """The steps of the batches from `start` up to `stop`. `state` is that of a checkpoint."""
        # Worker 0 alone may have drawn, as for samples to log, and so would one process have.
        self._set_generators(self._world.broadcast(self._get_generators()))
        if state and not start:
            self._set_generators(state["now"])
        if stop is None:
            with suppress(TypeError):
                stop = len(self._given)  # type: ignore[arg-type]
        source = self._given.batch_sampler if self._is_indexed else iter(self._loader)  # type: ignore[attr-defined]
        plan = source, index, start, stop, state if start else None
        if self._is_indexed:
            # In a cycle, loader processes would outlast this object and stall a later collection.
            method: Any = weakref.WeakMethod(self._steps)
            self._sampler.start = lambda: method()(*plan)
            return map(self._checked, iter(self._loader))
        steps = self._steps(*plan)
        return map(self._checked, map(self._load.__getitem__, steps) if self._is_plain else steps)

    def state_dict(self) -> dict[str, Any]:
        """The generators, now and when this epoch's order was drawn. Local."""
        return {"now": self._get_generators(), "began": self._began}

    def _steps(
        self, source: Iterable[Any], epoch: int, first: int, stop: int | None, state: Any
    ) -> Iterator[Step]:
        if state:
            self._set_generators(state["began"])
        self._began = self._get_generators()
        batches = (each for each in source)  # Some iterators start again at each `iter`.
        ahead = list(islice(batches, first, first + 1))
        if state:  # The sampler's own generators have moved as they did the first time.
            self._world.set_generator_state(state["now"][0])
        while ahead and first != stop:
            count = self._count() - first % self._count()
            count = count if stop is None else min(count, stop - first)
            taken = [*ahead, *islice(batches, count - 1)]
            # Asking a sampler for more than it has would move its generator.
            ahead = [] if first + len(taken) == stop else list(islice(batches, 1))
            sizes = [len(each) if self._is_plain else None for each in taken]
            compared = taken if self._is_indexed else taken[0]
            deal = self._engine.deal(len(taken))
            own = {number: taken[number] for number in deal[self._world.rank]}
            yield Step(epoch, first, sizes, not ahead, checksums.of_value(compared), own, deal)
            first += len(taken)
        if self._is_indexed:
            next(batches, None)

    def _checked(self, step: Step) -> Step:
        if step.first < 4 * len(step):
            facts = {"a checksum of the loader's batches": (len(step), step.checksum)}
            self._world.group.require_same("the next batches", facts)
        return step

    def _get_generators(self) -> list[Any]:
        return [self._world.generator_state(), *(each.get_state() for each in self._generators)]

    def _set_generators(self, states: list[Any]) -> None:
        self._world.set_generator_state(states[0])
        for generator, state in zip(self._generators, states[1:], strict=False):
            generator.set_state(state)


class _Loading(torch.utils.data.Dataset):
    """From a planned step to a loaded one, perhaps in a loader process."""

    def __init__(self, loader: DataLoader[Any], seed: int, is_indexed: bool) -> None:
        self._dataset: Any = loader.dataset if is_indexed else None
        self._collate, self._seed, self._has_loaded = loader.collate_fn, seed, False

    def __getitem__(self, step: Step) -> Step:
        planned, own = dict(step.own), generators_in(self._dataset, self._collate)
        with (forked := rng.ForkedRng(CPU, own)):
            for number, rows in planned.items():
                forked.seed(self._seed, "batch", step.epoch, step.first + number)
                step.own[number] = self._collate(self._fetch(rows))
        if planned and not self._has_loaded:  # A collator may make its generator at its first call.
            self._has_loaded = True
            if len(generators_in(self._dataset, self._collate)) > len(own):
                step.own = planned
                return self[step]
        return step

    def _fetch(self, rows: list[Any]) -> list[Any]:
        if self._dataset is None:
            return rows
        if fetch := getattr(self._dataset, "__getitems__", None):
            return fetch(rows)
        return [self._dataset[index] for index in rows]


@dataclass
class _Restartable:
    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def _start(initialise: Callable[[int], None], dataset: Any, number: int) -> None:
    """A `worker_init_fn` expects the script's data set in its loader process's record."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    initialise(number)


def _require_one_data_set(world: World, dataset: Any) -> None:
    """Samples are loaded and compared only where the objects themselves differ."""

    class Hasher(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, type | FunctionType):
                return value.__qualname__
            return checksums.of_value(value) if isinstance(value, torch.Tensor) else None

    if world.size == 1:
        return
    digest = xxhash.xxh3_64(seed=1 + world.rank)
    with suppress(Exception):  # Not every data set can be pickled.
        Hasher(SimpleNamespace(write=(pickled := xxhash.xxh3_64()).update), 5).dump(dataset)
        digest = pickled
    if len(world.group.first_two("the data set", digest.intdigest())) > 1:
        world.group.require_same("the data set", {"the data set's length": len(dataset)})
        Fingerprint(world, Loader(dataset, 1))
