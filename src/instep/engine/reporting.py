"""What follows a pass: a report to the listener, its share of a round, or an error for a NaN."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch

from instep.base.means import Sums
from instep.device import Readback
from instep.engine.hooks import Pass
from instep.engine.outcome import DeviceOutcome, HostOutcome, Outcome, Weights
from instep.engine.position import Position
from instep.engine.precision import Precision
from instep.errors import NonFiniteError
from instep.parallel.reducer import PassId, PendingSums, Reduced
from instep.parallel.strategy import Strategy
from instep.world import World

_NO_TENSOR = torch.empty(0, device="cpu")


@dataclass
class Reporter:
    """`step` is the number of the step that a pass belongs to."""

    _world: World
    _strategy: Strategy
    _precision: Precision
    _position: Position
    _skips_nonfinite: bool
    #: The whole job's sums of the last pass for which they are known.
    latest: Sums = field(default_factory=dict)

    def outcome(self, reduced: Reduced, this: Pass) -> Outcome:
        # A replica's `Sum` is over its share of the batch, and the replicas are averaged.
        is_share = self._strategy.replicas > 1 and reduced.samples
        factor = this.batch.global_samples / reduced.samples if is_share else 1
        weights = Weights(this.divisor, factor, reduced.samples, this.scale)
        if isinstance(reduced.sums, PendingSums):
            return DeviceOutcome(reduced.sums, weights)
        return HostOutcome(reduced.sums, weights)

    def report(
        self, outcome: Outcome, pass_id: PassId, step: int, can_skip: Callable[[], bool]
    ) -> None:
        """`can_skip` tells whether a device skips by itself an update that must not be made."""
        was_scaled = self._precision.update_scale(
            outcome.loss, outcome.gradient_is_finite, outcome.count / outcome.weights.of_mean
        )
        if isinstance(outcome, HostOutcome):
            self._check_finite(outcome, was_scaled, pass_id, step, "no update was made")
            self._position.listener.on_pass(step, pass_id)
            self._record(outcome, pass_id, step)
            return
        self._position.listener.on_pass(step, pass_id)
        if not self._strategy.group.singleton:
            self._world.group.calls.queued = outcome.sums.computed, outcome.sums.exchanged
        pending = outcome.sums._replace(losses={}, check=_NO_TENSOR)  # They hold the flat buffer.
        weights = outcome.weights._replace(loss_scale=1.0)  # The gradient has been unscaled.
        late = partial(self._report_late, pending, weights, was_scaled, pass_id, step, can_skip())
        self._strategy.deferred.add(late)

    def report_failed(self, pass_id: PassId, step: int) -> None:
        self._position.listener.on_pass(step, pass_id)
        self._position.listener.on_outcome(step, pass_id, math.nan, 0, False)
        self._strategy.end_pass({}, 0)

    def add_sums(self, sums: Sums) -> None:
        self.latest = sums
        self._position.listener.on_sums(sums)

    def _report_late(
        self,
        pending: PendingSums,
        weights: Weights,
        was_scaled: Readback | None,
        pass_id: PassId,
        step: int,
        was_skipped: bool,
    ) -> None:
        group = self._strategy.group
        with group.calls("step", shared=False):
            outcome = HostOutcome(pending.read(), weights)
            # The host has mostly waited for its own device, which is no waiting for the others.
            exchanging = pending.exchanged.seconds_since(pending.computed)
            group.calls.count_as(0 if group.singleton else exchanging)
        self._record(outcome, pass_id, step)
        made = "its update is in the weights, and in no checkpoint"
        made = "no update was made" if was_skipped else made
        late = f"{made}. A GPU reports that a step later"
        self._check_finite(outcome, was_scaled, pass_id, step, late)
        if not outcome.count and not was_skipped:
            raise NonFiniteError(
                f"Step {step} had nothing to average, which a GPU reports a step later, so the "
                f"optimizer was given a gradient of zeros; {made}. Pass fused=True to the "
                'optimizer, or on_nonfinite="skip", and such a step is skipped.'
            )

    def _record(self, outcome: HostOutcome, pass_id: PassId, step: int) -> None:
        count, ok = outcome.count, outcome.finite
        self._position.listener.on_outcome(step, pass_id, outcome.loss, count, ok)
        self._strategy.end_pass(outcome.sums.values, count if ok else 0)

    def _check_finite(
        self,
        outcome: HostOutcome,
        was_scaled: Readback | None,
        pass_id: PassId,
        step: int,
        then: str,
    ) -> None:
        if outcome.finite or (was_scaled and was_scaled.value()):
            return
        what = "gradient" if math.isfinite(outcome.loss) else "loss"
        if not self._skips_nonfinite:
            place = f" (epoch {pass_id.epoch}, batch {pass_id.batch})" * (pass_id.epoch >= 0)
            hint = " If a micro-batch can have nothing to average, return Mean(loss, count)."
            raise NonFiniteError(
                f"The {what} is NaN or infinite at step {step}{place}; {then}. Check the data and "
                f'the learning rate, or pass on_nonfinite="skip".{hint * (what == "loss")}'
            )
