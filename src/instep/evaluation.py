"""`evaluate` and `predict`: every sample once, with the same answer on every worker."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from instep import rng
from instep.data import nested
from instep.data.loader import Loader, require_loader
from instep.data.plan import MicroBatch
from instep.data.source import Source, make_source
from instep.errors import DataError, UsageError
from instep.means import refuse_model_output, weigh
from instep.parallel.buffers import Buffers, SavedBuffers
from instep.world import World

BatchFunction = Callable[[Any, Any], Any]


@dataclass
class _Tally:
    """A total and a count as exact fractions, so that the order of adding cannot matter."""

    total: Fraction = Fraction(0)
    count: Fraction = Fraction(0)
    #: The sum of the values that no fraction can hold: NaN or an infinity.
    beyond: float = 0.0

    def add(self, value: Any, name: str, samples: int) -> None:
        if isinstance(value, torch.Tensor) and value.dim():
            total, count = float(value.sum(dtype=torch.float64)), Fraction(value.numel())
            times = Fraction(1)
        else:
            mean, weight = weigh(f"The metric {name!r}", value, samples)
            total, count = float(mean), Fraction(float(weight))
            times = count
        self.count += count
        if math.isfinite(total):
            self.total += Fraction(total) * times
        elif count:
            self.beyond += total

    def merge(self, other: "_Tally") -> None:
        self.total += other.total
        self.count += other.count
        self.beyond += other.beyond

    def mean(self) -> float:
        return float(self.total / self.count) + self.beyond if self.count else math.nan


def evaluate(world: World, model: nn.Module, fn: BatchFunction, loader: Loader) -> dict[str, float]:
    """The means of the values in the dict that `fn(model, batch)` returns.

    A scalar is a mean over the batch's samples, a tensor with dimensions counts each element
    once, and `Mean` states its count. A value whose counts add up to 0 is NaN. The model runs in
    eval mode without gradients. Every worker must call it, and all get the same result.
    """
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    with _pass_over("evaluate", world, model, fn, loader) as (_, outputs):
        for micro_batch, values in outputs:
            refuse_model_output("evaluate's function", values)
            if not isinstance(values, Mapping):
                raise UsageError(
                    f"evaluate's function returned a {type(values).__name__}. Return a dict, as in "
                    '{"accuracy": model(x).argmax(1) == y}.'
                )
            for name, value in values.items():
                tallies[name].add(value, name, micro_batch.samples)
    merged: dict[str, _Tally] = defaultdict(_Tally)
    for theirs in world.group.gather("evaluate", dict(tallies)):
        for name, tally in theirs.items():
            merged[name].merge(tally)
    if not merged:
        raise DataError("Nothing was evaluated: the loader gave no samples, or fn an empty dict.")
    return {name: tally.mean() for name, tally in merged.items()}


def predict(world: World, model: nn.Module, fn: BatchFunction, loader: Loader) -> Any:
    """The outputs of `fn(model, batch)`, joined in data set order, on the CPU.

    An output is a tensor, a list, or a tuple or dict of them. A sharded stream's come worker by
    worker. Every worker must call it, and all get the same result.
    """
    with _pass_over("predict", world, model, fn, loader) as (source, outputs):
        mine = [(each.position, nested.map_tensors(out, _own_copy)) for each, out in outputs]
    placed = [each for theirs in world.group.gather("predict", mine) for each in theirs]
    if not placed:
        raise DataError("Nothing was predicted: the loader gave no samples.")
    return source.join(placed)


def _own_copy(value: Any) -> Any:
    # A view would drag its whole storage through the exchange.
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value.to("cpu")


@contextmanager
def _pass_over(
    call: str, world: World, model: nn.Module, fn: BatchFunction, loader: Loader
) -> Iterator[tuple[Source, Iterator[tuple[MicroBatch, Any]]]]:
    """`fn`'s output for each of this worker's micro-batches, leaving no trace on the training."""
    source = make_source(world, require_loader(loader), training=False)
    world.group.require_same(call, loader.facts() | {"the sampler's order": source.begin(0)})
    forked = rng.ForkedRng(world.device)
    # Some buffers move even in eval mode, such as an observer's range.
    buffers = SavedBuffers(Buffers.of(model).others)

    def outputs() -> Iterator[tuple[MicroBatch, Any]]:
        for batch in source.batches():
            for micro_batch in batch.micro_batches:
                forked.seed(world.seed, "evaluate", micro_batch.position)
                yield micro_batch, fn(model, micro_batch.data)
                buffers.restore()

    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), forked:
            yield source, outputs()
    finally:
        # Through train(), parents first, since some layers do more there than set a flag.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        buffers.restore()
