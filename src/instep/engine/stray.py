"""Parameters that a pass gives a gradient, though the engine does not train them."""

import math
import weakref
from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from instep import internals
from instep.base.batches import MicroBatch
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError
from instep.tensors.weights import parameters_of

_WATCHED_STEPS = 2


class StrayGradients(Hook):
    """Such a gradient is one worker's own, so no optimizer may step with it.

    That it is there does no harm: a teacher may simply have been run without `no_grad`.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._stray: set[torch.Tensor] = set()
        #: The gradients that the last pass has left them, for as long as they exist.
        self._left = weakref.WeakValueDictionary[tuple[int, int], torch.Tensor]()

    def begin(self, this: Pass) -> bool:
        self._left.clear()
        self._pass = this if this.age <= _WATCHED_STEPS else None
        if self._pass is None and not self._stray:
            self.wakes_at = math.inf
            return False
        return this.batch.global_micro_batches > 1

    def after_backward(self, micro_batch: MicroBatch) -> None:
        if self._pass is None or self._pass.loss is None:
            return
        # The engine has taken the gradients of its own parameters by now.
        found = {each for each in _leaves(self._pass.loss) if each.grad is not None}
        found -= set(parameters_of(self._optimizers))
        if found and not self._stray:
            handle = register_optimizer_step_pre_hook(partial(_refuse, self._left))
            weakref.finalize(self, handle.remove)
        self._stray |= found

    def end_micro_batches(self) -> Sequence[int]:
        self._pass = None
        self._left.update({_mark(p.grad): p.grad for p in self._stray if p.grad is not None})
        return ()


def _mark(gradient: torch.Tensor) -> tuple[int, int]:
    return id(gradient), internals.version(gradient)


def _refuse(left: Container[tuple[int, int]], optimizer: Optimizer, *_: Any) -> None:
    if any(p.grad is not None and _mark(p.grad) in left for p in parameters_of([optimizer])):
        raise UsageError(
            f"This {type(optimizer).__name__} would step with gradients from one worker's "
            "micro-batches alone. Give Trainer or Engine a list of all the optimizers."
        )


def _leaves(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    unvisited: list[Any] = [loss.grad_fn]
    seen = {None, loss.grad_fn}
    while unvisited and (node := unvisited.pop()) is not None:
        if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
            yield leaf
        new = {each for each, _ in node.next_functions} - seen
        seen |= new
        unvisited += new
