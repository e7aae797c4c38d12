"""The faster form of each thing in the engine's `Shortcuts`."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from instep.speedups import adam, indexing, sgd
from instep.speedups.capture import Capture
from instep.speedups.kernels import FasterPooling
from instep.speedups.tuning import Tuning
from instep.tensors import shards
from instep.topology import hardware
from instep.world import World


class Speedups(Tuning):
    def __init__(
        self, world: World, model: nn.Module, optimizers: Sequence[Optimizer], tune: bool
    ) -> None:
        super().__init__(world, model, optimizers, tune)
        on_cpu = world.device.type == "cpu"
        self._pooling = FasterPooling() if on_cpu else None
        if on_cpu and not shards.has_shards(model):  # `shard` has its own setting.
            hardware.keep_freed_memory()

    def step(self, optimizer: Optimizer) -> None:
        if self._world.exact or not adam.step_fused(optimizer):
            sgd.step_any(optimizer)

    def leave_pass(self) -> None:
        super().leave_pass()
        if self._pooling:
            self._pooling.count_pass()

    def replayer(self, modules: nn.Module) -> Capture:
        return Capture(self._world, modules)

    def batch_indexer(self, dataset: Any, rows: Any) -> Any:
        return indexing.indexer(dataset, rows) if self._is_wanted else None
