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
from instep.speedups.tape import Program, Tape
from instep.tensors import nested
from instep.world import World

#: A micro-batch's values by name, and a gradient or None for each parameter.
Result = tuple[dict[Any, Any], Sequence[torch.Tensor | None]]

_MOST_SHAPES = 8
_MOST_TAPES = 4


@dataclass
class _Shape:
    tapes: int = 0
    program: Program | None = None
    names: Sequence[Any] = ()
    replay: Callable[..., Any] | None = None
    #: It uses random numbers. Seeding takes a tenth of a small model's step.
    draws: bool = False


class Capture:
    def __init__(self, world: World, model: torch.nn.Module) -> None:
        self._world, self._modules = world, list(model.modules())
        self._shapes: dict[Hashable, _Shape] = {}
        self._has_noted = False

    def run(
        self,
        kind: Hashable,
        data: Any,
        seed: Callable[[], None],
        run: Callable[[], Result],
    ) -> Result:
        if kind is None:
            return self._run_eagerly("the pass uses carried() or a counter", seed, run)
        inputs, structure = nested.flatten(data)
        if not all(isinstance(each, torch.Tensor) for each in inputs):
            return self._run_eagerly("a batch holds more than tensors", seed, run)
        layouts = [(each.shape, each.stride(), each.dtype) for each in inputs]
        key = (kind, structure, *layouts, *[module.training for module in self._modules])
        shape = self._shapes.get(key)
        if shape is None and len(self._shapes) == _MOST_SHAPES:
            return self._run_eagerly("the batches or the loss_fn keep changing", seed, run)
        if shape is not None and shape.replay is not None:
            if shape.draws:
                seed()
            with torch.inference_mode():
                values, gradients = shape.replay(*inputs)
            return dict(zip(shape.names, values, strict=True)), gradients
        if shape is not None and shape.tapes == _MOST_TAPES:
            return self._run_eagerly("no two passes run the same operators", seed, run)
        seed()
        result = self._tape(shape := shape or _Shape(), inputs, run)
        self._shapes[key] = shape
        return result

    def _tape(
        self, shape: _Shape, inputs: Sequence[torch.Tensor], run: Callable[[], Result]
    ) -> Result:
        # cuDNN tunes its kernels for each thread, and cannot do so while a graph is captured.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, Tape(inputs, self._world.device) as tape:
            values, gradients = run()
        program = tape.program([list(values.values()), gradients])
        shape.tapes += 1
        if tape.obstacle:
            shape.tapes = _MOST_TAPES
            self._note(f"the pass {tape.obstacle}")
        elif shape.program and shape.program.same_as(program) and shape.names == list(values):
            shape.replay = device.graphed(program.function(), self._world.device, program.tensors())
        shape.program, shape.names, shape.draws = program, list(values), tape.draws
        return values, gradients

    def _run_eagerly(
        self, reason: str, seed: Callable[[], None], run: Callable[[], Result]
    ) -> Result:
        self._note(reason)
        seed()
        if not self._world.exact:
            return run()
        # Under a tape torch may pick other kernels, and all workers must use the same ones.
        with Tape([], self._world.device):
            return run()

    def _note(self, reason: str) -> None:
        if not self._has_noted:
            self._has_noted = True
            self._world.note(f"some passes are not captured and run as usual, because {reason}.")
