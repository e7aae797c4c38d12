"""Everything that a run must remember, to and from the parts of a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from instep import rng, weights
from instep.errors import CheckpointError, NonFiniteError, UsageError
from instep.run import files
from instep.run.checkpoint import Checkpoint
from instep.step.precision import Precision
from instep.sync.replicas import OneReplica
from instep.trainer.passes import Passes
from instep.world import World

SHARED, WORKERS = "shared.pt", "workers.pt"


@dataclass
class Position:
    """Where the run is. It counts the batches consumed, never those prefetched."""

    steps: int = 0
    epoch: int = 0
    batch: int = 0
    finished: bool = False
    #: The states of the samplers' own generators when this epoch began.
    samplers: list[torch.Tensor] = field(default_factory=list)
    #: The digest of this epoch's order, where a sampler gave it.
    order: str | None = None


@dataclass
class State:
    world: World
    model: nn.Module
    optimizers: Sequence[Optimizer]
    #: Parameters that an optimizer trains outside the model, such as a loss's temperature.
    loose: Sequence[torch.Tensor]
    users: Mapping[str, Any]
    precision: Precision
    passes: Passes
    replicas: OneReplica
    #: A resume at another size has put the replicas' average in place of their round.
    round_dropped: bool = False

    def __post_init__(self) -> None:
        self._parameters = [*self.model.parameters(), *self.loose]
        self._trained_at_first = [parameter.requires_grad for parameter in self._parameters]

    def check_users(self) -> None:
        for name, value in self.users.items():
            stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
            if not stateful and not isinstance(value, dict):
                raise UsageError(
                    f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in "
                    "place. Give it state_dict() and load_state_dict(), or keep it in a dict."
                )
            _safe_bytes(_users_state(value), f"state[{name!r}]")

    def start_alike(self) -> None:
        """Give every worker the weights of worker 0."""
        group = self.world.group
        if not group.singleton:
            mine = weights.fingerprint(self.model), [p.tolist() for p in self.loose]
            if any(theirs != mine for theirs in group.gather("starting", mine)):
                self._load_weights(group.broadcast("starting", self._weights()))
        self.replicas.load({}, None)

    def capture(self, progress: dict[str, Any], writes: bool) -> "Capture":
        """Every worker must call it. Only those that write get the shared part."""
        own: dict[str, Any] = {"generators": rng.capture(self.world.device)}
        own["passes"], own["round"] = self.passes.state_dict(), self.replicas.own_state()
        if self.replicas.number > 1 and self.replicas.group.index == 0:
            own["replica"] = self._weights() | self._optimizer_state()
        workers = self.world.group.gather("checkpoint", own)
        with self.replicas.averaged("checkpoint"):
            if not writes:
                return Capture({}, [])
            shared = self._weights(copy=self.replicas.number > 1) | self._optimizer_state()
        shared["round"], shared["progress"] = self.replicas.shared_state(), progress
        shared["thawing"] = self._thawing()
        shared["state"] = {name: _users_state(value) for name, value in self.users.items()}
        return Capture(shared, workers)

    def restore(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load everything, and return what was given to `capture` as `progress`."""
        shared, workers = checkpoint.load(SHARED, self.world.device), checkpoint.load(WORKERS)
        same_layout = len(workers) == self.world.size
        same_layout &= checkpoint.manifest["replicas"] == self.replicas.number
        own, replica = workers[self.world.rank if same_layout else 0], shared
        if same_layout and self.replicas.number > 1:
            replica = workers[self.replicas.group.members[0]].get("replica", shared)
        elif not same_layout and max(checkpoint.manifest["replicas"], self.replicas.number) > 1:
            self.round_dropped = True
            self.world.note(
                f"the run had {checkpoint.manifest['replicas']} replicas and now has "
                f"{self.replicas.number}, so it starts a round from their average."
            )
        try:
            self._load_weights(replica)
            self._load_thawing(shared["thawing"])
            for optimizer, saved in zip(self.optimizers, replica["optimizers"], strict=True):
                _load_state(optimizer, saved)
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"{checkpoint.path} does not fit this model and optimizer: {error}"
            ) from None
        self.precision.load_state_dict(replica["precision"])
        one_replica = checkpoint.manifest["replicas"] == self.replicas.number == 1
        self.replicas.load(shared["round"], own["round"] if same_layout or one_replica else None)
        self.passes.load_state_dict(own["passes"], same_layout)
        for name, value in self.users.items():
            if hasattr(value, "load_state_dict"):
                _load_state(value, shared["state"][name])
            else:
                _refill(value, shared["state"][name])
        rng.restore(own["generators"], self.world.device)
        return shared["progress"]

    def _weights(self, copy: bool = False) -> dict[str, Any]:
        return {
            "model": weights.plain_state_dict(self.model, copy),
            "loose": [parameter.detach().clone() for parameter in self.loose],
        }

    def _optimizer_state(self) -> dict[str, Any]:
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"optimizers": states, "precision": self.precision.state_dict()}

    def _thawing(self) -> dict[str, Any]:
        """What the loop has frozen, thawed or handed to an optimizer, by the parameters' order."""
        numbers = {parameter: number for number, parameter in enumerate(self._parameters)}
        pairs = zip(self._parameters, self._trained_at_first, strict=True)
        groups = [optimizer.param_groups for optimizer in self.optimizers]
        if any(p not in numbers for each in groups for group in each for p in group["params"]):
            raise UsageError(
                "An optimizer got a parameter that did not exist when the Trainer was made, so no "
                "resume could restore it. Make it at the start, with requires_grad=False."
            )
        return {
            "changed": {numbers[p]: p.requires_grad for p, was in pairs if p.requires_grad != was},
            "groups": [[[numbers[p] for p in g["params"]] for g in each] for each in groups],
        }

    def _load_thawing(self, saved: dict[str, Any]) -> None:
        for number, trained in saved["changed"].items():
            self._parameters[number].requires_grad_(trained)
        for optimizer, groups in zip(self.optimizers, saved["groups"], strict=True):
            for numbers in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [self._parameters[n] for n in numbers]})

    def _load_weights(self, saved: dict[str, Any]) -> None:
        weights.load_plain_state_dict(self.model, saved["model"])
        for parameter, value in zip(self.loose, saved["loose"], strict=True):
            parameter.data.copy_(value)


