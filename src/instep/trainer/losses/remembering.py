"""What one pass leaves for the next in no state dict, so that each worker would have its own.

A count of calls is made to move once a step, as it does for the whole batch. Anything else that
the loss reads is a fault. A `run` computes the loss of the same samples each time, with the same
draws and buffers.
"""

import io
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from instep.base.batches import MicroBatch
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError, name_some
from instep.tensors import checksums
from instep.tracebacks import current_line
from instep.trainer.losses.gaps import Result, are_alike
from instep.trainer.losses.places import Place, places_in, restore

REMEMBERS = (
    "reads {}, which its forward pass changes, so each worker would keep its own.\nMake it a "
    "persistent buffer with a rule in buffers=, or keep it in instep.carried(). For a count of "
    "steps, use trainer.steps, and read further data in the loop."
)
_MOST_ELEMENTS = 1 << 20
# Calls past most warm-ups, and a multiple of most periods.
_FAR = 55_440

Run = Callable[[], Result]


class Counters(Hook):
    """As with a buffer, each micro-batch starts from the step's values, and all must end alike."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.numbers: list[Place] = []

    def saved(self) -> list[Place]:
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
            self._ends.add(tuple(each.get() for each in self.numbers))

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


def numbers_in(modules: nn.Module, loss_fn: Any) -> list[Place]:
    return places_in(modules, loss_fn, _is_number)


def remembered_numbers(
    numbers: Sequence[Place], earlier: Sequence[Place], whole: Run, part: Run
) -> tuple[list[Place], str | None]:
    """Of those that the loss reads and every pass moves on: the counts, and one that is none.

    A count moves alike for any samples, and goes back to its `earlier` value. A number that
    describes a cache is set only once.
    """
    _, once = whole(), _values(numbers)
    if once == tuple(each.start for each in numbers):
        return [], None
    _, twice = whole(), _values(numbers)
    starts = {(id(each.holder), each.key): each.start for each in earlier}
    moving = [
        each._replace(start=starts.get((id(each.holder), each.key), each.start))
        for each, *later in zip(numbers, once, twice, strict=True)
        if each.start != later[0] != later[1] and None not in later
    ]

    def run_from(changed: Sequence[Place], run: Run = whole) -> tuple[Result, tuple[Any, ...]]:
        restore([*moving, *changed])
        try:
            return run(), _values(moving)
        finally:
            restore(moving)

    def matters(moves: list[tuple[Place, Any, Any]], calls: int) -> bool:
        with suppress(Exception):  # Such a value may be nonsense to the script.
            later = [n._replace(start=n.start + (end - n.start) * calls) for n, end, _ in moves]
            return _differ(first, run_from(later)[0])
        return False

    first, ends = run_from([])
    if not are_alike(first, run_from([])[0]):
        return [], None
    moves, counts = list(zip(moving, ends, run_from([], part)[1], strict=True)), []
    for label in dict.fromkeys(each.label for each in moving):
        these = [move for move in moves if move[0].label == label]
        # Outside a layer, a late count may make the script save a file or exit.
        is_a_layers = isinstance(these[0][0].holder, nn.Module)
        if matters(these, 1) or (is_a_layers and matters(these, _FAR - 1)):
            if any(a != b or (id(each.holder), each.key) not in starts for each, a, b in these):
                return [], label
            counts += [each for each, _, _ in these]
    return counts, None


def remembered_object(modules: nn.Module, loss_fn: Any, run: Run) -> str | None:
    """One through which a pass changes the next, such as an average, a queue or an iterator."""
    saved = [(each, _copy(each.start)) for each in places_in(modules, loss_fn, _is_state)]
    iterators = places_in(modules, loss_fn, _is_iterator)
    first = run()
    changed = [(each, copy) for each, copy in saved if _contents(each.get()) != _contents(copy)]
    if not (changed or iterators) or not _differ(first, run()):
        return None
    for each, copy in changed:
        each.put(each.start)
        if _contents(each.start) != _contents(copy):
            _refill(each.start, copy)
    suspects = [each for each, _ in changed] if are_alike(first, run()) else iterators
    # What is only logged is seldom a tensor.
    return min(suspects, key=lambda s: isinstance(s.start, list)).label if suspects else None


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) or issubclass(type(value), np.number)


def _is_iterator(value: Any) -> bool:
    return issubclass(type(value), Iterator) and not issubclass(type(value), io.IOBase)


def _is_state(value: Any) -> bool:
    if type(value) in (list, deque):
        return len(value) <= _MOST_ELEMENTS
    is_plain = checksums.is_plain(value) and not isinstance(value, nn.Parameter)
    return (is_plain or type(value) is np.ndarray) and math.prod(value.shape) <= _MOST_ELEMENTS


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy()


def _contents(value: Any) -> Any:
    return list(map(id, value)) if type(value) in (list, deque) else checksums.of_value(value)


def _refill(value: Any, copy: Any) -> None:
    if type(value) in (list, deque):
        value.clear()
        value.extend(copy)
    else:
        (value.data if isinstance(value, torch.Tensor) else value)[...] = copy


def _values(numbers: Sequence[Place]) -> tuple[Any, ...]:
    """A total that began as 0 may have become a tensor."""
    return tuple(value if _is_number(value := each.get()) else None for each in numbers)


def _differ(first: Result, second: Result) -> bool:
    """A GPU's backward pass need not round alike twice."""
    return not are_alike(first, second, slack=16)
