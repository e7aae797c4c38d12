"""A bare loss means what its function would return for the whole global batch.

The engine needs a `Mean` or a `Sum`. So each micro-batch's count is read from the loss's graph, and
that reading is checked on parts of a batch: before the first update, whenever the loss takes a new
form, and at doubling gaps. Where no reading fits, the training stops.
"""

import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from instep import internals
from instep.base.batches import LocalBatch, MicroBatch
from instep.base.means import Mean, Sum
from instep.base.state import Restored, Snapshot
from instep.data.loader import Loader
from instep.engine.engine import Chosen, Engine
from instep.engine.global_loss import GlobalLoss
from instep.engine.hooks import Hook, LossFunction, Pass, Repeat
from instep.engine.losses import Interpreted
from instep.errors import UsageError
from instep.tensors import nested
from instep.tracebacks import line_of
from instep.trainer.handles import Batch
from instep.trainer.losses import graph
from instep.trainer.losses.reading import Observed, Reading, likeliest
from instep.trainer.losses.samples import samples_of
from instep.trainer.losses.splitting import OTHER_COUNT, Splitter, Verdict

#: The kinds of a loss's terms, and for each whether its count is the usual one, or is none.
Form = tuple[Any, ...]
_FIRST_GAP, _LONGEST_GAP, _MOST_FORMS = 64, 4096, 16
# A new form is checked on other samples until so many comparisons were telling, or twice as many
# where they are of few samples.
_TELLING_TURNS, _MOST_TURNS = 2, 8
# The gradient of the last so many elements is compared too. A model up to that size may hold a
# larger graph than a micro-batch's.
_SMALL = 1 << 18


class _Function:
    """What is known of one loss function."""

    def __init__(self) -> None:
        #: None until it has returned a bare loss.
        self.reading: Reading | None = None
        #: Each term's count for one sample, and the forms that have been checked.
        self.ratios: list[float] = []
        self.forms: set[Form] = set()
        self.due_at, self.gap = 0.0, _FIRST_GAP
        self.changes_its_batch: bool | None = None
        #: For the engine. A replay holds a reading as a constant, so each has its own `interpret`.
        self.function: Interpreted | None = None
        self.interpret: Any = None
        #: The type of its graph's last node, where that is the one mean that the reading names.
        self.only_node: type | None = None

    def form(self, seen: Observed) -> Form:
        form: list[Any] = [seen.elements == 1]
        for number, term in enumerate(seen.terms):
            count, form = term.divisor, [*form, term.kind]
            if isinstance(count, torch.Tensor):
                count = count.item() if count.is_cpu and not internals.is_recorded() else None
            if count is not None and number < len(self.ratios):
                form.append(abs(count - self.ratios[number] * seen.samples) <= 1e-6 * count)
                form.append(count <= 1 and term.kind == graph.DIVIDED and _is_empty(term))
        return tuple(form)


def _is_empty(term: graph.Term) -> bool:
    return not internals.is_recorded() and bool(graph.is_empty(term))


