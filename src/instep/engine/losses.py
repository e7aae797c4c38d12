"""The loss seam: from one micro-batch to its gradient, eagerly, compiled or replayed."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import nn

from instep.base import means
from instep.base.batches import MicroBatch, loaded
from instep.base.means import LOSS, SUMMED_LOSS, Mean, Sum
from instep.engine.compiling import Compiler
from instep.engine.hooks import LossFunction, Pass
from instep.engine.precision import Precision
from instep.engine.shortcuts import Replayer
from instep.errors import UsageError
from instep.internals import stage
from instep.parallel.reducer import Accumulator


class Trained(NamedTuple):
    """What a pass differentiates."""

    model: nn.Module
    parameters: Sequence[torch.Tensor]
    #: Other tensors that require a gradient must get none, as with one optimizer of a GAN.
    only_these: bool


@dataclass(frozen=True, slots=True)
class Interpreted:
    """A function that may return a bare loss, with the client's way to state what that means."""

    function: LossFunction
    #: Takes the micro-batch and its loss, and returns a `Mean` or a `Sum`.
    interpret: Callable[[MicroBatch, Any], Any]
    #: It reads the loss's autograd graph.
    reads_graph: bool = False

    def __call__(self, model: Any, data: Any) -> Any:
        return self.function(model, data)


