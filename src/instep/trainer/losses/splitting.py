"""Compares the loss of some samples with the losses of two uneven parts of them.

`Trainer` checks bare losses with it, and `instep verify` stated ones too. It leaves no trace in
the model, its gradients or the generators.
"""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from instep.base import means, rng
from instep.engine import losses
from instep.engine.batch_norm import replacing_batch_norm
from instep.engine.carried import nothing_carried
from instep.engine.collectives import OnCollective
from instep.engine.engine import Engine
from instep.engine.global_loss import GlobalLoss
from instep.internals import BatchNorm
from instep.parallel.buffers import SavedBuffers
from instep.parallel.sharded.exchange import forward_passes
from instep.tensors import nested, shards
from instep.trainer.losses import graph, steady
from instep.trainer.losses.gaps import (
    ROUNDINGS,
    Result,
    are_alike,
    are_within,
    distances,
    flattened,
    gaps_under,
    norm,
    precision_of,
)
from instep.trainer.losses.places import Place, restore
from instep.trainer.losses.reading import TOTAL, Observed, Reading, likeliest, readings
from instep.trainer.losses.samples import Part, Samples
from instep.trainer.losses.script_state import ScriptState

SUM = "is a sum over the samples, and is stated as their mean.\nReturn instep.Sum(loss)."
OTHER_COUNT = (
    "divides by another count than instep can read or was given, so the split would change what "
    "each sample counts for.\nReturn instep.Mean(loss, count), with the count that it divides by. "
    "If its terms have different denominators, use instep.GlobalLoss."
)
COUPLED = (
    "is no mean or sum over samples: its value depends on which samples share a micro-batch. A "
    "contrastive or Dice loss does that, as do terms with different denominators, padding that is "
    "not masked, and a count that is clamped where its sum is not 0."
    "\nPass instep.GlobalLoss(forward, loss) as loss_fn: `forward` gives a row for "
    "each sample, and `loss` sees the whole batch's rows. If each micro-batch is meant to have a "
    "loss of its own, return instep.Mean(loss, n), with the samples or tokens that it has."
)
COUPLED_ROWS = (
    "gets rows from a `forward` in which a sample's row depends on the other samples.\nMove the "
    "part that mixes samples from `forward` into `loss`."
)
FAILS = "it fails on a part of a batch"
# In units of the change that other rounding was seen to make.
_JITTERS = 8


class Verdict(NamedTuple):
    #: What the loss means, if the parts add up or nothing can be told.
    reading: Reading | None = None
    #: The cause and the remedy, if the parts do not add up.
    fault: str | None = None
    #: Why it cannot be told.
    unknown: str | None = None
    gap: float = 0.0

    def explanation(self) -> str:
        """Of its fault. It follows the words that name the loss."""
        gap = f" Two parts of a batch are {self.gap:.2%} off the whole." if self.gap else ""
        return str(self.fault).replace("\n", f"{gap}\n", 1)


class _HasCollectives(Exception):
    pass


