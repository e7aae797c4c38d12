"""`Trainer`: the user owns the loop, and this owns the step and the position in the data."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from instep import weights
from instep.checkpoint.keep import Keep
from instep.data.loader import Loader
from instep.errors import UsageError, whole_number
from instep.evaluation import BatchFunction, Evaluation
from instep.internals import stage
from instep.parallel.buffers import Rules
from instep.parallel.sync import AllReduce, DiLoCo
from instep.step.context import LossFunction
from instep.storage import exporting
from instep.tracking.export import export
from instep.tracking.metrics_log import Tracker
from instep.trainer import checks
from instep.trainer.assembly import Assembly
from instep.trainer.handles import Batch, Epoch
from instep.world import World

#: Some of the trainer's optimizers, or None for the default.
Chosen = Optimizer | Sequence[Optimizer] | None


class Trainer:
    """Trains `model` on the batches of `loader`. It wraps nothing: both stay the user's objects.

    Making one restores the newest checkpoint in `run_dir`, or else starts all workers from worker
    0's weights. Every worker must make it, and call its methods in the same order, except the
    local ones.

    Args:
        optimizer: One, or a list of them.
        loss_fn: Takes the model and a micro-batch. Returns the loss, or a dict with "loss" in it.
            A `GlobalLoss` sees the whole global batch.
        sync: How workers agree: `AllReduce()`, `LocalSGD(every)` or `DiLoCo(every)`.
        state: What else must survive a restart, by name: objects with `state_dict()`, and dicts.
        run_dir: The run's folder, or an fsspec URL such as "s3://bucket/run". Without one,
            nothing is written.
        checkpoint_every: Steps or a `timedelta`. By default a minute, or longer where saving would
            cost over 2% of the run.
        precision: "fp32", "bf16" or "fp16".
        compile: Run `loss_fn` through `torch.compile`.
        on_nonfinite: "raise" or "skip", for a step whose loss or gradient is NaN or infinite.
        capture: Record the operators of a small model's pass, and replay them; on a GPU as a CUDA
            graph. `loss_fn` then runs only for the first passes, so its Python values freeze.
        config: The user's own settings, as JSON values. They are recorded in `run.json`, and a
            resume with other ones is refused.
        tensorboard: Also write the log for TensorBoard, to `tensorboard/` in `run_dir`.
        trackers: Functions that worker 0 calls with each row of `metrics.jsonl`. A step's row may
            come again, with more in it or after a restart.
        progress: Show the progress bar, or plain lines where there is no terminal.
        buffers: How buffers that a forward pass changes are merged over the micro-batches, by glob,
            as in {"*.counts": "sum"}: "sum" of their changes, "mean", "max", "min" or "first".
        override: Settings that a resume takes from the script and not from the checkpoint: "lr" or
            another of the optimizer's, a scheduler's key in `state`, or "config".
        keep: How many of the newest checkpoints stay, or a `Keep`.
        rewind_to: Go back to the checkpoint of this step, or to "best". The later ones stay. It
            acts once, so it can stay in the script.
        start_from: Another run's checkpoint, or that run for its newest. A run that has none of its
            own yet goes on from a copy of it.
        tune: Time a few faster ways to run the script, and keep those that gain. They change the
            rounding. "capture" turns `capture` on as well.
    """

    def __init__(
        self,
        world: World,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFunction,
        loader: Loader,
        *,
        sync: AllReduce | DiLoCo = AllReduce(),  # noqa: B008 (it is frozen)
        state: Mapping[str, Any] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        checkpoint_every: int | timedelta | None = None,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        compile: bool = False,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        capture: bool = False,
        config: Mapping[str, Any] | None = None,
        tensorboard: bool = False,
        trackers: Sequence[Tracker] = (),
        progress: bool = True,
        buffers: Rules | None = None,
        override: str | Sequence[str] = (),
        keep: int | Keep = 3,
        rewind_to: int | str | None = None,
        start_from: str | os.PathLike[str] | None = None,
        tune: bool | Literal["capture"] = False,
    ) -> None:
        made = Assembly(
            *(world, model, optimizer, loss_fn, loader, sync, state or {}, run_dir),
            *(checkpoint_every, precision, compile, on_nonfinite, capture or tune == "capture"),
            *(config or {}, tensorboard, trackers, progress, buffers or {}),
            override=[override] if isinstance(override, str) else list(override),
            keep=Keep.of(keep),
            rewind_to=rewind_to,
            start_from=start_from,
            tune=tune,
        )
        self.world, self.model, self.loader, self._loss_fn = world, model, loader, loss_fn
        self._step, self._loop, self._optimizers = made.step, made.loop, made.optimizers
        self._strategy, self._held, self._precision = made.strategy, made.held, made.mixed
        self._folder, self._log, self._meter = made.folder, made.log, made.meter
        self._results, self._best, self._requests = made.results, made.best, made.requests

    @property
    def steps(self) -> int:
        """The global batches trained on. It rises at a batch's first update, even a skipped one."""
        return self._step.count

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `summary.json` holds, once training has ended."""
        return self._results.summary

    def epochs(self, n: int, *, steps: int | None = None) -> Iterator[Epoch]:
        """Iterate until `n` epochs, or `steps` steps, are done in all.

        When they run out, the replicas agree a last time, and the last checkpoint, `model.pt` and
        `summary.json` are written. Larger limits extend the run later. `break` is only a pause,
        whose steps are saved when the script ends.
        """
        n = whole_number("The number of epochs", n, least=0)
        limit = None if steps is None else whole_number("steps", steps, least=0)
        return self._loop.epochs(n, limit)

    def batches(self, steps: int) -> Iterator[Batch]:
        """Iterate over the batches of as many epochs as it takes, until `steps` are done in all.

        It ends, is extended and is paused as `epochs` is.
        """
        return self._loop.batches(whole_number("steps", steps, least=0))

    def step(
        self, batch: Batch, *, loss_fn: LossFunction | None = None, optimizer: Chosen = None
    ) -> torch.Tensor:
        """`backward`, then `update`. Returns the global batch's mean loss."""
        halves = getattr(self.backward, "__func__", None), getattr(self.update, "__func__", None)
        if halves != _HALVES:  # The user has overridden or patched one of them.
            loss = self.backward(batch, loss_fn=loss_fn, optimizer=optimizer)
            self.update()
            return loss
        self._require_current(batch)
        return self._step.run(loss_fn or self._loss_fn, optimizer, updates=True)

    def backward(
        self, batch: Batch, *, loss_fn: LossFunction | None = None, optimizer: Chosen = None
    ) -> torch.Tensor:
        """Replace `.grad` by the unscaled gradient of the global batch's mean loss, and return it.

        With `optimizer`, only that one's parameters get a gradient.
        """
        self._require_current(batch)
        return self._step.run(loss_fn or self._loss_fn, optimizer, updates=False)

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the last backward pass's gradient, and return its norm from before."""
        return self._optimizers.clip(max_norm, norm_type)

    def update(self, *, loss_fn: LossFunction | None = None, optimizer: Chosen = None) -> None:
        """Apply the gradient: with `optimizer`, or else with those of the last backward pass."""
        if self._loop.batch is None:
            raise UsageError(
                "Call trainer.update() within the loop, after trainer.backward(batch)."
            )
        self._step.update(optimizer)

    def evaluate(
        self,
        fn: BatchFunction,
        loader: Loader,
        model: nn.Module | None = None,
        *,
        batches: int | None = None,
    ) -> dict[str, float]:
        """`instep.evaluate` of the replicas' average, or of worker 0's `model`. It is logged."""
        counts = self._loop.may_keep_evaluation()
        with self._evaluating("evaluate", model) as evaluation:
            means = evaluation.evaluate(fn, loader, batches)
            logged = self._log.as_evaluation(means)
            in_loop = self._loop.is_inside
            is_best = counts and self._best.consider_evaluation(
                logged, evaluation.model, self.steps, loader.dataset, in_loop
            )
        self._record(logged)
        if not self._loop.repeats_start:
            self._results.set_metrics(dict(means))
        if is_best:
            self._loop.ask_to_save()
        return means

    def predict(
        self,
        fn: BatchFunction,
        loader: Loader,
        model: nn.Module | None = None,
        *,
        each: Callable[[Any], object] | None = None,
    ) -> Any:
        """`instep.predict` of the replicas' average, or of worker 0's `model`."""
        with self._evaluating("predict", model) as evaluation:
            return evaluation.predict(fn, loader, each)

    def log(self, **values: Any) -> None:
        """Add numbers to the current step's row of `metrics.jsonl`. Local: worker 0's are kept."""
        self._record(checks.loggable(values, reads_later=True))

    def set_metrics(self, **values: Any) -> None:
        """Add to the last evaluation's values, which `summary.json` reports. Local, as `log` is."""
        self._results.set_metrics(self._results.metrics | checks.loggable(values))

    def save(self, *, score: float | None = None) -> None:
        """Ask for a checkpoint when the loop next advances or is left. Outside it, save now.

        Worker 0's `score` is the value of `Keep`'s metric, for one that you compute yourself.
        """
        if not self._folder.is_given:
            raise UsageError("There is nowhere to save a checkpoint. Give Trainer a run_dir.")
        if score is not None:
            with self._strategy.averaged("save"):
                self._best.consider(self.world.broadcast(float(score)), self.model, self.steps)
        self._loop.ask_to_save()

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        model: nn.Module | None = None,
        trained_only: bool = False,
    ) -> None:
        """Have worker 0 write the replicas' average, or `model`, as a state dict, atomically.

        A name that ends in ".safetensors" picks that format, and any other `torch.save`'s. With
        `trained_only` it has only the trained parameters and the buffers that have changed.
        """
        write = partial(exporting.to_location, path) if self.world.is_main else None
        with self._strategy.averaged("export"):
            state = weights.live_state_dict(self.model if model is None else model)
            state = exporting.only(state, self._held.trained()) if trained_only else state
            export(self.world, "export", state, os.fspath(path), write)

    def finish(self) -> None:
        """End the run for good, as early stopping does: both loops end, and so does any rerun."""
        self._loop.finish()

    def _require_current(self, batch: Batch) -> None:
        if batch is not self._loop.batch or batch is None:
            raise UsageError("The trainer takes the batch that its epoch has just given, no other.")

    def _record(self, values: Mapping[str, Any]) -> None:
        if not self._loop.repeats_start:
            self._log.record(values)
            if not self._loop.is_training:  # Otherwise the loop writes it.
                self._log.write(sync=True)
                self._folder.upload_logs()

    @contextmanager
    def _evaluating(self, call: str, model: nn.Module | None) -> Iterator[Evaluation]:
        paused, cancelled = self._meter.paused("evaluating"), self._requests.cancelled_on_error()
        # Each replica has a moving average of its own.
        may_differ = self._strategy.replica.size < self.world.size
        with stage(call), paused, cancelled, self._strategy.averaged(call):
            evaluated = self.model if model is None else model
            yield Evaluation(self.world, evaluated, self._precision.autocast, may_differ)


_HALVES = (Trainer.backward, Trainer.update)
