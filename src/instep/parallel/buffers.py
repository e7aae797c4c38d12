"""How the workers agree on a model's buffers within a step.

Every micro-batch starts from the step's first buffers. The normalisation layers' running
statistics then change by the mean of the micro-batches' changes, weighed by samples. Any other
buffer takes the first micro-batch's value, since averaging would corrupt a counter or a maximum.
Buffers outside the state dict are caches, and are left alone. `buffers=` gives other rules.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import nn

from instep import internals
from instep.comm.group import Group
from instep.errors import UsageError
from instep.parallel.reducer import Accumulator, BufferSizes, Totals
from instep.weights import plain_name

#: A rule for each glob of buffers' names. The first that matches counts.
Rules = Mapping[str, str]
#: What micro-batches made of the other buffers, by their index.
_Results = dict[int, torch.Tensor]
_RULES = ("sum", "mean", "max", "min", "first")


class Slot(NamedTuple):
    """A buffer by its place, because a forward pass may replace the tensor that is there."""

    module: nn.Module
    name: str
    path: str
    #: The user's rule, if any.
    rule: str | None = None

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.name)

    def put(self, value: torch.Tensor) -> None:
        buffer = self.get()
        if buffer.shape != value.shape or buffer.dtype != value.dtype or buffer.requires_grad:
            setattr(self.module, self.name, value.to(buffer.device, copy=True))
        # On a GPU, asking first would wait for the device.
        elif buffer.is_cuda or not torch.equal(buffer, value):
            buffer.data.copy_(value)


class Buffers(NamedTuple):
    statistics: list[Slot]
    #: The normalisation layers' batch counts: "other" buffers, but known ahead to change.
    counters: list[Slot]
    #: Sums of floats, and means, by the user's rules.
    added: list[Slot]
    others: list[Slot]

    @classmethod
    def of(cls, model: nn.Module, rules: Rules | None = None) -> "Buffers":
        found, rules = cls([], [], [], []), rules or {}
        for prefix, module in model.named_modules():
            normalises = isinstance(module, internals.NormBase)
            persistent = internals.persistent_buffers(module)
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                path = plain_name(f"{prefix}.{name}").lstrip(".")
                rule = next((rules[glob] for glob in rules if _matches(path, glob)), None)
                kind = found.others
                if rule == "mean" or (rule == "sum" and buffer.is_floating_point()):
                    kind = found.added
                elif not rule and normalises and name in ("running_mean", "running_var"):
                    kind = found.statistics
                elif not rule and normalises and name == "num_batches_tracked":
                    kind = found.counters
                if rule or name in persistent:
                    kind.append(Slot(module, name, path, rule))
        return found


def _matches(path: str, glob: str) -> bool:
    # With the dot, "*.counts" also finds a buffer of the model itself.
    return fnmatchcase(path, glob) or fnmatchcase(f".{path}", glob)


def check_rules(model: nn.Module, rules: Any) -> None:
    if not isinstance(rules, Mapping):
        raise UsageError('buffers must be a dict from globs to rules, as {"*.counts": "sum"}.')
    paths = [plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)]
    for glob, rule in rules.items():
        if rule not in _RULES:
            raise UsageError(f"buffers[{glob!r}] is {rule!r}. Choose from {', '.join(_RULES)}.")
        if not any(_matches(path, str(glob)) for path in paths):
            raise UsageError(
                f"buffers[{glob!r}] matches none of the model's buffers: {paths[:12]}. A name "
                "is as in model.named_buffers(), and * stands for any part of it."
            )


def merged(
    rule: str | None, start: torch.Tensor, values: Sequence[torch.Tensor], shares: Sequence[float]
) -> torch.Tensor:
    """One value from several that each began as `start`."""
    values = [value.to(start.device) for value in values]
    if rule in ("max", "min"):
        return reduce(torch.maximum if rule == "max" else torch.minimum, values)
    if rule == "sum":
        return start + sum(value - start for value in values)
    if rule == "mean":
        pairs = zip(values, shares, strict=True)
        return _like(start, start + sum((value - start).double() * share for value, share in pairs))
    return values[0]


def _like(buffer: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return (values if buffer.is_floating_point() else values.round()).to(buffer.dtype)


class SavedBuffers:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self.slots = slots
        self.values = [slot.get().detach().clone() for slot in slots]

    def __iter__(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        return zip(self.slots, self.values, strict=True)

    def restore(self) -> None:
        for slot, value in self:
            slot.put(value)


class BufferMerger:
    def __init__(self, model: nn.Module, rules: Rules, replica: Group) -> None:
        self._buffers, self._replica = Buffers.of(model, rules), replica
        self._tracked = self._buffers.statistics + self._buffers.counters
        self._lengths = [slot.get().numel() for slot in self._tracked + self._buffers.added]
        self.sizes = BufferSizes(sum(self._lengths), len(self._buffers.others))
        self._tracked_size = sum(self._lengths[: len(self._tracked)])
        self._averaged = self._tracked_size - len(self._buffers.counters)

    def begin(self) -> None:
        self._results: _Results = {}
        self._shared_changes: list[tuple[Slot, torch.Tensor]] = []
        self._added = SavedBuffers(self._buffers.added)
        self._others = SavedBuffers(self._buffers.others)
        if self._tracked:
            # Through `data`, since a graph that is still to be walked may have saved them.
            self._live = [slot.get().data.view(-1) for slot in self._tracked]
            self._start = self._read()

    def collect(self, into: Accumulator, weight: float, first: bool) -> None:
        """Add what a micro-batch did to the buffers, and undo it in the model."""
        if not any(self.sizes):
            return
        if self._tracked:
            deltas = self._read() - self._start
            deltas[: self._averaged] *= weight
            deltas[self._averaged :] *= first
            into.buffer_deltas[: self._tracked_size] += deltas.to(into.buffer_deltas.dtype)
        for slot, start, place in self._added_places(into.buffer_deltas):
            delta = (slot.get().detach().double() - start).flatten()
            place += (delta * weight if slot.rule == "mean" else delta).to(place.dtype)
        for index, (slot, start) in enumerate(self._others):
            if first or slot.rule not in (None, "first"):
                after = slot.get().detach().clone()
                into.buffer_flags[index] += after.shape != start.shape or (after != start).any()
                earlier = [self._results[index]] if index in self._results else []
                self._results[index] = merged(slot.rule, start, [*earlier, after], ())
        self.undo()

    def undo(self) -> None:
        if self._tracked:
            self._write(self._start)
        self._added.restore()
        self._others.restore()

    @contextmanager
    def shared_change(self) -> Iterator[None]:
        """For code that every worker runs alike. Its changes are put off until the merge."""
        slots = [slot for kind in self._buffers for slot in kind]
        current = SavedBuffers(slots)
        self.undo()
        start = SavedBuffers(slots).values
        yield
        for slot, before, after in zip(slots, start, SavedBuffers(slots).values, strict=True):
            if before.shape != after.shape or not torch.equal(before, after):
                self._shared_changes.append((slot, after))
        current.restore()

    def merge(self, totals: Totals, scale: float) -> None:
        """Apply the replica's changes. Each of its workers must call it."""
        if self._tracked:
            deltas = totals.buffer_deltas[: self._tracked_size].double().clone()
            deltas[: self._averaged] *= scale
            self._write(torch.where(deltas == 0, self._start, self._start + deltas))
        for slot, start, total in self._added_places(totals.buffer_deltas):
            delta = total.double().view(start.shape) * (scale if slot.rule == "mean" else 1)
            slot.put(_like(start, start + delta))
        if any(totals.buffer_flags):
            mine = {i: value for i, value in self._results.items() if totals.buffer_flags[i]}
            for index, value in self._replica.combine("step", mine, self._merged_results).items():
                self._others.slots[index].put(value)
        for slot, value in self._shared_changes:
            slot.put(value)

    def _merged_results(self, earlier: _Results, later: _Results) -> _Results:
        others = list(self._others)
        both = {
            i: merged(others[i][0].rule, others[i][1], [earlier[i], later[i]], ())
            for i in earlier.keys() & later.keys()
        }
        return earlier | later | both

    def changes(self) -> Iterator[tuple[Slot, torch.Tensor, torch.Tensor]]:
        """The buffers with no rule of the user's, as the step began and as they are now."""
        for slot, start in self._others:
            if slot.rule is None:
                yield slot, start, slot.get()

    def _added_places(self, deltas: torch.Tensor) -> list[tuple[Slot, torch.Tensor, torch.Tensor]]:
        if not self._added.slots:
            return []
        places = deltas.split(self._lengths)[len(self._tracked) :]
        return list(zip(self._added.slots, self._added.values, places, strict=True))

    def _read(self) -> torch.Tensor:
        # float64 holds every statistic and any realistic count exactly.
        split = len(self._buffers.statistics)
        groups = (self._live[:split], self._live[split:])
        return torch.cat([torch.cat(group).double() for group in groups if group])

    def _write(self, values: torch.Tensor) -> None:
        parts = values.split(self._lengths[: len(self._tracked)])
        for buffer, part in zip(self._live, parts, strict=True):
            buffer.copy_(part)
