"""What the adapters share. A framework's loop goes through all micro-batches on every worker.

At a step's first one, the workers run the whole step between them. The loop is then handed one
micro-batch's outcome after another, as if it had run each itself.
"""

import copy
import dataclasses
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

import instep
from instep.adapters.adding import only_adds
from instep.adapters.attributes import Path
from instep.adapters.effects import Effects, Outcome

#: Runs the micro-batch of that number in the step. Returns its loss and its result.
Run = Callable[[int], tuple[Any, Any]]
STOPPED = 143


class Steps:
    """Making it gives all workers worker 0's `modules`, of which the first is the model."""

    def __init__(
        self,
        world: instep.World,
        modules: Mapping[str, nn.Module],
        watched: Mapping[str, Any],
        rules: Mapping[Path, str],
    ) -> None:
        self.world, self._modules = world, dict(modules)
        together = nn.ModuleDict(modules)
        if any(isinstance(each, nn.SyncBatchNorm) for each in together.modules()):
            raise refusal("SyncBatchNorm", "In one process it is plain BatchNorm, so use that.")
        together.anchor = nn.Parameter(torch.zeros((), device=world.device))
        #: It trains nothing, so it serves before the framework has made an optimizer.
        self.engine = instep.Engine(world, together, torch.optim.SGD([together.anchor]))
        self.effects = Effects(world, watched, together, rules)

    def begin_training(self, optimizer: torch.optim.Optimizer) -> None:
        (_, model), *others = self._modules.items()
        # What becomes of a gradient that is not finite is the framework's affair.
        self.engine = instep.Engine(
            self.world, model, optimizer, modules=dict(others), on_nonfinite="skip"
        )
        self._optimizer, self._trained = optimizer, 0
        _keep_metrics_local()

    def deal(self, count: int) -> tuple[range, ...]:
        return self.engine.deal(count)

    def train(self, done: int, step: Any, run: Run, wrapper: str | None) -> list[Outcome]:
        """`run` calls `backward` itself. Afterwards `.grad` has the sum over the micro-batches.

        `wrapper` names the script's own method around that call, if it has one.
        """
        own: dict[int, Outcome] = {}
        zero = torch.zeros((), device=self.world.device)

        def recorded(number: int) -> torch.Tensor:
            own[number] = self.effects.record(partial(run, number))
            return zero

        self.engine.seek(done)
        start = self.effects.begin()
        with self.engine.open_pass(step) as this:
            for number in this:
                if wrapper:  # It may use `.grad`, which `collect` empties during the backward pass.
                    recorded(number)
                this.collect(zero.clone if wrapper else partial(recorded, number))
        self._trained += 1
        mine: list[Outcome] | str
        try:
            mine = [self._completed(own[number], partial(run, number)) for number in own]
            # At gaps that double. A step's first micro-batch has no earlier one.
            if wrapper and self._trained.bit_count() == 1 and (last := max(own, default=0)):
                self._require_adding(partial(run, last), wrapper)
        except instep.UsageError as error:
            mine = str(error)
        shares = self.world.gather(mine, to_device=True)
        if refusals := [each for each in shares if isinstance(each, str)]:
            raise instep.UsageError(refusals[0])
        return [dataclasses.replace(one, start=start) for each in shares for one in each]  # type: ignore[type-var, misc]

    def _completed(self, outcome: Outcome, run: Callable[[], Any]) -> Outcome:
        put_back = self.take_gradients() if self.effects.needs_a_trial(outcome) else None
        outcome = self.effects.complete(outcome, run)
        if put_back:
            put_back()
        return outcome

    def _require_adding(self, run: Callable[[], Any], wrapper: str) -> None:
        earlier = {each: found for each, found in self._gradients().items() if found is not None}
        put_back = self.take_gradients()
        adds = only_adds(self.world, partial(self.effects.record, run), earlier)
        put_back()
        if not adds:
            raise refusal(
                f"a {wrapper} that depends on the earlier micro-batches' gradient",
                "They run at the same time. Change the step's gradient just before the update: in "
                "a callback's on_pre_optimizer_step, or in Lightning's on_before_optimizer_step. "
                "For a micro-batch's own gradient, call torch.autograd.grad.",
            )

    def _gradients(self) -> dict[torch.Tensor, Any]:
        trained = (each for group in self._optimizer.param_groups for each in group["params"])
        return {each: each.grad for each in (*self.engine.model.parameters(), *trained)}

    def take_gradients(self, copies: bool = False) -> Callable[[], None]:
        """Leaves `.grad` empty, and returns a function that puts them back."""
        # The next pass writes into their memory.
        taken = fresh(self._gradients()) if copies else self._gradients()
        for parameter in taken:
            parameter.grad = None

        def put_back() -> None:
            for parameter, gradient in taken.items():
                parameter.grad = gradient

        return put_back

    def evaluate(self, done: int, step: Any, run: Run) -> list[Outcome]:
        def outcome(_: Any, number: int) -> Outcome:
            return self.effects.complete(self.effects.record(each := partial(run, number)), each)

        if not step.first:
            # Its epoch counts the evaluations outside the training, each of which draws anew.
            self.engine.seek(done + (step.epoch << 32))
        _keep_metrics_local()
        start = self.effects.begin()
        outcomes = self.engine.map(outcome, _numbers_of(step), start=step.first)
        return [dataclasses.replace(each, start=start) for each in outcomes]

    def evaluated_at_once(self) -> int:
        """Every worker holds the outputs of so many batches."""
        return 2 * self.world.size


