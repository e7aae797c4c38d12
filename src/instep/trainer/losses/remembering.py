"""What one pass leaves for the next in no state dict, so that each worker would have its own.

A count of calls is made to move once a step, as it does for the whole batch. Anything else that
the loss reads is a fault. A `run` computes the loss of the same samples each time, with the same
draws and buffers.
"""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from instep.base.batches import MicroBatch
from instep.base.generators import objects_in
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError, name_some
from instep.parallel.buffers import SavedBuffers, Slot
from instep.tensors import checksums
from instep.tracebacks import current_line, is_users
from instep.trainer.losses.gaps import Result, are_alike

REMEMBERS = (
    "reads {}, which its forward pass changes, so each worker would keep its own.\nMake it a "
    "persistent buffer with a rule in buffers=, or keep it in instep.carried(). For a count of "
    "steps, use trainer.steps."
)
_MOST_ELEMENTS = 1 << 20
# Calls past most warm-ups, and a multiple of most periods.
_FAR = 55_440

Run = Callable[[], Result]


class Number(NamedTuple):
    """An attribute by its place."""

    holder: Any
    name: str
    start: Any

    @property
    def label(self) -> str:
        return f"{type(self.holder).__name__}.{self.name}"

    def get(self) -> Any:
        return vars(self.holder).get(self.name)

    def put(self, value: Any) -> None:
        vars(self.holder)[self.name] = value


class Counters(Hook):
    """As with a buffer, each micro-batch starts from the step's values, and all must end alike."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.numbers: list[Number] = []

    def saved(self) -> list[Number]:
        return [each._replace(start=each.get()) for each in self.numbers]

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
        self.numbers = self.saved()
        self._ends: set[tuple[Any, ...]] = set()
        this.carries |= bool(self.numbers)
        return bool(self.numbers)

    def before_forward(self, micro_batch: MicroBatch) -> None:
        restore(self.numbers)

    def after_backward(self, micro_batch: MicroBatch) -> None:
        if micro_batch.samples:
            self._ends.add(_values(self.numbers))

    def check(self, equal: bool) -> None:
        self._ends = self._group.combine("step", self._ends, operator.or_)
        pairs = zip(self.numbers, zip(*self._ends, strict=True), strict=False)
        if unlike := sorted({each.label for each, ends in pairs if len(set(ends)) > 1}):
            raise UsageError(f"The loss at {current_line()} {REMEMBERS.format(name_some(unlike))}")

    def commit(self, applied: object) -> None:
        for each, value in zip(self.numbers, next(iter(self._ends), ()), strict=False):
            each.put(value)

    def abandon(self) -> None:
        restore(self.numbers)


def numbers_in(modules: nn.Module, loss_fn: Any) -> list[Number]:
    holders = {id(each): each for each in (*modules.modules(), *_holders_in(loss_fn))}
    return [
        Number(holder, name, value)
        for holder in holders.values()
        for name, value in vars(holder).items()
        if type(value) in (int, float) or issubclass(type(value), np.number)
    ]


def restore(numbers: Sequence[Number]) -> None:
    for each in numbers:
        each.put(each.start)


def remembered_numbers(numbers: Sequence[Number], whole: Run, part: Run) -> dict[str, bool]:
    """The labels of those that the loss reads and every pass moves on, and whether each is a count.

    A count moves alike for any samples. The number that describes a cache is set only once.
    """
    before, _, once = _values(numbers), whole(), _values(numbers)
    if once == before:
        return {}
    whole()
    moving = [n for n, a, b in zip(numbers, before, once, strict=True) if a != b != n.get()]

    def run_from(changed: Sequence[Number], run: Run = whole) -> tuple[Result, tuple[Any, ...]]:
        restore([*moving, *changed])
        try:
            return run(), _values(moving)
        finally:
            restore(moving)

    first, ends = run_from([])
    if not are_alike(first, run_from([])[0]):
        return {}
    moves = list(zip(moving, ends, run_from([], part)[1], strict=True))
    found = {}
    for label in dict.fromkeys(each.label for each in moving):
        these = [move for move in moves if move[0].label == label]
        for calls in (1, _FAR - 1):
            later = [n._replace(start=n.start + (end - n.start) * calls) for n, end, _ in these]
            with suppress(Exception):  # Such a value may be nonsense to the script.
                if label not in found and _differ(first, run_from(later)[0]):
                    found[label] = all(end == on_part for _, end, on_part in these)
    return found


def remembered_tensor(modules: nn.Module, run: Run) -> str | None:
    slots = [
        Slot(module, name, f"{type(module).__name__}.{name}")
        for module in modules.modules()
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items()
        if checksums.is_plain(value) and value.numel() <= _MOST_ELEMENTS
    ]
    saved, results = SavedBuffers(slots), []
    for restores in (False, True, False):
        results.append(run())
        now = ((slot.path, checksums.of_value(slot.get()), value) for slot, value in saved)
        changed = [path for path, found, value in now if found != checksums.of_value(value)]
        if not changed:
            return None
        if restores:
            saved.restore()
    first, second, again = results
    return changed[0] if are_alike(first, again) and _differ(first, second) else None


def _values(numbers: Sequence[Number]) -> tuple[Any, ...]:
    return tuple(each.get() for each in numbers)


def _differ(first: Result, second: Result) -> bool:
    """A GPU's backward pass need not round alike twice."""
    return not are_alike(first, second, slack=16)


def _holders_in(loss_fn: Any) -> Iterator[Any]:
    """Such as a criterion in a closure. A library's other objects are left alone."""
    for each in objects_in(loss_fn):
        file = getattr(sys.modules.get(type(each).__module__), "__file__", None)
        is_own = is_users(file) if file else type(each).__module__ == "__main__"
        if issubclass(type(each), nn.Module) or (is_own and hasattr(each, "__dict__")):
            yield each
