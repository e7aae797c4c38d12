"""Follows the script's variables and objects through the passes of one bare loss."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from instep import internals
from instep.engine.parts import Parts
from instep.parallel.buffers import Buffers, SavedNumbers
from instep.trainer.losses.counters import REMEMBERS
from instep.trainer.losses.places import (
    Address,
    Place,
    SavedPlaces,
    Stamps,
    is_number,
    is_small,
    places_in,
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
    """A pass that changes a place for the first time asks for an `Examination`. It is local."""

    def __init__(self, parts: Parts, loss_fn: Any) -> None:
        self._parts, self._is_on_cpu = parts, parts.world.device.type == "cpu"
        #: Whether the next check begins with an examination.
        self.is_due = True
        #: The numbers that were found for `Counters`.
        self.counters: list[Place] = []
        self._totals: dict[Address, Place] = {}
        self._examined = Counter[Address]()
        #: What the step's first pass has left, while that pass is being repeated.
        self._later: SavedPlaces | None = None
        self._before_check = SavedPlaces(())
        self._places = self._find(loss_fn)
        self._watch()

    def begin_pass(self) -> None:
        if moved := self._stamps.moved():
            self._stamps.renew()
            self._earlier.save(moved)

    def has_moved(self) -> bool:
        """Whether the pass has changed a place that must be examined."""
        return self._later is None and bool(self._changed())

    def hold(self) -> None:
        """The pass will run again, and only this first one may count in the script's totals."""
        if self._later is None:
            moved = self._changed()
            self._examined.update(each.address for each in moved)
            totals = (each for each in self._totals.values() if not _is_beside_buffers(each))
            self._later = SavedPlaces([*moved, *totals])

    def end_step(self, has_succeeded: bool) -> None:
        later, self._later = self._later, None
        if later and has_succeeded:
            counters = {each.address for each in self.counters}
            later.restore(each for at, each in later.places.items() if at not in counters)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """The calls of the loss within the block add nothing to its totals."""
        self._before_check = SavedPlaces(self._totals.values())
        yield
        self._before_check.restore()
        self._before_check, self.is_due = SavedPlaces(()), False
        self._watch()

    def examine(self, loss_fn: Any, whole: Run, parts: Sequence[Run]) -> str | None:
        """The fault, if the loss remembers. It follows the words that name the loss."""
        known, later = {each.address for each in self._places}, self._later or SavedPlaces(())
        self._places, numbers = self._find(loss_fn), SavedNumbers(self._parts.modules.modules())
        if not self._totals and self.is_due:  # The pass may have made them.
            later.save(each for each in self._places if each.address not in known)
        found = None
        try:
            found = Examination(self._places, self._earlier, later, whole)
            name = found.remembered(parts)
        finally:
            numbers.restore()
            if found:
                found.rewind()
        groups = set(map(id, self._groups()))
        for each in found.totals:
            if id(each.holder) in groups or isinstance(each.holder, LRScheduler):
                return STEERS.format(each.label)
        # A count that is found only now has been counted wrongly so far.
        name = name or next((n.label for n in found.counters if n.address in self._totals), None)
        self._note(found)
        return name and REMEMBERS.format(name)

    def _note(self, found: Examination) -> None:
        self.counters += found.counters
        for each in found.totals + found.counters:
            self._examined[each.address] = _MOST_EXAMINATIONS
        # Holding a layer's last output would keep its memory.
        new = [each for each in found.totals if each.address not in self._totals]
        new = [each for each in new if is_number(each.start) or is_small(each.start)]
        self._before_check.save(new)
        self._totals |= {each.address: each._replace(start=None) for each in new}

    def _changed(self) -> list[Place]:
        """Reading a device's values would make the host wait, so there any assignment counts."""
        moved = self._stamps.moved()
        return self._earlier.changed(moved) if moved and self._is_on_cpu else moved

    def _watch(self) -> None:
        watched = [p for p in self._places if self._examined[p.address] < _MOST_EXAMINATIONS]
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


def _is_beside_buffers(place: Place) -> bool:
    """The engine puts such a number back with them."""
    is_in_layer = isinstance(place.holder, nn.Module) and is_number(place.get())
    return is_in_layer and bool(internals.persistent_buffers(place.holder))