class BareLosses(Hook):
    """Every worker must make the same calls. As a part of a checkpoint, it keeps the readings."""

    def __init__(self, engine: Engine, loader: Loader) -> None:
        self._engine, self._loader, self._group = engine, loader, engine.parts.strategy.group
        self._functions: dict[Any, _Function] = {}
        #: By a name that holds over a resume, since a reading's unit decides exact mode's bits.
        self._readings: dict[str, tuple[Any, ...]] = {}
        self._with_rows: Sequence[MicroBatch] = ()
        #: A form that this pass has shown and that is not checked yet.
        self._new: tuple[Form, MicroBatch, Observed] | None = None
        engine.parts.hooks.append(self)

    def backward(self, loss_fn: LossFunction, batch: Batch, optimizer: Chosen) -> torch.Tensor:
        engine, local = self._engine, batch.local
        if isinstance(loss_fn, GlobalLoss):
            return engine.backward(loss_fn, local, optimizer=optimizer)
        if local.global_micro_batches == 1:  # A step that is not split is right as it is.
            return engine.backward(Interpreted(loss_fn, _by_samples), local, optimizer=optimizer)
        key = _identity(loss_fn), engine.parts.optimizers.choose(optimizer)
        if (known := self._functions.get(key)) is None:
            saved = self._readings.get(_name(key))
            known = self._functions[key] = _Function()
            self._adopt(known, Reading(*saved) if saved else None)
        if local.micro_batches and local.micro_batches[0].rows:
            self._with_rows = local.micro_batches
        if known.reading and engine.parts.position.age + 1 >= known.due_at:
            self._check(key, loss_fn, batch, None)
        # For a form of loss that is not checked yet, `check` below raises `Repeat` after the
        # reduction. The form is then checked, and the pass run again with its reading.
        while True:
            spare, versions = _spare(local, known.changes_its_batch), _versions(local, known)
            if known.function is None or known.function.function is not loss_fn:
                known.function = Interpreted(loss_fn, known.interpret, known.reading is not None)
            try:
                return engine.backward(known.function, local, optimizer=optimizer)
            except Repeat as repeat:
                self._check(key, loss_fn, batch, repeat.args[0])
            finally:
                if versions is not None:
                    known.changes_its_batch = versions != _versions(local, known)
            local = spare

    def _adopt(self, known: _Function, reading: Reading | None) -> None:
        if known.interpret is None or reading != known.reading:
            known.reading, known.function, known.only_node = reading, None, None
            known.interpret = partial(self._interpret, known, reading)

    def _interpret(
        self, known: _Function, reading: Reading | None, micro_batch: MicroBatch, loss: Any
    ) -> Any:
        is_usual = type(node := getattr(loss, "grad_fn", None)) is known.only_node
        if is_usual and reading and (count := graph.count_of_mean(node)) is not None:
            return Mean(loss, reading.in_units(count))
        if not isinstance(loss, torch.Tensor | int | float):
            return loss  # The engine says what is wrong with it.
        elements = loss.numel() if isinstance(loss, torch.Tensor) else 1
        seen = Observed(graph.terms_of(loss), micro_batch.samples, elements)
        if len(known.forms) < _MOST_FORMS and self._new is None:
            form = known.form(seen)
            if reading is None or form not in known.forms:
                terms = (
                    [term.detached() for term in seen.terms] if not internals.is_recorded() else []
                )
                self._new = form, micro_batch._replace(data=None), seen._replace(terms=terms)
            elif len(seen.terms) == 1 and seen.terms[0].kind == reading.kind and reading.among == 1:
                is_mean = graph.count_of_mean(node) is not None
                known.only_node = type(node) if is_mean else known.only_node
        count = (reading or Reading()).count_of(seen)
        if count is None:
            return Sum(loss)
        return loss if elements != 1 else Mean(loss, count)

    def begin(self, this: Pass) -> bool:
        self._new = None
        return True

    def end_micro_batches(self) -> Sequence[int]:
        return (self._new is None,)

    def check(self, equal: bool) -> None:
        if self._new is not None or not equal:
            mine = self._new and nested.cloned(self._new)
            if new := self._group.combine("checking the loss", mine, lambda a, b: a or b):
                raise Repeat(new)

    def _check(self, key: Any, loss_fn: LossFunction, batch: Batch, new: Any) -> None:
        engine, known = self._engine, self._functions[key]
        suspect = new[1] if new and known.reading else None
        verdict, splitter = self._judge(key, loss_fn, batch, suspect)
        seen, is_stated = splitter.seen, splitter.is_stated
        if suspect and seen and verdict.reading and _is_hidden(verdict.reading, seen[0], new[2]):
            verdict = Verdict(fault=OTHER_COUNT, gap=1)
        if verdict.fault and not is_stated:
            cause, _, remedy = verdict.fault.partition("\n")
            raise UsageError(
                f"The loss at {line_of(loss_fn)} {cause} Two parts of a batch are "
                f"{verdict.gap:.2%} off the whole. {remedy}"
            )
        seen = seen or ([new[2]] if new else [])
        if seen and not known.ratios:
            richest = max(seen, key=lambda each: len(each.terms))
            known.ratios = [float(term.divisor or 0) / richest.samples for term in richest.terms]
        has_units = engine.parts.strategy.replicas == 1
        reading = verdict.reading or likeliest(seen, has_units)
        self._adopt(known, reading)
        known.forms |= {*map(known.form, seen), *([new[0]] if suspect else [])}
        if splitter.has_collectives:  # Nothing more can be learned.
            known.forms, known.gap = {(n,) for n in range(_MOST_FORMS)}, _LONGEST_GAP
        if suspect is None:
            known.due_at = engine.parts.position.age + known.gap
            known.gap = min(2 * known.gap, _LONGEST_GAP)
        self._readings[_name(key)] = tuple(reading)
        if is_stated and not new:  # The script has been changed since its checkpoint.
            self._adopt(known, None)
            del self._readings[_name(key)]

    def _judge(
        self, key: Any, loss_fn: LossFunction, batch: Batch, suspect: MicroBatch | None
    ) -> tuple[Verdict, Splitter]:
        """The first worker's verdict. All compute it, since a sharded model needs them all."""
        local, reading = batch.local, self._functions[key].reading
        parameters = list(dict.fromkeys(self._engine.parts.optimizers.parameters(key[1])))
        is_small = sum(each.numel() for each in parameters) <= _SMALL
        most_samples = -(-local.global_samples // local.global_micro_batches)
        most = math.inf if is_small else most_samples
        splitter = Splitter(self._engine, loss_fn, _last(parameters))
        wanted = (
            1
            if reading and not suspect
            else _TELLING_TURNS * (2 if suspect or most_samples <= 2 else 1)
        )
        for turn in range(_MOST_TURNS if wanted > 1 else 1):
            samples = samples_of(self._group, self._loader, batch, self._with_rows, suspect, turn)
            mine = splitter.judge(samples, reading, most), splitter.telling
            verdict, telling = self._group.broadcast("checking the loss", mine)
            reading = verdict.reading or reading
            if verdict.fault or splitter.has_collectives or telling == wanted:
                break
        return verdict._replace(reading=reading), splitter

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["readings"] = self._readings

    def load(self, restored: Restored) -> None:
        self._readings = restored.shared.get("readings", {})


def _by_samples(micro_batch: MicroBatch, loss: Any) -> Any:
    return loss


def _is_hidden(reading: Reading, in_check: Observed, in_pass: Observed) -> bool:
    """Whether a compiled graph hides the term whose count the check, which is eager, has read."""
    kinds = [[term.kind for term in each.terms] for each in (in_check, in_pass)]
    return reading.kind in kinds[0] and reading.kind not in kinds[1] and graph.OTHER in kinds[1]


def _identity(function: Any) -> Any:
    """The same for a lambda or a partial that the loop makes anew at each step."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__code__", None) or type(function)


def _name(key: Any) -> str:
    identity, choice = key
    code = zlib.crc32(getattr(identity, "co_code", b""))
    return f"{getattr(identity, 'co_qualname', None) or identity.__qualname__} {code:x} {choice}"


def _last(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    room = _SMALL
    for parameter in reversed(parameters):
        if parameter.numel() <= room and len(found) < 4:
            found.append(parameter)
            room -= parameter.numel()
    return found


def _spare(local: LocalBatch, changes_tensors: bool | None) -> LocalBatch:
    """For a second pass, since a function may pop a batch's labels, or work on it in place."""
    if (
        changes_tensors is False
        and local.micro_batches
        and type(local.micro_batches[0].data) is tuple
    ):
        return local
    copy = (
        partial(nested.map_tensors, move=lambda each: each)
        if changes_tensors is False
        else nested.cloned
    )
    return local._replace(
        micro_batches=[m._replace(data=copy(m.data)) for m in local.micro_batches]
    )


def _versions(local: LocalBatch, known: _Function) -> list[int] | None:
    if known.changes_its_batch is not None or not local.micro_batches:
        return None
    return [internals.version(tensor) for tensor in nested.tensors(local.micro_batches[0].data)]
