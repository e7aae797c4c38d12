"""Parameters that a forward pass writes to, as `nn.Embedding(max_norm=...)` does.

Each worker's writes are sent to the others. For a write that gives a row the same value whichever
micro-batch makes it, that is the plain loop's result. Other writes are refused.
"""

import math

from torch import nn

from instep.base.batches import MicroBatch
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError, name_some
from instep.tensors import checksums
from instep.tensors.weights import plain_name
from instep.tracebacks import current_line

_WATCHED_STEPS = 2
# A model up to this size is copied for those steps, so that a refusal can undo the writes.
_COPIED_BYTES = 16 << 20
#: Whether a parameter has changed, and two of its checksums after a micro-batch.
_History = tuple[bool, set[int]]


def _joined(earlier: list[_History], later: list[_History]) -> list[_History]:
    pairs = zip(earlier, later, strict=True)
    return [(a[0] or b[0], set(sorted(a[1] | b[1])[:2])) for a, b in pairs]


class WrittenParameters(Hook):
    def __init__(self, group: Group, model: nn.Module) -> None:
        self._group = group
        self._parameters = dict(model.named_parameters())
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        renormed = {id(table.weight) for table in tables if table.max_norm is not None}
        self._shared = [name for name, p in self._parameters.items() if id(p) in renormed]

    def begin(self, this: Pass) -> bool:
        self._watches = this.age <= _WATCHED_STEPS
        if not self._watches and not self._shared:
            self.wakes_at = math.inf
            return False
        shared = [] if self._group.singleton else self._shared
        self._before = {name: self._parameters[name].detach().clone() for name in shared}
        is_small = sum(each.nbytes for each in self._parameters.values()) <= _COPIED_BYTES
        copied = self._parameters.values() if self._watches and is_small else ()
        self._copies = [(each, each.detach().clone()) for each in copied]
        #: Checksums before the micro-batches, and after each.
        self._sums = [checksums.of_tensors(self._parameters.values())] if self._watches else []
        return True

    def after_backward(self, micro_batch: MicroBatch) -> None:
        if self._watches and micro_batch.samples:
            self._sums.append(checksums.of_tensors(self._parameters.values()))

    def check(self, equal: bool) -> None:
        if self._before:
            self._share_writes()
        if self._watches:
            self._find_new(self._group.combine("step", self._summary(), _joined))

    def _share_writes(self) -> None:
        mine = {}
        for name, before in self._before.items():
            now = self._parameters[name].detach()
            places = (now != before).flatten().nonzero().flatten()
            mine[name] = places, now.take(places)
        for theirs in reversed(self._group.gather("step", mine)):  # The lowest rank wins.
            for name, (places, values) in theirs.items():
                parameter = self._parameters[name].data
                parameter.put_(places.to(parameter.device), values.to(parameter.device))

    def _summary(self) -> list[_History]:
        return [(len(set(each)) > 1, set(each[1:])) for each in zip(*self._sums, strict=True)]

    def _find_new(self, histories: list[_History]) -> None:
        new = {
            name: len(values) > 1
            for name, (has_changed, values) in zip(self._parameters, histories, strict=True)
            if has_changed and name not in self._shared
        }
        copies, self._copies = self._copies, []
        if differing := [plain_name(name) for name in new if new[name]]:
            for parameter, before in copies:
                parameter.data.copy_(before)
            raise UsageError(
                f"The forward pass writes to the parameter {name_some(differing)}, and "
                "micro-batches write different values, so the result would depend on the split. "
                "Make the change after the step, or keep the value in a buffer and pass buffers=. "
                f"Found at {current_line()}."
            )
        for name in new:
            self._shared.append(name)
            data = self._parameters[name].data
            data.copy_(self._group.broadcast("step", data))
