"""One training step: the passes, the reduction and the update. `Step.run` has all of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from instep import rng
from instep.checkpoint.parts import Restored, Snapshot
from instep.data.plan import LocalBatch
from instep.errors import NonFiniteError
from instep.parallel.buffers import BufferMerger
from instep.parallel.flat import flat_dtype
from instep.parallel.reducer import PassId, Reducer, Totals
from instep.parallel.requests import Requests
from instep.parallel.strategy import Strategy
from instep.step.losses import Loss, LossFunction, Trained
from instep.step.optimizers import Choice, Optimizers
from instep.step.precision import Precision
from instep.tracking.meter import Meter
from instep.tracking.metrics_log import MetricsLog
from instep.world import World


class _Setup(NamedTuple):
    """What serves one list of trained parameters. A GAN has two of these."""

    ids: list[int]
    dtype: torch.dtype
    loss: Loss
    reducer: Reducer
    buffers: BufferMerger


@dataclass
class Step:
    """Trains on one global batch at a time, and counts the steps."""

    _world: World
    _optimizers: Optimizers
    _make_loss: Callable[[Trained], Loss]
    _precision: Precision
    _strategy: Strategy
    _requests: Requests
    _log: MetricsLog
    _meter: Meter
    _skips_nonfinite: bool

    def __post_init__(self) -> None:
        self._rng = rng.ForkedRng(self._world.device)
        self._setups: dict[Choice, _Setup] = {}
        #: Reducers' states from a checkpoint, until the reducer is made.
        self._restored: dict[Choice, dict[str, Any]] = {}
        #: The global batches trained on.
        self.count = 0

    def begin(self, epoch: int, batch: LocalBatch) -> None:
        """Make `batch` the one that `run` and `update` work on."""
        self._epoch, self._batch, self._passes = epoch, batch, 0
        self._updated: set[int] = set()

    @property
    def has_updated(self) -> bool:
        return bool(self._updated)

    def run(self, loss_fn: LossFunction, optimizer: Any, updates: bool) -> torch.Tensor:
        """Leave the gradient of the batch's mean loss in `.grad`, and return that loss."""
        batch, strategy, replica = self._batch, self._strategy, self._strategy.replica
        choice = self._optimizers.choose(optimizer)
        _, dtype, loss, reducer, buffers = self._setup_for(choice)
        pass_id = PassId(self._epoch, batch.number, self._passes)
        step = self.count + (not self._updated)
        # The loss's true count is known only after the reduction. It is mostly the samples, so
        # dividing by those now saves a pass over the gradient then.
        divisor, scale = batch.global_samples, self._precision.scale
        if replica.singleton:
            divisor = sum(each.samples for each in batch.micro_batches) or 1

        # 1. A forward and a backward pass over each of this worker's micro-batches.
        first = strategy.first_micro_batch(batch)
        buffers.begin()
        with self._rng:
            loss.begin(loss_fn, batch, scale / divisor)
            for micro_batch, accumulator in reducer.accumulate(batch):
                self._rng.seed(self._world.seed, *pass_id, micro_batch.number)
                accumulator.add_values(loss.backward(micro_batch, accumulator))
                # Each micro-batch starts from the same buffers, whichever worker runs it.
                weight = micro_batch.samples / divisor
                buffers.collect(accumulator, weight, first=micro_batch.number == first)

        # 2. The reduction. Afterwards the replica's workers hold the same numbers, so all take
        # the same decision on a NaN, and on the stop and save requests that came with them.
        with replica.call("step"):
            totals = reducer.reduce(pass_id, self._requests.mine())
            total, count = totals.sums["loss"]
            finite = math.isfinite(total) and totals.gradient_is_finite
            if finite:
                buffers.merge(totals, divisor / (totals.samples or 1))
        if count:
            reducer.set_gradients(divisor / (count * scale))
        self._check_finite(totals, pass_id, step)
        self._requests.receive(totals.requests)
        self._optimizers.gradient_ready(choice, finite)

        # 3. The log.
        self._log.begin_pass(step, pass_id.epoch, pass_id.repeat)
        strategy.end_pass(totals.sums, applied=finite)
        if not finite:
            self._log.record({"skipped": True})
        if not pass_id.repeat:
            self._meter.add_loss(total, count)
        self._passes += 1

        # 4. The update. `trainer.backward` leaves it to the user, who may clip first.
        if updates:
            self.update(None)
        mean = total / count if count else 0.0
        return torch.scalar_tensor(mean, dtype=dtype, device=self._world.device)

    def update(self, optimizer: Any) -> None:
        """Step the given optimizers, or those of the last pass."""
        choice = self._optimizers.step(optimizer)
        if not self._updated:
            self.count += 1
            self._meter.add_samples(self._batch.global_samples)
        self._updated.update(choice)
        if len(self._updated) == len(self._optimizers.all):
            self._strategy.end_round_if_due(self._epoch, self.count)

    def _check_finite(self, totals: Totals, pass_id: PassId, step: int) -> None:
        what = "loss"
        if math.isfinite(totals.sums["loss"][0]):
            what = "gradient"
            scale_was_too_large = self._precision.update_scale(not totals.gradient_is_finite)
            if totals.gradient_is_finite or scale_was_too_large:
                return
        if not self._skips_nonfinite:
            raise NonFiniteError(
                f"The {what} is NaN or infinite at step {step} (epoch {pass_id.epoch}, batch "
                f"{pass_id.batch}); no update was made. Check the data and the learning rate, or "
                'pass on_nonfinite="skip".'
            )

    def _setup_for(self, choice: Choice) -> _Setup:
        """Made anew whenever the user has frozen, unfrozen or added parameters."""
        parameters, setup = self._optimizers.parameters(choice), self._setups.get(choice)
        if setup is None or setup.ids != list(map(id, parameters)):
            trained = self._optimizers.prepare(choice)
            buffers = BufferMerger(trained.model, self._strategy.replica)
            reducer = self._strategy.make_reducer(trained.parameters, buffers.sizes)
            if setup:
                reducer.load_state_dict(setup.reducer.state_dict(), own=True)
            elif choice in self._restored:
                reducer.load_state_dict(self._restored.pop(choice), self._own_states)
            ids, dtype = list(map(id, parameters)), flat_dtype(parameters)
            self._setups[choice] = _Setup(ids, dtype, self._make_loss(trained), reducer, buffers)
        return self._setups[choice]

    def save(self, snapshot: Snapshot) -> None:
        made = {choice: setup.reducer.state_dict() for choice, setup in self._setups.items()}
        snapshot.shared["steps"], snapshot.own["passes"] = self.count, self._restored | made

    def load(self, restored: Restored) -> None:
        # A replica's reducers must agree, also where it is made of other workers than before.
        self._own_states = not restored.resized and restored.manifest["replicas"] == 1
        leader = 0 if restored.resized else self._strategy.replica.members[0]
        source = restored.own if self._own_states else restored.workers[leader]
        self.count, self._restored = restored.shared["steps"], source["passes"]
