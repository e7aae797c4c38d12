"""Checks on the script around the loop, for what a resume would forget or do twice."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler

from instep import checksums
from instep.checkpoint.run_state import state_of
from instep.errors import name_some
from instep.tracebacks import current_line
from instep.world import World

_DEEPEST = 4


class Resumability:
    """All methods are local."""

    def __init__(
        self, world: World, model: nn.Module, optimizers: Sequence[Optimizer], state: Mapping
    ) -> None:
        self._world, self._model, self._optimizers, self._state = world, model, optimizers, state

    def checksums(self) -> dict[str, int]:
        """Of what a script can change between two steps, by what a message calls it."""
        found = {"the model": checksums.of_value(checksums.of_model(self._model, own_rows=True))}
        for group in (group for each in self._optimizers for group in each.param_groups):
            for key in group.keys() - {"params"}:
                name = f"the optimizer's {key}"
                found[name] = checksums.of_value([found.get(name), group[key]])
        states = {f"state[{name!r}]": state_of(value) for name, value in self._state.items()}
        return found | {name: checksums.of_value(value) for name, value in states.items()}

    def trained_state(self) -> Iterator[Any]:
        """The parameters, and the values of the optimizers' state."""
        yield from self._model.parameters()
        for state in (state for each in self._optimizers for state in each.state.values()):
            yield from state.values() if isinstance(state, dict) else ()

    def changed_since(self, before: Mapping[str, int]) -> list[str]:
        return [name for name, value in self.checksums().items() if before.get(name) != value]

    def check_top_of_epoch(self, before: Mapping[str, int], epoch: int) -> None:
        if changed := self.changed_since(before):
            self._world.warn(
                "top of epoch",
                f"epoch {epoch} goes on from its middle, but the code above {current_line()} has "
                f"run again, and changed {name_some(changed)} a second time. Put that code under "
                "`if not epoch.resumed:`.",
            )

    def check_schedulers(self) -> None:
        saved = {id(each) for value in self._state.values() for each in _reachable(value, _DEEPEST)}
        for holder in gc.get_referrers(*self._optimizers) if self._world.is_main else ():
            # An object's attributes may be in a dict of their own.
            owners = gc.get_referrers(holder) if _is_attributes(holder) else [holder]
            for owner in owners:
                if id(owner) not in saved and self._keeps_state(owner):
                    self._world.warn(
                        "scheduler",
                        f"the {type(owner).__name__} that sets the rate is not in `state`, "
                        'so a resume would start it again. Pass state={"scheduler": scheduler} to '
                        f"Trainer. Found at {current_line()}.",
                    )

    def _keeps_state(self, owner: Any) -> bool:
        # An exponential decay needs only the rate, which the optimizer holds.
        is_scheduler = issubclass(type(owner), lr_scheduler.LRScheduler)
        is_ours = is_scheduler and any(owner.optimizer is each for each in self._optimizers)
        return is_ours and type(owner) is not lr_scheduler.ExponentialLR


def _is_attributes(holder: Any) -> bool:
    return type(holder) is dict and "optimizer" in holder and "last_epoch" in holder


def _reachable(value: Any, depth: int) -> Iterator[Any]:
    yield value
    if depth and not isinstance(value, nn.Module | Optimizer):
        inner = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", {})
        for item in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _reachable(item, depth - 1)
