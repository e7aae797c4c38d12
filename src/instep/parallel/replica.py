"""What each replica has a copy of: the weights and the optimizers' state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer, SparseAdam

from instep.comm.collectives.group import Group
from instep.errors import UsageError
from instep.parallel.buffers import Rules
from instep.tensors import checksums, weights


class Replica:
    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], rules: Rules) -> None:
        self.model, self.optimizers, self.buffer_rules = model, optimizers, rules
        own = dict.fromkeys(model.parameters())
        #: Parameters that an optimizer trains outside the model, such as a loss's temperature.
        self.loose = [p for p in dict.fromkeys(weights.parameters_of(optimizers)) if p not in own]
        self.parameters: list[torch.Tensor] = [*own, *self.loose]

    def sparse_parameters(self) -> set[torch.Tensor]:
        """Those whose optimizer needs a sparse gradient."""
        sparse = [each for each in self.optimizers if isinstance(each, SparseAdam)]
        return set(weights.parameters_of(sparse))

    def broadcast(self, group: Group) -> None:
        """Give every worker the weights of worker 0. `shard` has done so for the shards."""
        if not group.singleton:
            state = weights.live_state_dict(self.model)
            others = {k: repr(v) for k, v in state.items() if not isinstance(v, torch.Tensor)}
            mine = checksums.of_model(self.model), others, checksums.of_tensors(self.loose)
            if len(two := group.first_two("starting", mine)) > 1:
                first, other = (each[2] for each in two.values())
                refuse_another_order(first, other, "on some workers")
                self.load_weights(group.broadcast("starting", self.weights()))

    def weights(self, copy: bool = False) -> dict[str, Any]:
        """On the CPU, and without any shards."""
        loose = [parameter.detach().to("cpu", copy=True) for parameter in self.loose]
        return {"model": weights.plain_state_dict(self.model, copy), "loose": loose}

    def load_weights(self, saved: dict[str, Any]) -> None:
        weights.load_plain_state_dict(self.model, saved["model"])
        for parameter, value in zip(self.loose, saved["loose"], strict=True):
            parameter.data.copy_(value)


def refuse_another_order(first: list[int], other: list[int], where: str) -> None:
    """Loose parameters have no names, and are known by the checksums of their first values."""
    if first != other and sorted(first) == sorted(other):
        raise UsageError(
            f"The optimizer lists its parameters from outside the model in another order {where}. "
            "Sort what comes from a set, or make them part of the model."
        )
