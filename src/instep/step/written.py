"""Parameters that a forward pass writes to, as `nn.Embedding(max_norm=...)` does.

Each worker's writes are sent to the others. For a write that gives a row the same value whichever
micro-batch makes it, that is the plain loop's result. Other writes get a warning.
"""

import math

import torch
from torch import nn

from instep import checksums
from instep.comm.group import Group
from instep.data.plan import MicroBatch
from instep.errors import name_some
from instep.step.context import Hook, Pass
from instep.tracebacks import line_of
from instep.weights import plain_name
from instep.world import World

_WATCHED_PASSES = 2
#: Whether a parameter has changed, and two of its checksums after a micro-batch.
_History = tuple[bool, set[int]]


def _joined(earlier: list[_History], later: list[_History]) -> list[_History]:
    pairs = zip(earlier, later, strict=True)
    return [(a[0] or b[0], set(sorted(a[1] | b[1])[:2])) for a, b in pairs]


class WrittenParameters(Hook):
    def __init__(self, world: World, replica: Group, model: nn.Module) -> None:
        self._world, self._replica, self._passes = world, replica, 0
        self._parameters = dict(model.named_parameters())
        tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        renormed = {id(table.weight) for table in tables if table.max_norm is not None}
        self._shared = [name for name, p in self._parameters.items() if id(p) in renormed]

    def begin(self, this: Pass) -> bool:
        self._passes += 1
        self._watches = self._passes <= _WATCHED_PASSES
        if not self._watches and not self._shared:
            self.wakes_at = math.inf
            return False
        self._loss_fn = this.loss_fn
        shared = [] if self._replica.singleton else self._shared
        self._before = {name: self._parameters[name].detach().clone() for name in shared}
        #: Checksums before the micro-batches, and after each.
        self._sums = [checksums.of_tensors(self._parameters.values())] if self._watches else []
        return True

    def after_backward(self, micro_batch: MicroBatch) -> None:
        if self._watches and micro_batch.samples:
            self._sums.append(checksums.of_tensors(self._parameters.values()))

    def after_reduction(self, applied: bool | torch.Tensor, equal: bool) -> None:
        if self._before:
            self._share_writes()
        if self._watches:
            self._find_new(self._replica.combine("step", self._summary(), _joined))

    def _share_writes(self) -> None:
        mine = {}
        for name, before in self._before.items():
            now = self._parameters[name].detach()
            places = (now != before).flatten().nonzero().flatten()
            mine[name] = places, now.take(places)
        for theirs in reversed(self._replica.gather("step", mine)):  # The lowest rank wins.
            for name, (places, values) in theirs.items():
                parameter = self._parameters[name].data
                parameter.put_(places.to(parameter.device), values.to(parameter.device))

    def _summary(self) -> list[_History]:
        return [(len(set(each)) > 1, set(each[1:])) for each in zip(*self._sums, strict=True)]

    def _find_new(self, histories: list[_History]) -> None:
        differing = []
        for name, (has_changed, values) in zip(self._parameters, histories, strict=True):
            if name in self._shared or not has_changed:
                continue
            self._shared.append(name)
            if len(values) > 1:
                differing.append(plain_name(name))
            parameter = self._parameters[name].data
            first: torch.Tensor = self._replica.broadcast("step", parameter)
            parameter.copy_(first)
        if differing:
            self._world.warn(
                "written",
                f"the forward pass at {line_of(self._loss_fn)} writes to the parameter "
                f"{name_some(differing)}, and micro-batches write different values. The workers "
                "keep one model, but it may depend on the split. Make the change after "
                "trainer.step, or keep the value in a buffer and pass buffers= to Trainer.",
            )
