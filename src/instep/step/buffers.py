"""A model's buffers within a step.

Every micro-batch starts from the step's first buffers. The normalisation layers' running
statistics then move by the mean of the micro-batches' moves, weighed by samples. Any other buffer
takes the first micro-batch's value, since averaging would corrupt a counter or a maximum.
Buffers outside the state dict are caches, and are left alone.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase


class Slot(NamedTuple):
    """A buffer by its place, because a forward pass may replace the tensor that is there."""

    module: nn.Module
    name: str

    def get(self) -> torch.Tensor:
        buffer = self.module._buffers[self.name]
        assert buffer is not None
        return buffer

    def put(self, value: torch.Tensor) -> None:
        buffer = self.get()
        if buffer.shape != value.shape or buffer.dtype != value.dtype:
            self.module._buffers[self.name] = value.to(buffer.device, copy=True)
        # On a GPU, asking first would wait for the device.
        elif buffer.is_cuda or not torch.equal(buffer, value):
            buffer.data.copy_(value)


class Slots(NamedTuple):
    statistics: list[Slot]
    #: The normalisation layers' batch counts: "other" buffers, but known ahead to change.
    counters: list[Slot]
    others: list[Slot]

    @classmethod
    def of(cls, model: nn.Module) -> "Slots":
        slots = cls([], [], [])
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if buffer is None or name in module._non_persistent_buffers_set:
                    continue
                kind = slots.others
                if isinstance(module, _NormBase) and name in ("running_mean", "running_var"):
                    kind = slots.statistics
                elif isinstance(module, _NormBase) and name == "num_batches_tracked":
                    kind = slots.counters
                kind.append(Slot(module, name))
        return slots


class Snapshot:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self.values = [slot.get().detach().clone() for slot in slots]

    def restore(self) -> None:
        for slot, value in zip(self._slots, self.values, strict=True):
            slot.put(value)


class StepBuffers:
    def __init__(self, model: nn.Module) -> None:
        self._slots = Slots.of(model)
        self._tracked = self._slots.statistics + self._slots.counters
        self._sizes = [slot.get().numel() for slot in self._tracked]
        #: How many numbers travel with the gradient, and how many flags for the other buffers.
        self.moves, self.flags = sum(self._sizes), len(self._slots.others)
        self._averaged = self.moves - len(self._slots.counters)
        #: The other buffers after the first micro-batch, on the worker that ran it.
        self.after_first: list[torch.Tensor] = []

    def begin(self) -> None:
        self.after_first = []
        self._others = Snapshot(self._slots.others)
        if self.moves:
            self._live = [slot.get().view(-1) for slot in self._tracked]
            self._start = self._read()

    def take(self, weight: float, first: bool, moves: torch.Tensor, flags: torch.Tensor) -> None:
        """Add what a micro-batch did to `moves` and `flags`, and undo it in the model."""
        if self.moves:
            moved = self._read() - self._start
            moved[: self._averaged] *= weight
            moved[self._averaged :] *= first
            moves += moved.to(moves.dtype)
            self._write(self._start)
        if first and self.flags:
            self.after_first = Snapshot(self._slots.others).values
            pairs = zip(self._others.values, self.after_first, strict=True)
            for flag, (before, after) in zip(flags, pairs, strict=True):
                flag += 1 if before.shape != after.shape else (before != after).any()
        self._others.restore()

    def settle(self, moves: torch.Tensor, scale: float, others: Mapping[int, torch.Tensor]) -> None:
        if self.moves:
            moved = moves.double().clone()
            moved[: self._averaged] *= scale
            self._write(torch.where(moved == 0, self._start, self._start + moved))
        for index, value in others.items():
            self._slots.others[index].put(value)

    def _read(self) -> torch.Tensor:
        # float64 holds every statistic and any realistic count exactly.
        split = len(self._slots.statistics)
        groups = (self._live[:split], self._live[split:])
        return torch.cat([torch.cat(group).double() for group in groups if group])

    def _write(self, values: torch.Tensor) -> None:
        # Statistics and counters apart, since one kernel writes one type.
        split, parts = len(self._slots.statistics), values.split(self._sizes)
        for group in (slice(split), slice(split, None)):
            if self._live[group]:
                torch._foreach_copy_(self._live[group], parts[group])
