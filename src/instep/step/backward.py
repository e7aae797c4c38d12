"""One backward pass over a global batch: micro-batches in, the mean gradient in `.grad` out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from instep import rng, weighing
from instep.comm.group import Group
from instep.data.sources import Piece, Work
from instep.step import flat, losses
from instep.step.buffers import StepBuffers
from instep.step.capture import Capture, Result
from instep.step.collector import Collector
from instep.step.flat import Flat, Layout
from instep.step.precision import Precision
from instep.step.summation import AlongTree, Compressed, InPlace
from instep.world import World

#: For each name, a total and its count.
Sums = dict[str, tuple[float, float]]

_TAG_BITS = np.arange(flat.TAG.stop - flat.TAG.start)


class Place(NamedTuple):
    """Which pass of the run this is. It seeds the pass, and tells workers that are out of step."""

    epoch: int
    batch: int
    repeat: int

    def __str__(self) -> str:
        again = f", backward pass {self.repeat + 1}" if self.repeat else ""
        return f"step (epoch {self.epoch}, batch {self.batch}{again})"


class Outcome(NamedTuple):
    """Equal on all workers of a replica."""

    loss: torch.Tensor
    sums: Sums
    loss_is_finite: bool
    gradient_is_finite: bool
    #: The wishes of all workers, or-ed together.
    wishes: int


class Backward:
    """Serves one set of parameters. A GAN has two of these."""

    def __init__(
        self,
        world: World,
        replica: Group,
        model: nn.Module,
        parameters: Sequence[torch.Tensor],
        precision: Precision,
        *,
        compress: str | None,
        only_mine: bool,
        captures: bool,
    ) -> None:
        self.parameters = parameters
        self._world, self._replica, self._model = world, replica, model
        self._precision, self._only_mine = precision, only_mine
        self._buffers = StepBuffers(model)
        layout = Layout(parameters, self._buffers.moves, self._buffers.flags)
        self.summation: InPlace | AlongTree
        if world.exact:
            self.summation = AlongTree(replica, layout)
        elif compress and not replica.singleton:
            self.summation = Compressed(replica, layout, compress)
        else:
            self.summation = InPlace(replica, layout)
        self._flat, self._dtype = self.summation.flat, layout.dtype
        # Filled on the host, and added to the buffer in one operation.
        self._notes = torch.zeros(layout.sections[-1], dtype=layout.dtype).numpy()
        self._collector = Collector(parameters, self.summation.buckets, self._notes[flat.USED])
        self._draws = rng.Draws(world.device)
        self._capture = Capture(world, model) if captures else None
        self._captured_scale = precision.scale
        # A GPU times the exchange itself: the host's wait includes this worker's own queued work.
        timed = world.device.type == "cuda" and not replica.singleton
        self._marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 * timed)]
        #: The names that have a place in the buffer, in an order that the workers agreed on.
        self._listed = {"loss": 0}

    def run(self, work: Work, loss_fn: losses.LossFunction, place: Place, wishes: int) -> Outcome:
        self._work, self._loss_fn, self._place = work, loss_fn, place
        samples = sum(piece.samples for piece in work.pieces)
        # The true count is known only after the exchange. Where it is the samples, as it mostly
        # is, dividing by those ahead saves a pass over the gradient.
        self._nominal = samples or 1 if self._replica.singleton else work.samples
        self._unlisted: list[tuple[str, float, float]] = []
        self._notes.fill(0)
        for parameter in self.parameters:
            parameter.grad = None
        self._buffers.begin()
        with self._draws:
            self.summation.accumulate(work, self._add)

        for bit in range(flat.WISH_BITS if wishes else 0):
            self._notes[bit] = wishes >> bit & 1
        self._notes[flat.UNLISTED], self._notes[flat.SAMPLES] = bool(self._unlisted), samples
        if self._replica.singleton:
            return self._exchange()
        self._notes[flat.TAG] = hash((*place, work.samples)) >> _TAG_BITS & 1
        calls, waited = self._replica.calls, self._replica.calls.seconds
        with calls("step"):
            outcome = self._exchange()
        if self._marks:
            calls.seconds = waited + self._marks[0].elapsed_time(self._marks[1]) / 1000
        return outcome

    def _add(self, piece: Piece, into: Flat, finished: Callable[[int], None] | None) -> None:
        self._draws.seed(self._world.seed, *self._place, piece.number)
        if self._capture:
            values = self._captured_pass(self._capture, piece, into)
        else:
            values, loss, weight = self._forward(piece)
            if loss.requires_grad:
                void = values["loss"][1] == 0
                self._collector.backward(
                    loss, weight, into, void=void, only_mine=self._only_mine, finished=finished
                )
        for name, (mean, count) in values.items():
            if name in self._listed:
                into.add_sum(self._listed[name], mean, count)
            else:
                pair = float(weighing.total(mean, count, torch.float64)), float(count)
                self._unlisted.append((name, *pair))
        if self._buffers.moves or self._buffers.flags:
            first = piece.number == 0
            if self._replica.size < self._world.size:
                first = self._replica.index == 0 and piece is self._work.pieces[0]
            self._buffers.take(piece.samples / self._nominal, first, into.moves, into.changed)

    def _forward(self, piece: Piece) -> tuple[losses.Values, torch.Tensor, torch.Tensor]:
        """The values, the loss among them, and the weight of its gradient."""
        with self._precision.autocast():
            values = losses.forward(self._loss_fn, self._model, piece)
        loss, count = values["loss"]
        return values, loss, _as_scalar(count * (self._precision.scale / self._nominal), loss)

    def _captured_pass(self, capture: Capture, piece: Piece, into: Flat) -> losses.Values:
        def differentiate() -> Result:
            values, loss, weight = self._forward(piece)
            if not loss.requires_grad:
                return values, [None] * len(self.parameters)
            return values, torch.autograd.grad(loss, self.parameters, weight, allow_unused=True)

        if self._captured_scale != self._precision.scale:
            self._captured_scale = self._precision.scale
            capture.forget()
        kind = self._loss_fn, self._nominal, piece.samples
        values, gradients = capture.run(kind, piece.data, differentiate)
        self._collector.add(enumerate(gradients), into, void=values["loss"][1] == 0)
        return values

    def _exchange(self) -> Outcome:
        whole = self._flat
        whole.add_notes(self._notes)
        if self._marks:
            self._marks[0].record()
        self.summation.exchange()
        if self._marks:
            self._marks[1].record()
        check, *header = whole.read()
        notes = header[-len(self._notes) :]
        if not set(notes[flat.TAG]) <= {0, self._replica.size}:
            # All workers see this, and their differing calls make each raise the same error.
            self._replica.gather(f"{self._place} of {self._work.samples} samples")

        sums = {name: (header[2 * i], header[2 * i + 1]) for name, i in self._listed.items()}
        if notes[flat.UNLISTED]:
            sums |= self._sum_unlisted()
        total, count = sums["loss"]
        finite = math.isfinite(total), math.isfinite(check)
        if all(finite) and (self._buffers.moves or self._buffers.flags):
            changed = header[2 * flat.SUMS : -len(self._notes)]
            scale = self._nominal / (notes[flat.SAMPLES] or 1)
            self._buffers.settle(whole.moves, scale, self._fetch_buffers(changed))
        if count:
            self._hand_over(self._nominal / (count * self._precision.scale), notes[flat.USED])
        wishes = 0
        if any(notes[: flat.WISH_BITS]):
            wishes = sum(1 << bit for bit in range(flat.WISH_BITS) if notes[bit])
        mean = total / count if count else 0.0
        loss = torch.scalar_tensor(mean, dtype=self._dtype, device=self._world.device)
        return Outcome(loss, sums, *finite, wishes)

    def _hand_over(self, scale: float, used: Sequence[float]) -> None:
        if scale != 1:
            self._flat.gradient.mul_(scale)
        # A zero gradient is not None: AdamW would decay a parameter that no worker used.
        for parameter, view, was_used in zip(self.parameters, self._flat.views, used, strict=True):
            if was_used:
                same = view.dtype == parameter.dtype
                parameter.grad = view if same else view.to(parameter.dtype)

    def _sum_unlisted(self) -> Sums:
        """Add up the values that have no place in the buffer, and list them while there is room."""
        sums: Sums = {}
        for theirs in self._replica.gather("step", self._unlisted):
            for name, total, count in theirs:  # In the order of the micro-batches, at any size.
                before = sums.get(name, (0.0, 0.0))
                sums[name] = before[0] + total, before[1] + count
                if len(self._listed) < flat.SUMS:
                    self._listed.setdefault(name, len(self._listed))
        return sums

    def state_dict(self) -> dict[str, Any]:
        """A listed value rounds otherwise than an unlisted one, so the list is state too."""
        state: dict[str, Any] = {"listed": dict(self._listed)}
        if isinstance(self.summation, Compressed):
            state["residual"] = self.summation.compressor.residual
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._listed = state["listed"]
        if isinstance(self.summation, Compressed) and "residual" in state:
            residual = self.summation.compressor.residual
            if residual.shape == state["residual"].shape:
                residual.copy_(state["residual"])

    def _fetch_buffers(self, changed: Sequence[float]) -> dict[int, torch.Tensor]:
        """The other buffers that the first micro-batch changed, from the worker that ran it."""
        if not any(changed):
            return {}
        mine = {i: value for i, value in enumerate(self._buffers.after_first) if changed[i]}
        return next(filter(None, self._replica.gather("step", mine)))


def _as_scalar(weight: weighing.Count, like: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight.to(like.dtype)
    if like.dtype == torch.float16 and weight > torch.finfo(like.dtype).max:
        weight = math.inf  # The loss scale then backs off. On a GPU the number would raise.
    return torch.scalar_tensor(weight, dtype=like.dtype, device=like.device)
