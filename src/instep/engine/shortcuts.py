"""The engine's one door to `speedups/`. With INSTEP_SPEEDUPS=0 it stays shut.

`Shortcuts` has the plain way to do each thing. Without the faster ways, only rounding changes.
"""

import os
from collections.abc import Callable, Hashable, Sequence
from importlib import import_module
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from instep.base.state import Restored, Snapshot
from instep.world import World


class Replayer(Protocol):
    def run(
        self,
        kind: Hashable,
        data: Any,
        seed: Callable[[], None],
        run: Callable[[], Any],
    ) -> Any:
        """What `seed` and then `run` would give. Calls of one `kind` but None may be replayed."""


class Shortcuts:
    #: Whether `tune` has nothing left to choose, and what it has chosen.
    is_tuned = True
    choices: Sequence[str] = ()

    def step(self, optimizer: Optimizer) -> None:
        optimizer.step()

    def enter_pass(self) -> None:
        """What `tune` changes in torch's settings and in the model lasts for one pass."""

    def leave_pass(self) -> None: ...

    def replayer(self, modules: nn.Module) -> Replayer | None:
        return None

    def tune(self, trial: Any, samples: Callable[[], list[Any]], could_capture: bool) -> None: ...

    def batch_indexer(self, dataset: Any, rows: Any) -> Any:
        """A faster way to load a data set's rows, if there is one."""

    def save(self, snapshot: Snapshot) -> None: ...

    def load(self, restored: Restored) -> None: ...


def shortcuts_for(
    world: World, model: nn.Module, optimizers: Sequence[Optimizer], tune: bool
) -> Shortcuts:
    if os.environ.get("INSTEP_SPEEDUPS") == "0":
        return Shortcuts()
    return import_module("instep.speedups.speedups").Speedups(world, model, optimizers, tune)
