"""One training step: the passes, the reduction and the update. `Step.run` has all of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from instep import rng
from instep.checkpoint.parts import Restored, Snapshot
from instep.comm import failures
from instep.data.plan import LocalBatch
from instep.errors import MismatchError
from instep.internals import stage
from instep.parallel.backlog import Backlog
from instep.parallel.buffers import Rules
from instep.parallel.flat import flat_dtype
from instep.parallel.merging import BufferMerger
from instep.parallel.reducer import PassEnd, PassId, Reducer
from instep.parallel.requests import Requests
from instep.parallel.strategy import Strategy
from instep.step.accounts import Accounts
from instep.step.context import Hook, LossFunction, Pass
from instep.step.losses import Loss, Trained
from instep.step.optimizers import Choice, Optimizers
from instep.step.precision import Precision
from instep.world import World

_NO_DEADLINE = nullcontext()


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
    _hooks: Sequence[Hook]
    _buffer_rules: Rules
    _precision: Precision
    _strategy: Strategy
    _requests: Requests
    _accounts: Accounts
    _backlog: Backlog

    def __post_init__(self) -> None:
        self._rng = rng.ForkedOnSeeding(self._world.device)
        self._seed = partial(self._rng.seed, self._world.seed)
        self._steps_batches_again = False
        self._setups: dict[Choice, _Setup] = {}
        #: Reducers' states from a checkpoint, until the reducer is made.
        self._restored: dict[Choice, dict[str, Any]] = {}
        #: The global batches trained on.
        self.count = 0
        self._age, self._kind = 0, (0, 0)

    def begin(self, epoch: int, batch: LocalBatch) -> None:
        """Make `batch` the one that `run` and `update` work on."""
        self._epoch, self._batch, self._passes = epoch, batch, 0
        self._updated: set[int] = set()
        self._age += 1
        if self._kind != (epoch, batch.global_samples):
            self._kind = epoch, batch.global_samples
            for hook in self._hooks:
                hook.wakes_at = 0

    @property
    def has_updated(self) -> bool:
        return bool(self._updated)

    def run(self, loss_fn: LossFunction, optimizer: Any, updates: bool) -> torch.Tensor:
        """Leave the gradient of the batch's loss in `.grad`, and return that loss."""
        batch, replica = self._batch, self._strategy.replica
        choice = self._optimizers.choose(optimizer)
        _, dtype, loss, reducer, buffers = self._setup_for(choice)
        this = self._describe_pass(loss_fn, buffers)

        # 1. A forward and a backward pass over each of this worker's micro-batches.
        micro_batches, error = reducer.accumulate(batch), None
        buffers.begin()
        try:
            with self._rng:
                for hook in self._hooks:
                    if hook.wakes_at <= self._age and hook.begin(this):
                        this.hooks.append(hook)
                loss.begin(this)
                for micro_batch, accumulator in micro_batches:
                    accumulator.add_values(loss.backward(micro_batch, accumulator))
                    for hook in this.hooks:
                        hook.after_backward(micro_batch)
                    # Each micro-batch starts from the same buffers, whichever worker runs it.
                    weight = micro_batch.samples / this.divisor
                    buffers.collect(accumulator, weight, first=micro_batch.number == this.first)
        except MismatchError:
            raise
        except Exception as raised:  # The others are told in the reduction, and raise it too.
            error = raised
        finally:
            to_compare = [number for hook in this.hooks for number in hook.end_micro_batches()]

        # 2. The reduction. Afterwards the replica's workers hold the same numbers, so all take
        # the same decision on an error, on a NaN, and on the stop and save requests.
        with stage("reduce"), replica.call("step"), self._deadline_after(error):
            # The next pass's loss scale follows from this one's gradient.
            reads_now = self._precision.name == "fp16" or buffers.has_reshaped
            requests, checksum = self._requests.mine(), hash(tuple(to_compare))
            totals = reducer.reduce(
                PassEnd(this.id, requests, checksum, error is not None, reads_now)
            )
            self._requests.receive(totals.requests)
            self._backlog.catch_up()  # A device has this pass to work on meanwhile.
            if totals.failed:
                error = self._shared(error)
            else:
                outcome = self._accounts.outcome(totals, this)
                buffers.merge(totals, this.divisor / (totals.samples or 1), outcome.finite)
                for hook in this.hooks:
                    hook.after_reduction(outcome.finite, totals.equal)
        if error is not None:
            self._abandon(this, choice, error)
            raise error
        if outcome.may_have_gradient:
            reducer.set_gradients(outcome.scale)

        # 3. The log, and the error for a NaN. For a device's numbers both follow a pass later.
        number = self.count + (not self._updated)
        self._accounts.add(
            totals, outcome, this, number, partial(self._optimizers.can_skip_on_device, choice)
        )
        self._optimizers.gradient_ready(choice, outcome.applies)
        self._passes += 1

        # 4. The update. `trainer.backward` leaves it to the user, who may clip first.
        if updates:
            self.update(None)
        return outcome.loss_as(dtype, self._world.device)

    def update(self, optimizer: Any) -> None:
        """Step the given optimizers, or those of the last pass."""
        with stage("update"):
            choice = self._optimizers.step(optimizer)
        self._count_update(choice)

    def _count_update(self, choice: Choice) -> None:
        everything = len(self._optimizers.all)
        if not self._updated:
            self.count += 1
            self._accounts.add_step(self._batch)
        self._steps_batches_again |= len(self._updated) == everything
        self._updated.update(choice)
        # Where more updates may follow, the round's end waits until the loop advances.
        if len(self._updated) == everything and not self._steps_batches_again:
            self._strategy.end_round_if_due(self._epoch, self.count)

    def _describe_pass(self, loss_fn: LossFunction, buffers: BufferMerger) -> Pass:
        batch, pass_id = self._batch, PassId(self._epoch, self._batch.number, self._passes)
        # The loss's true count is known only after the reduction. It is mostly the samples, so
        # dividing by those now saves a pass over the gradient then.
        divisor = batch.global_samples
        if self._strategy.replica.singleton:
            divisor = batch.samples or 1
        scale, first = self._precision.scale, self._strategy.first_micro_batch(batch)
        age, seed = self._age, self._seed
        return Pass(pass_id, age, batch, loss_fn, scale, divisor, first, buffers, seed, [], [])

    def _deadline_after(self, error: Exception | None) -> AbstractContextManager[None]:
        """The others may be waiting for this worker in a collective of the model's own."""
        watchdog = self._world.job.watchdog
        return watchdog.failing_unless_done(error) if error and watchdog else _NO_DEADLINE

    def _shared(self, error: Exception | None) -> Exception | None:
        try:
            failures.raise_on_all(self._strategy.replica, "step", error)
        except Exception as raised:
            error = raised
        return error

    def _abandon(self, this: Pass, choice: Choice, error: Exception) -> None:
        this.buffers.undo()
        self._optimizers.discard(choice)
        if self._strategy.end_failed_pass(error):
            self._accounts.add_failed(this, self.count + (not self._updated))
            self._passes += 1
            self._count_update(choice)

    def _setup_for(self, choice: Choice) -> _Setup:
        """Made anew whenever the user has frozen, unfrozen or added parameters."""
        parameters, setup = self._optimizers.parameters(choice), self._setups.get(choice)
        if setup is None or setup.ids != list(map(id, parameters)):
            trained = self._optimizers.prepare(choice)
            buffers = BufferMerger(trained.model, self._buffer_rules, self._strategy.replica)
            reducer = self._strategy.make_reducer(trained.parameters, buffers.sizes)
            if setup:
                reducer.load_state_dict(setup.reducer.state_dict(), own=True)
            elif choice in self._restored:
                reducer.load_state_dict(self._restored.pop(choice), self._own_states)
            ids, dtype = list(map(id, parameters)), flat_dtype(parameters)
            loss = self._make_loss(
                trained._replace(parameters=self._strategy.in_a_pass(trained.parameters))
            )
            self._setups[choice] = _Setup(ids, dtype, loss, reducer, buffers)
        return self._setups[choice]

    def save(self, snapshot: Snapshot) -> None:
        made = {choice: setup.reducer.state_dict() for choice, setup in self._setups.items()}
        snapshot.shared["steps"], snapshot.own["passes"] = self.count, self._restored | made
        snapshot.shared["steps_batches_again"] = self._steps_batches_again

    def select(self, restored: Restored) -> None:
        # A replica's reducers must agree, also where it is made of other workers than before.
        if not restored.resized and restored.manifest["replicas"] > 1:
            restored.own["passes"] = restored.workers[self._strategy.replica.members[0]]["passes"]
        for state in restored.own["passes"].values() if restored.resized else ():
            state.pop("residual", None)

    def load(self, restored: Restored) -> None:
        self._own_states = not restored.resized and restored.manifest["replicas"] == 1
        self.count, self._restored = restored.shared["steps"], restored.own["passes"]
        self._steps_batches_again = restored.shared.get("steps_batches_again", False)
