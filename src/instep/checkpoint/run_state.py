"""The parts that belong to no other object: the run's settings, RNG state and the user's state."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import instep
from instep import checksums, rng
from instep.checkpoint import format1
from instep.checkpoint.parts import Restored, Snapshot
from instep.comm.group import first_difference
from instep.errors import CheckpointError, UsageError, name_some
from instep.world import World

#: The start of a fact's name, for one that comes from the user's `config`.
CONFIG = "the setting "
#: Takes what has changed at a resume, its old value and its new one.
OnChange = Callable[[str, Any, Any], None]


class Settings:
    """What a resume must match. It loads first, so another run's checkpoint changes nothing."""

    def __init__(
        self, world: World, facts: Mapping[str, Any], config_may_change: bool, on_change: OnChange
    ) -> None:
        self._config_may_change = config_may_change
        self._world, self._facts, self._on_change = world, json.loads(json.dumps(facts)), on_change

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest |= {"instep": instep.__version__, "workers": self._world.size}
        snapshot.manifest |= {"arithmetic": self._world.arithmetic(), "facts": self._facts}

    def load(self, restored: Restored) -> None:
        facts, changes = dict(restored.manifest["facts"]), []
        for name in {**facts, **self._facts} if self._config_may_change else ():
            if name.startswith(CONFIG) and facts.get(name) != self._facts.get(name):
                changes.append((name, facts.pop(name, None), self._facts.get(name)))
                facts |= {name: self._facts[name]} if name in self._facts else {}
        if found := first_difference(facts, self._facts):
            raise CheckpointError(
                f"{restored.path.parents[1]} holds another run: {found[0]} was {found[1]} and is "
                f"now {found[2]}. Change that back, or give this run a folder of its own."
            )
        self._world.note(f"resuming at step {restored.manifest['steps']} from {restored.path}")
        for change in changes:
            self._on_change(*change)
        before, now = restored.manifest["arithmetic"], self._world.arithmetic()
        if self._world.exact and before != now:
            self._world.note(
                f"the run computed with {before} and now does with {now}, so its bits will "
                "differ from an unbroken run's."
            )


class RngState:
    """The global generators, from which the user's own code between steps draws."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def save(self, snapshot: Snapshot) -> None:
        snapshot.own["generators"] = rng.get_state(self._device)

    def load(self, restored: Restored) -> None:
        rng.set_state(restored.own["generators"], self._device)


class UserState:
    """What the user named in `state`: objects with a state dict, and dicts.

    Where the workers' copies differ, each keeps its own.
    """

    def __init__(self, world: World, model: nn.Module, objects: Mapping[str, Any]) -> None:
        self._world, self._model, self._objects = world, model, objects
        for name, value in objects.items():
            stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
            if not stateful and not isinstance(value, dict):
                raise UsageError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in "
                    "place. Give it state_dict() and load_state_dict(), or keep it in a dict."
                )
            format1.serialize(state_of(value), f"state[{name!r}]")

    def save(self, snapshot: Snapshot) -> None:
        states = {name: state_of(value) for name, value in self._objects.items()}
        snapshot.shared["state"] = states
        if states and self._world.size > 1:
            mine = {name: checksums.of_value(state) for name, state in states.items()}
            by_worker = self._world.group.gather("checkpoint", mine)
            names = [k for k in states if any(theirs[k] != mine[k] for theirs in by_worker)]
            if names:
                snapshot.own["state"] = {name: states[name] for name in names}

    def load(self, restored: Restored) -> None:
        own = restored.own.get("state", {})
        modules = [self._model, *(v for v in self._objects.values() if isinstance(v, nn.Module))]
        tensors = (t for each in modules for t in (*each.parameters(), *each.buffers()))
        refill = partial(_refill, set(map(_address, tensors)))
        # Dicts are last, since one may refer to a module's tensors.
        for name, value in sorted(self._objects.items(), key=lambda e: isinstance(e[1], dict)):
            load = load_state_dict if hasattr(value, "load_state_dict") else refill
            # Worker 0's own is the shared one, whose tensors are where they were saved.
            is_own = name in own and not restored.resized and not self._world.is_main
            load(value, own[name] if is_own else restored.shared["state"][name])
        if own and restored.resized and restored.manifest["replicas"] == 1:
            self._world.warn(
                "own state",
                f"{name_some(f'state[{name!r}]' for name in own)} differed between the workers, "
                "and on this many all have worker 0's. Keep what rows carry from step to step in "
                "instep.carried(), and change the rest alike on every worker.",
            )


def state_of(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else dict(value)


def load_state_dict(live: Any, saved: Any) -> None:
    live.load_state_dict(saved)
    if not isinstance(live, Optimizer):
        return
    # torch keeps the saved strides, and a fused optimizer reads its state in the parameter's.
    for parameter, state in live.state.items():
        for name, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _address(tensor: torch.Tensor) -> int:
    is_dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return tensor.data_ptr() if is_dense else id(tensor)


def _refill(restored: set[int], live: Any, saved: Any) -> Any:
    """`saved`, in the containers and tensors of `live`, to which the user may hold references.

    A tensor at one of the `restored` addresses is not written to: a dict for the best weights
    often begins with the model's own.
    """
    if isinstance(live, dict) and isinstance(saved, dict):
        items = {key: _refill(restored, live.get(key), item) for key, item in saved.items()}
        live.clear()
        for key, item in items.items():
            live[key] = item
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = [*map(partial(_refill, restored), live, saved), *saved[len(live) :]]
    elif isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved.to(live.device)
        if _address(live) in restored:
            return live if torch.equal(live, saved := saved.to(live.device)) else saved
        live.detach().copy_(saved)
        restored.add(_address(live))
    else:
        return saved
    return live
