"""The one rule that weighs losses and metrics: each value is a total and a count."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from instep.device import widest_float
from instep.errors import UsageError
from instep.tensors import shards

Count = float | torch.Tensor


class Key(NamedTuple):
    """The name of a value that the user's function returned, and whether it was a `Sum`."""

    name: str
    is_sum: bool = False


LOSS, SUMMED_LOSS = Key("loss"), Key("loss", is_sum=True)
#: For each key, one micro-batch's mean and its count. A `Sum` has the count 1.
Values = dict[Key, tuple[torch.Tensor, Count]]
#: For each key, a total and its count.
Sums = dict[Key, tuple[float, float]]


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


def entry(
    name: str, what: str, value: Any, samples: Count
) -> tuple[Key, tuple[torch.Tensor, Count]]:
    """An item of `Values`. A count that is a tensor stays one, since reading it may be a wait."""
    if isinstance(value, Sum):
        tensor = _as_float(what, value.value)
        return Key(name, True), (tensor.sum() if tensor.ndim else tensor, 1)
    return Key(name), _weigh(what, value, samples)


def results(sums: Sums) -> dict[str, float]:
    """The mean, or for a `Sum` the total, of each value that has a count."""
    ordered = sorted(sums.items(), key=lambda item: item[0].is_sum)
    return {
        key.name: total / (1 if key.is_sum else count) for key, (total, count) in ordered if count
    }


def _weigh(name: str, value: Any, samples: Count) -> tuple[torch.Tensor, Count]:
    """`value` as a scalar mean and what it counts for, in a micro-batch of `samples`."""
    if isinstance(value, Mean):
        mean, count = _as_float(name, value.value), value.count
        if isinstance(count, torch.Tensor) and count.numel() == 1:
            count = count.reshape(()) if count.ndim else count
        elif isinstance(count, int | float | np.number):
            count = float(count)
        else:
            raise UsageError(f"{name} is a Mean whose count is not one number. Add .sum() to it.")
        if mean.numel() != 1:
            raise UsageError(
                f"{name} is a Mean of a tensor of shape {tuple(mean.shape)}. Give Mean a scalar, "
                "or return the tensor itself to count each element once."
            )
        return mean.reshape(()) if mean.ndim else mean, count
    tensor = _as_float(name, value)
    if tensor.dim() == 0:
        return tensor, samples
    return tensor.mean(dtype=torch.promote_types(tensor.dtype, torch.float32)), tensor.numel()


def on_host(key: Key, count: Count) -> Count:
    """The count as a number, unless the host would have to wait for a device to read it."""
    if isinstance(count, torch.Tensor):
        if not count.is_cpu:
            return as_tensor(count)
        count = count.item()
    if not count >= 0:
        raise UsageError(f"{key.name!r} is a Mean with count {count}. A count must be 0 or more.")
    return count


def as_tensor(count: Count) -> Count:
    """A count that is to stay a tensor, with the precision that a number would have."""
    return widened(count.detach()) if isinstance(count, torch.Tensor) else count


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(widest_float(tensor.device))


def total(mean: torch.Tensor, count: Count, dtype: torch.dtype) -> torch.Tensor:
    """The sum that a mean stands for."""
    mean = widened(mean.detach())  # One rounding, as in Python's own arithmetic.
    if isinstance(count, torch.Tensor):
        return torch.where(count > 0, mean * count, 0).to(dtype)
    return (mean * count if count else torch.zeros_like(mean)).to(dtype)


def add_to(sums: Sums, key: Key, total: float, count: float) -> None:
    before = sums.get(key, (0.0, 0.0))
    sums[key] = before[0] + total, before[1] + count


def _as_float(name: str, value: Any) -> torch.Tensor:
    if type(value) is torch.Tensor and value.dtype.is_floating_point:
        return value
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