def _keep_metrics_local() -> None:
    """Each worker's torchmetrics see all batches, so they must not be added up."""
    if torchmetrics := sys.modules.get("torchmetrics"):
        torchmetrics.Metric.sync = lambda *_, **__: None


def fresh(batch: Any) -> Any:
    """A copy for a function that may change its batch, and may be run again."""
    if isinstance(batch, MutableMapping):
        made = copy.copy(batch)
        for key, value in batch.items():
            made[key] = fresh(value)
        return made
    if type(batch) in (list, tuple):
        return type(batch)(map(fresh, batch))
    return batch.clone() if isinstance(batch, torch.Tensor) else copy.copy(batch)


def _numbers_of(step: Any) -> Any:
    """The same step, dealt alike, with each micro-batch's number in its place."""
    return dataclasses.replace(step, own={number: number for number in step.own})


def accumulation(
    world: instep.World, stated: int, batch: int | None, global_batch: int | None, setting: str
) -> int:
    """The micro-batches of a step. `setting` is the framework's name for that number."""
    if global_batch is not None:
        if batch is None or global_batch % batch:
            raise instep.UsageError(
                f"global_batch={global_batch} must be a multiple of the trainer's own batch size, "
                f"which is {batch or 'not known'}. Change one of them, or set {setting}."
            )
        stated = global_batch // batch
    if stated < world.size:
        samples = f", or give prepare global_batch={batch * world.size}" if batch else ""
        raise instep.UsageError(
            f"A step has {stated} micro-batch{'es' * (stated > 1)} for {world.size} workers. Set "
            f"{setting}={world.size} or more{samples}. To keep the samples of a step as they are, "
            "lower the batch size by the same factor."
        )
    return stated


def refusal(what: str, remedy: str) -> instep.UsageError:
    return instep.UsageError(
        f"With {what}, instep.prepare cannot give the result of one process. {remedy}"
    )


@contextmanager
def noting_signals(received: list[int]) -> Iterator[None]:
    """SIGTERM and SIGUSR1 only ask for a checkpoint, which all workers take at one step."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGUSR1) if is_main else ()
    before = {each: signal.signal(each, lambda n, _: received.append(n)) for each in numbers}
    try:
        yield
    finally:
        # A scheduler may signal twice, and the late one must not look like a failure.
        for number, handler in () if received else before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def mix_in(instance: Any, mixin: type) -> None:
    """Give it a subclass of its own class, under the same name."""
    kind = type(instance)
    if not issubclass(kind, mixin):
        # The first base decides the layout, which must stay the instance's.
        bases = type(kind.__name__, (kind,), {}), mixin, kind
        instance.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
