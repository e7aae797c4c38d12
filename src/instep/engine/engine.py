"""`Engine`: one training step over any number of workers, under any loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from instep.base import means
from instep.base.batches import Deal, LocalBatch, MicroBatch, even_deal
from instep.engine import checks, saving
from instep.engine.hooks import LossFunction
from instep.engine.inference import Inference
from instep.engine.parts import Parts
from instep.engine.passes import OpenPass
from instep.errors import whole_number
from instep.internals import stage
from instep.parallel.buffers import Rules
from instep.parallel.sync import AllReduce, DiLoCo
from instep.tensors import shards
from instep.world import World

#: Some of the engine's optimizers, or None for the default.
Chosen = Optimizer | Sequence[Optimizer] | None
#: A step's micro-batches: all of them in a sequence, or the part that a `Loader` gave this worker.
MicroBatches = Sequence[Any] | LocalBatch


class Engine:
    """Trains `model` on sequences of micro-batches. It owns no loop, loader or folder.

        engine = instep.Engine(world, model, optimizer)
        for x, y in loader:
            engine.step(loss_fn, list(zip(x.split(8), y.split(8))))

    Every worker must make it, and call its methods in the same order, except the local ones.
    Making it gives all workers the weights of worker 0.

    Args:
        optimizer: One, or a list of them.
        sync: How workers agree: `AllReduce()`, `LocalSGD(every)` or `DiLoCo(every)`.
        precision: "fp32", "bf16" or "fp16".
        compile: Run `loss_fn` through `torch.compile`.
        capture: Record the operators of a small model's pass, and replay them; on a GPU as a CUDA
            graph. `loss_fn` then runs only for the first passes, so its Python values freeze.
        tune: Time a few faster ways to run the model, and keep those that gain. They change the
            rounding. "capture" turns `capture` on as well.
        buffers: How buffers that a forward pass changes are merged over the micro-batches, by glob,
            as in {"*.counts": "sum"}: "sum" of their changes, "mean", "max", "min" or "first".
        on_nonfinite: "raise" or "skip", for a step whose loss or gradient is NaN or infinite.
        modules: Other modules that a pass runs, by name, such as a criterion or a GAN's critic.
            Their buffers are merged as the model's are.
        balance: Give a slower worker fewer of a step's micro-batches.
    """

    def __init__(
        self,
        world: World,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        sync: AllReduce | DiLoCo = AllReduce(),  # noqa: B008 (it is frozen)
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        compile: bool = False,
        capture: bool = False,
        tune: bool | Literal["capture"] = False,
        buffers: Rules | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        modules: Mapping[str, nn.Module] | None = None,
        balance: bool = True,
    ) -> None:
        options = checks.Options(
            sync,
            precision,
            compile,
            capture or tune == "capture",
            tune,
            buffers or {},
            on_nonfinite,
            balance,
        )
        optimizers = checks.check(world, model, optimizer, options, modules or {})
        self.world, self.model = world, model
        #: For `Trainer`, which adds a loop, a log and checkpoints. It is no public name.
        self.parts = Parts(world, model, optimizers, options, modules or {})

    @property
    def steps(self) -> int:
        """The steps trained on. It rises at a step's first update, even a skipped one. Local."""
        return self.parts.position.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The global means of all that `loss_fn` returned, for the latest pass that has them."""
        self.parts.strategy.deferred.catch_up()
        return means.results(self.parts.reporter.latest)

    def share(self, count: int) -> range:
        """The numbers that this worker will index in its next call with `count` of them. Local."""
        return self.deal(count)[self.world.rank]

    def deal(self, count: int) -> Deal:
        """Every worker's share, which follows their speeds. Local, and equal on all workers.

        To load several steps ahead, keep it as the attribute `deal` of that step's sequence.
        """
        count = whole_number("The number of micro-batches", count, least=0)
        even, speeds = self._even(count), self.parts.speeds
        return (speeds and speeds.deal([1] * count, even)) or even

    def step(
        self, loss_fn: LossFunction, micro_batches: MicroBatches, *, optimizer: Chosen = None
    ) -> torch.Tensor:
        """`backward`, then `update`. Returns the global loss."""
        loss = self.backward(loss_fn, micro_batches, optimizer=optimizer)
        self.update()
        return loss

    def backward(
        self, loss_fn: LossFunction, micro_batches: MicroBatches, *, optimizer: Chosen = None
    ) -> torch.Tensor:
        """Replace `.grad` by the unscaled gradient of the global loss, and return that loss.

        `micro_batches` has the whole step's, and the same length on every worker. A worker indexes
        only its own, so a lazy sequence loads only those. `loss_fn(model, micro_batch)` returns a
        `Mean`, a `Sum` or a dict with one under "loss", or it is a `GlobalLoss`. With `optimizer`,
        only that one's parameters get a gradient. If one worker raises, all do.
        """
        batch = self._own_part(micro_batches)
        if not self.parts.shortcuts.is_tuned:
            self.parts.tune(loss_fn, lambda: _first(batch, micro_batches))
        # Leaving the block adds the gradients over the workers: see `OpenPass.close`.
        with OpenPass(self.parts, batch, optimizer, loss_fn) as this:
            if batch is not micro_batches:
                this.load(micro_batches)
            runner = this.begin_running(loss_fn)
            for micro_batch, accumulator in this.micro_batches:
                this.add_values(runner.run(micro_batch, accumulator))
        return this.loss

    def open_pass(
        self, micro_batches: int | Sequence[Any], *, optimizer: Chosen = None
    ) -> OpenPass:
        """`backward` a micro-batch at a time, for a loop that runs the model itself.

        with engine.open_pass(micro_batches) as this:
            for number in this:
                this.backward(loss_fn(model, micro_batches[number]))
        engine.update()
        """
        batch = self._own_part(
            range(micro_batches) if isinstance(micro_batches, int) else micro_batches
        )
        return OpenPass(self.parts, batch, optimizer, None)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the last backward pass's gradient, and return its norm from before."""
        return self.parts.optimizers.clip(max_norm, norm_type)

    def update(self, *, optimizer: Chosen = None) -> None:
        """Apply the gradient: with `optimizer`, or else with those of the last backward pass."""
        with stage("update"):
            choice = self.parts.optimizers.step(optimizer)
        self.parts.position.count_update(choice)

    def seek(self, steps: int) -> None:
        """For a framework that makes the updates itself: it has made `steps` of them. Local."""
        self.parts.position.seek(whole_number("steps", steps, least=0))

    def map(
        self, fn: Callable[[Any, Any], Any], micro_batches: MicroBatches, *, start: int = 0
    ) -> list[Any]:
        """The results of `fn(model, micro_batch)` for all micro-batches, in order, on every worker.

        It runs without gradients, in the model's current mode, and each call draws anew. A result
        is any nest of tensors, numbers and text. Its tensors arrive on the CPU if they were there,
        and otherwise on the worker's device. With `start`, the call goes on with the last one's
        sequence at that number, so the draws do not depend on how a long one was divided.
        """
        batch = self._own_part(micro_batches, least=0)
        given = None if batch is micro_batches else micro_batches
        is_checked = start > 0 and self.parts.strategy.replicas == 1  # That reads all weights.
        with shards.usable(), nullcontext() if is_checked else self.averaged("map"):
            inference = Inference(self.world, self.model, self.autocast)
            key = self.parts.position.next_draws(continues=start > 0)
            own = self.parts.generators_of(fn) + self.parts.generators_of_lazy(micro_batches)
            return inference.map(fn, batch, given, key, start, own)

    def autocast(self) -> AbstractContextManager[Any]:
        """The block in which a forward pass has the engine's `precision`. Local."""
        return self.parts.precision.autocast()

    def averaged(self, call: str = "averaged") -> AbstractContextManager[None]:
        """Within the block all workers have the job's one model: the replicas' average."""
        return self.parts.strategy.averaged(call)

    def finish(self) -> None:
        """Under local SGD or DiLoCo, end the round now, so that all workers have one model."""
        self.parts.strategy.finish()

    def state_dict(self) -> dict[str, Any]:
        """What the engine adds to the model's and the optimizer's state. It is equal everywhere.

        Every worker must call it under local SGD, DiLoCo or compression, or after `carried()`.
        Otherwise it is local.
        """
        return saving.state_dict(self.parts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, on any number of workers. Load the model and optimizer first."""
        saving.load_state_dict(self.parts, state)

    def _own_part(self, micro_batches: MicroBatches, least: int = 1) -> LocalBatch:
        if type(micro_batches) is LocalBatch:
            return micro_batches
        count = checks.count_of(micro_batches, least)
        dealt = getattr(micro_batches, "deal", None) or self.deal(count)
        mine = [MicroBatch(number, number, 1, None) for number in dealt[self.world.rank]]
        uneven = None if dealt == self._even(count) else dealt
        return LocalBatch(0, count, count, mine, cut="script", deal=uneven)

    def _even(self, count: int) -> Deal:
        return even_deal(
            count, self.world.size, self.parts.strategy.deals_in_turn, self.world.exact
        )


def _first(batch: LocalBatch, micro_batches: MicroBatches) -> list[Any]:
    is_loaded = batch is micro_batches
    return [m.data if is_loaded else micro_batches[m.number] for m in batch.micro_batches[:1]]
