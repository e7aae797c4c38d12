"""One worker's view of a `Loader`: its micro-batches of each step, ready on the device."""

import hashlib
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import accumulate, count, islice
from typing import Any, NamedTuple

import torch

from instep import rng
from instep.data import nested, plan
from instep.data.loader import Loader
from instep.data.sources import Piece, Samples, Stream, Tensors, Work, in_processes
from instep.errors import UsageError
from instep.world import World


class Dealer(NamedTuple):
    """Picks one worker's micro-batches out of a global batch."""

    micro_batch: int | None
    workers: int
    rank: int
    least: int = 1
    #: Rotate the deal from batch to batch, so that batches with few pieces occupy all workers.
    rotates: bool = False

    def __call__(self, number: int, position: int, rows: Sequence[Any]) -> Work:
        samples, seat = len(rows), self.rank
        if self.rotates:
            pieces = len(plan.cut(samples, self.micro_batch, self.workers))
            seat = (self.rank - number * pieces) % self.workers
        share = plan.share(samples, self.micro_batch, self.workers, seat, self.least)
        mine = [
            Piece(index, position + span.start, len(span), rows[span.start : span.stop])
            for index, span in share.mine
        ]
        return Work(number, samples, share.micro_batches, mine)


class Order(NamedTuple):
    """An epoch's samples, and where each global batch starts among them."""

    indices: Any
    bounds: Sequence[int]
    #: Identifies what a sampler gave, which instep cannot derive from the seed alone.
    digest: str | None = None

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1


class Feed:
    """With `training` off, nothing is shuffled or dropped, and the seeds are evaluation's own."""

    def __init__(self, world: World, loader: Loader, training: bool, least: int = 1) -> None:
        self._world, self.loader, self._training = world, loader, training
        self._draws = rng.Draws(world.device)
        micro_batch = loader.micro_batch
        if world.exact and micro_batch is None:
            micro_batch = loader.global_batch or 2**62  # Whole batches ignore the worker count.
        self._dealer = Dealer(micro_batch, world.size, world.rank, least, rotates=not training)
        if loader.sharded and (loader.global_batch or 0) < world.size:
            raise UsageError(
                f"With sharded=True each of the {world.size} workers reads its own stream, so "
                f"global_batch must be at least {world.size}, not {loader.global_batch}."
            )

    def order(self, epoch: int) -> Order | None:
        """None for a stream. This advances the samplers' own generators."""
        loader = self.loader
        if loader.is_stream:
            return None
        indices: Any = loader.sampled(self._world.seed, epoch)
        digest = None if indices is None else hashlib.sha256(repr(indices).encode()).hexdigest()
        if loader.global_batch is None:
            bounds = [0, *accumulate(map(len, indices))]
            return Order([index for batch in indices for index in batch], bounds, digest)
        if indices is None and loader.shuffle and self._training:
            generator = rng.generator(self._world.seed, "shuffle", epoch)
            indices = torch.randperm(len(loader.dataset), generator=generator)
        elif indices is None:
            indices = torch.arange(len(loader.dataset))
        dropping = loader.drop_last and self._training
        steps = plan.steps_in_epoch(len(indices), loader.global_batch, dropping)
        # The last bound may lie past the end, where a slice stops by itself.
        return Order(
            indices, range(0, steps * loader.global_batch + 1, loader.global_batch), digest
        )

    def batches(
        self, epoch: int, order: Order | None, skip: int = 0
    ) -> Generator[Work, None, None]:
        """This worker's part of each global batch after the first `skip`."""
        key = (self._world.seed, "train" if self._training else "evaluate", epoch)
        loaded = self._from_stream(key, skip) if order is None else self._indexed(key, order, skip)
        device, transform = self._world.device, self.loader.batch_transform
        for work in loaded:
            if device.type != "cpu":
                for index, piece in enumerate(work.pieces):
                    moved = nested.map_tensors(piece.data, partial(_to_device, device=device))
                    work.pieces[index] = piece._replace(data=moved)
            if transform is not None:
                with self._draws:
                    for index, piece in enumerate(work.pieces):
                        self._draws.seed(*key, "transform", piece.position)
                        work.pieces[index] = piece._replace(data=transform(piece.data))
            yield work

    def _plans(self, order: Order, skip: int) -> Iterator[Work]:
        """The steps from `skip` on, each piece with its positions in the epoch as its data."""
        positions = range(len(order.indices))
        for number in range(skip, order.steps):
            start, stop = order.bounds[number], order.bounds[number + 1]
            yield self._dealer(number, start, positions[start:stop])

    def _indexed(self, key: tuple[Any, ...], order: Order, skip: int) -> Iterator[Work]:
        if tensors := Tensors.of(self.loader, self._world.device):
            # A piece's alignment in memory can change a kernel's bits. Exact mode gives each its
            # own allocation, and otherwise a resume starts at the same block as the first time.
            steps = 0 if self._world.exact else tensors.steps_at_once(order.bounds[:2])
            plans = self._plans(order, skip - skip % (steps or 1))
            return islice(tensors.load(order.indices, plans, steps), skip % (steps or 1), None)
        samples, plans = Samples(self.loader, key, order.indices), self._plans(order, skip)
        if self.loader.num_workers:
            return in_processes(samples, plans, self.loader.num_workers, self._world.device)
        return map(samples.__getitem__, plans)

    def _from_stream(self, key: tuple[Any, ...], skip: int) -> Iterator[Work]:
        loader, world = self.loader, self._world
        assert loader.global_batch is not None
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(key[-1])
        rows, dealer, shard = loader.global_batch, self._dealer, 0
        if loader.sharded:
            rows = len(plan.part(loader.global_batch, world.size, world.rank))
            dealer, shard = Dealer(loader.micro_batch, 1, 0), world.rank
        stream = Stream(loader, key, shard, rows, skip, dealer)
        # One process, because several would each repeat a stream that does not split itself.
        works = in_processes(stream, None, 1, world.device) if loader.num_workers else iter(stream)
        if loader.drop_last and self._training:
            works = (work for work in works if work.samples == rows)
        yield from self._in_step(works, skip) if loader.sharded and self._training else works

    def _in_step(self, works: Iterator[Work], skip: int) -> Iterator[Work]:
        """Join the shards' batches into global ones, until the longest shard has ended."""
        rank, global_batch = self._world.rank, self.loader.global_batch or 0
        for number in count(skip):
            mine = next(works, Work(number, 0, 0, []))
            sizes = self._world.group.gather("the next batch", (mine.samples, mine.micro_batches))
            samples, pieces = ([0, *accumulate(column)] for column in zip(*sizes, strict=True))
            if not samples[-1]:
                return
            position = number * global_batch + samples[rank]
            placed = []
            for piece in mine.pieces:
                placed.append(Piece(pieces[rank] + piece.number, position, *piece[2:]))
                position += piece.samples
            yield Work(number, samples[-1], pieces[-1], placed)


def _to_device(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.to(device)
    # From pinned memory the copy does not wait for the work that the device has queued.
    return (value if value.is_cuda else value.pin_memory()).to(device, non_blocking=True)
