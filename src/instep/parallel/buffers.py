"""How the workers agree on a model's buffers within a step.

Every micro-batch starts from the step's first buffers. The normalisation layers' running
statistics then change by the mean of the micro-batches' changes, weighed by samples. Any other
buffer takes the first micro-batch's value, since averaging would corrupt a counter or a maximum.
Buffers outside the state dict are caches, and are left alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from instep import internals
from instep.comm.group import Group
from instep.parallel.reducer import Accumulator, BufferSizes, Totals


class Slot(NamedTuple):
    """A buffer by its place, because a forward pass may replace the tensor that is there."""

    module: nn.Module
    name: str

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.name)

    def put(self, value: torch.Tensor) -> None:
        buffer = self.get()
        if buffer.shape != value.shape or buffer.dtype != value.dtype:
            setattr(self.module, self.name, value.to(buffer.device, copy=True))
        # On a GPU, asking first would wait for the device.
        elif buffer.is_cuda or not torch.equal(buffer, value):
            buffer.data.copy_(value)


class Buffers(NamedTuple):
    statistics: list[Slot]
    #: The normalisation layers' batch counts: "other" buffers, but known ahead to change.
    counters: list[Slot]
    others: list[Slot]

    @classmethod
    def of(cls, model: nn.Module) -> "Buffers":
        found = cls([], [], [])
        for module in model.modules():
            normalises = isinstance(module, internals.NormBase)
            for name in internals.persistent_buffers(module):
                kind = found.others
                if normalises and name in ("running_mean", "running_var"):
                    kind = found.statistics
                elif normalises and name == "num_batches_tracked":
                    kind = found.counters
                kind.append(Slot(module, name))
        return found


class SavedBuffers:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self.values = [slot.get().detach().clone() for slot in slots]

    def restore(self) -> None:
        for slot, value in zip(self._slots, self.values, strict=True):
            slot.put(value)


class BufferMerger:
    def __init__(self, model: nn.Module, replica: Group) -> None:
        self._buffers, self._replica = Buffers.of(model), replica
        self._tracked = self._buffers.statistics + self._buffers.counters
        self._lengths = [slot.get().numel() for slot in self._tracked]
        self.sizes = BufferSizes(sum(self._lengths), len(self._buffers.others))
        self._averaged = self.sizes.deltas - len(self._buffers.counters)

    def begin(self) -> None:
        #: The other buffers after the first micro-batch, on the worker that ran it.
        self._after_first: list[torch.Tensor] = []
        self._others = SavedBuffers(self._buffers.others)
        if self._tracked:
            self._live = [slot.get().view(-1) for slot in self._tracked]
            self._start = self._read()

    def collect(self, into: Accumulator, weight: float, first: bool) -> None:
        """Add what a micro-batch did to the buffers, and undo it in the model."""
        if self._tracked:
            deltas = self._read() - self._start
            deltas[: self._averaged] *= weight
            deltas[self._averaged :] *= first
            into.buffer_deltas += deltas.to(into.buffer_deltas.dtype)
            self._write(self._start)
        if first and self.sizes.flags:
            self._after_first = SavedBuffers(self._buffers.others).values
            pairs = zip(self._others.values, self._after_first, strict=True)
            for flag, (before, after) in zip(into.buffer_flags, pairs, strict=True):
                flag += 1 if before.shape != after.shape else (before != after).any()
        self._others.restore()

    def merge(self, totals: Totals, scale: float) -> None:
        """Apply the replica's changes. Each of its workers must call it."""
        if self._tracked:
            deltas = totals.buffer_deltas.double().clone()
            deltas[: self._averaged] *= scale
            self._write(torch.where(deltas == 0, self._start, self._start + deltas))
        if any(totals.buffer_flags):
            mine = {i: value for i, value in enumerate(self._after_first) if totals.buffer_flags[i]}
            for index, value in next(filter(None, self._replica.gather("step", mine))).items():
                self._buffers.others[index].put(value)

    def _read(self) -> torch.Tensor:
        # float64 holds every statistic and any realistic count exactly.
        split = len(self._buffers.statistics)
        groups = (self._live[:split], self._live[split:])
        return torch.cat([torch.cat(group).double() for group in groups if group])

    def _write(self, values: torch.Tensor) -> None:
        for buffer, part in zip(self._live, values.split(self._lengths), strict=True):
            buffer.copy_(part)
