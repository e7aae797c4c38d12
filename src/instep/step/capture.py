"""`capture=True`: a pass that repeats itself is replayed without Python's part in it.

A pass is run on a tape until two in a row have run the same operators on the same constants.
Later ones of that shape are replays: on the CPU of the tape's function, and on a GPU of a CUDA
graph of it. Every taped pass is a real one, so no warm-up moves a weight or a statistic.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from instep.step.losses import Values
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


class Capture:
    def __init__(self, world: World, model: nn.Module) -> None:
        self._world, self._modules = world, list(model.modules())
        self._shapes: dict[Hashable, _Shape] = {}
        self._has_remarked = False

    def forget(self) -> None:
        self._shapes.clear()

    def run(self, kind: Hashable, batch: Any, differentiate: Callable[[], Result]) -> Result:
        """What `differentiate` gives for `batch`. Passes of one `kind` and shape must be alike."""
        inputs, structure = _flatten(batch)
        if not all(isinstance(each, torch.Tensor) for each in inputs):
            return self._give_up("a batch holds more than tensors", differentiate)
        layouts = [(each.shape, each.stride(), each.dtype) for each in inputs]
        key = (kind, structure, *layouts, *[module.training for module in self._modules])
        shape = self._shapes.get(key)
        if shape is None:
            if len(self._shapes) == _MOST_SHAPES:
                return self._give_up("the batches or the loss_fn keep changing", differentiate)
            shape = self._shapes[key] = _Shape()
        if shape.replay is not None:
            with torch.inference_mode():
                values, gradients = shape.replay(*inputs)
            return dict(zip(shape.names, values, strict=True)), gradients
        if shape.tapes == _MOST_TAPES:
            return self._give_up("no two passes run the same operators", differentiate)
        return self._tape(shape, inputs, differentiate)

    def _tape(
        self, shape: _Shape, inputs: Sequence[torch.Tensor], differentiate: Callable[[], Result]
    ) -> Result:
        # cuDNN tunes its kernels for each thread, and cannot do so while a graph is captured.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, Tape(inputs, self._world.device) as tape:
            values, gradients = differentiate()
        program = tape.program([list(values.values()), gradients])
        shape.tapes += 1
        if tape.obstacle:
            shape.tapes = _MOST_TAPES
            self._remark(f"the pass {tape.obstacle}")
        elif shape.program and shape.program.same_as(program) and shape.names == list(values):
            shape.replay = program.function()
            if self._world.device.type == "cuda":
                shape.replay = _Graph(shape.replay)
        shape.program, shape.names = program, list(values)
        return values, gradients

    def _give_up(self, reason: str, differentiate: Callable[[], Result]) -> Result:
        self._remark(reason)
        if not self._world.exact:
            return differentiate()
        # Under a tape torch may pick other kernels, and which worker gave up must not matter.
        with Tape([], self._world.device):
            return differentiate()

    def _remark(self, reason: str) -> None:
        if not self._has_remarked:
            self._has_remarked = True
            self._world.note(f"some passes are not captured and run as usual, because {reason}.")


def _flatten(batch: Any) -> tuple[Sequence[Any], Hashable]:
    if type(batch) is tuple and all(type(each) is torch.Tensor for each in batch):
        return batch, None
    leaves, structure = pytree.tree_flatten(batch)
    return leaves, str(structure)


class _Graph:
    """A function as a CUDA graph. Its results are overwritten by the next call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._inputs = [each.clone() for each in inputs]
            # Capturing computes nothing. Other threads go on pinning batches meanwhile.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        for place, each in zip(self._inputs, inputs, strict=True):
            place.copy_(each)
        self._graph.replay()
        return self._outputs
