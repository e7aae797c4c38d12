"""Tensors of which each worker holds some rows: the `DTensor`s of a sharded model.

They are told by an attribute, because importing their class would slow every start.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from instep.errors import UsageError

#: Takes a shard, the call's name, and whether this worker wants the result.
Gather = Callable[[Any, str, bool], torch.Tensor | None]
#: For each device mesh that `shard` has made.
gathers: dict[Any, Gather] = {}
#: The attribute that marks a parameter whose place a shard has taken.
REPLACED = "instep_replaced"
#: The attribute in which a model that `shard` was given holds its units, its own first.
UNITS = "instep_units"


def is_distributed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def is_shard(value: Any) -> bool:
    """Cut by rows, as a sharded model's parameters are."""
    if not is_distributed(value):
        return False
    *outer, inner = value.placements
    return inner.is_shard(0) and all(each.is_replicate() for each in outer)


def has_shards(model: torch.nn.Module) -> bool:
    return any(map(is_distributed, model.parameters()))


def roots_in(model: torch.nn.Module) -> list[Any]:
    return [vars(module)[UNITS][0] for module in model.modules() if UNITS in vars(module)]


def units_in(model: torch.nn.Module) -> list[Any]:
    return [unit for module in model.modules() for unit in vars(module).get(UNITS, ())]


def local(tensor: Any) -> torch.Tensor:
    """This worker's rows, in the tensor's own memory. Any other tensor is returned as it is."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor


def rows_of(total: int, workers: int, index: int) -> range:
    """As `torch.chunk` cuts: the last workers may get fewer rows, or none."""
    each = -(-total // workers)
    return range(min(total, index * each), min(total, (index + 1) * each))


def rows(like: Any, total: int) -> range:
    """This worker's, of a tensor with `total` rows that is cut as the shard `like` is."""
    mesh = like.device_mesh
    return rows_of(total, mesh.shape[-1], mesh.get_coordinate()[-1])


def from_rows(own: torch.Tensor, shape: tuple[int, ...], like: Any) -> torch.Tensor:
    """A tensor of `shape` that is cut as the shard `like` is, from this worker's rows."""
    stride = torch.empty(shape, device="meta").stride()
    mesh, own = like.device_mesh, own.to(like.device)
    return type(like).from_local(own, mesh, like.placements, shape=torch.Size(shape), stride=stride)


def cut_like(tensor: torch.Tensor, like: Any) -> torch.Tensor:
    """This worker's shard of a whole tensor."""
    own = rows(like, len(tensor))
    return from_rows(tensor[own.start : own.stop].clone(), tuple(tensor.shape), like)


def whole(tensor: Any, call: str, wanted: bool = True) -> torch.Tensor | None:
    """All rows, or None if they are not `wanted` here. For a shard, every worker must call it."""
    if is_shard(tensor) and tensor.device_mesh in gathers:
        return gathers[tensor.device_mesh](tensor, call, wanted)
    tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return tensor if wanted else None


@contextmanager
def usable() -> Iterator[None]:
    """Shards fail under `torch.inference_mode`, so where there are any the block leaves it."""
    is_needed = gathers and torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if is_needed else nullcontext():
        yield


def refuse(what: str, value: Any) -> None:
    """For a value that is about to be read as a number."""
    if is_distributed(value):
        raise UsageError(
            f"{what} comes from a shard, so it may cover only this worker's rows. A unit's "
            "parameters are whole only within that unit's own forward. Outside a pass, every "
            "worker may call a shard's full_tensor()."
        )
