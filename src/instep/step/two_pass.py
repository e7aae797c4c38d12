"""Training on a `GlobalLoss`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from instep import means
from instep.comm.group import Group
from instep.data import nested
from instep.data.plan import MicroBatch
from instep.errors import UsageError
from instep.global_loss import GlobalLoss, gather_rows, joined, own_copy
from instep.internals import stage
from instep.parallel.reducer import Accumulator
from instep.step import losses
from instep.step.context import Pass
from instep.step.losses import Compile, Loss, Trained
from instep.step.precision import Precision
from instep.world import World


class TwoPassLoss:
    """A first pass gives the rows and the loss their gradients, which a second pass takes on."""

    def __init__(
        self,
        world: World,
        replica: Group,
        trained: Trained,
        precision: Precision,
        compile: Compile | None,
    ) -> None:
        self._world, self._replica, self._trained = world, replica, trained
        self._precision, self._compile = precision, compile
        self._compiled: dict[Any, Any] = {}

    def begin(self, this: Pass) -> None:
        assert isinstance(this.loss_fn, GlobalLoss)
        self._pass, self._functions = this, this.loss_fn
        if self._compile:
            forward = this.loss_fn.forward
            if forward not in self._compiled:
                self._compiled[forward] = self._compile(forward)
            self._functions = replace(this.loss_fn, forward=self._compiled[forward])
        mine: list[tuple[int, Any]] | Exception
        try:
            mine = self._first_pass()
        except Exception as error:
            mine = error
        rows = gather_rows(self._replica, "step", mine, self._world.device)
        self._values: means.Values = {}
        self._parameter_gradients: Any = ()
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
        this.seed(*this.id, "loss")
        with this.buffers.shared_change():
            with self._precision.autocast():
                returned = self._functions.loss(self._trained.model, joined(rows))
                values = losses.as_values("GlobalLoss's loss", returned, this.divisor)
            self._values = {means.bare(name): value for name, value in values.items()}
            loss, count = self._values["loss"]
            if not loss.requires_grad and count and loss != 0:
                raise UsageError("GlobalLoss's loss returned a loss that has no gradient.")
            own = [each.number for each in this.batch.micro_batches if each.samples]
            wanted = [*(leaf for number in own for leaf in leaves[number]), *parameters]
            found: Any = [None] * len(wanted)
            if loss.requires_grad and count:
                weight = losses.as_scalar(count * (this.scale / this.divisor), loss)
                found = torch.autograd.grad(loss, wanted, weight, allow_unused=True)
        gradients = iter(found)
        self._row_gradients = {n: [next(gradients) for _ in leaves[n]] for n in own}
        self._parameter_gradients = list(gradients)

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        # The loss, and the gradient of a parameter that it uses itself, count once.
        is_first = micro_batch.number == self._pass.first
        if is_first:
            into.add_gradients(self._parameter_gradients, empty=False)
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
                    into.collect(backward, empty=False)
            self._kept = None
        return self._values if is_first else {}


class AnyLoss:
    """Takes two passes for a `GlobalLoss`, and one for any other function."""

    def __init__(self, one_pass: Loss, two_pass: Loss) -> None:
        self._one_pass, self._two_pass = one_pass, two_pass

    def begin(self, this: Pass) -> None:
        self._loss = self._two_pass if isinstance(this.loss_fn, GlobalLoss) else self._one_pass
        self._loss.begin(this)

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        return self._loss.backward(micro_batch, into)


def _floats(rows: Any) -> list[torch.Tensor]:
    return [t for t in nested.tensors(rows) if t.is_floating_point() or t.is_complex()]
