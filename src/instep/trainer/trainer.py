"""`Trainer`: the user owns the loop, and this owns the step and the position in the data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from instep import evaluation, weights
from instep.data.feed import Feed
from instep.data.loader import Loader, require_loader
from instep.errors import InstepError, UsageError, whole_number
from instep.run import files
from instep.run.journal import Tracker
from instep.run.tensorboard import TensorBoard
from instep.step.backward import Place
from instep.step.losses import LossFunction
from instep.step.precision import Precision
from instep.sync.replicas import OneReplica, Rounds
from instep.sync.strategies import AllReduce, DiLoCo
from instep.trainer import checks
from instep.trainer.loop import Batch, Epoch, Loop
from instep.trainer.passes import Passes
from instep.trainer.recorder import Recorder
from instep.trainer.state import State
from instep.trainer.wishes import Wishes
from instep.world import World

Optimizers = Optimizer | Sequence[Optimizer]


class Trainer:
    """Trains `model` on the batches of `loader`. It wraps nothing: both stay the user's objects.

    Making one restores the newest checkpoint in `run_dir`, or else starts all workers from worker
    0's weights. Every worker must make it, and call its methods in the same order, except the
    local ones.

    Args:
        optimizer: One, or a list of them.
        loss_fn: Takes the model and a micro-batch. Returns the loss, or a dict with "loss" in it.
        sync: How workers agree: `AllReduce()`, `LocalSGD(every)` or `DiLoCo(every)`.
        state: What else must survive a restart, by name: objects with `state_dict()`, and dicts.
        run_dir: The run's folder. Without one, nothing is written.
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
    """

    def __init__(
        self,
        world: World,
        model: nn.Module,
        optimizer: Optimizers,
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
    ) -> None:
        checks.check_model(world, model)
        checks.check_options(world, require_loader(loader), loss_fn, sync, precision, on_nonfinite)
        if compile and capture:
            raise UsageError("compile and capture each replace the pass by their own. Choose one.")
        if tensorboard:
            trackers = [*trackers, TensorBoard(run_dir)]
        optimizers = checks.check_optimizers(world, model, optimizer)
        settings = checks.settings(world, loader, optimizers, sync, precision, state or {})
        facts = settings | checks.config_facts(config or {}) | checks.model_facts(model)
        free_to_change = {
            "capture": capture,
            "whether there is a run_dir": run_dir is not None,
            "checkpoint_every": checkpoint_every,
        }
        world.group.require_same("Trainer", facts | free_to_change)

        self.world, self.model, self.loader = world, model, loader
        self._loss_fn = loss_fn
        self._precision = Precision(precision, world.device)
        own = dict.fromkeys(model.parameters())
        loose = [p for p in dict.fromkeys(checks.parameters_of(optimizers)) if p not in own]
        self._replicas = OneReplica(world)
        if isinstance(sync, DiLoCo):
            self._replicas = Rounds(world, model, [*own, *loose], sync)
        self._passes = Passes(
            world,
            self._replicas.group,
            model,
            optimizers,
            self._precision,
            compress=sync.compress if isinstance(sync, AllReduce) else None,
            compiles=compile,
            captures=capture,
            skips_nonfinite=on_nonfinite == "skip",
        )
        self._wishes = Wishes(world, checkpoint_every, self._replicas.number)
        feed = Feed(world, loader, training=True, least=1 + checks.has_batch_norm(model))

        whole = State(
            world,
            model,
            optimizers,
            loose,
            state or {},
            self._precision,
            self._passes,
            self._replicas,
        )
        whole.check_users()
        self._recorder = Recorder(whole, run_dir, facts, trackers, progress)
        resumed = self._recorder.resume({"settings": settings, "config": dict(config or {})})
        if resumed is None:
            whole.start_alike()
        self._loop = Loop(world, feed, self._replicas, self._wishes, self._recorder, resumed)
        self._position = self._loop.position
        for remark in checks.remarks(world, model, loader, sync):
            world.note(remark)

    @property
    def steps(self) -> int:
        """The global batches trained on. It rises at a batch's first update, even a skipped one."""
        return self._position.steps

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `summary.json` holds, once training has ended."""
        return self._recorder.summary

    def epochs(self, n: int, *, steps: int | None = None) -> Iterator[Epoch]:
        """Iterate until `n` epochs, or `steps` steps, are done in all.

        When they run out, the replicas agree a last time, and the last checkpoint, `model.pt` and
        `summary.json` are written. Larger limits extend the run later. `break` is only a pause.
        """
        n = whole_number("The number of epochs", n, least=0)
        limit = None if steps is None else whole_number("steps", steps, least=0)
        return self._loop.epochs(n, limit)

    def step(
        self,
        batch: Batch,
        *,
        loss_fn: LossFunction | None = None,
        optimizer: Optimizers | None = None,
    ) -> torch.Tensor:
        """`backward`, then `update`. Returns the global batch's mean loss."""
        loss = self.backward(batch, loss_fn=loss_fn, optimizer=optimizer)
        self.update()
        return loss

    def backward(
        self,
        batch: Batch,
        *,
        loss_fn: LossFunction | None = None,
        optimizer: Optimizers | None = None,
    ) -> torch.Tensor:
        """Replace `.grad` by the unscaled gradient of the global batch's mean loss, and return it.

        With `optimizer`, only that one's parameters get a gradient.
        """
        if batch is not self._loop.batch or batch is None:
            raise UsageError("The trainer takes the batch that its epoch has just given, no other.")
        position, recorder = self._position, self._recorder
        step = position.steps + (not batch._updated)
        outcome = self._passes.backward(
            batch._work,
            loss_fn or self._loss_fn,
            self._passes.choose(optimizer),
            Place(position.epoch, batch._work.number, batch._passes),
            self._wishes.riding(),
            step,
        )
        batch._passes += 1
        self._wishes.agreed |= outcome.wishes
        sums = outcome.sums
        applies = outcome.loss_is_finite and outcome.gradient_is_finite
        self._replicas.count(sums["loss"][1] if applies else 0)
        recorder.journal.begin(step, position.epoch)
        if batch._passes == 1:
            recorder.meter.add_loss(*sums["loss"])
        else:
            sums = {f"{name}_{batch._passes}": value for name, value in sums.items()}
        recorder.journal.add_pass(sums)
        if not applies:
            recorder.journal.record({"skipped": True})
        if self._replicas.number == 1:
            recorder.settle_losses("step")
        return outcome.loss

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the last backward pass's gradient, and return its norm from before."""
        return self._passes.clip(max_norm, norm_type)

    def update(
        self, *, loss_fn: LossFunction | None = None, optimizer: Optimizers | None = None
    ) -> None:
        """Apply the gradient: with `optimizer`, or else with those of the last backward pass."""
        batch = self._loop.batch
        if batch is None:
            raise UsageError(
                "Call trainer.update() within the loop, after trainer.backward(batch)."
            )
        choice = self._passes.update(optimizer)
        if not batch._updated:
            self._position.steps += 1
            self._recorder.meter.samples += batch._work.samples
        batch._updated.update(choice)
        if len(batch._updated) == len(self._passes.everything):
            self._loop.end_round_if_due(self.steps)

    def evaluate(
        self, fn: evaluation.BatchFunction, loader: Loader, model: nn.Module | None = None
    ) -> dict[str, float]:
        """`instep.evaluate` of the replicas' average, or of `model`. The result is logged."""
        with self._judging("evaluate", model) as judged:
            means = evaluation.evaluate(self.world, judged, fn, loader)
        self._recorder.evaluated(means)
        return means

    def predict(
        self, fn: evaluation.BatchFunction, loader: Loader, model: nn.Module | None = None
    ) -> Any:
        """`instep.predict` of the replicas' average, or of `model`."""
        with self._judging("predict", model) as judged:
            return evaluation.predict(self.world, judged, fn, loader)

    def log(self, **values: Any) -> None:
        """Add numbers to the current step's row of `metrics.jsonl`. Local: worker 0's are kept."""
        self._recorder.log(checks.loggable(values))

    def set_metrics(self, **values: Any) -> None:
        """Add to the last evaluation's values, which `summary.json` reports. Local, as `log` is."""
        self._recorder.set_metrics(self._recorder.metrics | checks.loggable(values))

    def save(self) -> None:
        """Ask for a checkpoint when the loop next advances or is left. Outside it, save now."""
        if self._recorder.folder is None:
            raise UsageError("There is nowhere to save a checkpoint. Give Trainer a run_dir.")
        self._loop.ask_to_save()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Have worker 0 write the replicas' average as a plain state dict, atomically."""
        failure = None
        with self._replicas.averaged("export"):
            try:
                if self.world.is_main:
                    plain = weights.plain_state_dict(self.model)
                    files.replace(Path(path).expanduser(), files.tensor_bytes(plain))
            except InstepError as error:
                failure = error
        self.world.group.gather_or_raise("export", failure)

    def finish(self) -> None:
        """End the run for good, as early stopping does: both loops end, and so does any rerun."""
        self._loop.finish()

    @contextmanager
    def _judging(self, call: str, model: nn.Module | None) -> Iterator[nn.Module]:
        with self._recorder.meter.aside("evaluating"), self._wishes.withdrawn_on_error():
            self._recorder.settle_losses(call)
            with self._replicas.averaged(call), self._precision.autocast():
                yield self.model if model is None else model
