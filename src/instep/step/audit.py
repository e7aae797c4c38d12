"""Checks during training, for code whose result depends on how a batch is split.

They run on a few passes only, and never call the user's function an extra time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from instep import checksums
from instep.comm.group import Group
from instep.data.plan import MicroBatch
from instep.errors import name_some
from instep.parallel import drift
from instep.step import loss_terms
from instep.step.context import Hook, Pass
from instep.tracebacks import line_of
from instep.world import World

_MOST_COMPARED = 64
_FIRST_BATCHES, _LONGEST_GAP = 8, 4096
# Most mistakes are made from the start, and a long run of tiny steps would notice the cost.
_EARLY_BATCHES, _EARLY_DRIFT_GAP, _LATE_DRIFT_GAP = 256, 32, 128


class _Seen(NamedTuple):
    """One micro-batch."""

    samples: int
    terms: list[loss_terms.Term] | None
    #: A checksum of each buffer that has no rule, and those that rose by the number of samples.
    buffers: dict[str, int]
    counting: list[str]


def _distinct(earlier: list[_Seen], later: list[_Seen]) -> list[_Seen]:
    return (earlier + [each for each in later if each not in earlier])[:_MOST_COMPARED]


class SplitAudit(Hook):
    """Compares a step's micro-batches: how each reduced its loss, and what it did to buffers."""

    def __init__(self, world: World, replica: Group) -> None:
        self._world, self._replica = world, replica
        self._audited = self._next = 0

    def begin(self, this: Pass) -> bool:
        if this.age >= self._next:
            gap = 1 if this.age < _FIRST_BATCHES else min(this.age, _LONGEST_GAP)
            self._audited, self._next = this.age, this.age + gap
        if this.age != self._audited:  # All of a batch's passes count, as a GAN has two losses.
            self.wakes_at = self._next
            return False
        self._pass = this
        self._terms: list[loss_terms.Term] | None = None
        self._seen: list[_Seen] = []
        return True

    def see_bare_loss(self, loss: torch.Tensor, micro_batch: MicroBatch) -> None:
        self._terms = loss_terms.of(loss, micro_batch.samples)

    def after_backward(self, micro_batch: MicroBatch) -> None:
        changes, samples = list(self._pass.buffers.changes()), micro_batch.samples
        sums = checksums.of_tensors(now for _, _, now in changes)
        buffers = {slot.path: each for (slot, _, _), each in zip(changes, sums, strict=True)}
        counting = [
            slot.path
            for slot, start, now in changes
            if samples > 2 and now.numel() == start.numel() == 1 and now == start + samples
        ]
        if samples:
            self._seen.append(_Seen(samples, self._terms, buffers, counting))
        self._terms = None

    def after_reduction(self, applied: bool | torch.Tensor, equal: bool) -> None:
        seen = self._replica.combine("step", self._seen, _distinct)
        self._judge_loss([(each.samples, each.terms) for each in seen if each.terms is not None])
        names = [
            k for each in seen for k, sum_ in each.buffers.items() if sum_ != seen[0].buffers[k]
        ]
        if names := [*dict.fromkeys([*(k for each in seen for k in each.counting), *names])]:
            self._world.warn(
                "buffers",
                f"each micro-batch changes the buffer {name_some(names)} in its own way, and only "
                f'the first change is kept. Pass buffers={{"{names[0]}": "sum"}} to Trainer, '
                'or "mean", "max", "min" or "first". The forward pass is run at '
                f"{line_of(self._pass.loss_fn)}.",
            )
        del self._pass

    def _judge_loss(self, seen: list[tuple[int, list[loss_terms.Term]]]) -> None:
        divided_alike = len({tuple(term.denominator for term in terms) for _, terms in seen}) == 1
        if divided_alike and any(term.is_undivided for _, terms in seen for term in terms):
            text = (
                "is a sum over the micro-batch, but a bare scalar counts as a mean over its "
                "samples, so the gradient depends on the split. Return instep.Sum(loss). If it is "
                "divided by a count of your own, return instep.Mean(loss, count)."
            )
        elif seen and loss_terms.disagree(seen):
            text = (
                "is a mean over something other than samples, such as the labels that are not "
                "ignored, or class weights, so the gradient depends on the split. Return "
                "instep.Mean(loss, count), as in instep.Mean(loss, (labels != -100).sum()). For "
                "terms with different counts, use instep.GlobalLoss."
            )
        else:
            return
        line = line_of(self._pass.loss_fn)
        self._world.warn(f"loss at {line}", f"the loss at {line} {text}")


class DriftAudit(Hook):
    """Sends a checksum of the model and its modes with the gradient, now and then."""

    def __init__(self, world: World, replica: Group, model: nn.Module) -> None:
        self._world, self._replica, self._model = world, replica, model
        self._next, self._epoch = 0, -1

    def begin(self, this: Pass) -> bool:
        # An edit between epochs is the usual kind.
        is_early = this.age < _EARLY_BATCHES
        due = this.age >= self._next or (is_early and this.id.epoch != self._epoch)
        if due:
            gap = _EARLY_DRIFT_GAP if is_early else _LATE_DRIFT_GAP
            self._next = this.age + (1 if this.age < _FIRST_BATCHES else gap)
        self.wakes_at, self._epoch = self._next, this.id.epoch
        if self._replica.singleton or not due:
            return False
        self._numbers: list[Any] = checksums.of_tensors(self._model.parameters())
        self._numbers += drift.modes(self._model)
        return True

    def end_micro_batches(self) -> Sequence[int]:
        return self._numbers

    def after_reduction(self, applied: bool | torch.Tensor, equal: bool) -> None:
        if not equal:
            drift.repair(self._world, self._replica, self._model, "step")
