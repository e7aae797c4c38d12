"""`capture=True`: a pass that repeats itself is replayed without Python's part in it.

A pass is run on a tape until two in a row have run the same operators on the same constants.
Later ones of that shape are replays: on the CPU of the tape's function, and on a GPU of a CUDA
graph of it. Every taped pass is a real one, so no warm-up moves a weight or a statistic.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from instep import device
from instep.data import nested
from instep.data.plan import MicroBatch
from instep.means import Values
from instep.parallel.reducer import Accumulator
from instep.step.context import Pass
from instep.step.losses import EagerLoss, Forward, Trained
from instep.step.precision import Precision
from instep.step.tape import Program, Tape
from instep.world import World

#: A micro-batch's values, and a gradient or None for each parameter.
Result = tuple[Values, Sequence[torch.Tensor | None]]

_MOST_SHAPES = 8
_MOST_TAPES = 4


@dataclass
class _Shape:
    tapes: int = 0
    program: Program | None = None
    names: Sequence[str] = ()
    replay: Callable[..., Any] | None = None
    #: It uses random numbers. Seeding takes a tenth of a small model's step.
    draws: bool = False


class CapturedLoss(EagerLoss):
    def __init__(self, world: World, trained: Trained, precision: Precision) -> None:
        super().__init__(trained, precision)
        self._world, self._modules = world, list(trained.model.modules())
        self._shapes: dict[Hashable, _Shape] = {}
        self._scale, self._has_noted = precision.scale, False
        self._exchanges = any(isinstance(each, torch.nn.SyncBatchNorm) for each in self._modules)

    def begin(self, this: Pass) -> None:
        super().begin(this)
        if self._scale != this.scale:  # The tapes hold it as a constant.
            self._scale = this.scale
            self._shapes.clear()

    def backward(self, micro_batch: MicroBatch, into: Accumulator) -> Values:
        if not micro_batch.samples:
            return {}
        if self._exchanges:
            self._note("SyncBatchNorm exchanges values within the pass")
            return super().backward(micro_batch, into)
        self._done: Forward | None = None
        values, gradients = self._run(micro_batch)
        if self._done and self._done.loss.requires_grad:  # Outside the tape, which would record it.
            self._show_to_hooks(self._done, micro_batch)
            values = {name: (value.detach(), count) for name, (value, count) in values.items()}
        self._done = None
        into.add_gradients(gradients, empty="loss" in values and values["loss"][1] == 0)
        return values

    def _differentiate(self, micro_batch: MicroBatch) -> Result:
        self._done = done = self._forward(micro_batch)
        parameters = self._trained.parameters
        if not done.loss.requires_grad:
            return done.values, [None] * len(parameters)
        options = {"allow_unused": True, "retain_graph": True}
        return done.values, torch.autograd.grad(done.loss, parameters, done.weight, **options)

    def _run(self, micro_batch: MicroBatch) -> Result:
        kind = self._loss_fn, self._pass.divisor, micro_batch.samples
        inputs, structure = nested.flatten(micro_batch.data)
        if not all(isinstance(each, torch.Tensor) for each in inputs):
            return self._run_eagerly("a batch holds more than tensors", micro_batch)
        layouts = [(each.shape, each.stride(), each.dtype) for each in inputs]
        key = (kind, structure, *layouts, *[module.training for module in self._modules])
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) == _MOST_SHAPES:
                return self._run_eagerly("the batches or the loss_fn keep changing", micro_batch)
            shape = self._shapes[key] = _Shape()
        if shape.replay is not None:
            if shape.draws:
                self._pass.enter(micro_batch)
            with torch.inference_mode():
                values, gradients = shape.replay(*inputs)
            return dict(zip(shape.names, values, strict=True)), gradients
        if shape.tapes == _MOST_TAPES:
            return self._run_eagerly("no two passes run the same operators", micro_batch)
        return self._tape(shape, inputs, micro_batch)

    def _tape(
        self, shape: _Shape, inputs: Sequence[torch.Tensor], micro_batch: MicroBatch
    ) -> Result:
        self._pass.enter(micro_batch)
        # cuDNN tunes its kernels for each thread, and cannot do so while a graph is captured.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, Tape(inputs, self._world.device) as tape:
            values, gradients = self._differentiate(micro_batch)
        program = tape.program([list(values.values()), gradients])
        shape.tapes += 1
        if tape.obstacle:
            shape.tapes = _MOST_TAPES
            self._note(f"the pass {tape.obstacle}")
        elif shape.program and shape.program.same_as(program) and shape.names == list(values):
            shape.replay = device.graphed(program.function(), self._world.device, program.tensors())
        shape.program, shape.names, shape.draws = program, list(values), tape.draws
        return values, gradients

    def _run_eagerly(self, reason: str, micro_batch: MicroBatch) -> Result:
        self._note(reason)
        self._pass.enter(micro_batch)
        if not self._world.exact:
            return self._differentiate(micro_batch)
        # Under a tape torch may pick other kernels, and all workers must use the same ones.
        with Tape([], self._world.device):
            return self._differentiate(micro_batch)

    def _note(self, reason: str) -> None:
        if not self._has_noted:
            self._has_noted = True
            self._world.note(f"some passes are not captured and run as usual, because {reason}.")
