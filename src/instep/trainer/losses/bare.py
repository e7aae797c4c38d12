"""A bare loss means what its function would return for the whole global batch.

The engine needs a `Mean` or a `Sum`. So each micro-batch's count is read from the loss's graph, and
that reading is checked on parts of a batch: before the first update, whenever the loss takes a new
form, and at doubling gaps. Where no reading fits, the training stops.

A *stated* loss is a `Mean` or a `Sum`, and any other is *bare*. A *reading* is the rule that gives
a bare loss's count, and its *form* is the pattern of the terms in its graph.
"""

import math
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from instep.base.batches import MicroBatch
from instep.base.state import Restored, Snapshot
from instep.data.loader import Loader
from instep.engine.compiling import Compiler
from instep.engine.engine import Chosen, Engine
from instep.engine.global_loss import GlobalLoss
from instep.engine.hooks import Hook, LossFunction, Repeat, identity_of
from instep.engine.losses import Interpreted
from instep.engine.optimizers import Choice
from instep.errors import UsageError
from instep.parallel.buffers import SavedNumbers
from instep.tensors import nested
from instep.tracebacks import line_of
from instep.trainer.handles import Batch
from instep.trainer.losses import graph
from instep.trainer.losses.counters import Counters
from instep.trainer.losses.known import KnownLoss, Unchecked
from instep.trainer.losses.reading import Observed, Reading, likeliest
from instep.trainer.losses.samples import samples_of
from instep.trainer.losses.script_state import ScriptState
from instep.trainer.losses.splitting import FAILS, OTHER_COUNT, Splitter, Verdict

_EARLY_STEPS, _FIRST_GAP, _LONGEST_GAP = 4, 64, 4096
# A new form is checked on other samples until so many comparisons were telling, or twice as many
# where they are of few samples.
_TELLING_TURNS, _MOST_TURNS = 2, 8
# The gradient of the last so many elements is compared too. A model up to that size may hold a
# larger graph than a micro-batch's.
_SMALL = 1 << 18


@dataclass
class _Checked:
    """One loss function, for one choice of optimizers."""

    #: The key of its readings in a checkpoint. A reading's unit decides exact mode's bits.
    name: str
    choice: Choice
    known: KnownLoss
    state: ScriptState
    due_at: int = 0
    gap: int = _FIRST_GAP
    #: Checks left to try, each at the next loss that is not 0, while all have been inconclusive.
    doubts: int = 4
    #: For a reading and a form that it does not fit, the reading that does.
    instead: dict[Any, Reading | None] = field(default_factory=dict)
    has_run: bool = False
    #: For a model that the script has compiled, a backend that leaves the loss's count readable.
    backend: Any = None

    @property
    def is_watched(self) -> bool:
        """A stated loss is taken at its word."""
        return self.known.reading is not None and self.known.is_watched

    def compiling(self) -> AbstractContextManager[Any]:
        if self.backend is None:
            return nullcontext()
        return torch.compiler.set_stance(force_backend=self.backend)


