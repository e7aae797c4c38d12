"""`GlobalLoss`, and gathering the rows that it needs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from instep.comm.collectives import failures
from instep.comm.collectives.group import Group
from instep.errors import UsageError
from instep.tensors import nested

_ALIGNMENT = 16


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
    """All workers' numbered rows in order, each tensor a new leaf. One's error is raised on all.

    The hosts exchange only the shapes of what is on a device, so that none waits for its own.
    That arrives on this worker's device, and all else on `device`.
    """
    error, own = (mine, []) if isinstance(mine, Exception) else (None, list(mine))
    outlines = failures.gather_or_raise(group, call, nested.map_tensors(own, _outline), error)
    held = [list(filter(_is_outline, nested.movable(theirs))) for theirs in outlines]
    arrived: list[torch.Tensor] = []
    if any(held):
        length = max(sum(map(_room, theirs)) for theirs in held)
        everyones = torch.empty(
            group.size, length, dtype=torch.uint8, device=group.transport.device
        )
        sent, tensors = everyones.new_empty(length), list(filter(_stays, nested.movable(own)))
        for place, tensor in zip(_places(sent, tensors), tensors, strict=True):
            place.copy_(tensor.detach())
        with group.calls(call, shared=False):
            group.channel().all_gather(sent, everyones.view(-1))
        arrived = [place for pair in zip(everyones, held, strict=True) for place in _places(*pair)]
    places = iter(arrived)
    filled = nested.map_tensors(
        outlines, lambda t: next(places).clone() if _is_outline(t) else t.to(device)
    )
    return sorted((each for theirs in filled for each in theirs), key=lambda each: each[0])


def _stays(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_cpu and value.layout is torch.strided


def _is_outline(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _outline(value: Any) -> Any:
    return torch.empty_like(value, device="meta") if _stays(value) else own_copy(value)


def _room(tensor: torch.Tensor) -> int:
    return (tensor.nbytes // _ALIGNMENT + 1) * _ALIGNMENT


def _places(memory: torch.Tensor, like: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    for start, each in zip(accumulate(map(_room, like), initial=0), like, strict=False):
        yield memory[start : start + each.nbytes].view(each.dtype).view(each.shape)


def own_copy(value: Any) -> Any:
    """A row that is a view would keep a whole activation alive, and take it along when sent."""
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def joined(rows: Sequence[tuple[int, Any]]) -> Any:
    return nested.join([each for _, each in rows], None, "forward's output", "GlobalLoss")
