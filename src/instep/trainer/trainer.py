"""`Trainer`: a loop, a `Loader` and a run's folder around an `Engine`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from instep.base.batches import LocalBatch
from instep.checkpoint.keep import Keep
from instep.data.loader import Loader
from instep.engine.engine import Chosen, Engine
from instep.engine.hooks import LossFunction
from instep.engine.inference import BatchFunction
from instep.errors import UsageError, whole_number
from instep.internals import stage
from instep.parallel.buffers import Rules
from instep.parallel.sync import AllReduce, DiLoCo
from instep.storage import exporting
from instep.storage.pretrained import Pretrained, is_folder
from instep.tensors import pretrained, shards, weights
from instep.tracking.export import export, gathering
from instep.tracking.metrics_log import Tracker
from instep.trainer import checks, lazy
from instep.trainer.evaluation import Evaluation
from instep.trainer.handles import Batch, Epoch
from instep.trainer.loop import Loop
from instep.trainer.losses.bare import BareLosses
from instep.trainer.run import Run, RunOptions
from instep.world import World

#: The loop's current batch, or micro-batches that the script has made from it.
Batches = Batch | Sequence[Any]


class Trainer:
    """Trains `model` on the batches of `loader`. It wraps nothing: both stay the user's objects.

    Making one restores the newest checkpoint in `run_dir`, or else starts all workers from worker
    0's weights. Every worker must make it, and call its methods in the same order, except the
    local ones.

    Args:
        optimizer: One, or a list of them.
        loss_fn: Takes the model and a micro-batch. Returns the loss, or a dict with "loss" in it.
            For the loop's own batches, a bare scalar means what it would return for the whole
            global batch. A `GlobalLoss` sees that whole batch.
        sync, precision, compile, capture, tune, buffers, on_nonfinite, balance: As for `Engine`.
        state: What else must survive a restart, by name: objects with `state_dict()`, and dicts.
        run_dir: The run's folder, or an fsspec URL such as "s3://bucket/run". Without one,
            nothing is written.
        checkpoint_every: Steps or a `timedelta`. By default a minute, or longer where saving would
            cost over 2% of the run.
        config: The user's own settings, as JSON values. They are recorded in `run.json`, and a
            resume with other ones is refused.
        tensorboard: Also write the log for TensorBoard, to `tensorboard/` in `run_dir`.
        trackers: Functions that worker 0 calls with each row of `metrics.jsonl`. A step's row may
            come again, with more in it or after a restart.
        progress: Show the progress bar, or plain lines where there is no terminal.
        override: Settings that a resume takes from the script and not from the checkpoint: "lr" or
            another of the optimizer's, a scheduler's key in `state`, "config", "data", "layers" or
            "state".
        keep: How many of the newest checkpoints stay, or a `Keep`.
        rewind_to: Go back to the checkpoint of this step, or to "best". The later ones stay. It
            acts once, so it can stay in the script.
        start_from: Another run's checkpoint, or that run for its newest. A run that has none of its
            own yet goes on from a copy of it.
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
        balance: bool = True,
    ) -> None:
        state, config = state or {}, config or {}
        checks.check_arguments(world, model, loss_fn, loader)
        others = checks.other_modules(model, loss_fn, state)
        lazy.fill(world, model, others, loss_fn, loader, precision)
        self.world, self.model, self.loader, self._loss_fn = world, model, loader, loss_fn
        self.engine = Engine(
            world,
            model,
            optimizer,
            sync=sync,
            precision=precision,
            compile=compile,
            capture=capture,
            tune=tune,
            buffers=buffers,
            on_nonfinite=on_nonfinite,
            balance=balance,
            modules=others,
        )
        options = RunOptions(
            state=state,
            unsaved={k: v for k, v in others.items() if not any(v is s for s in state.values())},
            config=config,
            run_dir=run_dir,
            checkpoint_every=checkpoint_every,
            keep=Keep.of(keep),
            override=[override] if isinstance(override, str) else list(override),
            rewind_to=rewind_to,
            start_from=start_from,
            trackers=trackers,
            tensorboard=tensorboard,
            progress=progress,
        )
        self._run = run = Run(self.engine, loader, options)
        self._losses, self._loop = BareLosses(self.engine, loader), Loop(run)
        self._loop.repeats_start = resumed = run.resume([self._losses, self._loop])
        if not self.engine.parts.shortcuts.is_tuned:
            first = lazy.first_micro_batch(world, loader)
            self.engine.parts.tune(loss_fn, lambda: first)
        run.describe(resumed)

    @property
    def steps(self) -> int:
        """The global batches trained on. It rises at a batch's first update, even a skipped one."""
        return self.engine.steps

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `summary.json` holds, once training has ended."""
        return self._run.results.summary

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
        self, batch: Batches, *, loss_fn: LossFunction | None = None, optimizer: Chosen = None
    ) -> torch.Tensor:
        """`backward`, then `update`. Returns the global batch's loss."""
        loss = self.backward(batch, loss_fn=loss_fn, optimizer=optimizer)
        self.update()
        return loss

    def backward(
        self, batch: Batches, *, loss_fn: LossFunction | None = None, optimizer: Chosen = None
    ) -> torch.Tensor:
        """Replace `.grad` by the unscaled gradient of the global batch's loss, and return it.

        `batch` is the loop's current one, or a list of micro-batches that the script made from it,
        as for `Engine.backward`. With `optimizer`, only that one's parameters get a gradient.
        """
        micro_batches, loss_fn = self._current(batch), loss_fn or self._loss_fn
        try:
            if isinstance(batch, Batch):
                return self._losses.backward(loss_fn, batch, optimizer)
            return self.engine.backward(loss_fn, micro_batches, optimizer=optimizer)
        except UsageError:
            self._loop.save_before_batch()
            raise

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Clip the last backward pass's gradient, and return its norm from before."""
        return self.engine.clip_grad_norm(max_norm, norm_type)

    def update(self, *, optimizer: Chosen = None) -> None:
        """Apply the gradient: with `optimizer`, or else with those of the last backward pass."""
        if self._loop.batch is None:
            raise UsageError(
                "Call trainer.update() within the loop, after trainer.backward(batch)."
            )
        self.engine.update(optimizer=optimizer)

    def map(self, fn: BatchFunction, batch: Batches) -> list[Any]:
        """`Engine.map` over the current batch's micro-batches, or over a list of your own."""
        with self._losses.counters.unmoved("map"):
            if not isinstance(batch, Batch):
                return self.engine.map(fn, batch)
            with checks.refusing_batch_norm(self.model, batch.local):
                return self.engine.map(fn, self._current(batch))

    def evaluate(
        self,
        fn: BatchFunction,
        loader: Loader,
        model: nn.Module | None = None,
        *,
        batches: int | None = None,
    ) -> dict[str, Any]:
        """`instep.evaluate` of the replicas' average, or of worker 0's `model`. It is logged."""
        counts = self._loop.may_keep_evaluation()
        with self._evaluating("evaluate", model) as evaluation:
            means = evaluation.evaluate(fn, loader, batches)
            plain = {k: v.tolist() if torch.is_tensor(v) else v for k, v in means.items()}
            logged = self._run.log.as_evaluation(plain)
            in_loop = self._loop.is_inside
            data = loader.dataset, loader.sampler, loader.batch_sampler
            is_best = counts and self._run.best.consider_evaluation(
                logged, evaluation.model, self.steps, data, in_loop
            )
        self._record(logged)
        if not self._loop.repeats_start:
            self._set_metrics(plain)
        if is_best:
            self._loop.save_or_request()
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
            return evaluation.predict(fn, loader, each, self.engine.parts.position.next_draws())

    def log(self, **values: Any) -> None:
        """Add numbers to the current step's row of `metrics.jsonl`. Local: worker 0's are kept."""
        self._record(checks.loggable(values, reads_later=True))

    def set_metrics(self, **values: Any) -> None:
        """Add to the last evaluation's values, which `summary.json` reports. Local, as `log` is."""
        self._set_metrics(self._run.results.metrics | checks.loggable(values))

    def save(self, *, score: float | None = None, now: bool = False) -> None:
        """Ask for a checkpoint when the loop next advances or is left. Outside it, save now.

        By then a scheduler's line has run, and it is written in the background. With `now` it is
        written at once.
        Worker 0's `score` is the value of `Keep`'s metric, for one that you compute yourself.
        """
        if not self._run.folder.is_given:
            raise UsageError("There is nowhere to save a checkpoint. Give Trainer a run_dir.")
        if score is not None:
            with self.engine.averaged("save"):
                self._run.best.consider(self.world.broadcast(float(score)), self.model, self.steps)
        self._loop.save_or_request(now)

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

        A transformers or PEFT model may go to a folder, which `from_pretrained` loads. An adapter
        is merged there, or with `trained_only` written alone.
        """
        model, is_main = self.model if model is None else model, self.world.is_main
        write = partial(exporting.to_location, path) if is_main else None
        with self.engine.averaged("export"):
            state = weights.live_state_dict(model)
            if self.world.broadcast(is_folder(path)):
                folder = Pretrained(pretrained.recipes(model), state, trained_only)
                writing = partial(folder.write, path) if is_main else None
                gathering(self.world, "export", state, folder.order(), writing)
                return
            looks_whole = os.path.basename(path) == "model.safetensors" and not trained_only
            if looks_whole and hasattr(model, "peft_config"):
                raise UsageError(
                    "from_pretrained would take this file, and miss a PEFT model's weights under "
                    "their other names. Export to its folder, which merges the adapter."
                )
            state = (
                exporting.only(state, self._run.model_state.trained()) if trained_only else state
            )
            export(self.world, "export", state, os.fspath(path), write)
        self._run.results.note_export(path)

    def finish(self) -> None:
        """End the run for good, as early stopping does: both loops end, and so does any rerun."""
        self._loop.finish()

    def _current(self, batch: Batches) -> Sequence[Any] | LocalBatch:
        current = self._loop.batch
        if current is None or (isinstance(batch, Batch | tuple) and batch is not current):
            raise UsageError(
                "The trainer takes the batch that its epoch has just given, or a list of "
                "micro-batches that the script has made from it."
            )
        return batch.local if isinstance(batch, Batch) else batch

    def _record(self, values: Mapping[str, Any]) -> None:
        if not self._loop.repeats_start:
            self._run.log.record(values)
            if not self._loop.is_training:  # Otherwise the loop writes it.
                self._loop.write(self._write_log)

    def _write_log(self) -> None:
        self._run.log.write(sync=True)
        self._run.folder.upload_logs()

    def _set_metrics(self, metrics: dict[str, Any]) -> None:
        self._loop.write(partial(self._run.results.set_metrics, metrics))

    @contextmanager
    def _evaluating(self, call: str, model: nn.Module | None) -> Iterator[Evaluation]:
        run, engine = self._run, self.engine
        with (
            stage(call),
            shards.usable(),
            run.meter.paused("evaluating"),
            engine.averaged(call),
            run.requests.cancelled_on_error(),
            self._losses.counters.unmoved(call),
        ):
            # Each replica has a moving average of its own.
            may_differ = engine.parts.strategy.replicas > 1
            evaluated = self.model if model is None else model
            yield Evaluation(self.world, evaluated, engine.autocast, may_differ)
