"""Makes the objects that a trainer consists of, and connects them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep import internals, kernels, shards
from instep.checkpoint.best import Best
from instep.checkpoint.hyperparameters import Hyperparameters
from instep.checkpoint.keep import Keep
from instep.checkpoint.parts import Part, Selector
from instep.checkpoint.run_state import RngState, Settings, UserState
from instep.checkpoint.stores import make_store
from instep.data.loader import Loader, require_loader
from instep.data.source import make_source
from instep.errors import UsageError
from instep.parallel.backlog import Backlog
from instep.parallel.buffers import Rules, check_rules
from instep.parallel.flat import bucket_bytes
from instep.parallel.replica import ReplicaState
from instep.parallel.requests import Requests, SaveSchedule
from instep.parallel.sharded.limits import check_sharded
from instep.parallel.sync import AllReduce, DiLoCo, make_strategy
from instep.step.accounts import Accounts
from instep.step.capture import CapturedLoss
from instep.step.carried import CarriedState
from instep.step.context import LossFunction
from instep.step.guard import Guard
from instep.step.hooks import hooks_for
from instep.step.losses import Compile, CompiledLoss, EagerLoss, Loss, Trained
from instep.step.optimizers import Optimizers
from instep.step.precision import Precision
from instep.step.step import Step
from instep.step.two_pass import AnyLoss, TwoPassLoss
from instep.storage.run_folder import RunFolder
from instep.tracking.meter import Meter
from instep.tracking.metrics_log import MetricsLog, Tracker
from instep.tracking.monitor import Monitor
from instep.tracking.results import Results
from instep.tracking.tensorboard import TensorBoard
from instep.trainer import checks, lazy, starting
from instep.trainer.loop import Loop
from instep.trainer.resumability import Resumability
from instep.trainer.saver import Saver
from instep.trainer.tuning import Tuning
from instep.world import World


@dataclass
class Assembly:
    """Its fields are `Trainer`'s arguments. Making it resumes the run, or starts it."""

    world: World
    model: nn.Module
    optimizer: Optimizer | Sequence[Optimizer]
    loss_fn: LossFunction
    loader: Loader
    sync: AllReduce | DiLoCo
    state: Mapping[str, Any]
    run_dir: str | os.PathLike[str] | None
    checkpoint_every: int | timedelta | None
    precision: str
    compile: bool
    on_nonfinite: str
    capture: bool
    config: Mapping[str, Any]
    tensorboard: bool
    trackers: Sequence[Tracker]
    progress: bool
    buffers: Rules
    override: Sequence[str]
    keep: Keep
    rewind_to: int | str | None
    start_from: str | os.PathLike[str] | None
    tune: bool | str

    def __post_init__(self) -> None:
        world, model = self.world, self.model
        self._check()
        self.mixed = Precision(self.precision, world.device)
        lazy.fill(world, model, self.loss_fn, self.loader, self.mixed)
        settings = checks.settings(
            world, self.loader, self._optimizers, self.sync, self.precision, self.state
        )
        # In exact mode it decides the bits, so a resume must match it.
        settings |= {"tune": True} if self.tune and world.exact else {}
        facts = settings | checks.config_facts(self.config) | checks.model_facts(model)
        world.group.require_same("Trainer", facts | self._free_to_change())
        if world.device.type == "cpu":
            kernels.pool_faster()

        self._make_records()
        self._make_step()
        fixed = Settings(world, facts, "config" in self.override, self.results.record_override)
        self._make_loop(fixed)
        starting.choose_checkpoint(world, self.folder, fixed, self.rewind_to, self.start_from)
        resumed = self.loop.resume()
        self._tuning.choose(
            self.loss_fn, self.loader, self.mixed, not (self.capture or self.compile)
        )
        description: dict[str, Any] = {"settings": settings, "config": dict(self.config)}
        description |= {"tuning": self._tuning.choices} if self.tune else {}
        self.results.describe_run(description, resumed, self.step.count)
        for note in checks.notes(world, model, self.loader, self.sync):
            world.note(note)

    def _check(self) -> None:
        world, model, loader = self.world, self.model, self.loader
        checks.check_model(world, model)
        checks.check_options(
            world,
            require_loader(loader),
            self.loss_fn,
            self.sync,
            self.precision,
            self.on_nonfinite,
        )
        if self.compile and self.capture:
            raise UsageError("compile and capture each replace the pass by their own. Choose one.")
        if self.tune not in (True, False, "capture"):
            raise UsageError(f'tune must be True, False or "capture", not {self.tune!r}.')
        self._optimizers = checks.check_optimizers(world, model, self.optimizer)
        check_sharded(world, model, self._optimizers, self.sync, self.capture)
        check_rules(model, self.buffers)

    def _free_to_change(self) -> dict[str, Any]:
        """What must be equal on all workers, but not over a resume."""
        names = ("capture", "checkpoint_every", "keep", "rewind_to", "buffers", "tune")
        facts = {name: getattr(self, name) for name in names}
        facts["whether there is a run_dir"] = self.run_dir is not None
        return facts | {"whether to start_from": self.start_from is not None}

    def _make_records(self) -> None:
        world = self.world
        self._schedule = SaveSchedule(self.checkpoint_every, also_every=self.keep.every)
        self._user_state = UserState(world, self.model, self.state)
        # A sharded model's exact sum needs the micro-batches to finish in order.
        in_turn = world.exact and shards.has_shards(self.model)
        least = 1 + checks.has_batch_norm(self.model)
        self._source = make_source(world, self.loader, True, least, in_turn, bool(self.tune))
        self.folder = folder = RunFolder(world, self.run_dir)
        self._store = make_store(world, folder, self.keep)
        trackers: list[Tracker] = [*self.trackers]
        trackers += [TensorBoard(folder)] if self.tensorboard else []
        self.log = MetricsLog(world, folder, trackers if world.is_main else ())
        self.meter, self.best = Meter(world), Best(world, self.keep)
        self.results = Results(world, self.model, folder, self.log, self.meter)

    def _make_step(self) -> None:
        world, model, loader, skips = (
            self.world,
            self.model,
            self.loader,
            self.on_nonfinite == "skip",
        )
        self._backlog = backlog = Backlog()
        self.held = ReplicaState(model, self._optimizers, self.mixed, self.buffers)
        self.strategy = strategy = make_strategy(
            self.sync, world, self.held, self.log.add_means, backlog
        )
        self.optimizers = Optimizers(model, self._optimizers, strategy, Guard(backlog, skips))
        self.requests = Requests(world, strategy, self._schedule, self._store)
        self._carried = CarriedState(world, loader.micro_batch is not None and loader.sizes is None)
        self._tuning = Tuning(world, model, self._optimizers, bool(self.tune))
        self.step = Step(
            world,
            self.optimizers,
            self._make_loss,
            [self._tuning, self._carried, *hooks_for(world, strategy.replica, model)],
            self.buffers,
            self.mixed,
            strategy,
            self.requests,
            Accounts(world, strategy, self.mixed, self.log, self.meter, backlog, skips),
            backlog,
        )

    def _make_loss(self, trained: Trained) -> Loss:
        world, replica = self.world, self.strategy.replica
        one_pass: Loss = EagerLoss(trained, self.mixed)
        compile: Compile | None = None
        if self.compile:
            compile = torch.compile
            # Where a graph is split changes what is fused, and so exact mode's bits.
            if replica.channel().overlaps and not world.exact and not shards.has_shards(self.model):
                compile = partial(
                    internals.compile_in_buckets, bucket_bytes=bucket_bytes(world.device)
                )
            one_pass = CompiledLoss(trained, self.mixed, compile)
        elif self.capture:
            one_pass = CapturedLoss(world, trained, self.mixed)
        return AnyLoss(one_pass, TwoPassLoss(world, replica, trained, self.mixed, compile))

    def _make_loop(self, fixed: Settings) -> None:
        world, step, results, optimizers = self.world, self.step, self.results, self._optimizers
        both: list[Any] = [self.strategy, step, self._carried, self._source, self._user_state]
        selectors: list[Selector] = [fixed, *both, self.best]
        parts: list[Part] = [fixed, self._tuning, *both, RngState(world.device), self.best]
        parts += [
            Hyperparameters(world, optimizers, self.state, self.override, results.record_override)
        ]
        # The log is late because its load writes, which must wait until the rest has been accepted.
        parts += [results, self.meter, self.log]
        monitor = Monitor(world, self.folder, self.log, self.meter, self.progress)
        saver = Saver(
            world,
            self.folder,
            self._store,
            parts,
            selectors,
            self.best,
            step,
            self.requests,
            monitor,
            Resumability(world, self.model, optimizers, self.state),
        )
        self.loop = Loop(
            world,
            self.loader,
            self._source,
            step,
            self.strategy,
            self.requests,
            self.folder,
            saver,
            monitor,
            results,
            self._backlog,
        )
