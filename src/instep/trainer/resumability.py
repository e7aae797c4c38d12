"""The script around the loop: what it has changed, and what a resume would do twice."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from instep.base import rng
from instep.checkpoint.run_state import UserState, state_of
from instep.engine.engine import Engine
from instep.errors import UsageError, name_some
from instep.parallel.buffers import SavedNumbers
from instep.tensors import checksums
from instep.tracebacks import current_line


class Resumability:
    """All methods are local."""

    def __init__(self, engine: Engine, state: Mapping[str, Any], user_state: UserState) -> None:
        self._device, self._model = engine.world.device, engine.model
        self._optimizers, self._state = engine.parts.replica.optimizers, state
        self._user_state = user_state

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