class Splitter:
    """Every worker of the replica must make the same calls. Gradients are of `parameters`.

    The `counters` are put back after each call of the loss, with those that `state` finds.
    """

    def __init__(
        self,
        engine: Engine,
        loss_fn: Any,
        parameters: Sequence[torch.Tensor],
        state: ScriptState | None = None,
        counters: Sequence[Place] = (),
    ) -> None:
        self._engine, self._loss_fn, self._modules = engine, loss_fn, engine.parts.modules
        # A shard's gradient needs the reducer, and fp16's needs its loss scale.
        is_plain = not shards.has_shards(self._modules) and engine.parts.precision.name != "fp16"
        self._parameters = parameters if is_plain else []
        self._buffers = SavedBuffers.of(self._modules)
        self._state = state or ScriptState(engine.parts, loss_fn)
        self._counters, self._has_examined = list(counters), False
        self._written = engine.parts.written.saved()
        self._forked = rng.ForkedRng(engine.world.device, engine.parts.generators_of(loss_fn))
        self._statistics = steady.WholeStatistics()
        self._has_units = engine.parts.strategy.replicas == 1
        #: What the loss showed on the two parts, and whether it stated its count.
        self.seen: list[Observed] = []
        #: The comparisons so far, each with the gaps that it allows. A reading must fit them all.
        self._passed: list[tuple[list[Result], list[float]]] = []
        #: How many had a loss in both parts. Where one has none, a sum and a mean look alike.
        self.telling = 0
        #: No two parts have differed, as with no reward yet, so that any reading fits.
        self.is_blind = True
        self.is_stated = self.has_collectives = self._draws_in_python = False

    def judge(self, samples: Samples, known: Sequence[Reading], most_with_graph: float) -> Verdict:
        """The `known` are tried first. A batch above `most_with_graph` samples runs without one."""
        self._known, self._most_with_graph = known, most_with_graph
        norms = [each for each in self._modules.modules() if isinstance(each, BatchNorm)]
        with ExitStack() as stack:
            if self._has_units:  # Otherwise the other replicas may not be checking.
                stack.enter_context(forward_passes(self._modules))
            stack.enter_context(replacing_batch_norm(norms, self._statistics))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            try:
                return self._judge(samples)
            except _HasCollectives:
                self.has_collectives = True
                return Verdict(unknown="it makes collective calls")
            except Exception as error:
                return Verdict(unknown=f"{FAILS} ({error!r:.120})")

    def _judge(self, samples: Samples) -> Verdict:
        batches = samples.whole_and_parts(in_order=isinstance(self._loss_fn, GlobalLoss))
        if not all(each.samples for each in batches):
            return Verdict(unknown="there are too few samples")
        if self._state.is_due and (fault := self._remembering(batches)):
            return Verdict(fault=fault)
        # As it is; with fixed noise; and with constant noise, since the pattern misleads where
        # the samples run along the last axis or are padded at their start.
        verdicts = []
        for noise in (None, False, True):
            verdicts.append(self._compare(batches, noise))
            if verdicts[-1].reading:
                return verdicts[-1]
            if not self._passed and (fault := self._remembering(batches)):
                return Verdict(fault=fault, gap=verdicts[0].gap)
        is_fixed = not (verdicts[2].unknown or self._draws_in_python or samples.is_random)
        if is_fixed and self._is_repeatable(batches[0]):
            return next((each for each in verdicts[1:] if each.fault), verdicts[1])
        batches, self.is_blind = samples.copies_of_one(), False
        verdict = self._compare(batches, False)
        if verdict.fault and (samples.is_random or self._draws_by_row(batches)):
            results = self._run_all(batches, False)
            guess = self._known[0] if self._known else likeliest(self.seen, self._has_units)
            is_sum = 4 * gaps_under(results, Reading(TOTAL))[0] < gaps_under(results, guess)[0]
            return Verdict(Reading(TOTAL) if is_sum else guess, unknown="its draws cannot be fixed")
        return verdict

    def _compare(self, batches: list[Part], noise: bool | None) -> Verdict:
        whole, *parts = results = self._run_all(batches, noise)
        if not whole.numbers[0].isfinite().all():
            return Verdict(unknown="its value is not finite")
        self.seen, self.is_stated = [each.seen for each in parts], whole.stated is not ...
        candidates = [*self._known, *readings(self.seen, self._has_units)]
        sizes = [max(norm(each.numbers[n]) for each in results) for n in (0, 1)]
        # A count that is a tensor may have a small number added, against a division by 0.
        has_epsilon = any(t.kind == graph.DIVIDED and t.is_from_data for t in whole.seen.terms)
        precision = max(whole.precision, has_epsilon * torch.finfo(torch.float32).eps)
        allowed = [ROUNDINGS * precision * size for size in sizes]
        if not (found := self._first_fitting(results, candidates, allowed)) and noise is not None:
            moved = [
                [
                    norm(a - b)
                    for a, b in zip(
                        self._run(part, noise, jitter).numbers, before.numbers, strict=True
                    )
                ]
                for jitter in (1 << 20, 2 << 20)
                for part, before in zip(batches[1:], parts, strict=True)
            ]
            allowed = [
                least + _JITTERS * max(each) for least, *each in zip(allowed, *moved, strict=True)
            ]
            found = self._first_fitting(results, candidates, allowed)
        if found:
            self._passed.append((results, allowed))
            self.telling += all(norm(each.numbers[0]) for each in parts)
            apart = distances(parts[0].numbers, parts[1].numbers, whole.numbers, 1, 0)
            self.is_blind &= are_within(apart, allowed)
            return Verdict(found)
        gap = max(
            g / (s or 1) for g, s in zip(gaps_under(results, candidates[0]), sizes, strict=True)
        )
        return Verdict(fault=self._cause(results, allowed), gap=min(gap, 1.0))

    def _first_fitting(
        self, results: list[Result], candidates: list[Reading], allowed: list[float]
    ) -> Reading | None:
        every = [(results, allowed), *self._passed]
        return next(
            (c for c in candidates if all(are_within(gaps_under(r, c), a) for r, a in every)), None
        )

    def _cause(self, results: list[Result], allowed: list[float]) -> str:
        if isinstance(self._loss_fn, GlobalLoss):
            return COUPLED_ROWS
        whole, first, second = (each.numbers for each in results)
        if are_within(distances(whole, first, second, 1, 1), allowed):
            return SUM
        if not (first[0].isfinite() and second[0].isfinite()):
            return OTHER_COUNT  # A mean of nothing.
        which = int(len(whole[1]) > 0)
        apart = first[which] - second[which]
        share = float(apart @ (whole[which] - second[which]) / (apart @ apart))
        is_a_mean = are_within(distances(whole, first, second, share, 1 - share), allowed)
        return OTHER_COUNT if 0 <= share <= 1 and is_a_mean else COUPLED

    def _is_repeatable(self, batch: Part) -> bool:
        """With other seeds, so that what draws or keeps state in Python shows."""
        first, *others = (self._run(batch, False, seed=seed, is_whole=True) for seed in range(3))
        return all(are_alike(first, each) for each in others)

    def _remembering(self, batches: list[Part]) -> str | None:
        """The fault, if a call of the loss changes the next. It looks only once."""
        if self._has_examined:
            return None
        self._has_examined = True
        self._takes_gradients = batches[0].samples <= self._most_with_graph
        whole, *parts = (partial(self._run, each, None, is_whole=True) for each in batches)
        self._buffers = SavedBuffers(self._buffers.slots)  # The layers' numbers may now move.
        try:
            return self._state.examine(self._loss_fn, whole, parts)
        finally:
            self._buffers = SavedBuffers.of(self._modules)
            self._counters += [each.now() for each in self._state.counters]

    def _draws_by_row(self, batches: list[Part]) -> bool:
        """Whether these batches get other draws, though torch's are fixed and the seed is one."""
        results = self._run_all([*batches, batches[0]._replace()], False)
        moved = norm(results[0].numbers[0] - results[-1].numbers[0])
        is_steady = moved <= ROUNDINGS * results[0].precision * norm(results[0].numbers[0])
        return not is_steady or any(
            each.draws is None or each.draws != results[0].draws for each in results
        )

    def _run_all(self, batches: list[Part], noise: bool | None) -> list[Result]:
        self._takes_gradients = batches[0].samples <= self._most_with_graph
        return [self._run(each, noise, is_whole=each is batches[0]) for each in batches]

    def _run(
        self, part: Part, noise: bool | None, jitter: int = 0, seed: int = 0, is_whole: bool = False
    ) -> Result:
        forked = self._forked
        fixed = steady.FixedNoise(bool(noise), seed)
        self._statistics.begin(records=is_whole)
        with ExitStack() as stack:
            stack.callback(restore, self._counters)
            for saved in (self._buffers, self._written):
                stack.callback(saved.restore)
            modes: list[Any] = [forked, nothing_carried()]
            for each in (
                modes + [steady.Jitter(jitter)] * bool(jitter) + [fixed] * (noise is not None)
            ):
                stack.enter_context(each)
            forked.seed("check", seed)
            before, result = rng.python_states(forked.own) if noise is False else None, None
            if is_whole and not self._takes_gradients:
                with suppress(RuntimeError), torch.no_grad():  # A gradient penalty needs a graph.
                    result = self._measure(part)
            result = result or self._measure(part)
            after = before and rng.python_states(forked.own)
        self._draws_in_python |= before != after
        return result._replace(draws=None if fixed.drew_unfixed else after)

    def _on_collective(self, _: str) -> None:
        if not self._engine.world.group.calls.current.name:  # Otherwise it is one of instep's own.
            raise _HasCollectives

    def _measure(self, part: Part) -> Result:
        data, model = nested.cloned(part.data), self._engine.model
        nothing = torch.empty(0, device="cpu")
        with self._engine.autocast(), OnCollective(self._on_collective):
            if isinstance(self._loss_fn, GlobalLoss):
                rows = nested.tensors(self._loss_fn.forward(model, data))
                flat = torch.cat([flattened(each).view(part.samples, -1) for each in rows], dim=1)
                return Result(
                    (flat, nothing), Observed([], part.samples, 1), "rows", precision_of(rows)
                )
            returned = losses.as_dict("loss_fn", self._loss_fn(model, data))["loss"]
        key, (loss, count) = means.entry("loss", "The loss", returned, part.samples)
        stated = (
            ...
            if not isinstance(returned, means.Mean | means.Sum)
            else None
            if key.is_sum
            else float(count)
        )
        is_tensor = isinstance(returned, torch.Tensor)
        terms = graph.terms_of(returned)
        # With plain numbers, since the graph is about to be freed.
        seen = Observed(
            [term.detached() for term in terms], part.samples, returned.numel() if is_tensor else 1
        )
        self._statistics.begin(records=False)
        gradient = self._gradient(loss) if self._takes_gradients else nothing
        # A loss that is widened only at its end has few digits all the same.
        halves = [each for each in (loss.bfloat16(), loss.half()) if each == loss and loss % 1]
        return Result((flattened(loss), gradient), seen, stated, precision_of([loss, *halves]))

    def _gradient(self, loss: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters
        found: Iterable[Any] = map(torch.zeros_like, parameters)
        try:
            if loss.requires_grad and parameters:
                found = torch.autograd.grad(loss, parameters, materialize_grads=True)
        except RuntimeError:  # Reentrant checkpointing, for one, allows only `backward`.
            found = []
        return torch.cat(
            [torch.empty(0, dtype=torch.float64, device="cpu"), *map(flattened, found)]
        )
