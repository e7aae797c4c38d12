"""Writing the live model's weights. A sharded model's are gathered one tensor at a time."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from instep.comm.collectives.failures import on_all
from instep.storage import exporting
from instep.storage.tensor_files import TensorType
from instep.tensors import shards
from instep.world import World

Write = Callable[[exporting.Described, exporting.Fetch], None]


def export(
    world: World, call: str, state: Mapping[str, Any], name: str, write: Write | None
) -> None:
    """Every worker must call it, and those with a `write` make the file `name`."""
    described = {
        key: TensorType.of(value) if shards.is_shard(value) else _on_cpu(value) if write else None
        for key, value in state.items()
    }
    order = exporting.order(name, described)
    gathering(world, call, state, order, write and partial(write, described))


def gathering(
    world: World,
    call: str,
    state: Mapping[str, Any],
    order: Sequence[str],
    write: Callable[[exporting.Fetch], None] | None,
) -> None:
    """Every worker must call it. `write` fetches the whole tensors in that `order`."""
    waiting = iter(order)

    def fetch(key: str) -> torch.Tensor:
        expected = next(waiting)
        assert key == expected, "the workers gather in one order"
        whole = shards.whole(state[key], call)
        assert whole is not None
        return whole

    def attempt() -> None:
        try:
            if write:
                write(fetch)
        finally:  # Also after a failure, since the others wait in each gather.
            for key in waiting:
                shards.whole(state[key], call, wanted=False)

    on_all(world.group, call, attempt)


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value
