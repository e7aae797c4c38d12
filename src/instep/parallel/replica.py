"""What each replica has a copy of: the weights, the optimizers' state and the loss scale."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, SparseAdam

from instep import weights
from instep.checkpoint.parts import Restored, Snapshot
from instep.checkpoint.run_state import load_state_dict
from instep.comm.group import Group
from instep.errors import CheckpointError, NonFiniteError, UsageError
from instep.parallel.buffers import Rules


def parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


class ReplicaState:
    """Format 1 calls the extra parameters "loose", and the record of freezing "thawing"."""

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

    def sparse_parameters(self) -> set[torch.Tensor]:
        """Those whose optimizer needs a sparse gradient."""
        return set(parameters_of([o for o in self._optimizers if isinstance(o, SparseAdam)]))

    def broadcast(self, group: Group) -> None:
        """Give every worker the weights of worker 0."""
        if not group.singleton:
            mine = weights.fingerprint(self.model), [p.tolist() for p in self._extra]
            if any(theirs != mine for theirs in group.gather("starting", mine)):
                self._load_weights(group.broadcast("starting", self._weights()))

    def state_dict(self, copy: bool = False) -> dict[str, Any]:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        precision = self._precision.state_dict()
        return self._weights(copy) | {"optimizers": states, "precision": precision}

    def save_shared(self, snapshot: Snapshot, copy: bool = False) -> None:
        if not snapshot.keeps_shared:
            return
        snapshot.shared |= self.state_dict(copy) | {"thawing": self._freezing()}
        for name, parameter in self.model.named_parameters():
            if not parameter.isfinite().all():
                raise NonFiniteError(
                    f"The weights of {name} are NaN or infinite, so no checkpoint was written; "
                    "the earlier ones stand. Lower the learning rate."
                )

    def load(self, restored: Restored, state: dict[str, Any]) -> None:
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

    def _weights(self, copy: bool = False) -> dict[str, Any]:
        extra = [parameter.detach().clone() for parameter in self._extra]
        return {"model": weights.plain_state_dict(self.model, copy), "loose": extra}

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
