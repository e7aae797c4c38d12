"""Map-style data sets: an epoch's order, and loading its samples one by one."""

from bisect import bisect_right
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, count, islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import RandomSampler

from instep.base import rng
from instep.base.batches import LoadFailure, LocalBatch, MicroBatch
from instep.base.generators import generators_in
from instep.base.state import Restored, Snapshot
from instep.data import orders, plan
from instep.data.collation import collated
from instep.data.fetching import Fetcher
from instep.data.loader import Loader
from instep.data.processes import load_ahead, portable
from instep.data.source import Source
from instep.device import CPU
from instep.errors import CheckpointError
from instep.tensors import nested

# More than loader processes can be ahead by.
_RECENT_BATCHES = 256


class _Planned(NamedTuple):
    """A micro-batch's samples: their positions in the epoch, and their indices in the data set."""

    positions: range
    indices: list[Any]


class IndexedSource(Source):
    """The order follows from the seed and the epoch, so a resume is a seek.

    A very long sampler is drawn from as the epoch goes on, and a resume draws up to its place.
    """

    #: A run from before there were computed orders lists them, however long they are.
    _lists_all = False

    def begin(self, epoch: int) -> str | None:
        super().begin(epoch)
        self._set_sampler_states()
        self._drawing: orders.Drawing | None = None
        self._recent: dict[int, tuple[int, list[Any]]] = {}
        sampled = self._sampled()
        if not self._training:
            self._set_sampler_states()
        if sampled is not None:
            digest = orders.digest(sampled)
            if self._digest not in (None, digest):
                raise CheckpointError(
                    f"The sampler's order for epoch {epoch} is not the one that the epoch began "
                    "with. Have it draw from the global generators, or from set_epoch."
                )
            self._digest: str | None = digest
        self._indices, self._bounds = self._order(sampled)
        return self._digest

    def _sampled(self) -> list[Any] | None:
        """All that the sampler gives, or its first items if the rest is left in `_drawing`."""
        loader, seed = self._loader, self._world.seed
        sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        if sampler is None or self._shuffles_by_key():
            return None
        if self._lists_all or not self._training:
            return loader.sampled(seed, self._epoch)
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(getattr(sampler, "sampler", sampler))
        if length is not None and length <= orders.MOST_LISTED:
            return loader.sampled(seed, self._epoch)
        # Without a length it is listed too, as far as it goes, unless the data set is huge.
        may_be_short = length is None and len(loader.dataset) <= orders.MOST_LISTED
        key = seed, "sampler", self._epoch
        drawing = orders.Drawing(loader.sampling(self._epoch), key, may_be_short)
        self._drawing = None if drawing.is_whole else drawing
        return drawing.first_block

    def _shuffles_by_key(self) -> bool:
        """torch's own sampler would list all the data set's indices before its first."""
        sampler, total = self._loader.sampler, len(self._loader.dataset)
        if total <= orders.MOST_LISTED or self._lists_all or not self._training:
            return False
        if type(sampler) is not RandomSampler:
            return self._loader.shuffle
        return not sampler.replacement and len(sampler) <= len(sampler.data_source) == total

    def _order(self, indices: Any) -> tuple[Any, Any]:
        """The epoch's samples, and where each global batch starts among them."""
        loader, size, total = self._loader, self._loader.global_batch, len(self._loader.dataset)
        if size is None:
            return [i for batch in indices for i in batch], [0, *accumulate(map(len, indices))]
        key = self._world.seed, "shuffle", self._epoch
        if self._shuffles_by_key():
            length = len(loader.sampler) if isinstance(loader.sampler, Sized) else total
            indices = orders.ComputedOrder(total, key, length)
        elif indices is None and loader.shuffle and self._training:
            indices = torch.randperm(total, generator=rng.generator(*key), device="cpu")
        elif indices is None:
            is_long = total > orders.MOST_LISTED
            indices = (
                orders.ComputedOrder(total, None) if is_long else torch.arange(total, device="cpu")
            )
        if loader.schedule and self._training:
            return indices, loader.schedule.bounds(self._before, len(indices), loader.drop_last)
        steps = plan.steps_in_epoch(len(indices), size, loader.drop_last and self._training)
        # The last bound may lie past the end, where a slice stops by itself.
        return indices, range(0, steps * size + 1, size)

    def _global_batches(self, skip: int) -> Iterator[tuple[int, int, list[Any]]]:
        """Each one's number, its first position and its indices."""
        if self._drawing is None:
            for number in range(skip, len(self._bounds) - 1):
                yield number, self._bounds[number], self._listed(number)
            return
        loader, items, position = self._loader, iter(self._drawing), 0
        for number in count():
            schedule = loader.schedule
            size = schedule.at(self._before + number) if schedule else loader.global_batch
            if not (indices := next(items, None) if size is None else list(islice(items, size))):
                return
            if number >= skip and not (loader.drop_last and len(indices) != size):
                self._recent[number] = position, indices
                self._recent.pop(number - _RECENT_BATCHES, None)
                yield number, position, indices
            position += len(indices)

    def _listed(self, number: int) -> list[Any]:
        found = self._indices[self._bounds[number] : self._bounds[number + 1]]
        return found.tolist() if isinstance(found, torch.Tensor) else found

    def _cut_by_size(self, indices: list[Any]) -> plan.CutBySize | None:
        loader = self._loader
        if loader.sizes is None or loader.micro_budget is None:
            return None
        return plan.cut_by_size(
            loader.sizes[indices].tolist(), loader.micro_budget, loader.micro_batch
        )

    def _plans(self, skip: int) -> Iterator[LocalBatch]:
        for number, start, indices in self._global_batches(skip):
            cut = self._cut_by_size(indices)
            indices = [indices[row] for row in cut.order] if cut else indices
            batch = self._split(number, start, range(start, start + len(indices)), cut)
            for place, each in enumerate(batch.micro_batches):
                own = indices[each.data.start - start : each.data.stop - start]
                batch.micro_batches[place] = MicroBatch(*each[:3], _Planned(each.data, own))
            yield batch

    def _load(self, skip: int) -> Iterator[LocalBatch]:
        loader = self._loader
        loader.prepared.setdefault("fetcher", Fetcher())
        forked = rng.ForkedRng(CPU, generators_in(loader.dataset, loader.collate_fn))
        load = _Samples(loader.for_processes(), self._seed, forked)
        return load_ahead(load, self._plans(skip), self._loader.num_workers, self._world.device)

    def indices(self, number: int) -> list[Any]:
        found = self._listed(number) if self._drawing is None else self._recent[number][1]
        return [found[row] for row in cut.order] if (cut := self._cut_by_size(found)) else found

    def start_of(self, number: int) -> int:
        return self._bounds[number] if self._drawing is None else self._recent[number][0]

    def next_epoch(self) -> None:
        super().next_epoch()
        self._digest = None
        #: The states of the samplers' own generators at the start of the epoch.
        self._sampler_states = [each.get_state() for each in self._loader.generators()]

    def _set_sampler_states(self) -> None:
        for generator, state in zip(self._loader.generators(), self._sampler_states, strict=False):
            generator.set_state(state)

    def join(self, outputs: list[tuple[int, Any]]) -> Any:
        joined = super().join_batch(outputs)
        if self._digest is None and self._loader.sizes is None:
            return joined
        indices = [i for number in range(len(self._bounds) - 1) for i in self.indices(number)]
        if indices == sorted(indices):
            return joined
        return nested.join([joined], sorted(range(len(indices)), key=indices.__getitem__))

    def join_batch(self, outputs: list[tuple[int, Any]]) -> Any:
        number = bisect_right(self._bounds, outputs[0][0]) - 1
        joined, cut = super().join_batch(outputs), self._cut_by_size(self._listed(number))
        if cut is None:
            return joined
        return nested.join([joined], sorted(range(len(cut.order)), key=cut.order.__getitem__))

    def save(self, snapshot: Snapshot) -> None:
        super().save(snapshot)
        snapshot.shared |= {"samplers": self._sampler_states, "order": self._digest}
        snapshot.shared["lists_all"] = self._lists_all

    def load(self, restored: Restored) -> None:
        super().load(restored)
        self._loader.catch_up(self._world.seed, restored.shared["epoch"])
        self._sampler_states, self._digest = restored.shared["samplers"], restored.shared["order"]
        self._lists_all = restored.shared.get("lists_all", True)


@dataclass
class _Samples:
    """Loads a planned batch, each sample under a seed of its own. Loader processes get a copy."""

    _loader: Loader
    _seed: rng.Key
    _rng: rng.ForkedRng
    _has_loaded: bool = False

    def __call__(self, batch: LocalBatch) -> LocalBatch:
        with self._rng:
            loaded = batch._replace(micro_batches=list(map(self._load, batch.micro_batches)))
        if not self._has_loaded and batch.samples:  # A generator may be made at its first use.
            self._has_loaded, before = True, len(self._rng.own)
            self._rng.own = generators_in(self._loader.dataset, self._loader.collate_fn)
            return self(batch) if len(self._rng.own) > before else loaded
        return loaded

    def _load(self, planned: MicroBatch) -> MicroBatch:
        loader, (positions, indices) = self._loader, planned.data
        try:
            fetcher = loader.prepared["fetcher"]
            rows = fetcher.fetch(loader.dataset, indices, self._seed, positions, self._rng.own)
        except Exception as error:
            return MicroBatch(*planned[:3], LoadFailure(portable(error)))
        if loader.collate_fn:
            self._rng.seed(*self._seed, "collate", planned.position)
        return collated(planned, rows, loader.collate_fn)
