"""What is known of one loss function, and how that turns its bare loss into a stated one."""

from functools import partial
from typing import Any, NamedTuple

import torch

from instep import internals
from instep.base.batches import MicroBatch
from instep.base.means import Mean, Sum
from instep.engine.losses import Interpreted
from instep.trainer.losses import graph
from instep.trainer.losses.reading import Observed, Reading

#: The kinds of a loss's terms, and for each whether its count is the usual one, or is none.
Form = tuple[Any, ...]
_MOST_FORMS = 16


class Unchecked(NamedTuple):
    """A micro-batch on which the loss has shown what no check has seen."""

    form: Form
    micro_batch: MicroBatch
    seen: Observed


class KnownLoss:
    def __init__(self, readings: list[Reading]) -> None:
        #: The forms that have been checked under each reading. Tasks that take turns have several.
        self.checked: dict[Reading, set[Form]] = {each: set() for each in readings}
        #: Each term's count for one sample.
        self.ratios: list[float] = []
        #: Whether checks can still teach anything, and whether any loss but 0 asks for one now.
        self.is_watched, self.is_doubted = True, False
        #: The first of this worker's micro-batches in the running pass that asks for a check.
        self.unchecked: Unchecked | None = None
        #: The terms' weights on each of the running pass's micro-batches.
        self.scales: set[Any] = set()
        self.adopt(readings[0] if readings else None)

    def adopt(self, reading: Reading | None) -> None:
        """It is None until the function has returned a bare loss."""
        self.reading = reading
        self.forms = self.checked.setdefault(reading, set()) if reading else set()
        # A replay holds a reading as a constant, so each has its own function.
        self._interpret = partial(self._stated, reading)
        self._function: Interpreted | None = None
        #: The type of the graph's last node, where that is torch's loss function and no more.
        self._only_node: type | None = None

    def readings(self) -> list[Reading]:
        """The current one first."""
        return sorted(self.checked, key=lambda each: each != self.reading)

    def interpreted(self, loss_fn: Any) -> Interpreted:
        if self._function is None or self._function.function is not loss_fn:
            self._function = Interpreted(loss_fn, self._interpret, self.reading is not None)
        return self._function

    def form(self, seen: Observed) -> Form:
        form: list[Any] = [seen.elements == 1]
        for number, term in enumerate(seen.terms):
            count, form = term.divisor, [*form, term.kind, term.is_weighted]
            if isinstance(count, torch.Tensor):
                count = count.item() if count.is_cpu and not internals.is_recorded() else None
            if count is not None and number < len(self.ratios):
                form.append(abs(count - self.ratios[number] * seen.samples) <= 1e-6 * count)
                may_be_clamped = count <= 1 and term.kind == graph.DIVIDED
                form += may_be_clamped, may_be_clamped and _is_empty(term)
        return tuple(form)

    def _stated(self, reading: Reading | None, micro_batch: MicroBatch, loss: Any) -> Any:
        is_usual = type(node := getattr(loss, "grad_fn", None)) is self._only_node
        if is_usual and reading and (count := graph.count_of_mean(node)) is not None:
            self.scales.add(((1, 1),))
            return Mean(loss, reading.in_units(count))
        if not isinstance(loss, torch.Tensor | int | float):
            return loss  # The engine says what is wrong with it.
        elements = loss.numel() if isinstance(loss, torch.Tensor) else 1
        seen = Observed(graph.terms_of(loss), micro_batch.samples, elements)
        self.scales.add(tuple(term.scale for term in seen.terms))
        if self.is_watched and len(self.forms) < _MOST_FORMS and self.unchecked is None:
            self._watch(micro_batch, loss, seen)
        count = (reading or Reading()).count_of(seen)
        if count is None:
            return Sum(loss)
        return loss if elements != 1 else Mean(loss, count)

    def _watch(self, micro_batch: MicroBatch, loss: Any, seen: Observed) -> None:
        form, reading, is_recorded = self.form(seen), self.reading, internals.is_recorded()
        is_doubted = self.is_doubted and not is_recorded
        if form not in self.forms or (is_doubted and torch.as_tensor(loss).any()):
            seen = seen._replace(terms=[] if is_recorded else [t.detached() for t in seen.terms])
            self.unchecked = Unchecked(form, micro_batch._replace(data=None), seen)
        elif reading and not is_doubted and reading.among == len(seen.terms) == 1:
            is_plain = graph.is_a_loss_function(loss.grad_fn) and seen.terms[0].kind == reading.kind
            self._only_node = type(loss.grad_fn) if is_plain else None


def _is_empty(term: graph.Term) -> bool:
    return not internals.is_recorded() and bool(graph.is_empty(term))
