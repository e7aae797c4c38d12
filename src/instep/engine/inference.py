"""Passes without gradients, which leave no trace on the training: `map` and evaluations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from instep.base import rng
from instep.base.batches import LocalBatch, MicroBatch, loaded
from instep.device import CPU
from instep.engine.carried import nothing_carried
from instep.engine.global_loss import gather_rows, own_copy
from instep.errors import MismatchError
from instep.parallel.buffers import Buffers, SavedBuffers
from instep.parallel.sharded.exchange import forward_passes
from instep.tensors import nested
from instep.world import World

BatchFunction = Callable[[Any, Any], Any]


class Inference:
    def __init__(
        self,
        world: World,
        model: nn.Module,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.world, self.model, self._autocast = world, model, autocast
        self._rng = rng.ForkedRng(world.device)

    @contextmanager
    def opened(self, generators: Sequence[Any]) -> Iterator[None]:
        """Every worker must enter the block, and may then `call` as often as it likes.

        `generators` are those of the script's own that the calls may draw from.
        """
        buffers, self._rng.own = Buffers.of(self.model), generators
        # Some buffers move even in eval mode, such as an observer's range.
        running = [slot for slot in buffers.statistics + buffers.counters if slot.module.training]
        self._buffers = SavedBuffers(buffers.others + running, {s.module for s in buffers.others})
        watching = self.world.job.idle.watching(self.world.warn)
        try:
            with (
                watching,
                nothing_carried(),
                torch.no_grad(),
                self._rng,
                forward_passes(self.model),
            ):
                yield
        finally:
            self._buffers.restore()

    def call(self, fn: BatchFunction, data: Any, key: rng.Key) -> Any:
        """Its draws follow from `key`, and it starts from the same buffers on any worker."""
        self._rng.seed(self.world.seed, *key)
        with self._autocast():
            output = fn(self.model, loaded(data))
        self._buffers.restore()
        self.world.job.idle.progress += 1
        return output

    def map(
        self,
        fn: BatchFunction,
        batch: LocalBatch,
        given: Sequence[Any] | None,
        key: rng.Key,
        start: int,
        generators: Sequence[Any],
    ) -> list[Any]:
        """`given` has the micro-batches, unless `batch` has loaded them."""
        mine: list[tuple[int, Any]] | Exception = []
        with self.opened(generators):
            try:
                mine = [
                    (each.number, self._result(fn, each, given, (*key, start + each.number)))
                    for each in batch.micro_batches
                    if each.samples
                ]
            except MismatchError:
                raise
            except Exception as error:
                mine = error
        # The length is in the call's name, so that workers that differ in it find out.
        gathered = gather_rows(self.world.group, f"map of {batch.size}", mine, CPU)
        return [nested.moved_back(value, was, self.world.device) for _, (value, was) in gathered]

    def _result(
        self, fn: BatchFunction, micro_batch: MicroBatch, given: Sequence[Any] | None, key: rng.Key
    ) -> tuple[Any, list[bool]]:
        """With it comes whether each of its tensors is on the CPU."""
        data = micro_batch.data
        if given is not None:
            self._rng.seed(self.world.seed, *key, "load")
            data = given[micro_batch.number]
        # A copy at once, since a result may be a view of what the next call overwrites.
        result = nested.map_tensors(self.call(fn, data, key), own_copy)
        return result, nested.on_cpu(result)