class BareLosses(Hook):
    """Every worker must make the same calls. As a part of a checkpoint, it keeps the readings."""

    def __init__(self, engine: Engine, loader: Loader) -> None:
        self._engine, self._loader, self._group = engine, loader, engine.parts.strategy.group
        self._functions: dict[Any, _Checked] = {}
        self._restored: dict[str, list[tuple[Any, ...]]] = {}
        self._with_rows: Sequence[MicroBatch] = ()
        self._running: _Checked | None = None
        self._has_moved = False
        self.counters = Counters(self._group)
        engine.parts.hooks += [self, self.counters]

    def backward(self, loss_fn: LossFunction, batch: Batch, optimizer: Chosen) -> torch.Tensor:
        """`Engine.backward`, for a loss that may be bare. It may check it, and repeat the pass."""
        engine, local = self._engine, batch.local
        if isinstance(loss_fn, GlobalLoss):
            return engine.backward(loss_fn, local, optimizer=optimizer)
        if local.global_micro_batches == 1:  # A step that is not split is right as it is.
            return engine.backward(Interpreted(loss_fn, _left_bare), local, optimizer=optimizer)
        key = identity_of(loss_fn), engine.parts.optimizers.choose(optimizer)
        this = self._functions.get(key) or self._begin_checking(key, loss_fn)
        if local.micro_batches and local.micro_batches[0].rows:
            self._with_rows = local.micro_batches
        this.known.is_doubted = this.doubts > 0
        if this.is_watched:
            this.state.begin_pass()
        this.state.is_one_call_a_step &= local.global_micro_batches == engine.world.size
        if this.known.reading and self._is_due(this):
            self._check(this, loss_fn, batch, None)
        self._running, loss = this, None
        try:
            return (loss := self._until_settled(this, loss_fn, batch, optimizer))
        finally:
            self._running = None
            this.state.end_step(has_succeeded=loss is not None)

    def _until_settled(
        self, this: _Checked, loss_fn: LossFunction, batch: Batch, optimizer: Chosen
    ) -> torch.Tensor:
        """For what is not checked yet, `check` raises `Repeat` after the reduction."""
        engine, known, local = self._engine, this.known, batch.local
        failed_readings: list[Reading | None] = []
        is_early = engine.parts.position.age < _EARLY_STEPS  # Most repeats are there.
        while True:
            # For a second pass: a function may pop a batch's labels, or work on it in place.
            spare = [each.data for each in local.micro_batches]
            spare = nested.cloned(spare) if this.is_watched or not this.has_run else spare
            numbers = SavedNumbers(engine.parts.modules.modules() if is_early else ())
            try:
                with this.compiling():
                    return engine.backward(known.interpreted(loss_fn), local, optimizer=optimizer)
            except Repeat as repeat:
                numbers.restore()
                self._settle(this, loss_fn, batch, repeat.args[0], failed_readings)
            finally:
                known.unchecked, known.scales, this.has_run = None, set(), True
            pairs = zip(local.micro_batches, spare, strict=True)
            local = local._replace(micro_batches=[each._replace(data=data) for each, data in pairs])

    def end_micro_batches(self) -> Sequence[int]:
        this = self._running
        self._has_moved = bool(this and this.is_watched and this.state.has_moved(this.known.scales))
        return (self._has_moved or bool(this and this.known.unchecked),)

    def check(self, equal: bool) -> None:
        this = self._running
        if this is None or (equal and not self._has_moved and not this.known.unchecked):
            return
        mine = this.known.unchecked, self._has_moved
        new, has_moved = self._group.combine(
            "checking the loss", mine, lambda a, b: (a[0] or b[0], a[1] or b[1])
        )
        if new or has_moved:
            this.state.hold()
            this.state.is_due |= has_moved
            raise Repeat(new)

    def _is_due(self, this: _Checked) -> bool:
        return self._engine.parts.position.age + 1 >= this.due_at

    def _begin_checking(self, key: Any, loss_fn: LossFunction) -> _Checked:
        identity, choice = key
        code = zlib.crc32(getattr(identity, "co_code", b""))
        name = (
            f"{getattr(identity, 'co_qualname', None) or identity.__qualname__} {code:x} {choice}"
        )
        known = KnownLoss([Reading(*each) for each in self._restored.pop(name, ())])
        state = ScriptState(self._engine.parts, loss_fn)
        self._functions[key] = _Checked(name, choice, known, state)
        return self._functions[key]

    def _settle(
        self,
        this: _Checked,
        loss_fn: LossFunction,
        batch: Batch,
        new: Unchecked | None,
        failed_readings: list[Reading | None],
    ) -> None:
        """Find the `new` form's reading, and stop if it has failed in this step already."""
        known, before = this.known, this.known.reading
        if new and (before, new.form) in this.instead and not this.state.is_due:
            known.adopt(this.instead[before, new.form])
        else:
            self._check(this, loss_fn, batch, new)
        if known.reading in failed_readings:
            _stop(loss_fn, Verdict(fault=OTHER_COUNT, gap=1))
        if new and before and known.reading != before:
            this.instead[before, new.form] = known.reading
            failed_readings.append(before)

    def _check(
        self, this: _Checked, loss_fn: LossFunction, batch: Batch, new: Unchecked | None
    ) -> None:
        parts, known = self._engine.parts, this.known
        suspect = new if known.reading else None
        with this.state.checking():
            verdict, splitter = self._judge(this, loss_fn, batch, suspect)
        if splitter.is_stated and not new:  # The script has been changed since its checkpoint.
            known.checked.clear()
            known.adopt(None)
            return
        if verdict.fault and not splitter.is_stated:
            _stop(loss_fn, verdict)
        self.counters.watch(this.state.counters, this.state.floats)
        seen = splitter.seen or ([new.seen] if new else [])
        if suspect and verdict.reading and _is_hidden(verdict.reading, seen[0], suspect.seen):
            if this.backend or parts.options.compile:
                _stop(loss_fn, Verdict(fault=OTHER_COUNT, gap=1))
            this.backend = Compiler(parts.compiler_backend()).without_scalars
            parts.world.note(
                "the script's torch.compile hides what its loss divides by, so instep compiles "
                "it anew with the default options. Return instep.Mean(loss, count) to keep yours."
            )
            return
        if seen and not known.ratios:
            richest = max(seen, key=lambda each: len(each.terms))
            known.ratios = [float(term.divisor or 0) / richest.samples for term in richest.terms]
        reading = verdict.reading or likeliest(seen, parts.strategy.replicas == 1)
        if reading != known.reading:
            known.adopt(reading)
        # A few samples may fit a reading that their form is known not to fit.
        known.forms |= {f for f in map(known.form, seen) if (reading, f) not in this.instead}
        known.forms |= {suspect.form} if suspect else set()
        this.doubts = this.doubts - 1 if splitter.is_blind and not verdict.unknown else 0
        known.is_doubted = this.doubts > 0 and suspect is None
        if splitter.has_collectives:  # Nothing more can be learned.
            known.is_watched, this.gap = False, _LONGEST_GAP
        if suspect is None and self._is_due(this):
            this.due_at, this.gap = parts.position.age + this.gap, min(2 * this.gap, _LONGEST_GAP)

    def _judge(
        self, this: _Checked, loss_fn: LossFunction, batch: Batch, suspect: Unchecked | None
    ) -> tuple[Verdict, Splitter]:
        """The first worker's verdict. All compute it, since a sharded model needs them all."""
        local, known = batch.local, this.known
        parameters = list(dict.fromkeys(self._engine.parts.optimizers.parameters(this.choice)))
        is_small = sum(each.numel() for each in parameters) <= _SMALL
        most_samples = -(-local.global_samples // local.global_micro_batches)
        counters = self.counters.saved()
        splitter = Splitter(self._engine, loss_fn, _last(parameters), this.state, counters)
        readings, is_shown = known.readings(), not (suspect and suspect.seen.terms)
        wanted = _TELLING_TURNS * (2 if suspect or most_samples <= 2 else 1)
        wanted = 1 if readings and not suspect else wanted

        def first_or_faulty(first: Any, other: Any) -> Any:
            """Only a worker whose pass has changed a place can see what that does."""
            return other if this.state.is_due and other[0].fault and not first[0].fault else first

        def compare(turn: int, full_size: bool = False) -> Verdict:
            nonlocal is_shown
            rows = self._with_rows, suspect and suspect.micro_batch, turn, full_size
            samples = samples_of(self._group, self._loader, batch, *rows)
            # Where values have told nothing, as behind a head of zeros, gradients may.
            has_graph = is_small or (suspect and known.is_doubted and not full_size)
            verdict = splitter.judge(samples, readings, math.inf if has_graph else most_samples)
            if suspect and not splitter.is_blind:
                is_shown |= suspect.form in map(known.form, splitter.seen)
            mine = verdict, is_shown, splitter.telling, splitter.is_blind
            first = self._group.combine("checking the loss", mine, first_or_faulty)
            verdict, is_shown, splitter.telling, splitter.is_blind = first
            readings[:0] = filter(None, [verdict.reading])
            return verdict

        for turn in range(_MOST_TURNS if wanted > 1 else 1):
            verdict = compare(turn)
            # The hardest samples of two parts are often those of the whole, by luck.
            is_ranked = any(term.is_ranked for each in splitter.seen for term in each.terms)
            is_enough = splitter.telling == wanted and not is_ranked
            if verdict.fault or splitter.has_collectives or is_enough:
                break
        # A few samples may lack the one that gave the loss its new form, or be too few for it.
        needs_more = is_ranked or not is_shown or (verdict.unknown or "").startswith(FAILS)
        if needs_more and not verdict.fault and not splitter.has_collectives:
            verdict = compare(0, full_size=True)
        return verdict._replace(reading=next(iter(readings), None)), splitter

    def save(self, snapshot: Snapshot) -> None:
        found = {t.name: list(map(tuple, t.known.readings())) for t in self._functions.values()}
        snapshot.shared["readings"] = self._restored | {k: v for k, v in found.items() if v}

    def load(self, restored: Restored) -> None:
        self._restored = restored.shared.get("readings", {})


def _stop(loss_fn: LossFunction, verdict: Verdict) -> NoReturn:
    raise UsageError(f"The loss at {line_of(loss_fn)} {verdict.explanation()}")


def _left_bare(micro_batch: MicroBatch, loss: Any) -> Any:
    """`means.entry` then weighs it by the micro-batch's samples."""
    return loss


def _is_hidden(reading: Reading, in_check: Observed, in_pass: Observed) -> bool:
    """Whether a compiled graph hides the term whose count the check, which is eager, has read."""
    kinds = [[term.kind for term in each.terms] for each in (in_check, in_pass)]
    return reading.kind in kinds[0] and reading.kind not in kinds[1] and graph.OTHER in kinds[1]


def _last(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    room = _SMALL
    for parameter in reversed(parameters):
        if parameter.numel() <= room and len(found) < 4:
            found.append(parameter)
            room -= parameter.numel()
    return found
