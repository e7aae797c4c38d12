"""Filling a model's lazy modules before training begins."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from instep import internals
from instep.base.batches import loaded
from instep.data.choosing import make_source
from instep.data.loader import Loader
from instep.engine.carried import nothing_carried
from instep.engine.checks import lazy_names
from instep.engine.hooks import LossFunction
from instep.engine.precision import Precision
from instep.errors import DataError, UsageError
from instep.parallel.buffers import Buffers, SavedBuffers, together
from instep.tensors import nested
from instep.world import World


def first_micro_batch(world: World, loader: Loader) -> list[Any]:
    """The same on every worker, each of which must call it. The list is empty if there is none."""
    source = make_source(world, loader, training=False)
    source.begin(0)
    batch = next(source.batches(), None)
    found = world.broadcast([each.data for each in batch.micro_batches[:1]] if batch else [])
    return nested.map_tensors(list(map(loaded, found)), lambda value: value.to(world.device))


def fill(
    world: World,
    model: nn.Module,
    others: Mapping[str, nn.Module],
    loss_fn: LossFunction,
    loader: Loader,
    precision: str,
) -> None:
    """Every worker runs `loss_fn` once on the first micro-batch. It leaves no other trace."""
    if not lazy_names(model):
        return
    if not (first := first_micro_batch(world, loader)):
        raise DataError("The model has lazy modules, and the loader no batch to fill them from.")
    slots = [slot for kind in Buffers.of(together(model, others)) for slot in kind]
    filled = [slot for slot in slots if not nn.parameter.is_lazy(slot.get())]
    saved = SavedBuffers(filled, (each for each in model.modules() if not lazy_names(each)))
    lazy_norms = {s.module for s in slots if nn.parameter.is_lazy(s.get())}
    with torch.no_grad(), nothing_carried(), Precision(precision, world.device).autocast():
        loss_fn(model, first[0])
    saved.restore()
    for module in lazy_norms:
        if isinstance(module, internals.NormBase):
            module.reset_running_stats()
    if left := lazy_names(model):
        raise UsageError(
            f"{left[0]} is not initialised yet, since loss_fn did not use it on the first "
            "micro-batch. Run that part of the model once on a dummy batch."
        )
