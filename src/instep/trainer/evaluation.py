"""`evaluate` and `predict`: every sample once, with the same answer on every worker."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count, islice
from operator import itemgetter, or_
from typing import Any

import torch
from torch import nn

from instep.base import means, rng
from instep.base.batches import LocalBatch, MicroBatch
from instep.base.generators import generators_in
from instep.comm.collectives import failures
from instep.data.choosing import make_source
from instep.data.fingerprint import Fingerprint
from instep.data.loader import Loader, require_loader
from instep.engine.collectives import OnCollective
from instep.engine.global_loss import GlobalLoss, gather_rows, joined
from instep.engine.inference import BatchFunction, Inference
from instep.errors import DataError, MismatchError, UsageError, whole_number
from instep.parallel import drift
from instep.tensors import nested, shards
from instep.trainer import tallies
from instep.world import World

_PREDICT_TURNS = 8
_NOTHING_PREDICTED = "Nothing was predicted: the loader gave no samples."


def evaluate(
    world: World, model: nn.Module, fn: BatchFunction, loader: Loader, *, batches: int | None = None
) -> dict[str, Any]:
    """The means of the values in the dict that `fn(model, batch)` returns.

    A scalar that is one of torch's means counts for what it is a mean of, and any other for the
    batch's samples. A tensor with dimensions counts each element once, `Mean` states its count, and
    a `Sum` gives a total, of a table such as a confusion matrix too. A value whose counts add up to
    0 is NaN. A `GlobalLoss` is taken on each of the loader's global batches. With `batches`, only
    that many of them are read. The model runs in eval mode without gradients. Every worker must
    call it, and all get the same result.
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
    worker. Each call draws anew. Every worker must call it, and all get the same result.

    With `each`, nothing is kept or returned: worker 0 calls it with the joined outputs of one
    global batch after another, in the loader's order.
    """
    return Evaluation(world, model).predict(fn, loader, each, ("predict", next(world.predictions)))


class Evaluation(Inference):
    """One pass over a loader, in eval mode.

    With `may_differ` the workers' copies of the model differ by design, as replicas' moving
    averages do, and worker 0's is evaluated.
    """

    def __init__(
        self,
        world: World,
        model: nn.Module,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        may_differ: bool = False,
    ) -> None:
        super().__init__(world, model, autocast)
        self._may_differ = may_differ

    @shards.usable()
    def evaluate(self, fn: BatchFunction, loader: Loader, limit: int | None) -> dict[str, Any]:
        limit = None if limit is None else whole_number("batches", limit)
        mine: dict[str, tallies.Tally] = defaultdict(tallies.Tally)
        outputs = self._global_outputs if isinstance(fn, GlobalLoss) else self._outputs
        # A scalar need be no mean over samples, so `fn` gets the batches of one process.
        error, least = None, 1 if isinstance(fn, GlobalLoss) else sys.maxsize
        is_cut = require_loader(loader).has_fixed_cut or loader.sharded or loader.has_lanes
        self._takes_turns = self.world.size > 1 and not is_cut
        # The same draws at each call, so that two steps' values can be compared.
        with self._reading("evaluate", fn, loader, limit, ("evaluate",), least) as batches:
            try:
                for samples, values in outputs(fn, batches):
                    for name, value in values.items():
                        mine[name].add(value, name, samples)
            except MismatchError:
                raise
            except Exception as raised:
                error = raised
        group = self.world.group
        merged = failures.combine_or_raise(group, "evaluate", dict(mine), tallies.merged, error)
        if not merged:
            raise DataError(
                "Nothing was evaluated: the loader gave no samples, or fn an empty dict."
            )
        return {name: tally.result() for name, tally in merged.items()}

    @shards.usable()
    def predict(
        self, fn: BatchFunction, loader: Loader, each: Callable[[Any], object] | None, key: rng.Key
    ) -> Any:
        if each is not None:
            return self._predict_in_turn(fn, loader, each, key)
        mine, error = [], None
        with self._reading("predict", fn, loader, None, key) as batches:
            try:
                for batch in batches:
                    mine += self._predicted(fn, batch)
            except MismatchError:
                raise
            except Exception as raised:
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
        self, fn: BatchFunction, loader: Loader, each: Callable[[Any], object], key: rng.Key
    ) -> None:
        group, has_predicted = self.world.group, False
        error: Exception | None = None
        with self._reading("predict", fn, loader, None, key) as batches:
            while True:  # A sharded stream may end earlier on some workers.
                mine = None
                try:
                    if (batch := next(batches, None)) and not error:
                        mine = self._predicted(fn, batch)
                except MismatchError:
                    raise
                except Exception as raised:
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
        watching: Any = OnCollective(self._refuse) if self._takes_turns else nullcontext()
        for micro_batch in (each for batch in batches for each in _filled(batch)):
            with watching:
                values = self._call(partial(_with_reductions, fn, micro_batch.samples), micro_batch)
            watching = nullcontext()
            yield micro_batch.samples, values

    def _refuse(self, name: str) -> None:
        if not self.world.group.calls.current.name:  # Otherwise it is instep's own.
            raise UsageError(
                f"The evaluation calls torch.distributed.{name}, but the workers take turns at its "
                "batches. Give its Loader a micro_batch that divides each batch among them."
            )

    def _global_outputs(self, fn: Any, batches: Iterator[LocalBatch]) -> list[tuple[int, Any]]:
        world, found, mine = self.world, [], []
        for number in count():  # A sharded stream may end earlier on some workers.
            batch = error = None
            try:
                batch = next(batches, None)
                mine = [
                    (each.position, (self._call(fn.forward, each), each.samples))
                    for each in (_filled(batch) if batch else ())
                ]
            except MismatchError:
                raise
            except Exception as raised:
                error = raised
            if not failures.combine_or_raise(world.group, "evaluate", bool(batch), or_, error):
                break
            if rows := gather_rows(world.group, "evaluate", mine, world.device):
                whole = joined([(n, each) for n, (each, _) in rows])
                values = self.call(fn.loss, whole, ("evaluate", "loss", number))
                samples = sum(held for _, (_, held) in rows)
                found += [(samples, values if isinstance(values, Mapping) else {"loss": values})]
        return found if world.is_main else []

    def _call(self, fn: BatchFunction, micro_batch: MicroBatch) -> Any:
        return self.call(fn, micro_batch.data, (*self._key, micro_batch.position))

    @contextmanager
    def _reading(
        self,
        call: str,
        fn: Any,
        loader: Loader,
        limit: int | None,
        key: rng.Key,
        min_samples: int = 1,
    ) -> Iterator[Iterator[LocalBatch]]:
        world, model, self._key = self.world, self.model, key
        self._source = source = make_source(world, require_loader(loader), False, min_samples)
        facts = loader.facts() | {"the sampler's order": source.begin(0), "batches": limit}
        world.group.require_same(call, facts)
        if world.size > 1:
            Fingerprint(world, loader)
        if not self._may_differ:
            drift.require_one_model(world.group, model, call)
        with (
            drift.first_workers_model(world.group, model, call),
            _in_eval_mode(model),
            self.opened(generators_in(fn, model)),
        ):
            yield islice(source.batches(), limit)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [module.training for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Through train(), parents first, since some layers do more there than set a flag.
        for module, training in zip(model.modules(), modes, strict=False):
            if module.training != training:
                module.train(training)


def _with_reductions(fn: BatchFunction, samples: int, model: nn.Module, data: Any) -> Any:
    with tallies.WithReductions(samples) as mode:
        values = fn(model, data)
    _check_metrics(values)
    return {name: mode.stated(value) for name, value in values.items()}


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
