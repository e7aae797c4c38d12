"""What `loss_fn` returns, as means with counts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from instep import weighing
from instep.data.sources import Piece
from instep.errors import UsageError

LossFunction = Callable[[Any, Any], Any]
#: For each name, a mean and its count.
Values = dict[str, tuple[torch.Tensor, weighing.Count]]


def forward(loss_fn: LossFunction, model: nn.Module, piece: Piece) -> Values:
    """The values of one micro-batch by name, with the one to train on under "loss"."""
    try:
        returned = loss_fn(model, piece.data)
    except ValueError as error:
        if piece.samples == 1 and "Expected more than 1 value per channel" in str(error):
            raise UsageError(
                "A micro-batch of one sample met BatchNorm, which needs two. Pass drop_last=True "
                "if an epoch's last batch is one sample, and use a micro_batch of at least 3."
            ) from None
        raise
    if isinstance(returned, Mapping):
        weighing.refuse_model_output("loss_fn", returned)
        if "loss" not in returned:
            raise UsageError(
                f'loss_fn returned a dict with the keys {list(returned)}. It needs "loss" to '
                "train on; the rest is logged."
            )
        values = {
            str(name): weighing.weigh(f"loss_fn's {name!r}", value, piece.samples)
            for name, value in returned.items()
        }
    else:
        values = {"loss": weighing.weigh("What loss_fn returned", returned, piece.samples)}
    loss, count = values["loss"]
    if not loss.requires_grad and count:
        raise UsageError(
            "loss_fn returned a loss that has no gradient. Return the tensor itself, without "
            ".item(), .detach() or no_grad; for a micro-batch with nothing to learn, Mean(0, 0)."
        )
    return values
