"""What each replica has a copy of: the weights, the optimizers' state and the loss scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, SparseAdam

from instep import checksums, shards, weights
from instep.checkpoint import encoding
from instep.checkpoint.parts import Restored, Snapshot
from instep.checkpoint.run_state import cut_optimizer_state, load_state_dict
from instep.comm.group import Group
from instep.errors import CheckpointError, NonFiniteError, UsageError
from instep.parallel.buffers import Rules


def parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def _is_finite(tensor: torch.Tensor) -> bool:
    # A sum is many times faster, and only if it overflows does it not settle the question.
    is_float = tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.is_sparse
    return bool((is_float and tensor.sum().isfinite()) or tensor.isfinite().all())


class ReplicaState:
    """A checkpoint calls the extra parameters "loose", and the record of freezing "thawing"."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], precision: Any, rules: Rules
    ) -> None:
        self.buffer_rules = rules
        self.model, self._optimizers, self._precision = model, optimizers, precision
        own = dict.fromkeys(model.parameters())
        #: Parameters that an optimizer trains outside the model, such as a loss's temperature.
        self._extra = [p for p in dict.fromkeys(parameters_of(optimizers)) if p not in own]
        self.parameters: list[torch.Tensor] = [*own, *self._extra]
        self._trained_at_first = [parameter.requires_grad for parameter in self.parameters]
        self._names = {
            weights.plain_name(k): p for k, p in model.named_parameters(remove_duplicate=False)
        }
        self._first_buffers = self._buffer_checksums()
        self._trained: set[str] = set()

    def note_trained(self, parameters: Sequence[torch.Tensor]) -> None:
        updated = set(parameters) & set(parameters_of(self._optimizers))
        self._trained |= {name for name, each in self._names.items() if each in updated}

    def trained(self) -> list[str]:
        """The keys of the state dict that the run may have changed: also buffers that did."""
        self.note_trained([each for each in self.parameters if each.requires_grad])
        now = self._buffer_checksums()
        self._trained |= {name for name in now if now[name] != self._first_buffers.get(name)}
        return sorted(self._trained)

    def _buffer_checksums(self) -> dict[str, int]:
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        sums = checksums.of_tensors(buffers.values())
        return dict(zip(map(weights.plain_name, buffers), sums, strict=True))

    def sparse_parameters(self) -> set[torch.Tensor]:
        """Those whose optimizer needs a sparse gradient."""
        return set(parameters_of([o for o in self._optimizers if isinstance(o, SparseAdam)]))

    def broadcast(self, group: Group) -> None:
        """Give every worker the weights of worker 0. `shard` has done so for the shards."""
        if not group.singleton:
            state = weights.plain_state_dict(self.model)
            others = {k: repr(v) for k, v in state.items() if not isinstance(v, torch.Tensor)}
            mine = checksums.of_model(self.model), others, checksums.of_tensors(self._extra)
            if len(group.first_two("starting", mine)) > 1:
                self._load_weights(group.broadcast("starting", self._weights(state)))

    def state_dict(self, copy: bool = False) -> dict[str, Any]:
        model = (
            weights.plain_state_dict(self.model, copy)
            if copy
            else weights.live_state_dict(self.model)
        )
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        precision = self._precision.state_dict()
        return self._weights(model) | {"optimizers": states, "precision": precision}

    def save_shared(self, snapshot: Snapshot, copy: bool = False) -> None:
        """With `copy`, the model is about to change, and only worker 0's copy is saved."""
        if copy and not snapshot.keeps_shared:
            return
        snapshot.shared |= self.state_dict(copy)
        snapshot.shared |= {"thawing": self._freezing(), "trained": self.trained()}
        if not copy:
            snapshot.alike |= {"model", "optimizers"}
        for name, parameter in self.model.named_parameters():
            is_mine = snapshot.keeps_shared or shards.is_shard(parameter)
            if is_mine and not _is_finite(shards.local(parameter).detach()):
                raise NonFiniteError(
                    f"The weights of {name} are NaN or infinite, so no checkpoint was written; "
                    "the earlier ones stand. Lower the learning rate."
                )

    def select(self, restored: Restored) -> None:
        """Of a sharded parameter and its optimizer's state, only this worker's rows are read."""
        shared = restored.shared
        encoding.cut_like(shared["model"], weights.live_state_dict(self.model))
        for stored in encoding.stored_in([shared["model"].get(name) for name in self._names]):
            stored.is_copied = True
        for saved, groups in zip(shared["optimizers"], shared["thawing"]["groups"], strict=True):
            numbers = [number for group in groups for number in group]
            if max(numbers, default=0) < len(self.parameters):  # If not, `load` says so.
                cut_optimizer_state(saved, [self.parameters[number] for number in numbers])

    def load(self, restored: Restored) -> None:
        state = restored.shared
        self._trained = set(state.get("trained", ()))
        try:
            self._load_weights(state)
            self._load_freezing(restored.shared["thawing"])
            for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
                load_state_dict(optimizer, saved)
        except (RuntimeError, ValueError, IndexError) as error:
            raise CheckpointError(
                f"{restored.path} does not fit this model and optimizer: {error}"
            ) from None
        self._precision.load_state_dict(state["precision"])

    def _weights(self, model: dict[str, Any]) -> dict[str, Any]:
        return {"model": model, "loose": [parameter.detach().clone() for parameter in self._extra]}

    def _load_weights(self, saved: dict[str, Any]) -> None:
        weights.load_plain_state_dict(self.model, saved["model"])
        for parameter, value in zip(self._extra, saved["loose"], strict=True):
            parameter.data.copy_(value)

    def _freezing(self) -> dict[str, Any]:
        """What the loop has frozen, unfrozen or given to an optimizer, by the parameters' order."""
        numbers = {parameter: number for number, parameter in enumerate(self.parameters)}
        if any(parameter not in numbers for parameter in parameters_of(self._optimizers)):
            raise UsageError(
                "An optimizer got a parameter that did not exist when the Trainer was made, so no "
                "resume could restore it. Make it at the start, with requires_grad=False."
            )
        pairs = zip(self.parameters, self._trained_at_first, strict=True)
        groups = [optimizer.param_groups for optimizer in self._optimizers]
        return {
            "changed": {numbers[p]: p.requires_grad for p, was in pairs if p.requires_grad != was},
            "groups": [[[numbers[p] for p in g["params"]] for g in each] for each in groups],
        }

    def _load_freezing(self, saved: dict[str, Any]) -> None:
        for number, trained in saved["changed"].items():
            self.parameters[number].requires_grad_(trained)
        for optimizer, groups in zip(self._optimizers, saved["groups"], strict=True):
            for numbers in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [self.parameters[n] for n in numbers]})
