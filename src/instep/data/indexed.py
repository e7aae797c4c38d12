"""Map-style data sets: an epoch's order, and loading its samples one by one."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from instep import rng
from instep.checkpoint.parts import Restored, Snapshot
from instep.data import nested, plan
from instep.data.collation import collated
from instep.data.counted import CountedSource
from instep.data.fetching import Fetcher
from instep.data.loader import Loader
from instep.data.plan import LocalBatch, MicroBatch
from instep.data.processes import load_ahead
from instep.device import CPU
from instep.errors import CheckpointError


class IndexedSource(CountedSource):
    """The order follows from the seed and the epoch, so a resume is a seek."""

    def begin(self, epoch: int) -> str | None:
        super().begin(epoch)
        self._set_sampler_states()
        sampled = self._loader.sampled(self._world.seed, epoch)
        if not self._training:
            self._set_sampler_states()
        if sampled is not None:
            digest = hashlib.sha256(repr(sampled).encode()).hexdigest()
            if self._digest not in (None, digest):
                raise CheckpointError(
                    f"The sampler's order for epoch {epoch} is not the one that the epoch began "
                    "with. Have it draw from the global generators, or from set_epoch."
                )
            self._digest: str | None = digest
        self._indices, self._bounds = self._order(sampled)
        return self._digest

    def _order(self, indices: Any) -> tuple[Any, Sequence[int]]:
        """The epoch's samples, and where each global batch starts among them."""
        loader, size = self._loader, self._loader.global_batch
        if size is None:
            return [i for batch in indices for i in batch], [0, *accumulate(map(len, indices))]
        if indices is None and loader.shuffle and self._training:
            generator = rng.generator(self._world.seed, "shuffle", self._epoch)
            indices = torch.randperm(len(loader.dataset), generator=generator)
        elif indices is None:
            indices = torch.arange(len(loader.dataset))
        steps = plan.steps_in_epoch(len(indices), size, loader.drop_last and self._training)
        # The last bound may lie past the end, where a slice stops by itself.
        return indices, range(0, steps * size + 1, size)

    def _plans(self, skip: int) -> Iterator[LocalBatch]:
        """The batches from `skip` on, with positions in the epoch as each micro-batch's data."""
        positions, bounds = range(len(self._indices)), self._bounds
        for number in range(skip, len(bounds) - 1):
            start, stop = bounds[number], bounds[number + 1]
            yield self._split(number, start, positions[start:stop])

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        self._loader.prepared.setdefault("fetcher", Fetcher())
        load = _Samples(self._loader.for_processes(), self._indices, self._seed, rng.ForkedRng(CPU))
        return load_ahead(load, self._plans(skip), self._loader.num_workers, self._world.device)

    def indices(self, number: int) -> list[Any]:
        found = self._indices[self._bounds[number] : self._bounds[number + 1]]
        return found.tolist() if isinstance(found, torch.Tensor) else found

    def next_epoch(self) -> None:
        super().next_epoch()
        self._digest = None
        #: The states of the samplers' own generators at the start of the epoch.
        self._sampler_states = [each.get_state() for each in self._loader.generators()]

    def _set_sampler_states(self) -> None:
        for generator, state in zip(self._loader.generators(), self._sampler_states, strict=False):
            generator.set_state(state)

    def join(self, outputs: list[tuple[int, Any]]) -> Any:
        joined, indices = super().join(outputs), self._indices
        if self._digest is None or indices == sorted(indices):
            return joined
        return nested.join([joined], sorted(range(len(indices)), key=indices.__getitem__))

    def save(self, snapshot: Snapshot) -> None:
        super().save(snapshot)
        snapshot.shared |= {"samplers": self._sampler_states, "order": self._digest}

    def load(self, restored: Restored) -> None:
        super().load(restored)
        self._sampler_states, self._digest = restored.shared["samplers"], restored.shared["order"]


@dataclass
class _Samples:
    """Loads a planned batch, each sample under a seed of its own. Loader processes get a copy."""

    _loader: Loader
    _indices: Any
    _seed: rng.Key
    _rng: rng.ForkedRng

    def __call__(self, batch: LocalBatch) -> LocalBatch:
        with self._rng:
            return LocalBatch(*batch[:3], list(map(self._load, batch.micro_batches)))

    def _load(self, planned: MicroBatch) -> MicroBatch:
        indices = self._indices[planned.data.start : planned.data.stop]
        indices = indices.tolist() if isinstance(indices, torch.Tensor) else indices
        loader = self._loader
        rows = loader.prepared["fetcher"].fetch(loader.dataset, indices, self._seed, planned.data)
        if loader.collate_fn:
            self._rng.seed(*self._seed, "collate", planned.position)
        return collated(planned, rows, loader.collate_fn)
