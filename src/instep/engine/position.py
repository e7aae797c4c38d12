"""Where the training is: the step, and the passes and updates made within it."""

from typing import Any

from instep.base import rng
from instep.engine.listener import Listener
from instep.engine.optimizers import Choice
from instep.parallel.reducer import PassId
from instep.parallel.strategy import Strategy


class Position:
    """A loop may say where each step begins, with `begin`, as `Trainer`'s does.

    Otherwise a step ends once every optimizer has made its update, or when one that has gets a
    pass again. So the two updates of a GAN are one step.
    """

    def __init__(self, strategy: Strategy, optimizers: int) -> None:
        self._strategy, self._optimizers = strategy, optimizers
        self.listener = Listener()
        #: The steps trained on, and those that this process has begun, which a resume resets.
        self.steps = self.age = 0
        self.is_stated = self._repeats_updates = False
        self._move_to(-1, 0)

    def begin(self, epoch: int, batch: int) -> None:
        """The calls that follow belong to that batch, and draw by its number."""
        self.is_stated = True
        self._move_to(epoch, batch)

    def seek(self, steps: int) -> None:
        """The calls that follow belong to no batch, and draw by the number of steps."""
        self.steps = steps
        self._move_to(-1, steps)

    def _move_to(self, epoch: int, batch: int) -> None:
        self._epoch, self._batch, self._passes, self._maps = epoch, batch, 0, 0
        self._updated: set[int] = set()
        self._is_new = True

    @property
    def has_updated(self) -> bool:
        return bool(self._updated)

    @property
    def current_step(self) -> int:
        """The number of the step that a pass now belongs to, from 1."""
        return self.steps + (not self._updated)

    def begin_pass(self, choice: Choice) -> PassId:
        if not self.is_stated and not self._updated.isdisjoint(choice):
            self._end_step()
        self.age, self._is_new = self.age + self._is_new, False
        return PassId(self._epoch, self._batch, self._passes)

    def count_pass(self) -> None:
        self._passes += 1

    def next_draws(self, continues: bool = False) -> rng.Key:
        """A key for the seeds of a call without gradients: its own, or the last call's."""
        self._maps += not continues
        return "map", self._epoch, self._batch, self._maps

    def count_update(self, choice: Choice) -> None:
        if not self._updated:
            self.steps += 1
            self.listener.on_step()
        self._repeats_updates |= len(self._updated) == self._optimizers
        self._updated.update(choice)
        if len(self._updated) < self._optimizers:
            return
        if not self.is_stated:
            self._end_step()
        elif not self._repeats_updates:  # Otherwise the loop ends the round, after the last one.
            self._strategy.end_round_if_due(self.steps)

    def _end_step(self) -> None:
        self._strategy.end_round_if_due(self.steps)
        self._move_to(-1, self.steps)

    def state_dict(self) -> dict[str, Any]:
        within = self._epoch, self._batch, self._passes, self._maps, sorted(self._updated)
        state = {"steps": self.steps, "steps_batches_again": self._repeats_updates}
        return state if self.is_stated else state | {"within_step": within}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self._repeats_updates = state["steps"], state.get("steps_batches_again", False)
        within = state.get("within_step", (-1, self.steps, 0, 0, ()))
        self._epoch, self._batch, self._passes, self._maps = within[:4]
        self._updated = set(within[4])
