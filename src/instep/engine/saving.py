"""An engine's state as one dict, for a script that writes its own checkpoints."""

import copy
from typing import Any

from instep.base.state import Restored, Snapshot
from instep.engine.parts import Parts
from instep.errors import CheckpointError
from instep.parallel.sync import AllReduce
from instep.tensors import nested, weights


def state_dict(parts: Parts) -> dict[str, Any]:
    world, sync, snapshot = parts.world, parts.options.sync, Snapshot(keeps_shared=True)
    parts.save(snapshot)
    if parts.strategy.replicas > 1:  # The script saves one replica's model, and not the job's.
        with parts.strategy.averaged("state_dict"):
            snapshot.shared |= parts.replica.weights(copy=True)
        optimizers = [each.state_dict() for each in parts.replica.optimizers]
        parts.save_replica(snapshot, parts.replica.weights() | {"optimizers": optimizers})
    workers = [snapshot.own] * world.size
    if not isinstance(sync, AllReduce) or sync.compress or parts.carried.is_used:
        workers = world.group.gather("state_dict", snapshot.own)
    state = {"manifest": snapshot.manifest | {"sync": repr(sync)}, "shared": snapshot.shared}
    return nested.map_tensors(state | {"workers": workers}, lambda t: t.to("cpu", copy=True))


def load_state_dict(parts: Parts, state: dict[str, Any]) -> None:
    world, state = parts.world, copy.deepcopy(state)
    if not isinstance(state, dict) or "workers" not in state:
        raise CheckpointError("This is not what Engine.state_dict returned.")
    if (saved := state["manifest"]["sync"]) != repr(parts.options.sync):
        raise CheckpointError(f"The state is of {saved}, and this engine has {parts.options.sync}.")
    manifest, shared, workers = state["manifest"], state["shared"], state["workers"]
    resized = len(workers) != world.size
    own = dict(workers[0 if resized else world.rank])
    restored = Restored("the state", "the state", manifest, shared, own, resized, workers, ())
    parts.select(restored)
    parts.select_replica(restored)
    if "model" in shared:
        parts.replica.load_weights(shared)
    for optimizer, saved in zip(
        parts.replica.optimizers, shared.get("optimizers", ()), strict=False
    ):
        optimizer.load_state_dict(saved)
        weights.match_strides(optimizer)
    parts.load(restored)
