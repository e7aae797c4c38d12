"""The one rule that weighs losses and metrics: each value is a total and a count."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from instep import shards
from instep.device import widest_float
from instep.errors import UsageError

Count = float | torch.Tensor
#: For each name, one micro-batch's mean and its count.
Values = dict[str, tuple[torch.Tensor, Count]]
#: For each name, a total and its count.
Sums = dict[str, tuple[float, float]]

_SUMMED = "\0sum"
SUMMED_LOSS = "loss" + _SUMMED


@dataclass(frozen=True)
class Mean:
    """A scalar that is a sum divided by `count`: tokens, say, or a total of class weights.

        Mean(F.cross_entropy(logits, y, ignore_index=-100), (y != -100).sum())

    A count of 0 adds nothing, even if the value is NaN.
    """

    value: torch.Tensor | float
    count: Count


@dataclass(frozen=True)
class Sum:
    """A scalar that is added over the micro-batches, and divided by nothing.

        Sum(F.cross_entropy(logits, y, reduction="sum"))

    As a metric, it is a total. A tensor with dimensions is summed first.
    """

    value: torch.Tensor | float


def entry(name: str, what: str, value: Any, samples: int) -> tuple[str, tuple[torch.Tensor, Count]]:
    """An item of `Values`. A `Sum` has a marked name, and a count that only says it is there."""
    if isinstance(value, Sum):
        tensor = _as_float(what, value.value)
        return name + _SUMMED, (tensor.sum() if tensor.ndim else tensor, 1)
    return name, weigh(what, value, samples)


def bare(name: str) -> str:
    return name.removesuffix(_SUMMED)


def results(sums: Sums) -> dict[str, float]:
    """The mean, or for a `Sum` the total, of each value that has a count."""
    found = {name: total / count for name, (total, count) in sums.items() if count}
    totals = {bare(name): sums[name][0] for name in found if name != bare(name)}
    return {name: mean for name, mean in found.items() if name == bare(name)} | totals


def weigh(name: str, value: Any, samples: int) -> tuple[torch.Tensor, Count]:
    """`value` as a scalar mean and what it counts for, in a micro-batch of `samples`."""
    if type(value) is torch.Tensor and not value.ndim and value.dtype.is_floating_point:
        return value, samples
    if isinstance(value, Mean):
        mean, count = _as_float(name, value.value), value.count
        if isinstance(count, Real | np.number):
            count = float(count)
        elif isinstance(count, torch.Tensor) and count.numel() == 1:
            # A count on a GPU stays there: reading it would wait for the device.
            count = float(count.detach()) if count.is_cpu else widened(count.detach().reshape(()))
        else:
            raise UsageError(f"{name} is a Mean whose count is not one number. Add .sum() to it.")
        if mean.numel() != 1:
            raise UsageError(
                f"{name} is a Mean of a tensor of shape {tuple(mean.shape)}. Give Mean a scalar, "
                "or return the tensor itself to count each element once."
            )
        if isinstance(count, float) and not count >= 0:
            raise UsageError(f"{name} is a Mean with count {count}. A count must be 0 or more.")
        return mean.reshape(()), count
    tensor = _as_float(name, value)
    if tensor.dim() == 0:
        return tensor, samples
    return tensor.mean(dtype=torch.promote_types(tensor.dtype, torch.float32)), tensor.numel()


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(widest_float(tensor.device))


def total(mean: torch.Tensor, count: Count, dtype: torch.dtype) -> torch.Tensor:
    """The sum that a mean stands for."""
    mean = widened(mean.detach())  # One rounding, as in Python's own arithmetic.
    if isinstance(count, torch.Tensor):
        return torch.where(count > 0, mean * count, 0).to(dtype)
    return (mean * count if count else torch.zeros_like(mean)).to(dtype)


def add_to(sums: Sums, name: str, total: float, count: float) -> None:
    before = sums.get(name, (0.0, 0.0))
    sums[name] = before[0] + total, before[1] + count


def _as_float(name: str, value: Any) -> torch.Tensor:
    shards.refuse(name, value)
    if isinstance(value, Real | np.number | np.bool_ | np.ndarray):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, torch.Tensor):
        raise UsageError(
            f"{name} is {'None' if value is None else f'a {type(value).__name__}'}. "
            "It must be a tensor, a number, instep.Mean(value, count) or instep.Sum(value)."
        )
    return value if value.is_floating_point() else widened(value)


def refuse_model_output(function: str, returned: Any) -> None:
    if isinstance(returned, Mapping) and any(
        kind.__name__ == "ModelOutput" for kind in type(returned).__mro__
    ):
        raise UsageError(
            f"{function} returned a {type(returned).__name__}, whose loss is a mean over tokens, "
            "not samples. State the count:\n"
            '  return instep.Mean(output.loss, (batch["labels"][:, 1:] != -100).sum())\n'
            "(Leave out the [:, 1:] for a model that does not shift its labels.)"
        )