class Loss(Protocol):
    def begin(self, this: Pass) -> None:
        """Every worker calls it before the micro-batches, so it may look at all of them."""

    def run(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        """Run a micro-batch forward and backward, add its gradient, and return its values.

        Whatever may draw random numbers comes after `Pass.enter`.
        """


class Forward(NamedTuple):
    values: means.Values
    loss: torch.Tensor
    #: The gradient from which the backward pass starts.
    weight: torch.Tensor


class EagerLoss:
    """One forward and one backward pass through autograd, and perhaps `torch.compile`."""

    def __init__(self, trained: Trained, precision: Precision, compiler: Compiler | None) -> None:
        self._trained, self._precision, self._compiler = trained, precision, compiler

    def begin(self, this: Pass) -> None:
        self._pass = this
        self._interpret: Any = None
        function: Any = this.loss_fn
        reads_graph = False
        if type(function) is Interpreted:
            self._interpret, reads_graph = function.interpret, function.reads_graph
            function = function.function
        self._function = self._compiler(function, reads_graph) if self._compiler else function

    def run(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        if not micro_batch.samples:
            return {}
        self._pass.enter(micro_batch)
        with stage("forward"):
            forward = self._forward(micro_batch)
        return run_backward(forward, self._pass, self._trained, into)

    def _forward(self, micro_batch: MicroBatch, on_host: bool = True) -> Forward:
        with self._precision.autocast():
            returned = call(self._function, self._trained.model, micro_batch)
        interpret = self._interpret and partial(self._interpret, micro_batch)
        samples = None if self._pass.batch.cut == "script" else micro_batch.samples
        return read_forward(stated(returned, interpret), samples, self._pass, on_host)


class ReplayedLoss(EagerLoss):
    """`capture=True`: a pass that repeats itself is replayed without Python's part in it."""

    def __init__(self, trained: Trained, precision: Precision, replayer: Replayer) -> None:
        super().__init__(trained, precision, None)
        self._replayer = replayer

    def run(self, micro_batch: MicroBatch, into: Accumulator) -> means.Values:
        this = self._pass
        if not micro_batch.samples or this.exchanges:
            return super().run(micro_batch, into)
        # What a replay holds as constants.
        kind = None if this.carries else (this.loss_fn, this.divisor, micro_batch.samples)
        seed, run = partial(this.enter, micro_batch), partial(self._differentiate, micro_batch)
        values, gradients = self._replayer.run(kind, loaded(micro_batch.data), seed, run)
        values = {key: (mean, means.on_host(key, count)) for key, (mean, count) in values.items()}
        into.add_gradients(gradients, empty=LOSS in values and values[LOSS][1] == 0)
        return values

    def _differentiate(self, micro_batch: MicroBatch) -> tuple[means.Values, Sequence[Any]]:
        values, loss, weight = self._forward(micro_batch, False)
        parameters = self._trained.parameters
        gradients: Sequence[Any] = [None] * len(parameters)
        if loss.requires_grad:
            gradients = torch.autograd.grad(loss, parameters, weight, allow_unused=True)
        return {key: (mean.detach(), count) for key, (mean, count) in values.items()}, gradients


def call(function: LossFunction, model: nn.Module, micro_batch: MicroBatch) -> Any:
    try:
        return function(model, loaded(micro_batch.data))
    except ValueError as error:
        raised_in = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
        if micro_batch.samples == 1 and F.batch_norm.__code__ in raised_in:
            raise UsageError(
                "A micro-batch of one sample met BatchNorm, which needs two. Pass drop_last=True "
                "if an epoch's last batch is one sample, and use a micro_batch of at least 3."
            ) from None
        raise


def stated(returned: Any, interpret: Callable[[Any], Any] | None = None) -> dict[Any, Any]:
    """What `loss_fn` returned, as a dict whose "loss" is a `Mean` or a `Sum`."""
    values = as_dict("loss_fn", returned)
    if not isinstance(loss := values["loss"], Mean | Sum):
        if interpret is None:
            raise UsageError(
                f"loss_fn returned a bare {type(loss).__name__}, which does not say how the "
                "micro-batches' losses add up. Return instep.Mean(loss, count) with the number of "
                "samples or tokens that it is a mean of, or instep.Sum(loss). For a loss that "
                "couples samples, use instep.GlobalLoss."
            )
        values["loss"] = interpret(loss)
    return values


def as_dict(function: str, returned: Any) -> dict[Any, Any]:
    if type(returned) is torch.Tensor or not isinstance(returned, Mapping):
        return {"loss": returned}
    means.refuse_model_output(function, returned)
    if "loss" not in returned:
        raise UsageError(
            f'{function} returned a dict with the keys {list(returned)}. It needs "loss" to '
            "train on; the rest is logged."
        )
    return dict(returned)


def as_values(
    function: str, returned: dict[Any, Any], samples: int | None, on_host: bool = True
) -> means.Values:
    """Where the `samples` are not known, the other values count as the loss does."""
    values: means.Values = {}
    weight: means.Count = samples or 1
    for name in ("loss", *(name for name in returned if name != "loss")):
        what = f"What {function} returned" if len(returned) == 1 else f"{function}'s {name!r}"
        key, (mean, count) = means.entry(str(name), what, returned[name], weight)
        values[key] = mean, means.on_host(key, count) if on_host else means.as_tensor(count)
        weight = values[key][1] if samples is None and name == "loss" else weight
    return values


def read_forward(
    returned: dict[Any, Any], samples: int | None, this: Pass, on_host: bool = True
) -> Forward:
    values = as_values("loss_fn", returned, samples, on_host)
    weight: means.Count
    if LOSS in values:
        loss, count = values[LOSS]
        weight = count * (this.scale / this.divisor)
    else:
        (loss, count), weight = values[SUMMED_LOSS], this.scale
    # A constant 0 is how plain code says that a micro-batch has nothing to learn.
    if not loss.requires_grad and count and loss != 0:
        raise UsageError(
            "loss_fn returned a loss that has no gradient. Return the tensor itself, without "
            ".item(), .detach() or no_grad; for a micro-batch with nothing to learn, Mean(0, 0)."
        )
    return Forward(values, loss, as_scalar(weight, loss))


def run_backward(forward: Forward, this: Pass, trained: Trained, into: Accumulator) -> means.Values:
    values, loss, weight = forward
    empty = LOSS in values and values[LOSS][1] == 0
    if this.shared and (not loss.requires_grad or empty):
        loss = torch.stack([each.sum() for each in this.shared]).sum() * 0
        weight, empty = torch.ones_like(loss), False
    if loss.requires_grad:
        inputs = trained.parameters if trained.only_these else None
        with stage("backward"):
            into.collect(partial(torch.autograd.backward, loss, weight, inputs=inputs), empty)
        this.loss = loss
    return values


def trial_pass(loss_fn: LossFunction, model: nn.Module, precision: Precision, data: Any) -> None:
    """A forward and a backward pass that leave no gradient."""
    with precision.autocast():
        values = as_values("loss_fn", as_dict("loss_fn", loss_fn(model, data)), 1)
    loss, _ = values.get(LOSS) or values[SUMMED_LOSS]
    torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)


def as_scalar(weight: means.Count, like: torch.Tensor) -> torch.Tensor:
    if isinstance(weight, torch.Tensor):
        return weight.to(like.dtype)
    return torch.scalar_tensor(weight, dtype=like.dtype, device=like.device)
