"""A run: its folder, its log, and the parts that its checkpoints consist of."""

import os
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from instep.base.means import Sums
from instep.base.state import Part, Selector
from instep.checkpoint.attributes import Attributes
from instep.checkpoint.best import Best
from instep.checkpoint.hyperparameters import Hyperparameters
from instep.checkpoint.keep import Keep
from instep.checkpoint.run_state import RngState, Settings, UserState
from instep.checkpoint.store import CheckpointStore
from instep.data.choosing import make_source
from instep.data.fingerprint import Fingerprint
from instep.data.loader import Loader
from instep.data.numberings import Numberings
from instep.engine.checks import model_facts
from instep.engine.engine import Engine
from instep.engine.listener import Listener
from instep.parallel.reducer import PassId
from instep.storage.run_folder import RunFolder
from instep.tracking.meter import Meter
from instep.tracking.metrics_log import MetricsLog, Tracker
from instep.tracking.monitor import Monitor
from instep.tracking.results import Results
from instep.tracking.tensorboard import TensorBoard
from instep.trainer import checks, starting
from instep.trainer.model_state import ModelState
from instep.trainer.requests import Requests, SaveSchedule
from instep.trainer.resumability import Resumability
from instep.trainer.saver import Saver


class RunOptions(NamedTuple):
    """`Trainer`'s arguments of these names."""

    state: Mapping[str, Any]
    #: A `loss_fn` that is a module, unless `state` has it.
    unsaved: Mapping[str, Any]
    config: Mapping[str, Any]
    run_dir: str | os.PathLike[str] | None
    checkpoint_every: int | timedelta | None
    keep: Keep
    override: Sequence[str]
    rewind_to: int | str | None
    start_from: str | os.PathLike[str] | None
    trackers: Sequence[Tracker]
    tensorboard: bool
    progress: bool


