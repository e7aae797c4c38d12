"""Makes the objects that an engine consists of, and saves and loads their state."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from instep import internals
from instep.base import rng
from instep.base.batches import LocalBatch
from instep.base.generators import generators_in
from instep.base.speeds import Speeds
from instep.base.state import Restored, Snapshot
from instep.engine import losses
from instep.engine.batch_norm import GlobalBatchNorm
from instep.engine.carried import CarriedState, nothing_carried
from instep.engine.checks import Options
from instep.engine.collectives import UnevenCollectives
from instep.engine.compiling import Compiler
from instep.engine.device_skip import DeviceSkip
from instep.engine.drift_check import DriftCheck
from instep.engine.hooks import Hook, LossFunction, Pass, identity_of
from instep.engine.merging import BufferMerger
from instep.engine.optimizers import Choice, Optimizers
from instep.engine.outside_modules import OutsideModules
from instep.engine.pacing import Pacing
from instep.engine.position import Position
from instep.engine.precision import Precision
from instep.engine.reporting import Reporter
from instep.engine.serving import ExpectingGathers, ServingShards
from instep.engine.shortcuts import shortcuts_for
from instep.engine.stray import StrayGradients
from instep.engine.two_pass import TwoPassLoss
from instep.engine.written import WrittenParameters
from instep.errors import UsageError
from instep.parallel.buffers import SavedBuffers, together
from instep.parallel.choosing import make_strategy
from instep.parallel.flat import bucket_bytes, flat_dtype
from instep.parallel.reducer import Reducer
from instep.parallel.replica import Replica
from instep.tensors import shards
from instep.world import World


class Setup(NamedTuple):
    """What serves one list of trained parameters. A GAN has two of these."""

    ids: list[int]
    dtype: torch.dtype
    trained: losses.Trained
    reducer: Reducer
    buffers: BufferMerger
    one_pass: losses.Loss
    two_pass: losses.Loss


class Parts:
    """An `Engine`'s private objects, which `OpenPass` and `Trainer` work with."""

    def __init__(
        self,
        world: World,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        options: Options,
        others: Mapping[str, nn.Module],
    ) -> None:
        self.world, self.options = world, options
        #: All that a pass is known to run.
        self.modules = modules = together(model, others)
        self.precision = Precision(options.precision, world.device)
        self.replica = Replica(model, optimizers, options.buffers)
        self.strategy = make_strategy(
            world,
            self.replica,
            lambda sums: self.reporter.add_sums(sums),
            options.sync,
            options.precision,
        )
        self.position = Position(self.strategy, len(optimizers))
        skips = options.on_nonfinite == "skip"
        #: An update may be left out. A replica's share may well have nothing to count.
        self.may_skip = skips or options.precision == "fp16" or self.strategy.replicas > 1
        self.reporter: Reporter = Reporter(
            world, self.strategy, self.precision, self.position, skips
        )
        self.shortcuts = shortcuts_for(world, model, optimizers, bool(options.tune))
        skip, step = DeviceSkip(self.strategy.deferred, skips), self.shortcuts.step
        self.optimizers = Optimizers(model, optimizers, self.strategy, skip, step)
        self.carried, group = CarriedState(world), self.strategy.group
        self.written = WrittenParameters(group, modules, world.exact)
        self.hooks: list[Hook] = [
            self.carried,
            GlobalBatchNorm(world, group, model, modules),
            self.written,
            StrayGradients(optimizers),
            DriftCheck(world, group, modules, self.replica),
        ]
        if not options.compile:
            self.hooks += [OutsideModules(group, modules), UnevenCollectives(world)]
        #: None where the workers keep step within a pass, or their shares are part of the method.
        self.speeds = None
        is_free = self.strategy.replicas == 1 and not shards.gathers and world.size > 1
        if options.balance and is_free:
            self.speeds = Speeds(world.size)
            self.hooks.append(Pacing(world, group, self.speeds))
        if not shards.has_shards(model):
            self.hooks.append(ServingShards(self.strategy.replicas > 1))
        if shards.has_shards(model) and not options.compile:
            self.hooks.append(ExpectingGathers(group))
        self.forked_rng = rng.ForkedOnSeeding(world.device)
        self._seed = partial(self.forked_rng.seed, world.seed)
        self.setups: dict[Choice, Setup] = {}
        #: Reducers' states from a checkpoint, until the reducer is made.
        self._restored: dict[Choice, dict[str, Any]] = {}
        self._generators: dict[Any, list[Any]] = {}
        self._draw_nothing: set[type] = {list, tuple, LocalBatch}
        self._kind: tuple[int, ...] | None = None

    def describe_pass(
        self, choice: Choice, batch: LocalBatch, loss_fn: LossFunction | None
    ) -> Pass:
        if not self.position.is_stated and getattr(self.options.sync, "every", 0) == "epoch":
            raise UsageError(
                'An Engine has no epochs, so it cannot average at each "epoch". Give a number of '
                "steps, such as len(loader)."
            )
        pass_id = self.position.begin_pass(choice)
        if self.world.exact and batch.cut == "script":
            # Their number decides who sends what in an exact sum, so the sum itself cannot tell.
            self.world.group.gather(f"{pass_id} of {batch.size}")
        kind = pass_id.epoch, batch.global_samples, batch.global_micro_batches, batch.deal is None
        if self._kind != kind:
            self._kind = kind
            for hook in self.hooks:
                hook.wakes_at = 0
        # The loss's true count is known only after the reduction. It is mostly the samples, so
        # dividing by those now saves a pass over the gradient then.
        is_alone = self.strategy.replicas > 1 and self.strategy.group.singleton
        divisor = (batch.samples or 1) if is_alone else batch.global_samples
        scale, first = self.precision.scale, self.strategy.first_micro_batch(batch)
        age, buffers = self.position.age, self._setup_for(choice).buffers
        return Pass(pass_id, age, batch, loss_fn, scale, divisor, first, buffers, self._seed)

    def generators_of(self, loss_fn: Any) -> list[Any]:
        """Those that it or the model holds. They are seeded for each micro-batch too."""
        function = loss_fn.function if type(loss_fn) is losses.Interpreted else loss_fn
        if (key := identity_of(function)) not in self._generators:
            self._generators[key] = generators_in(function, self.modules)
        return self._generators[key]

    def generators_of_lazy(self, sequence: Any) -> list[Any]:
        """A kind of sequence that has held none is not searched again."""
        if (kind := type(sequence)) in self._draw_nothing:
            return []
        if not (found := generators_in(sequence)):
            self._draw_nothing.add(kind)
        return found

    def _setup_for(self, choice: Choice) -> Setup:
        """Made anew whenever the user has frozen, unfrozen or added parameters."""
        parameters, setup = self.optimizers.parameters(choice), self.setups.get(choice)
        if setup is not None and setup.ids == list(map(id, parameters)):
            return setup
        trained, group = self.optimizers.prepare(choice), self.strategy.group
        buffers = BufferMerger(self.modules, self.options.buffers, group)
        reducer = self.strategy.make_reducer(trained.parameters, buffers.sizes)
        if setup:
            reducer.load_state_dict(setup.reducer.state_dict(), own=True)
        elif choice in self._restored:
            reducer.load_state_dict(self._restored.pop(choice), self._has_own_states)
        trained = trained._replace(parameters=self.strategy.in_a_pass(trained.parameters))
        compiler = Compiler(self.compiler_backend()) if self.options.compile else None
        one_pass = losses.EagerLoss(trained, self.precision, compiler)
        if self.options.capture and (replayer := self.shortcuts.replayer(self.modules)):
            one_pass = losses.ReplayedLoss(trained, self.precision, replayer)
        two_pass = TwoPassLoss(self.world, group, trained, self.precision, compiler)
        ids, dtype = list(map(id, parameters)), flat_dtype(parameters)
        self.setups[choice] = Setup(ids, dtype, trained, reducer, buffers, one_pass, two_pass)
        return self.setups[choice]

    def compiler_backend(self) -> Callable[..., Any]:
        """Where a graph is split changes what is fused, and so exact mode's bits."""
        world, is_sharded = self.world, shards.has_shards(self.replica.model)
        overlaps = self.strategy.group.channel().overlaps and not world.exact and not is_sharded
        return internals.compiler_backend(bucket_bytes(world.device) if overlaps else None)

    def tune(self, loss_fn: LossFunction, samples: Callable[[], list[Any]]) -> None:
        """`samples` gives a micro-batch to time the model on, or on an idle worker none."""
        trial = partial(losses.trial_pass, loss_fn, self.replica.model, self.precision)
        saved = SavedBuffers.of(self.modules)
        with nothing_carried():
            self.shortcuts.tune(trial, samples, not (self.options.capture or self.options.compile))
        saved.restore()

    def save(self, snapshot: Snapshot) -> None:
        self.strategy.deferred.catch_up()
        made = {choice: setup.reducer.state_dict() for choice, setup in self.setups.items()}
        snapshot.own["passes"] = self._restored | made
        snapshot.shared |= self.position.state_dict() | {"precision": self.precision.state_dict()}
        for part in (self.strategy, self.carried, self.written, self.shortcuts):
            part.save(snapshot)

    def save_replica(self, snapshot: Snapshot, state: dict[str, Any]) -> None:
        """Where there are several, each has weights, optimizers and a loss scale of its own."""
        if self.strategy.replicas > 1 and self.strategy.group.index == 0:
            snapshot.own["replica"] = state | {"precision": self.precision.state_dict()}

    def select_replica(self, restored: Restored) -> None:
        """Put those in the place of the shared ones, if this worker's replica goes on as it was."""
        restored.own.pop("replica", None)
        if self.strategy.replicas > 1 and self.strategy.keeps_replicas(restored):
            restored.shared.update(restored.workers[self.strategy.group.members[0]]["replica"])

    def select(self, restored: Restored) -> None:
        # A replica's reducers must agree, also where it is made of other workers than before.
        if not restored.resized and restored.manifest["replicas"] > 1:
            restored.own["passes"] = restored.workers[self.strategy.group.members[0]]["passes"]
        for state in restored.own["passes"].values() if restored.resized else ():
            state.pop("residual", None)
        self.strategy.select(restored)
        self.carried.select(restored)

    def load(self, restored: Restored) -> None:
        """It comes after the model and the optimizers have loaded."""
        self._has_own_states = not restored.resized and restored.manifest["replicas"] == 1
        self._restored, self.setups = dict(restored.own["passes"]), {}
        self.position.load_state_dict(restored.shared)
        self.precision.load_state_dict(restored.shared["precision"])
        for part in (self.strategy, self.carried, self.written, self.shortcuts):
            part.load(restored)
