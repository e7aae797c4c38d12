"""Training on a `GlobalLoss`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from instep.base import means
from instep.base.batches import MicroBatch
from instep.comm.collectives.failures import raise_on_all
from instep.comm.collectives.group import Group
from instep.engine import losses
from instep.engine.batch_norm import LeftEarly
from instep.engine.compiling import Compiler
from instep.engine.global_loss import GlobalLoss, gather_rows, joined, own_copy
from instep.engine.hooks import Pass
from instep.engine.losses import Trained
from instep.engine.precision import Precision
from instep.errors import UsageError
from instep.internals import stage
from instep.parallel.reducer import Accumulator, Empty
from instep.tensors import nested
from instep.world import World


class TwoPassLoss:
    """A first pass gives the rows and the loss their gradients, which a second pass takes on."""

    def __init__(
        self,
        world: World,
        group: Group,
        trained: Trained,
        precision: Precision,
        compiler: Compiler | None,
    ) -> None:
        self._world, self._group, self._trained = world, group, trained
        self._precision, self._compiler = precision, compiler

    def begin(self, this: Pass) -> None:
        assert isinstance(this.loss_fn, GlobalLoss)
        self._pass, self._functions = this, this.loss_fn
        if self._compiler:
            self._functions = replace(this.loss_fn, forward=self._compiler(this.loss_fn.forward))
        mine: list[tuple[int, Any]] | Exception
        try:
            mine = self._first_pass()
        except Exception as error:
            mine = error
        for hook in this.hooks:
            hook.between_passes()
        left = mine if isinstance(mine, LeftEarly) else None  # It may follow from another's error.
        rows = gather_rows(self._group, "step", [] if left else mine, self._world.device)
        if this.exchanges:
            raise_on_all(self._group, "step", left)
        self._values: means.Values = {}
        self._parameter_gradients: Any = ()
        self._empty: Empty = False
        if rows:
            self._differentiate(rows)

    def _first_pass(self) -> list[tuple[int, Any]]:
        micro_batches = [each for each in self._pass.batch.micro_batches if each.samples]
        mine, self._kept = [], None
        for micro_batch in micro_batches[1:]:
            # Without a graph torch may pick other kernels than for the one that keeps its graph.
            with torch.set_grad_enabled(self._world.exact):
                rows = self._forward(micro_batch)
            mine.append((micro_batch.number, nested.map_tensors(rows, own_copy)))
            del rows
            self._pass.buffers.undo()
        # The second pass begins with this one, so its graph is kept and it runs only once.
        for micro_batch in micro_batches[:1]:
            self._kept = self._forward(micro_batch)
            mine.append((micro_batch.number, self._kept))
        return mine

    def _forward(self, micro_batch: MicroBatch) -> Any:
        self._pass.enter(micro_batch)
        with stage("forward"), self._precision.autocast():
            return losses.call(self._functions.forward, self._trained.model, micro_batch)

    def _differentiate(self, rows: list[tuple[int, Any]]) -> None:
        """Every worker takes the same loss, and keeps the gradients of its own rows."""
        this, parameters = self._pass, self._trained.parameters
        leaves = {number: _floats(each) for number, each in rows}
        for leaf in (leaf for each in leaves.values() for leaf in each):
            leaf.requires_grad_()
        this.rows.update(
            {n: len(t) for n, each in rows for t in nested.tensors(each)[:1] if t.ndim}
        )
        this.seed(*this.id, "loss")
        with this.buffers.shared_change():
            with self._precision.autocast():
                returned = self._functions.loss(self._trained.model, joined(rows))
            name = "GlobalLoss's loss"
            values = losses.as_values(name, losses.as_dict(name, returned), this.divisor)
            self._values = {means.Key(key.name): value for key, value in values.items()}
            loss, count = self._values[means.LOSS]
            if not loss.requires_grad and count and loss != 0:
                raise UsageError("GlobalLoss's loss returned a loss that has no gradient.")
            own = [each.number for each in this.batch.micro_batches if each.samples]
            wanted = [*(leaf for number in own for leaf in leaves[number]), *parameters]
            found: Any = [None] * len(wanted)
            self._empty = count == 0
            if loss.requires_grad and self._empty is not True:
                weight = losses.as_scalar(count * (this.scale / this.divisor), loss)
                found = torch.autograd.grad(loss, wanted, weight, allow_unused=True)
        gradients = iter(found)
        self._row_gradients = {n: [next(gradients) for _ in leaves[n]] for n in own}
        self._parameter_gradients = list(gradients)

    def run(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        # The loss, and the gradient of a parameter that it uses itself, count once.
        is_first = micro_batch.number == self._pass.first
        if is_first:
            into.add_gradients(self._parameter_gradients, self._empty)
        if micro_batch.samples:
            if (rows := self._kept) is None:
                rows = self._forward(micro_batch)
            else:  # A backward pass may draw too.
                self._pass.enter(micro_batch)
            pairs = zip(_floats(rows), self._row_gradients.pop(micro_batch.number), strict=True)
            used = [(row, grad) for row, grad in pairs if row.requires_grad and grad is not None]
            inputs = self._trained.parameters if self._trained.only_these else None
            if used:
                outputs, gradients = zip(*used, strict=True)
                backward = partial(torch.autograd.backward, outputs, gradients, inputs=inputs)
                with stage("backward"):
                    into.collect(backward, self._empty)
            self._kept = None
        return self._values if is_first else {}


def _floats(rows: Any) -> list[torch.Tensor]:
    return [t for t in nested.tensors(rows) if t.is_floating_point() or t.is_complex()]
