"""The best value of a metric so far, and the weights that gave it, until a checkpoint has them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from instep.base.state import Restored, Snapshot
from instep.checkpoint.keep import Keep, contest
from instep.errors import UsageError
from instep.tensors import shards, weights
from instep.world import World


class Best:
    """Every worker must make the same calls."""

    def __init__(self, world: World, keep: Keep) -> None:
        self._world, self._metric = world, keep.lowest or keep.highest
        self._goal = "lowest" if keep.lowest else "highest"
        self._record: dict[str, Any] | None = None
        #: The training may change the model, or swap it back, before the loop next saves.
        self._weights: dict[str, Any] | None = None
        self._is_saved = self._was_measured = self._has_evaluated = False
        self._data: Any = ()

    @property
    def is_wanted(self) -> bool:
        return self._metric is not None

    def consider_evaluation(
        self, logged: Mapping[str, float], model: nn.Module, steps: int, data: Any, in_loop: bool
    ) -> bool:
        """`logged` has the names of the metrics log. Returns whether it is the best so far.

        After the loop a script often evaluates on other `data`, a test set, which does not count.
        """
        value = logged.get(self._metric or "", logged.get(f"eval/{self._metric}"))
        self._has_evaluated = True
        is_same = list(map(id, data)) == list(map(id, self._data))
        if value is None or not (in_loop or self._record is None or is_same):
            return False
        self._data = data
        return self.consider(value, model, steps)

    def consider(self, value: float, model: nn.Module, steps: int) -> bool:
        if self._metric is None:
            raise UsageError(
                'A score needs to know which way is better. Pass keep=instep.Keep(highest="NAME") '
                "or lowest to Trainer."
            )
        self._was_measured, sign = True, 1 if self._goal == "lowest" else -1
        if math.isnan(value) or (self._record and sign * value >= sign * self._record["value"]):
            return False
        # JSON has no infinity.
        value = max(-1e308, min(value, 1e308))
        self._record = {"metric": self._metric, "goal": self._goal, "value": value, "steps": steps}
        self._weights, self._is_saved = {}, False
        for name, each in weights.live_state_dict(model).items():
            if shards.is_shard(each):
                self._weights[name] = each.detach().clone()
            elif self._world.is_main:
                is_tensor = isinstance(each, torch.Tensor)
                self._weights[name] = each.to("cpu", copy=True) if is_tensor else each
        return True

    def note_progress(self, steps: int) -> None:
        """Until a step is taken, another save replaces the last one, and needs the weights too."""
        if self._is_saved and self._record and steps != self._record["steps"]:
            self._weights = None

    def check_was_measured(self) -> None:
        if self._metric and self._has_evaluated and not self._was_measured and not self._record:
            raise UsageError(
                f"No checkpoint is kept as the best, since no trainer.evaluate gave "
                f"{self._metric!r}. Give Keep a key of the dict that it returns."
            )

    def save(self, snapshot: Snapshot) -> None:
        if self._record:
            snapshot.manifest["best_so_far"] = self._record
        if self._weights is not None:
            snapshot.manifest["best"], snapshot.shared["evaluated"] = self._record, self._weights
            self._is_saved = True

    def select(self, restored: Restored) -> None:
        restored.shared.pop("evaluated", None)

    def load(self, restored: Restored) -> None:
        mine = contest({"metric": self._metric or "", "goal": self._goal})
        self._record = next((each for each in restored.best if contest(each) == mine), None)
