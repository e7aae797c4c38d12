"""Parameters that a forward pass writes to, as `nn.Embedding(max_norm=...)` does.

Each worker's writes are sent to the others. For a write that gives a row the same value whichever
micro-batch makes it, that is the plain loop's result. Other writes are refused.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from instep.base.batches import MicroBatch
from instep.base.state import Restored, Snapshot
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError, name_some
from instep.tensors import checksums
from instep.tensors.weights import plain_name
from instep.tracebacks import current_line

_WATCHED_STEPS = 2
# A model up to this size is copied for those steps, so that its writes can be undone.
_COPIED_BYTES = 16 << 20
#: Whether a parameter has changed, and two of its checksums after a micro-batch.
_History = tuple[bool, set[int]]


def _joined(earlier: list[_History], later: list[_History]) -> list[_History]:
    pairs = zip(earlier, later, strict=True)
    return [(a[0] or b[0], set(sorted(a[1] | b[1])[:2])) for a, b in pairs]


class SavedParameters:
    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = parameters
        self.values = {name: each.detach().clone() for name, each in parameters.items()}

    def restore(self) -> None:
        for name, value in self.values.items():
            if checksums.is_plain(value) and not torch.equal(self._parameters[name], value):
                self._parameters[name].data.copy_(value)


class WrittenParameters(Hook):
    def __init__(self, group: Group, modules: nn.Module, exact: bool) -> None:
        self._group, self._exact = group, exact
        named = modules.named_parameters()
        self._parameters = {plain_name(n): p for n, p in named if not nn.parameter.is_lazy(p)}
        tables = [m for m in modules.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        renormed = {id(table.weight) for table in tables if table.max_norm is not None}
        self._renormed = [name for name, p in self._parameters.items() if id(p) in renormed]
        #: Those that a forward pass is known to write to.
        self.names = list(self._renormed)

    def saved(self) -> SavedParameters:
        """A moving average in a forward pass must not move again in a pass that does not count."""
        return SavedParameters({name: self._parameters[name] for name in self.names})

    def begin(self, this: Pass) -> bool:
        self._watches = this.age <= _WATCHED_STEPS
        self._writes: list[tuple[str, Any, torch.Tensor]] = []
        self._shares = self._exact or not self._group.singleton
        is_idle = not self.names or (not self._shares and self.names == self._renormed)
        if not self._watches and is_idle:
            self.wakes_at = math.inf
            return False
        is_small = sum(each.nbytes for each in self._parameters.values()) <= _COPIED_BYTES
        self._before = (
            SavedParameters(self._parameters) if self._watches and is_small else self.saved()
        )
        #: Checksums before the micro-batches, and after each.
        self._sums = [checksums.of_tensors(self._parameters.values())] if self._watches else []
        return True

    def after_backward(self, micro_batch: MicroBatch) -> None:
        # A row that is scaled a second time gets other bits.
        self._take_writes(self._renormed if self._exact else [])
        if self._watches and micro_batch.samples:
            self._sums.append(checksums.of_tensors(self._parameters.values()))

    def check(self, equal: bool) -> None:
        if self.names and self._shares:
            self._share_writes()
        if self._watches:
            self._find_new(self._group.combine("step", self._summary(), _joined))

    def commit(self, applied: object) -> None:
        self._before = SavedParameters({})

    def abandon(self) -> None:
        self._before.restore()

    def save(self, snapshot: Snapshot) -> None:
        if self.names:
            snapshot.shared["written"] = self.names

    def load(self, restored: Restored) -> None:
        saved = map(plain_name, restored.shared.get("written", ()))
        self.names = [n for n in dict.fromkeys([*self.names, *saved]) if n in self._parameters]

    def _take_writes(self, names: list[str]) -> None:
        """Note them, and undo them."""
        for name in names:
            now = torch.atleast_1d(self._parameters[name].data)
            before = torch.atleast_1d(self._before.values[name])
            places = (now != before).nonzero(as_tuple=True)
            self._writes.append((name, places, now[places]))
            now[places] = before[places]

    def _share_writes(self) -> None:
        self._take_writes(self.names)
        for theirs in reversed(self._group.gather("step", self._writes)):  # The lowest rank wins.
            for name, places, values in theirs:
                parameter = torch.atleast_1d(self._parameters[name].data)
                parameter[places] = values.to(parameter.device)

    def _summary(self) -> list[_History]:
        return [(len(set(each)) > 1, set(each[1:])) for each in zip(*self._sums, strict=True)]

    def _find_new(self, histories: list[_History]) -> None:
        new = {
            name: len(values) > 1
            for name, (has_changed, values) in zip(self._parameters, histories, strict=True)
            if has_changed and name not in self._renormed
        }
        if differing := [name for name in new if new[name]]:
            raise UsageError(
                f"The forward pass writes to the parameter {name_some(differing)}, and "
                "micro-batches write different values, so the result would depend on the split. "
                "Make the change after the step, or keep the value in a buffer and pass buffers=. "
                f"Found at {current_line()}."
            )
        for name in [name for name in new if name not in self.names]:
            self.names.append(name)
            data = self._parameters[name].data
            data.copy_(self._group.broadcast("step", data))
