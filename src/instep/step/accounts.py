"""What a pass leaves behind: its row in the log, its share of a round, or an error for a NaN."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from instep.data.plan import LocalBatch
from instep.errors import NonFiniteError
from instep.parallel.backlog import Backlog
from instep.parallel.reducer import Numbers, Totals, Unread
from instep.parallel.strategy import Strategy
from instep.step.context import Pass
from instep.step.outcome import Known, OnDevice, Outcome, Weights
from instep.step.precision import Precision
from instep.tracking.meter import Meter
from instep.tracking.metrics_log import MetricsLog, Row
from instep.world import World

_NO_TENSOR = torch.empty(0, device="cpu")


@dataclass
class Accounts:
    """`number` is the step that a pass belongs to."""

    _world: World
    _strategy: Strategy
    _precision: Precision
    _log: MetricsLog
    _meter: Meter
    _backlog: Backlog
    _skips_nonfinite: bool

    def outcome(self, totals: Totals, this: Pass) -> Outcome:
        # A replica's `Sum` is over its share of the batch, and the replicas are averaged.
        is_share = self._strategy.replica.size < self._world.size and totals.samples
        factor = this.batch.global_samples / totals.samples if is_share else 1
        weights = Weights(this.divisor, factor, totals.samples, this.scale)
        if isinstance(totals.numbers, Unread):
            return OnDevice(totals.numbers, weights)
        return Known(totals.numbers, weights)

    def add(
        self,
        totals: Totals,
        outcome: Outcome,
        this: Pass,
        number: int,
        can_skip: Callable[[], bool],
    ) -> None:
        """`can_skip` tells whether a device skips by itself an update that must not be made."""
        if isinstance(outcome, Known):
            self._check_finite(outcome, this, number, "no update was made")
            self._record(outcome, this, self._log.begin_pass(number, this.id.epoch, this.id.repeat))
            return
        assert isinstance(totals.numbers, Unread)
        row = self._log.begin_pass(number, this.id.epoch, this.id.repeat)
        if not self._strategy.replica.singleton:
            self._world.group.calls.queued = totals.numbers.computed, totals.numbers.exchanged
        # Without the batch and the hooks, whose tensors would stay on the device a step longer.
        lean = this._replace(batch=this.batch._replace(micro_batches=[]), hooks=[], shared=[])
        unread = totals.numbers._replace(losses={}, check=_NO_TENSOR)  # They hold the flat buffer.
        self._backlog.add(
            partial(self._add_late, unread, outcome.weights, lean, number, row, can_skip())
        )

    def add_failed(self, this: Pass, number: int) -> None:
        self._log.begin_pass(number, this.id.epoch, this.id.repeat)["skipped"] = True
        self._strategy.end_pass({}, 0)

    def add_step(self, batch: LocalBatch) -> None:
        self._meter.add_step(batch.global_samples, batch.samples)

    def _add_late(
        self, unread: Unread, weights: Weights, this: Pass, number: int, row: Row, is_guarded: bool
    ) -> None:
        replica = self._strategy.replica
        with replica.calls("step", shared=False):
            numbers: Numbers = unread.read()
            # The host has mostly waited for its own device, which is no waiting for the others.
            exchanging = unread.exchanged.seconds_since(unread.computed)
            replica.calls.count_as(0 if replica.singleton else exchanging)
        outcome = Known(numbers, weights)
        self._record(outcome, this, row)
        remedy = 'With fused=True, or on_nonfinite="skip", the optimizer would have made none'
        made = (
            "no update was made"
            if is_guarded
            else "its update is in the weights, and in no checkpoint"
        )
        self._check_finite(outcome, this, number, f"{made}. A GPU reports that a step later")
        if not outcome.count and not is_guarded:
            self._world.warn(
                "nothing to learn",
                f"step {number} had nothing to average, and the optimizer made an update from a "
                f"gradient of zeros. {remedy}.",
            )

    def _record(self, outcome: Known, this: Pass, row: Row) -> None:
        self._strategy.end_pass(outcome.numbers.sums, outcome.count if outcome.finite else 0)
        if not outcome.finite:
            row["skipped"] = True
        if not this.id.repeat:
            self._meter.add_loss(outcome.loss * outcome.count, outcome.count)

    def _check_finite(self, outcome: Known, this: Pass, number: int, consequence: str) -> None:
        what, gradient_is_finite = "loss", outcome.numbers.gradient_is_finite
        if math.isfinite(outcome.loss):
            what = "gradient"
            count_per_sample = outcome.count / this.divisor
            was_scaled = self._precision.update_scale(not gradient_is_finite, count_per_sample)
            if gradient_is_finite or was_scaled:
                return
        if not self._skips_nonfinite:
            hint = " If a micro-batch can have nothing to average, return Mean(loss, count)."
            raise NonFiniteError(
                f"The {what} is NaN or infinite at step {number} (epoch {this.id.epoch}, batch "
                f"{this.id.batch}); {consequence}. Check the data and the learning rate, or pass "
                f'on_nonfinite="skip".{hint * (what == "loss")}'
            )
