"""Layers that exchange values within a pass: `nn.SyncBatchNorm`, and the user's own calls."""

import math
import sys
import traceback
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from instep.comm.group import Group
from instep.errors import UsageError
from instep.parallel import sync_batch_norm
from instep.step.context import Hook, Pass
from instep.world import World

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


def is_users_collective(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename != dist.distributed_c10d.__file__ or not code.co_name.startswith(
        _COLLECTIVES
    ):
        return False
    modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
    caller = next((name for name in modules if not name.startswith("torch.distributed")), "")
    return not caller.startswith("instep.comm")


class SyncBatchNorms(Hook):
    """Replaces the layers' `forward` for the length of a pass."""

    def __init__(self, world: World, replica: Group, model: nn.Module) -> None:
        self._world, self._replica = world, replica
        self._layers = [each for each in model.modules() if isinstance(each, nn.SyncBatchNorm)]

    def begin(self, this: Pass) -> bool:
        self.wakes_at = 0 if self._layers else math.inf
        if not any(e.training or e.running_mean is None for e in self._layers):
            return False
        mine = sum(bool(each.samples) for each in this.batch.micro_batches)
        # The most micro-batches of any worker, and a bit for each worker that has one.
        most, busy = mine, 1 << self._world.rank
        if not self._replica.singleton:
            most, busy = self._world.group.combine(
                "step", (mine, busy * bool(mine)), lambda a, b: (max(a[0], b[0]), a[1] | b[1])
            )
        if most > 1:
            share = -(-this.batch.global_samples // self._world.size)
            raise UsageError(
                f"SyncBatchNorm needs the whole global batch at once, but a worker has "
                f"{most} micro-batches. Leave out micro_batch or raise it to {share}, or "
                "use more workers. Or use plain BatchNorm, whose group is the micro-batch."
            )
        ranks = [rank for rank in self._replica.members if busy >> rank & 1]
        add_up = partial(self._replica.among(ranks).add_up, "SyncBatchNorm")
        for layer in self._layers:
            vars(layer)["forward"] = partial(sync_batch_norm.forward, layer, add_up, this.shared)
        return True

    def end_micro_batches(self) -> Sequence[int]:
        for layer in self._layers:
            del layer.forward
        return ()


class UnevenCollectives(Hook):
    """Stops a pass before a call that a worker with fewer micro-batches would never join.

    It watches only the first step whose micro-batches do not divide by the workers.
    """

    def __init__(self, world: World) -> None:
        self._workers, self._cleared = world.size, False

    def begin(self, this: Pass) -> bool:
        self._micro_batches = this.batch.global_micro_batches
        if self._cleared or not self._micro_batches % self._workers or sys.getprofile():
            self.wakes_at = math.inf
            return False
        sys.setprofile(self._on_call)
        return True

    def _on_call(self, frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and is_users_collective(frame):
            raise UsageError(
                f"The pass calls torch.distributed.{frame.f_code.co_name}, which every worker must "
                f"join, but this step's {self._micro_batches} micro-batches do not divide among "
                f"the {self._workers} workers. Choose global_batch and micro_batch so that they "
                "do, with drop_last=True. For a loss over all rows, use instep.GlobalLoss."
            )

    def end_micro_batches(self) -> Sequence[int]:
        sys.setprofile(None)
        return ()

    def after_reduction(self, applied: bool | torch.Tensor, equal: bool) -> None:
        self._cleared = True
