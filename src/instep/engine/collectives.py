"""Collective calls that the user's own code makes within a pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError
from instep.world import World

_COLLECTIVES = ("all_", "broadcast", "gather", "reduce", "scatter")


class OnCollective(TorchFunctionMode):
    """Within `with`, `action` gets the name of each collective of tensors before it runs."""

    def __init__(self, action: Callable[[str], None]) -> None:
        super().__init__()
        self._action = action

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_distributed = getattr(function, "__module__", None) == dist.distributed_c10d.__name__
        if is_distributed and function.__name__.startswith(_COLLECTIVES):
            self._action(function.__name__)
        return function(*args, **kwargs or {})


class UnevenCollectives(Hook):
    """Stops a pass before a call that a worker with fewer micro-batches would never join.

    It watches only the first step in which the workers have unequal numbers of them.
    """

    def __init__(self, world: World) -> None:
        self._world, self._cleared = world, False

    def begin(self, this: Pass) -> bool:
        self._micro_batches = this.batch.global_micro_batches
        shares = {len(each) for each in this.batch.deal or ()}
        if self._cleared or not (self._micro_batches % self._world.size or len(shares) > 1):
            self.wakes_at = math.inf
            return False
        self._mode = OnCollective(self._refuse).__enter__()
        return True

    def _refuse(self, name: str) -> None:
        if not self._world.group.calls.current.name:  # Otherwise it is one of instep's own.
            raise UsageError(
                f"The pass calls torch.distributed.{name}, which every worker must join, but this "
                f"step's {self._micro_batches} micro-batches do not divide evenly among the "
                f"{self._world.size} workers. Choose global_batch and micro_batch so that they do, "
                "with drop_last=True and balance=False. For a loss over all rows, use "
                "instep.GlobalLoss."
            )

    def end_micro_batches(self) -> Sequence[int]:
        self._mode.__exit__(None, None, None)
        return ()

    def commit(self, applied: object) -> None:
        self._cleared = True
