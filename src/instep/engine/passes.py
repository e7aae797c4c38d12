"""One backward pass: this worker's micro-batches, and then the reduction over the workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeGuard

import torch

from instep.base import means
from instep.base.batches import LoadFailure, LocalBatch, MicroBatch
from instep.comm.collectives import failures
from instep.engine import losses
from instep.engine.batch_norm import LeftEarly
from instep.engine.global_loss import GlobalLoss
from instep.engine.hooks import LossFunction, Repeat
from instep.engine.listener import HAS_CARRIED, REQUESTS
from instep.engine.parts import Parts
from instep.errors import InstepError, MismatchError, UsageError
from instep.internals import stage
from instep.parallel.reducer import Accumulator, PassEnd, Reduced

_NO_DEADLINE = nullcontext()


def _is_shared(error: BaseException | None) -> TypeGuard[Exception | None]:
    """After a mismatch the others are in another call, and would not join the reduction."""
    return error is None or (isinstance(error, Exception) and type(error) is not MismatchError)


class OpenPass:
    """Every worker must enter it, go through its own micro-batches, and leave it.

    Leaving it puts the global gradient into `.grad` and the global loss into `loss`. An exception
    inside the block is raised on every worker, and nothing of the pass is applied.
    """

    loss: torch.Tensor

    def __init__(
        self, parts: Parts, batch: LocalBatch, optimizer: Any, loss_fn: LossFunction | None
    ) -> None:
        self._parts, self._choice = parts, parts.optimizers.choose(optimizer)
        self._this = parts.describe_pass(self._choice, batch, loss_fn)
        self._setup, parts.forked_rng.own = parts.setups[self._choice], parts.generators_of(loss_fn)

    def __enter__(self) -> "OpenPass":
        self._assigned = self._setup.reducer.accumulate(self._this.batch)
        self._this.buffers.begin(self._this.age)
        self._has_begun = False
        #: Each of this worker's micro-batches, with the place where its gradient is added.
        self.micro_batches = self._each_micro_batch()
        self._parts.shortcuts.enter_pass()
        return self

    def __iter__(self) -> Iterator[int]:
        """The numbers of this worker's micro-batches. The generators are seeded for each."""
        for micro_batch, _ in self.micro_batches:
            self._this.enter(micro_batch)
            yield micro_batch.number

    def backward(self, loss: means.Mean | means.Sum | dict[str, Any]) -> None:
        """Run the current micro-batch's backward pass, from what a `loss_fn` would return."""
        forward = losses.read_forward(losses.stated(loss), None, self._this)
        self.add_values(losses.run_backward(forward, self._this, self._setup.trained, self._into))

    def collect(self, function: Callable[[], torch.Tensor]) -> None:
        """For a framework that runs the backward pass itself, and has scaled its loss already.

        `function` does that for the current micro-batch, and returns the loss. Gradients and
        losses are added over the micro-batches, as for a `Sum`.
        """
        if self._parts.precision.name == "fp16":
            raise UsageError('With precision="fp16" the engine must run the backward pass itself.')
        returned: list[torch.Tensor] = []
        self._into.collect(lambda: returned.append(function()), False)
        self.add_values({means.SUMMED_LOSS: (returned[0].detach().reshape(()), 1)})

    def load(self, micro_batches: Sequence[Any]) -> None:
        """Index this worker's own, each under a seed, since a lazy sequence may draw."""
        this, is_lazy = self._this, type(micro_batches) not in (list, tuple)
        forked = self._parts.forked_rng
        forked.own = [*forked.own, *self._parts.generators_of_lazy(micro_batches)]
        for place, each in enumerate(this.batch.micro_batches):
            if is_lazy:
                this.seed(*this.id, each.number, "load")
            try:
                data = micro_batches[each.number]
            except Exception as error:  # Raised later, since the hooks' start may need all workers.
                data = LoadFailure(error)
            this.batch.micro_batches[place] = each._replace(data=data)

    def begin_running(self, loss_fn: LossFunction) -> losses.Loss:
        """Start the hooks, and return what runs `loss_fn` forward and backward."""
        self._begin_hooks()
        loss = self._setup.two_pass if isinstance(loss_fn, GlobalLoss) else self._setup.one_pass
        loss.begin(self._this)
        return loss

    def add_values(self, values: means.Values) -> None:
        self._values = values
        self._into.add_values(values)

    def _begin_hooks(self) -> None:
        this, self._has_begun = self._this, True
        for hook in self._parts.hooks:
            if hook.wakes_at <= this.age and hook.begin(this):
                this.hooks.append(hook)

    def _each_micro_batch(self) -> Iterator[tuple[MicroBatch, Accumulator]]:
        this = self._this
        if not self._has_begun:
            self._begin_hooks()
        for micro_batch, into in self._assigned:
            self._into, self._values = into, {}
            yield micro_batch, self._into
            for hook in this.hooks:
                hook.after_backward(micro_batch)
            if this.buffers.is_needed:  # The next one starts from the same buffers, on any worker.
                is_first = micro_batch.number == this.first
                this.buffers.collect(self._into, self._samples(micro_batch), this.divisor, is_first)

    def _samples(self, micro_batch: MicroBatch) -> float:
        """Of a micro-batch that the script made, only its loss's count is known."""
        if self._this.batch.cut != "script":
            return micro_batch.samples
        if micro_batch.number in self._this.rows:
            return self._this.rows[micro_batch.number]
        return float(self._values[means.LOSS][1]) if means.LOSS in self._values else 1

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if not self._has_begun and _is_shared(error):
                self._begin_hooks()  # The other workers may be waiting in one of them.
            if error is None and next(self.micro_batches, None):
                raise UsageError("The pass was left before this worker's last micro-batch.")
        except Exception as raised:
            error = raised
        finally:
            self._parts.shortcuts.leave_pass()  # First, or a hook would see what it has changed.
            to_compare = [n for hook in self._this.hooks for n in hook.end_micro_batches()]
            self._parts.forked_rng.__exit__()
            # Otherwise a cycle would keep the batch and the graph until the next collection.
            self._values, self.micro_batches, self._this.loss = {}, iter(()), None
        if _is_shared(error):
            self.close(error, hash(tuple(to_compare)))

    def close(self, error: Exception | None, checksum: int) -> None:
        """Add the workers' gradients and losses, and set `.grad`.

        Afterwards the replica's workers hold the same numbers, so all take the same decision on
        an error, on a NaN, and on a request to stop or save.
        """
        parts, this = self._parts, self._this
        group, listener = parts.strategy.group, parts.position.listener
        can_skip = partial(parts.optimizers.can_skip_on_device, self._choice)
        with stage("reduce"), group.call("step"), self._deadline_after(error):
            reads_now = (parts.may_skip and not can_skip()) or this.buffers.needs_the_host
            requests = listener.requests() | HAS_CARRIED * parts.carried.is_used
            end = PassEnd(this.id, requests, checksum, error is not None, reads_now)
            reduced = self._setup.reducer.reduce(end)
            listener.on_requests(reduced.requests & REQUESTS)
            parts.carried.is_used = bool(reduced.requests & HAS_CARRIED)
            parts.strategy.deferred.catch_up()  # A device has this pass to work on meanwhile.
            error = self._shared(error) if reduced.failed else self._refusal(reduced)
            if error is None:
                outcome = parts.reporter.outcome(reduced, this)
                this.buffers.merge(reduced, this.divisor, outcome.finite)
                for hook in this.hooks:
                    hook.commit(outcome.finite)
        if error is not None:
            self._abandon(error)
            raise error
        if outcome.may_have_gradient:
            self._setup.reducer.set_gradients(outcome.scale)
        parts.optimizers.gradient_ready(self._choice, outcome.applies)
        parts.reporter.report(outcome, this.id, parts.position.current_step, can_skip)
        parts.position.count_pass()
        self.loss = outcome.loss_as(self._setup.dtype, parts.world.device)

    def _deadline_after(self, error: Exception | None) -> AbstractContextManager[None]:
        """The others may be waiting for this worker in a collective of the model's own."""
        watchdog = self._parts.world.job.watchdog
        if error is None or watchdog is None or isinstance(error, LeftEarly):
            return _NO_DEADLINE
        return watchdog.failing_unless_done(error)

    def _shared(self, error: Exception | None) -> Exception | None:
        """The error that all workers raise. One that only follows from another's comes last."""
        group = self._parts.strategy.group
        try:
            failures.raise_on_all(group, "step", None if isinstance(error, LeftEarly) else error)
            failures.raise_on_all(group, "step", error)
        except Exception as raised:
            return raised
        return None

    def _refusal(self, reduced: Reduced) -> Exception | None:
        try:
            self._this.buffers.check(reduced, self._this.batch.global_micro_batches)
            for hook in self._this.hooks:
                hook.check(reduced.equal)
        except (InstepError, Repeat) as error:
            return error
        return None

    def _abandon(self, error: Exception) -> None:
        parts = self._parts
        self._this.buffers.undo()
        for hook in self._this.hooks:
            hook.abandon()
        self._setup.reducer.discard()
        parts.optimizers.discard(self._choice)
        parts.strategy.explain(error)
        # The other replicas have gone on, so this one's step counts as skipped.
        if parts.strategy.replicas > 1 and not isinstance(error, Repeat):
            parts.reporter.report_failed(self._this.id, parts.position.current_step)
            parts.position.count_pass()
            parts.position.count_update(self._choice)
