"""Follows the script's variables and objects through the passes of one bare loss."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from instep import internals
from instep.engine.parts import Parts
from instep.parallel.buffers import Buffers, SavedNumbers
from instep.trainer.losses.counters import REMEMBERS
from instep.trainer.losses.places import (
    ABSENT,
    Address,
    Place,
    SavedPlaces,
    Stamps,
    distinct,
    is_array,
    is_number,
    is_small,
    places_in,
    restore,
)
from instep.trainer.losses.remembering import Examination, Run

STEERS = (
    "changes {} at each call, so the updates would depend on the split.\nStep the scheduler, or "
    "change the rate, in the loop after trainer.step."
)
# What is copied before each pass, in elements.
_SMALL = 1 << 14
# The first samples that move a maximum may all have the same one.
_MOST_EXAMINATIONS = 2


class ScriptState:
    """It is local. A pass asks for an `Examination` when it first changes a place.

    A total may begin to matter late. So a loss that keeps one is also examined at each check, and
    the first times that its terms' weights change, or the loop changes a number.
    """

    def __init__(self, parts: Parts, loss_fn: Any) -> None:
        self._parts, self._is_on_cpu = parts, parts.world.device.type == "cpu"
        #: Whether the next check begins with an examination.
        self.is_due = True
        #: Whether each worker has had one micro-batch in each step, which keeps any count right.
        self.is_one_call_a_step = True
        #: The numbers that were found for `Counters`.
        self.counters: list[Place] = []
        self.floats: list[Place] = []
        self._totals: dict[Address, Place] = {}
        #: The totals that are numbers, as this step and the last one found them.
        self._numbers: list[Place] = []
        self._past: list[Place] = []
        #: How often each changed place, or other cause, has led to an examination.
        self._examined = Counter[Hashable]()
        #: The running pass's causes.
        self._causes: list[Hashable] = []
        self._scales: set[Any] = set()
        #: What the step's first pass has left, while that pass is being repeated.
        self._later: SavedPlaces | None = None
        #: One that drops its keys or lists them cannot go back, since its new keys would stay.
        self._has_cache = False
        self._before_check = SavedPlaces(())
        self._places, self._is_new = self._find(loss_fn), True
        self._watch()

    def begin_pass(self) -> None:
        moved = self._stamps.moved()
        self._causes = []
        if self._totals:
            self._past, self._numbers = self._numbers, self._saved_numbers()
            numbers = (each for each in moved if is_number(each.get()))
            self._causes = [("the loop", each.address) for each in self._earlier.changed(numbers)]
        if moved:
            self._stamps.renew()
            self._earlier.save(moved)

    def has_moved(self, scales: set[Any]) -> bool:
        """Whether the pass, whose terms had those weights, asks for an examination."""
        if self._totals and not scales <= self._scales:
            self._causes.append("the weights")
        self._scales = scales or self._scales
        if self._later is not None:
            return False
        self._causes += [each.address for each in self._changed()]
        return any(self._examined[each] < _MOST_EXAMINATIONS for each in self._causes)

    def hold(self) -> None:
        """The pass will run again, and only this first one may count in the script's totals."""
        if self._later is None:
            self._examined.update(set(self._causes))
            totals = (each for each in self._totals.values() if not _is_beside_buffers(each))
            self._later = SavedPlaces([*self._changed(), *totals])
        restore(self._numbers)

    def end_step(self, has_succeeded: bool) -> None:
        later, self._later = self._later, None
        if later and has_succeeded:
            counters = {each.address for each in self.counters}
            back = (self._totals if self._has_cache else later.places).keys() - counters
            later.restore(each for at, each in later.places.items() if at in back)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """The calls of the loss within the block add nothing to its totals."""
        self._before_check = SavedPlaces(self._totals.values())
        self.is_due |= bool(self._totals)
        yield
        self._before_check.restore()
        self._before_check, self.is_due = SavedPlaces(()), False
        self._numbers = self._saved_numbers()
        self._watch()

    def examine(self, loss_fn: Any, whole: Run, parts: Sequence[Run]) -> str | None:
        """The fault, if the loss remembers. It follows the words that name the loss."""
        known, later = {each.address for each in self._places}, self._later or SavedPlaces(())
        self._places = self._find(loss_fn)
        # What is new at the first examination, the first pass has made.
        made = [each for each in self._places if self._is_new and each.address not in known]
        self._is_new = False
        later.save(made)
        self._earlier.save(self._numbers)
        found, numbers = None, SavedNumbers(self._parts.modules.modules())
        try:
            found = Examination(self._places, self._earlier, later, whole)
            name = found.remembered(parts, self._past, made)
        finally:
            numbers.restore()
            if found:
                found.end()
        # `hold` has missed a NumPy array, or a meter that the loop has made anew.
        missed = (each for each in found.totals if each.address not in later.places)
        later.save(each for each in missed if each.address not in known or is_array(each.start))
        groups = set(map(id, self._groups()))
        for each in found.totals:
            if id(each.holder) in groups or isinstance(each.holder, LRScheduler):
                return STEERS.format(each.label)
        if not self.is_one_call_a_step:  # A count that is found only now has been wrong so far.
            late = self._totals.keys() - {each.address for each in self.counters}
            name = name or next((n.label for n in found.counters if n.address in late), None)
        self._note(found)
        return name and REMEMBERS.format(name)

    def _note(self, found: Examination) -> None:
        self.counters = distinct(self.counters + found.counters)
        self.floats += found.floats
        once = (each.get() for each in found.set_once)
        self._has_cache = any(each is ABSENT or type(each) in (list, deque) for each in once)
        for each in found.totals + found.floats:
            self._examined[each.address] = _MOST_EXAMINATIONS
        # Holding a layer's last output would keep its memory.
        new = [each for each in found.totals if each.address not in self._totals]
        new = [each for each in new if is_number(each.start) or is_small(each.start)]
        self._before_check.save(new)
        self._totals |= {each.address: each._replace(start=None) for each in new}

    def _changed(self) -> list[Place]:
        """Reading a device's values would make the host wait, so there any assignment counts."""
        moved = self._stamps.moved()
        if not moved or not self._is_on_cpu:
            return moved
        return self._earlier.changed(moved) + [each for each in moved if _is_large(each.get())]

    def _saved_numbers(self) -> list[Place]:
        return [each.now() for each in self._totals.values() if is_number(each.get())]

    def _watch(self) -> None:
        def is_watched(place: Place) -> bool:
            """A whole number always is, since it may say when another place is due to change."""
            is_guard = isinstance(place.get(), int) and place.address not in self._totals
            return is_guard or self._examined[place.address] < _MOST_EXAMINATIONS

        watched = list(filter(is_watched, self._places))
        self._stamps, self._earlier = Stamps(watched), SavedPlaces(watched, _SMALL)

    def _find(self, loss_fn: Any) -> list[Place]:
        """Without the buffers that the engine merges."""
        modules = self._parts.modules
        buffers = Buffers.of(modules, self._parts.options.buffers)
        merged = {id(slot.get()) for kind in buffers for slot in kind}
        found = places_in(modules, loss_fn, *self._groups())
        return [each._replace(start=None) for each in found if id(each.start) not in merged]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self._parts.replica.optimizers for group in each.param_groups]


def _is_large(value: Any) -> bool:
    return (is_array(value) or type(value) is list) and not is_small(value, _SMALL)


def _is_beside_buffers(place: Place) -> bool:
    """The engine puts such a number back with them."""
    is_in_layer = isinstance(place.holder, nn.Module) and is_number(place.get())
    return is_in_layer and bool(internals.persistent_buffers(place.holder))
