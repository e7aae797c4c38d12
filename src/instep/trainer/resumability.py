"""The script around the loop: what a resume would forget, or do twice."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from instep import internals
from instep.base import rng
from instep.checkpoint.run_state import UserState, state_of
from instep.engine.engine import Engine
from instep.errors import UsageError, name_some
from instep.parallel.buffers import SavedNumbers
from instep.tensors import checksums
from instep.tracebacks import current_line, is_users

_DEEPEST = 4


class Resumability:
    """All methods are local."""

    def __init__(self, engine: Engine, state: Mapping[str, Any], user_state: UserState) -> None:
        self._device, self._model = engine.world.device, engine.model
        self._optimizers, self._state = engine.parts.replica.optimizers, state
        self._user_state = user_state
        #: The script's schedulers, each with its place when the training began.
        self._schedulers: dict[Any, int] = {}

    def checksums(self) -> dict[str, int]:
        """Of what is too large to copy, by what a message calls it."""
        found = {"the model": checksums.of_value(checksums.of_model(self._model, own_rows=True))}
        large = {k: v for k, v in self._state.items() if isinstance(v, nn.Module | Optimizer)}
        return found | {f"state[{k!r}]": checksums.of_value(state_of(v)) for k, v in large.items()}

    def changed_since(self, before: Mapping[str, int]) -> list[str]:
        return [name for name, value in self.checksums().items() if before.get(name) != value]

    def trained_state(self) -> Iterator[Any]:
        """The parameters, and the values of the optimizers' state."""
        yield from self._model.parameters()
        for state in (state for each in self._optimizers for state in each.state.values()):
            yield from state.values() if isinstance(state, dict) else ()

    def before_top(self) -> Callable[[], None]:
        """For a resume in mid-epoch. The result undoes what the code above the batch loop does.

        That code has run for this epoch before, and the checkpoint has its effects.
        """
        groups = [group for each in self._optimizers for group in each.param_groups]
        settings = [copy.deepcopy({k: v for k, v in g.items() if k != "params"}) for g in groups]
        small = {k: v for k, v in self._state.items() if not isinstance(v, nn.Module | Optimizer)}
        states = {name: copy.deepcopy(state_of(value)) for name, value in small.items()}
        generators, before = rng.get_state(self._device), self.checksums()
        numbers = SavedNumbers(self._model.modules())

        def undo() -> None:
            now = [group for each in self._optimizers for group in each.param_groups]
            changed = self.changed_since(before) + ["the optimizer"] * (len(now) != len(groups))
            if changed:
                raise UsageError(
                    f"The epoch goes on from its middle, but the code above {current_line()} has "
                    f"run again, and changed {name_some(changed)} a second time. Put that code "
                    "under `if not epoch.resumed:`."
                )
            for group, saved in zip(now, settings, strict=True):
                group.update(saved)
            self._user_state.put_back(states)
            numbers.restore()
            rng.set_state(generators, self._device)

        return undo

    def check_schedulers(self) -> None:
        """Refuse a checkpoint that would lack a scheduler which has been stepped."""
        saved = [each for value in self._state.values() for each in _reachable(value, _DEEPEST)]
        self._schedulers = dict.fromkeys(self._among(_variables()), 0) | self._schedulers
        kept = self._among(saved)
        # An exponential decay needs only the rate, which the optimizer holds.
        lost = [
            type(each).__name__
            for each, began_at in self._schedulers.items()
            if each not in kept and getattr(each, "last_epoch", 0) != began_at
            if type(each) is not lr_scheduler.ExponentialLR
        ]
        seen = {each.optimizer for each in (*kept, *self._schedulers)}
        for optimizer, rates in zip(self._optimizers, self._first_rates, strict=True):
            is_hidden = internals.has_scheduler(optimizer) and optimizer not in seen
            lost += ["scheduler"] * (is_hidden and _rates(optimizer) != rates)
        if lost:
            raise UsageError(
                f"The {lost[0]} that sets the rate is not in `state`, so a resume would start it "
                'again. Make it before the Trainer, and pass state={"scheduler": scheduler}. '
                f"Found at {current_line()}."
            )

    def note_start(self) -> None:
        """Call it once the checkpoint has loaded."""
        self._first_rates = list(map(_rates, self._optimizers))
        self._schedulers = {
            each: getattr(each, "last_epoch", 0) for each in self._among(_variables())
        }

    def _among(self, values: list[Any]) -> list[Any]:
        found = (each for each in values if issubclass(type(each), lr_scheduler.LRScheduler))
        return [each for each in found if each.optimizer in self._optimizers]


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _variables() -> list[Any]:
    """The script's. They alone show a `ReduceLROnPlateau`, which leaves the optimizer no mark."""
    stack = traceback.walk_stack(sys._getframe())
    frames = [frame for frame, _ in stack if is_users(frame.f_code.co_filename)]
    return [value for frame in frames for value in (frame.f_globals | frame.f_locals).values()]


def _reachable(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and not isinstance(value, nn.Module | Optimizer):
        inner = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        for item in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _reachable(item, depth - 1)