class Run:
    """Every worker must make it. Nothing in the folder changes before `resume`."""

    def __init__(self, engine: Engine, loader: Loader, options: RunOptions) -> None:
        self.engine, self.loader, self._options = engine, loader, options
        self.world, model, parts = engine.world, engine.model, engine.parts
        world = self.world
        checks.check_loader(world, loader)
        self._settings = checks.settings(engine, loader, options.state)
        self._facts = self._settings | checks.config_facts(options.config) | model_facts(model)
        self._facts |= checks.layer_facts(model)
        world.group.require_same("Trainer", self._facts | self._free_to_change())
        self._data = Fingerprint(world, loader, "data" in options.override)
        holders = [loader.is_stream and loader.dataset, loader.collate_fn, loader.batch_transform]
        self._numberings = Numberings(world, holders, "data" in options.override)
        schedule = SaveSchedule(options.checkpoint_every, also_every=options.keep.every)
        self.attributes = Attributes(model, options.state, options.unsaved)
        self._user_state = UserState(
            world, model, options.state, self.attributes, "state" in options.override
        )

        indexer = parts.shortcuts.batch_indexer if parts.options.tune else None
        # A short last batch leaves no sample alone: BatchNorm fails on one, as `squeeze()` may.
        has_pairs = (loader.global_batch or 0) >= 2 * world.size
        least = 2 if has_pairs or checks.has_batch_norm(parts.modules) else 1
        in_turn = parts.strategy.deals_in_turn
        # A batch is dealt when it is planned, so all workers must plan equally far ahead.
        plans_alike = len(world.group.first_two("Trainer", loader.num_workers)) == 1
        speeds = parts.speeds if plans_alike else None
        self.source = make_source(world, loader, True, least, in_turn, indexer, speeds)
        self.folder = folder = RunFolder(world, options.run_dir)
        self._store = CheckpointStore(world, folder, options.keep)
        trackers: list[Tracker] = [*options.trackers]
        trackers += [TensorBoard(folder)] if options.tensorboard else []
        self.log = MetricsLog(world, folder, trackers if world.is_main else ())
        self.meter, self.best = Meter(world), Best(world, options.keep)
        self.results = Results(world, model, folder, self.log, self.meter)
        self.monitor = Monitor(world, folder, self.log, self.meter, options.progress)
        self.requests = Requests(world, parts.strategy.replicas, schedule, self._store)
        self.model_state = ModelState(engine)
        self.resumability = Resumability(engine, options.state, self._user_state)
        parts.position.listener = self.recorder = Recorder(self.log, self.meter, self.requests)

    def _free_to_change(self) -> dict[str, Any]:
        """What must be equal on all workers, but not over a resume."""
        options = self._options
        facts = {name: getattr(options, name) for name in ("checkpoint_every", "keep", "rewind_to")}
        facts["whether there is a run_dir"] = options.run_dir is not None
        return facts | {"whether to start_from": options.start_from is not None}

    def resume(self, more: Sequence[Part]) -> bool:
        """Load the newest checkpoint, if there is one. `more` are the last of its parts."""
        world, options = self.world, self._options
        settings = Settings(world, self._facts, options.override, self.results.record_override)
        refusing, selectors, parts = self._checkpoint_contents(settings)
        self.saver = Saver(
            *(self.engine, self.folder, self._store, [*parts, *more], self.best),
            *(self.requests, self.meter, self.resumability, self.attributes, options.state),
        )
        starting.choose_checkpoint(
            world, self.folder, refusing, options.rewind_to, options.start_from
        )
        return self.saver.load([*refusing, *selectors])

    def _checkpoint_contents(
        self, settings: Settings
    ) -> tuple[list[Selector], list[Selector], list[Part]]:
        """What may refuse a checkpoint, what chooses its tensors, and what saves and loads."""
        options, optimizers = self._options, self.engine.parts.replica.optimizers
        rates = Hyperparameters(
            optimizers, options.state, options.override, self.results.record_override
        )
        state: list[Any] = [
            self.model_state,
            self.engine.parts,
            self.source,
            self._user_state,
            self.best,
        ]
        # The log is late because its load writes, which must wait until the rest has been accepted.
        late: list[Part] = [rates, RngState(self.world.device), self.results, self.meter, self.log]
        # These only refuse, and come first so that another run's tensors are never read.
        same: list[Any] = [settings, self._data, self._numberings]
        return [*same, rates], state, [*same, *state, *late]

    def describe(self, resumed: bool) -> None:
        """Write `run.json`, and print what the user should know before the first step."""
        parts = self.engine.parts
        description = {"settings": self._settings, "config": dict(self._options.config)}
        tuning = {"tuning": parts.shortcuts.choices} if parts.options.tune else {}
        self.results.describe_run(description | tuning, resumed, self.engine.steps)
        for note in checks.notes(self.world, self.loader, parts.options.sync):
            self.world.note(note)


class Recorder(Listener):
    """Takes what the engine reports to the log and the meter, and gives it the requests."""

    def __init__(self, log: MetricsLog, meter: Meter, requests: Requests) -> None:
        self._log, self._meter, self._requests = log, meter, requests
        #: Of the loop's current batch: over all workers, and this worker's.
        self.samples = (0, 0)

    def requests(self) -> int:
        return self._requests.mine()

    def on_requests(self, requests: int) -> None:
        self._requests.receive(requests)

    def on_pass(self, step: int, pass_id: PassId) -> None:
        self._log.begin_pass(step, pass_id.epoch, pass_id.repeat)

    def on_outcome(self, step: int, pass_id: PassId, loss: float, count: float, ok: bool) -> None:
        if not ok:
            self._log.mark_skipped(step)
        if not pass_id.repeat:
            self._meter.add_loss(loss * count, count)

    def on_sums(self, sums: Sums) -> None:
        self._log.add_means(sums)

    def on_step(self) -> None:
        self._meter.add_step(*self.samples)
