"""Plain numbers that a bare loss reads and its passes change, such as a count of calls.

Such a count is made to move once a step, as it does for the whole batch.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from instep.base.batches import MicroBatch
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError, name_some
from instep.tracebacks import current_line
from instep.trainer.losses.places import Place, distinct, restore

REMEMBERS = (
    "reads {}, which its forward pass changes, so each worker would keep its own.\nMake it a "
    "persistent buffer with a rule in buffers=, or keep it in instep.carried(). For a count of "
    "steps, use trainer.steps, and read further data in the loop."
)


class Counters(Hook):
    """As with a buffer, each micro-batch starts from the step's values, and all must end alike."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._numbers: list[Place] = []
        self._floats: list[Place] = []

    def watch(self, numbers: list[Place], floats: list[Place]) -> None:
        """Every worker must have found the same ones. The `floats` are only compared."""
        found = self._group.gather("checking the loss", {each.label for each in numbers + floats})
        _refuse(set.union(*found) - set.intersection(*found))
        self._numbers = distinct(self._numbers + numbers)
        self._floats = distinct(self._floats + floats)

    def saved(self) -> list[Place]:
        return [each.now() for each in self._numbers]

    @contextmanager
    def unmoved(self, call: str) -> Iterator[None]:
        """Around passes that are no training, of which each worker makes only some."""
        saved = self.saved()
        yield
        moved = {each.label for each in saved if each.get() != each.start}
        if saved and (moved := self._group.combine(call, moved, operator.or_)):
            restore(saved)
            raise UsageError(
                f"The loss reads {name_some(sorted(moved))}, which {call} at {current_line()} "
                "changes, so the result would depend on the split. Count only the training's "
                "passes, as under `if self.training:`."
            )

    def begin(self, this: Pass) -> bool:
        self._numbers = self.saved()
        self._ends: set[tuple[Any, ...]] = set()
        this.carries |= (is_needed := bool(self._numbers or self._floats))
        return is_needed

    def before_forward(self, micro_batch: MicroBatch) -> None:
        restore(self._numbers)

    def after_backward(self, micro_batch: MicroBatch) -> None:
        if micro_batch.samples:
            self._ends.add(tuple(each.get() for each in self._numbers + self._floats))

    def check(self, equal: bool) -> None:
        self._ends = self._group.combine("step", self._ends, operator.or_)
        pairs = zip(self._numbers + self._floats, zip(*self._ends, strict=True), strict=False)
        _refuse({each.label for each, ends in pairs if len(set(ends)) > 1})

    def commit(self, applied: object) -> None:
        for each, value in zip(self._numbers, next(iter(self._ends), ()), strict=False):
            each.put(value)

    def abandon(self) -> None:
        restore(self._numbers)


def _refuse(labels: set[str]) -> None:
    if labels:
        fault = REMEMBERS.format(name_some(sorted(labels)))
        raise UsageError(f"The loss at {current_line()} {fault}")
