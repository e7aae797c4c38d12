"""Checks at each step that the workers of a replica still hold one model and one optimizer."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.parallel import drift
from instep.parallel.buffers import Buffers
from instep.parallel.replica import Replica
from instep.tensors import checksums
from instep.world import World

# Up to here a model's optimizer state is read at each step, and above it at each epoch's start. A
# difference there shows in the weights after one update.
_SMALL_BYTES = 1 << 16
# The host must wait for a device's checksums, so those are taken only now and then.
_FIRST_STEPS, _EARLY_STEPS, _EARLY_GAP, _LATE_GAP = 8, 256, 32, 128


class DriftCheck(Hook):
    """A checksum travels with the gradient, so a difference is found before the update."""

    def __init__(self, world: World, group: Group, model: nn.Module, replica: Replica) -> None:
        self._group, self._model, self._optimizers = group, model, replica.optimizers
        self._modules, self._on_cpu = list(model.modules()), world.device.type == "cpu"
        every = dict.fromkeys([*model.parameters(), *replica.parameters])
        self._parameters = [each for each in every if checksums.is_plain(each)]
        self._buffers = Buffers.of(model).others
        self._is_small = sum(each.nbytes for each in self._parameters) <= _SMALL_BYTES
        self._next, self._epoch = 0, -2
        self._of_weights, self._of_state = checksums.MemoryChecksum(), checksums.MemoryChecksum()

    def begin(self, this: Pass) -> bool:
        if self._group.singleton:
            self.wakes_at = math.inf
            return False
        # An edit between epochs is the usual kind, so all is read there.
        is_new_epoch, self._epoch = this.id.epoch != self._epoch, this.id.epoch
        self._numbers: list[Any] = [module.training for module in self._modules] + self._settings()
        self._numbers += (held := [len(each.state) for each in self._optimizers])
        if self._on_cpu:
            self._numbers.append(
                self._of_weights(self._weights(), None if is_new_epoch else this.age)
            )
            if (self._is_small or is_new_epoch) and any(held):
                self._numbers.append(self._of_state(self._state(), None))
        elif this.age >= self._next or (is_new_epoch and this.age < _EARLY_STEPS):
            gap = _EARLY_GAP if this.age < _EARLY_STEPS else _LATE_GAP
            self._next = this.age + (1 if this.age < _FIRST_STEPS else gap)
            self._numbers += checksums.of_tensors(self._weights() + self._state())
        return True

    def _weights(self) -> list[torch.Tensor]:
        buffers = [each for slot in self._buffers if checksums.is_plain(each := slot.get())]
        return self._parameters + buffers if buffers else self._parameters

    def _settings(self) -> list[Any]:
        groups = (group for each in self._optimizers for group in each.param_groups)
        return [
            value
            for group in groups
            for value in group.values()
            if isinstance(value, float | tuple)
        ]

    def _state(self) -> list[torch.Tensor]:
        states = [
            state
            for each in self._optimizers
            for state in map(each.state.get, self._parameters)
            if state
        ]
        return [value for state in states for value in state.values() if checksums.is_plain(value)]

    def end_micro_batches(self) -> Sequence[int]:
        return self._numbers

    def check(self, equal: bool) -> None:
        if not equal:
            drift.refuse(self._group.differing("step", dict(self._facts())))

    def _facts(self) -> Iterator[tuple[str, Any]]:
        names: dict[Any, str] = {
            parameter: name for name, parameter in self._model.named_parameters()
        }
        named = [
            (names.get(each, "a parameter outside the model"), each) for each in self._parameters
        ]
        named += [(slot.path, slot.get()) for slot in self._buffers]
        sums: dict[str, list[int]] = {}
        for name, tensor in named:
            sums.setdefault(name, []).extend(checksums.of_tensors([tensor]))
        yield from sums.items()
        yield "train() or eval() mode", [module.training for module in self._modules]
        groups = [group for each in self._optimizers for group in each.param_groups]
        for key in groups[0].keys() - {"params", "param_names"}:
            yield f"the optimizer's {key}", checksums.of_value([group.get(key) for group in groups])
        states = [[each.state.get(p) for p in self._parameters] for each in self._optimizers]
        yield "the optimizer's state", checksums.of_value(states)
