"""Modules that a pass runs and the engine was not given, such as a criterion in a closure."""

import math
import warnings
from collections.abc import Sequence
from operator import or_
from typing import Any

import torch
from torch import nn

from instep import internals
from instep.comm.collectives.group import Group
from instep.engine.hooks import Hook, Pass
from instep.errors import UsageError
from instep.tensors import checksums
from instep.tracebacks import current_line

_WATCHED_STEPS = 2
# A moving average moves all of a teacher's parameters, so the small ones show it.
_MOST_ELEMENTS = 1 << 16


class OutsideModules(Hook):
    """Refuses one that a pass changes, since each worker would keep changes of its own."""

    def __init__(self, group: Group, known: nn.Module) -> None:
        self._group, self._known = group, known
        self._met: list[nn.Module] = []

    def begin(self, this: Pass) -> bool:
        if this.age > _WATCHED_STEPS or this.batch.global_micro_batches < 2:
            self.wakes_at, self._met = math.inf, []
            return False
        self._seen: dict[nn.Module, list[int] | None] = dict.fromkeys(self._known.modules())
        # From a module's second pass on, since a teacher is updated before it is called.
        self._weights = [(each, _weights(each)) for each in self._met]
        self._quiet = warnings.catch_warnings()
        self._quiet.__enter__()
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        self._handle = nn.modules.module.register_module_forward_pre_hook(self._before_call)
        return True

    def _before_call(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and module not in self._seen:
            self._seen[module] = _buffers(module)

    def end_micro_batches(self) -> Sequence[int]:
        self._handle.remove()
        self._quiet.__exit__(None, None, None)
        return ()

    def check(self, equal: bool) -> None:
        seen, self._seen = self._seen.items(), {}
        self._met = [each for each, before in seen if before is not None]
        moved = [each for each, before in seen if before and before != _buffers(each)]
        for each, before in self._weights:
            now = _weights(each)
            moved += [each for key in before.keys() & now.keys() if before[key] != now[key]]
        changed, self._weights = {type(each).__name__ for each in moved}, []
        if changed := self._group.combine("step", changed, or_):
            raise UsageError(
                f"The pass changes the buffers or weights of a {min(changed)} that is no part of "
                "the model, so each worker would keep changes of its own. Name the module that "
                "holds it in Trainer's state, as in state={\"critic\": critic}, or in Engine's "
                f"modules. If it is frozen, call its eval(). Found at {current_line()}."
            )


def _buffers(module: nn.Module) -> list[int]:
    # A replay must not record the reading of these values.
    with internals.outside_dispatch_modes():
        names = internals.persistent_buffers(module)
        return checksums.of_tensors(getattr(module, name) for name in names)


def _weights(module: nn.Module) -> dict[int, int]:
    """By identity, since sharding and offloading put other tensors in a parameter's place."""
    if getattr(module, "max_norm", None):  # Each worker scales the rows that it reads.
        return {}
    plain = filter(checksums.is_plain, module.parameters(recurse=False))
    small = [each for each in plain if each.numel() <= _MOST_ELEMENTS]
    with internals.outside_dispatch_modes():
        return dict(zip(map(id, small), checksums.of_tensors(small), strict=True))