@dataclass
class Capture:
    shared: dict[str, Any]
    workers: list[dict[str, Any]]

    def parts(self, model: nn.Module) -> dict[str, bytes]:
        for name, _ in model.named_parameters():
            if not self.shared["model"][weights.plain_name(name)].isfinite().all():
                raise NonFiniteError(
                    f"The weights of {name} are NaN or infinite, so no checkpoint was written; "
                    "the earlier ones stand. Lower the learning rate."
                )
        return {
            SHARED: _safe_bytes(self.shared, "The run's state"),
            WORKERS: _safe_bytes(self.workers, "A worker's state"),
        }


def _users_state(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else dict(value)


def _load_state(live: Any, saved: Any) -> None:
    live.load_state_dict(saved)
    if not isinstance(live, Optimizer):
        return
    # torch keeps the saved strides, and a fused optimizer reads its state in the parameter's.
    for parameter, state in live.state.items():
        for name, value in state.items() if isinstance(parameter, torch.Tensor) else ():
            alike = isinstance(value, torch.Tensor) and value.shape == parameter.shape
            if alike and value.stride() != parameter.stride():
                state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _refill(live: Any, saved: Any) -> Any:
    """`saved`, in the containers and tensors of `live`, to which the user may hold references."""
    if isinstance(live, dict) and isinstance(saved, dict):
        items = {key: _refill(live.get(key), item) for key, item in saved.items()}
        live.clear()
        for key, item in items.items():
            live[key] = item
    elif isinstance(live, list) and isinstance(saved, list):
        live[:] = [*map(_refill, live, saved), *saved[len(live) :]]
    elif isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        if (live.shape, live.dtype) != (saved.shape, saved.dtype):
            return saved.to(live.device)
        live.detach().copy_(saved)
    else:
        return saved
    return live


def _plain(value: Any) -> Any:
    """NumPy's scalars as Python's: a schedule that uses np.cos leaves one in the optimizer."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


def _safe_bytes(value: Any, what: str) -> bytes:
    try:
        data = files.tensor_bytes(_plain(value))
        unsafe = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(BytesIO(data)))
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        unsafe = f"something that cannot be saved ({error})"
    if unsafe:
        raise UsageError(
            f"{what} holds {unsafe}, which could not be loaded without running code. Keep to "
            "tensors, numbers, strings, and lists and dicts of them."
        )
    return data
