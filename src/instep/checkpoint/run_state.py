"""The parts that belong to no other object: the run's settings, RNG state and the user's state."""

import json
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from instep.base import rng
from instep.base.state import Restored, Snapshot
from instep.checkpoint import encoding
from instep.checkpoint.attributes import Attributes
from instep.comm.collectives.group import first_difference
from instep.errors import CheckpointError, UsageError, name_some
from instep.tensors import checksums, shards
from instep.tensors.weights import match_strides
from instep.version import __version__
from instep.world import World

#: The start of a fact's name, for one that comes from the user's `config`.
CONFIG = "the setting "
#: The same for the class of a layer, which is compared only where both runs have the fact.
LAYER = "the layer "
#: Takes what has changed at a resume, its old value and its new one.
OnChange = Callable[[str, Any, Any], None]


class Settings:
    """What a resume must match. It selects first, so another run's tensors are not read."""

    def __init__(
        self, world: World, facts: Mapping[str, Any], override: Collection[str], on_change: OnChange
    ) -> None:
        self._override = override
        self._world, self._facts, self._on_change = world, json.loads(json.dumps(facts)), on_change

    def save(self, snapshot: Snapshot) -> None:
        snapshot.manifest |= {"instep": __version__, "workers": self._world.size}
        snapshot.manifest["time"] = time.time()
        snapshot.manifest |= {"arithmetic": self._world.arithmetic(), "facts": self._facts}

    def select(self, restored: Restored) -> None:
        self._changes(restored.manifest, restored.run)

    def _changes(self, manifest: Mapping[str, Any], run: str) -> list[tuple[str, Any, Any]]:
        """Those that `override` allows. Any other is an error."""
        layers = {name: kind for name, kind in self._facts.items() if name.startswith(LAYER)}
        saved = {
            k: v for k, v in manifest["facts"].items() if k in layers or not k.startswith(LAYER)
        }
        facts, changes = layers | saved, []
        for name in {**facts, **self._facts}:
            kind = "config" if name.startswith(CONFIG) else name
            may_change = ("layers" if name.startswith(LAYER) else kind) in self._override
            if may_change and facts.get(name) != self._facts.get(name):
                changes.append((name, facts.pop(name, None), self._facts.get(name)))
                facts |= {name: self._facts[name]} if name in self._facts else {}
        if found := first_difference(facts, self._facts):
            name, before, now = found
            more = ' To go on with it, pass override=["layers"].' if name.startswith(LAYER) else ""
            raise CheckpointError(
                f"{run} holds another run: {name} was {before} and is now {now}. Change that back, "
                f"or give this run a folder of its own.{more}"
            )
        return changes

    def load(self, restored: Restored) -> None:
        self._world.note(f"resuming at step {restored.manifest['steps']} from {restored.path}")
        for change in self._changes(restored.manifest, restored.run):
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

    def __init__(
        self,
        world: World,
        model: nn.Module,
        objects: Mapping[str, Any],
        attributes: Attributes,
        may_change: bool,
    ) -> None:
        self._world, self._model, self._objects = world, model, objects
        self._attributes, self._may_change = attributes, may_change
        for name, value in objects.items():
            stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
            if not stateful and not isinstance(value, dict):
                raise UsageError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in "
                    "place. Give it state_dict() and load_state_dict(), or keep it in a dict."
                )
            encoding.Encoder(f"state[{name!r}]").encode({"state": state_of(value)})

    def save(self, snapshot: Snapshot) -> None:
        states = {name: state_of(value) for name, value in self._objects.items()}
        snapshot.shared["state"] = states
        snapshot.shared["attributes"] = attributes = self._attributes.to_save()
        if len(self._world.group.first_two("checkpoint", checksums.of_value(attributes))) > 1:
            snapshot.own["attributes"] = attributes
        if states and self._world.size > 1:
            mine = {name: checksums.of_value(state) for name, state in states.items()}
            if names := self._world.group.differing("checkpoint", mine):
                snapshot.own["state"] = {name: states[name] for name in names}
            else:
                snapshot.alike.add("state")

    def select(self, restored: Restored) -> None:
        shared, own = restored.shared["state"], restored.own.pop("state", {})
        if own and restored.resized and restored.manifest["replicas"] == 1 and not self._may_change:
            raise CheckpointError(
                f"{name_some(f'state[{name!r}]' for name in own)} differed between the run's "
                f"{len(restored.workers)} workers, so it has no one value for {self._world.size}. "
                'Resume on as many as before, or pass override=["state"] to give all worker 0\'s. '
                "Keep what rows carry from step to step in instep.carried()."
            )
        # Worker 0's own is the shared one, whose tensors are where they were saved.
        attributes = restored.own.pop("attributes", None)
        if not restored.resized and not self._world.is_main:
            shared |= own
            restored.shared.update({} if attributes is None else {"attributes": attributes})
        like = next(filter(shards.is_shard, self._model.parameters()), None)
        for name, value in ((k, v) for k, v in self._objects.items() if k in shared):
            if isinstance(value, Optimizer):
                held = [p for group in value.param_groups for p in group["params"]]
                cut_optimizer_state(shared[name], held)
            shared[name] = encoding.cut_like(shared[name], state_of(value))
            # A copy of the model's shards that a dict held, such as the best weights so far.
            is_plain = isinstance(value, dict) and like is not None
            for stored in encoding.stored_in(shared[name]) if is_plain else ():
                if stored.entry.get("sharded") and stored.like is None:
                    stored.like = like

    def load(self, restored: Restored) -> None:
        self.put_back(restored.shared["state"])
        modules, refill = self._attributes.modules(), self._refilling()
        for (name, key), value in restored.shared.get("attributes", {}).items():
            if name in modules:
                setattr(modules[name], key, refill(getattr(modules[name], key, None), value))
                self._attributes.restored.add((name, key))

    def _refilling(self) -> Callable[[Any, Any], Any]:
        modules = [self._model, *(v for v in self._objects.values() if isinstance(v, nn.Module))]
        tensors = (t for each in modules for t in (*each.parameters(), *each.buffers()))
        return partial(_refill, set(map(_address, tensors)))

    def put_back(self, states: Mapping[str, Any]) -> None:
        refill = self._refilling()
        # Dicts are last, since one may refer to a module's tensors.
        for name, value in sorted(self._objects.items(), key=lambda e: isinstance(e[1], dict)):
            load = load_state_dict if hasattr(value, "load_state_dict") else refill
            if name in states:
                load(value, states[name])


def state_of(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else dict(value)


def cut_optimizer_state(saved: dict[str, Any], parameters: Sequence[torch.Tensor]) -> None:
    """State with a sharded parameter's shape is to load as shards."""
    states = saved.get("state", {})
    for index, parameter in enumerate(parameters):
        if shards.is_shard(parameter) and index in states:
            encoding.cut_like(states[index], dict.fromkeys(states[index], parameter))


def load_state_dict(live: Any, saved: Any) -> None:
    live.load_state_dict(saved)
    if isinstance(live, Optimizer):
        match_strides(live)


def _address(tensor: torch.Tensor) -> int:
    is_dense = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided
    return shards.local(tensor).data_ptr() if is_dense else id(tensor)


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
    elif isinstance(live, set) and isinstance(saved, set):
        live &= saved
        live |= saved
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = [*map(partial(_refill, restored), live, saved), *saved[len(live) :]]
    elif isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved.to(live.device)
        if _address(live) in restored:
            saved = saved.to(live.device)
            return live if torch.equal(shards.local(live), shards.local(saved)) else saved
        live.detach().copy_(saved)
        restored.add(_address(live))
    else:
        return saved
    return live
