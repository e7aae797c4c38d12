"""`GlobalLoss`, and gathering the rows that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from instep.comm.collectives import failures
from instep.comm.collectives.group import Group
from instep.errors import UsageError
from instep.tensors import nested


@dataclass(frozen=True)
class GlobalLoss:
    """A loss that sees the whole global batch, as contrastive, Dice, ranking and Cox losses must.

        def embed(model, batch):
            return model.image(batch[0]), model.text(batch[1])

        def info_nce(model, rows):
            logits = rows[0] @ rows[1].T * model.scale.exp()
            return F.cross_entropy(logits, torch.arange(len(logits)))

        instep.Trainer(world, model, optimizer, instep.GlobalLoss(embed, info_nce), loader)

    Only one micro-batch's activations are in memory at a time: `forward` runs once without a graph,
    and again to take each row's gradient. See Gao et al., "Scaling Deep Contrastive Learning Batch
    Size under Memory Limited Setup", 2021.

    Args:
        forward: Takes the model and a micro-batch. Returns a tensor with a row for each sample, or
            a tuple or dict of them.
        loss: Takes the model and the global batch's rows, in order. Returns a scalar, or a dict
            with "loss" in it. Every worker runs it.
    """

    forward: Callable[[Any, Any], Any]
    loss: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.forward) or not callable(self.loss):
            raise UsageError("GlobalLoss takes forward(model, batch) and loss(model, rows).")

    def __call__(self, model: Any, batch: Any) -> Any:
        """The loss of one whole batch, as a plain loop would take it."""
        return self.loss(model, self.forward(model, batch))


def gather_rows(
    group: Group, call: str, mine: Sequence[tuple[int, Any]] | Exception, device: torch.device
) -> list[tuple[int, Any]]:
    """All workers' numbered rows in order, each tensor a new leaf. One's error is raised on all."""
    if isinstance(mine, Exception):
        by_worker = failures.gather_or_raise(group, call, None, mine)
    else:
        own = [(n, nested.map_tensors(rows, own_copy)) for n, rows in mine]
        by_worker = failures.gather_or_raise(group, call, own, None)
    ordered = sorted((each for theirs in by_worker for each in theirs), key=lambda each: each[0])
    return [(n, nested.map_tensors(rows, lambda value: value.to(device))) for n, rows in ordered]


def own_copy(value: Any) -> Any:
    """A row that is a view would keep a whole activation alive, and take it along when sent."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def joined(rows: Sequence[tuple[int, Any]]) -> Any:
    return nested.join([each for _, each in rows], None, "forward's output", "GlobalLoss")
