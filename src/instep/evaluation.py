"""`evaluate` and `predict`: every sample once, with the same answer on every worker."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from itertools import count, islice
from operator import itemgetter, or_
from typing import Any

import torch
from torch import nn

from instep import carry, means, rng, shards
from instep.comm import failures
from instep.data import nested
from instep.data.loader import Loader, require_loader
from instep.data.plan import LocalBatch, MicroBatch
from instep.data.source import make_source
from instep.device import widest_float
from instep.errors import DataError, InstepError, MismatchError, UsageError, whole_number
from instep.global_loss import GlobalLoss, gather_rows, joined
from instep.parallel import drift
from instep.parallel.buffers import Buffers, SavedBuffers
from instep.parallel.sharded.exchange import forward_passes
from instep.world import World

BatchFunction = Callable[[Any, Any], Any]
_PREDICT_TURNS = 8
_NOTHING_PREDICTED = "Nothing was predicted: the loader gave no samples."


def evaluate(
    world: World, model: nn.Module, fn: BatchFunction, loader: Loader, *, batches: int | None = None
) -> dict[str, float]:
    """The means of the values in the dict that `fn(model, batch)` returns.

    A scalar is a mean over the batch's samples, a tensor with dimensions counts each element
    once, `Mean` states its count, and a `Sum` gives a total. A value whose counts add up to 0 is
    NaN. A `GlobalLoss` is taken on each of the loader's global batches. With `batches`, only that
    many of them are read. The model runs in eval mode without gradients. Every worker must call
    it, and all get the same result.
    """
    return Evaluation(world, model).evaluate(fn, loader, batches)


def predict(
    world: World,
    model: nn.Module,
    fn: BatchFunction,
    loader: Loader,
    *,
    each: Callable[[Any], object] | None = None,
) -> Any:
    """The outputs of `fn(model, batch)`, joined in data set order, on the CPU.

    An output is a tensor, a list, or a tuple or dict of them. A sharded stream's come worker by
    worker. Every worker must call it, and all get the same result.

    With `each`, nothing is kept or returned: worker 0 calls it with the joined outputs of one
    global batch after another, in the loader's order.
    """
    return Evaluation(world, model).predict(fn, loader, each)


@dataclass
class _Tally:
    """A total and a count as exact fractions, so that the order of adding cannot matter."""

    total: Fraction = Fraction(0)
    count: Fraction = Fraction(0)
    #: The sum of the values that no fraction can hold: NaN or an infinity.
    beyond: float = 0.0
    is_sum: bool = False

    def add(self, value: Any, name: str, samples: int) -> None:
        shards.refuse(f"The metric {name!r}", value)
        if isinstance(value, torch.Tensor) and value.dim():
            total, count = (
                float(value.sum(dtype=widest_float(value.device))),
                Fraction(value.numel()),
            )
            times = Fraction(1)
        else:
            _, (mean, weight) = means.entry("", f"The metric {name!r}", value, samples)
            total, count = float(mean), Fraction(float(weight))
            times, self.is_sum = count, self.is_sum or isinstance(value, means.Sum)
        self.count += count
        if math.isfinite(total):
            self.total += Fraction(total) * times
        elif count:
            self.beyond += total

    def merge(self, other: "_Tally") -> None:
        self.total += other.total
        self.count += other.count
        self.beyond += other.beyond
        self.is_sum |= other.is_sum

    def result(self) -> float:
        divisor = 1 if self.is_sum else self.count
        return float(self.total / divisor) + self.beyond if divisor else math.nan


def _merged(earlier: dict[str, _Tally], later: dict[str, _Tally]) -> dict[str, _Tally]:
    for name, tally in later.items():
        earlier.setdefault(name, _Tally()).merge(tally)
    return earlier


@dataclass
class Evaluation:
    """One pass over a loader, which leaves no trace on the training."""

    world: World
    model: nn.Module
    #: It applies to the user's function and not to loading, as in training.
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: The workers' copies of the model may differ by design, as a replica's moving average does.
    may_differ: bool = False

    def evaluate(self, fn: BatchFunction, loader: Loader, limit: int | None) -> dict[str, float]:
        limit = None if limit is None else whole_number("batches", limit)
        tallies: dict[str, _Tally] = defaultdict(_Tally)
        outputs = self._global_outputs if isinstance(fn, GlobalLoss) else self._outputs
        error = None
        with self._opened("evaluate", loader, limit) as batches:
            try:
                for samples, values in outputs(fn, batches):
                    _check_metrics(values)
                    for name, value in values.items():
                        tallies[name].add(value, name, samples)
            except MismatchError:
                raise
            except InstepError as raised:
                error = raised
        group = self.world.group
        merged = failures.combine_or_raise(group, "evaluate", dict(tallies), _merged, error)
        if not merged:
            raise DataError(
                "Nothing was evaluated: the loader gave no samples, or fn an empty dict."
            )
        return {name: tally.result() for name, tally in merged.items()}

    def predict(
        self, fn: BatchFunction, loader: Loader, each: Callable[[Any], object] | None
    ) -> Any:
        if each is not None:
            return self._predict_in_turn(fn, loader, each)
        mine, error = [], None
        with self._opened("predict", loader, None) as batches:
            try:
                for batch in batches:
                    mine += self._predicted(fn, batch)
            except DataError as raised:
                error = raised
        group, placed = self.world.group, []
        failures.raise_on_all(group, "predict", error)
        # From a few workers at a time, so that only their shares are held as bytes too.
        for turn in range(min(group.size, _PREDICT_TURNS)):
            sent = group.gather("predict", mine if group.index % _PREDICT_TURNS == turn else None)
            placed += [(rank, theirs) for rank, theirs in enumerate(sent) if theirs]
        placed = [output for _, theirs in sorted(placed, key=itemgetter(0)) for output in theirs]
        if not placed:
            raise DataError(_NOTHING_PREDICTED)
        return self._source.join(placed)

    def _predict_in_turn(
        self, fn: BatchFunction, loader: Loader, each: Callable[[Any], object]
    ) -> None:
        group, has_predicted = self.world.group, False
        error: Exception | None = None
        with self._opened("predict", loader, None) as batches:
            while True:  # A sharded stream may end earlier on some workers.
                mine = None
                try:
                    if (batch := next(batches, None)) and not error:
                        mine = self._predicted(fn, batch)
                except DataError as raised:
                    error = raised
                states = mine is not None, bool(mine)
                goes_on, has_rows = failures.combine_or_raise(
                    group, "predict", states, _either, error
                )
                if not goes_on:
                    break
                has_predicted |= has_rows
                by_worker: list[Any] = []
                group.through_first("predict", mine, by_worker.extend)
                placed = [output for theirs in by_worker for output in theirs or ()]
                try:
                    if placed:
                        each(self._source.join_batch(placed))
                except Exception as raised:  # The others are told at the next exchange.
                    error = raised
        if not has_predicted:
            raise DataError(_NOTHING_PREDICTED)

    def _predicted(self, fn: BatchFunction, batch: LocalBatch) -> list[tuple[int, Any]]:
        return [
            (each.position, nested.map_tensors(self._call(fn, each), _to_cpu))
            for each in _filled(batch)
        ]

    def _outputs(self, fn: Any, batches: Iterator[LocalBatch]) -> Iterator[tuple[int, Any]]:
        for micro_batch in (each for batch in batches for each in _filled(batch)):
            yield micro_batch.samples, self._call(fn, micro_batch)

    def _global_outputs(self, fn: Any, batches: Iterator[LocalBatch]) -> Iterator[tuple[int, Any]]:
        world = self.world
        for number in count():  # A sharded stream may end earlier on some workers.
            batch = next(batches, None)
            if not world.group.combine("evaluate", batch is not None, or_):
                return
            mine = [
                (each.position, (self._call(fn.forward, each), each.samples))
                for each in (_filled(batch) if batch else ())
            ]
            rows = gather_rows(world.group, "evaluate", mine, world.device)
            if rows:
                self._rng.seed(world.seed, "evaluate", "loss", number)
                with self.autocast():
                    values = fn.loss(self.model, joined([(n, each) for n, (each, _) in rows]))
                self._buffers.restore()
                if world.is_main:
                    samples = sum(held for _, (_, held) in rows)
                    yield samples, values if isinstance(values, Mapping) else {"loss": values}

    def _call(self, fn: BatchFunction, micro_batch: MicroBatch) -> Any:
        self._rng.seed(self.world.seed, "evaluate", micro_batch.position)
        with self.autocast():
            output = fn(self.model, micro_batch.data)
        self._buffers.restore()
        self.world.job.idle.progress += 1
        return output

    @contextmanager
    def _opened(
        self, call: str, loader: Loader, limit: int | None
    ) -> Iterator[Iterator[LocalBatch]]:
        world, model = self.world, self.model
        self._source = source = make_source(world, require_loader(loader), training=False)
        facts = loader.facts() | {"the sampler's order": source.begin(0), "batches": limit}
        world.group.require_same(call, facts)
        self._rng, modes = rng.ForkedRng(world.device), drift.modes(model)
        with (
            drift.one_model(world, model, call, warns=not self.may_differ),
            world.job.idle.watching(world.warn),
        ):
            # Some buffers move even in eval mode, such as an observer's range.
            self._buffers = SavedBuffers(Buffers.of(model).others)
            model.eval()
            outer, carry.current = carry.current, dict
            try:
                with torch.no_grad(), self._rng, forward_passes(model):
                    yield islice(source.batches(), limit)
            finally:
                carry.current = outer
                # Through train(), parents first, since some layers do more there than set a flag.
                for module, training in zip(model.modules(), modes, strict=False):
                    if module.training != training:
                        module.train(training)
                self._buffers.restore()


def _either(earlier: tuple[bool, ...], later: tuple[bool, ...]) -> tuple[bool, ...]:
    return tuple(map(or_, earlier, later))


def _filled(batch: LocalBatch) -> list[MicroBatch]:
    return [each for each in batch.micro_batches if each.samples]


def _check_metrics(values: Any) -> None:
    means.refuse_model_output("evaluate's function", values)
    if not isinstance(values, Mapping):
        raise UsageError(
            f"evaluate's function returned a {type(values).__name__}. Return a dict, as in "
            '{"accuracy": model(x).argmax(1) == y}.'
        )


def _to_cpu(value: Any) -> Any:
    # A view would drag its whole storage through the exchange.
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value.to("cpu")
