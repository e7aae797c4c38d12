"""How far the loss and gradient of a batch are from those that its parts add up to."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from instep.trainer.losses.reading import Observed, Reading

#: The gap that rounding may make, in units of the loss's own precision.
ROUNDINGS = 128


class Result(NamedTuple):
    #: The value, or a `GlobalLoss`'s rows, and the gradient, which may be empty.
    numbers: tuple[torch.Tensor, torch.Tensor]
    seen: Observed
    #: The count that the function stated: a number, or None for a `Sum`. Or `...` if it is bare.
    stated: Any
    precision: float
    #: NumPy's and `random`'s state afterwards, or None if a tensor's draws could not be fixed.
    draws: Any = None


def gaps_under(results: list[Result], reading: Reading) -> list[float]:
    """Between the whole and its parts as that reading adds them: in value, and in gradient."""
    whole, first, second = results
    if whole.stated == "rows":
        return [_distance(whole.numbers[0], torch.cat([first.numbers[0], second.numbers[0]])), 0]
    counts = [
        reading.count_of(each.seen) if each.stated is ... else each.stated for each in results[1:]
    ]
    if None in counts:
        return distances(whole.numbers, first.numbers, second.numbers, 1, 1)
    a, b = (float(each or 0) for each in counts)
    return distances(
        whole.numbers, first.numbers, second.numbers, a / (a + b or 1), b / (a + b or 1)
    )


def distances(whole: Any, first: Any, second: Any, a: float, b: float) -> list[float]:
    """A part with the weight 0 may be NaN."""
    return [
        _distance(w, (a * x if a else 0) + (b * y if b else 0)) if len(w) == len(x) == len(y) else 0
        for w, x, y in zip(whole, first, second, strict=True)
    ]


def _distance(whole: torch.Tensor, added: Any) -> float:
    gap = float((whole - added).norm())
    return gap if math.isfinite(gap) else math.inf if whole.isfinite().all() else 0


def are_within(gaps: list[float], allowed: list[float]) -> bool:
    return all(gap <= most for gap, most in zip(gaps, allowed, strict=True))


def are_apart(first: Result, second: Result) -> bool:
    """By a wide margin, since a GPU's backward pass need not round alike twice."""
    return not are_alike(first, second, slack=16)


def are_alike(first: Result, second: Result, slack: float = 1) -> bool:
    """In value and in gradient. The gradient may be `slack` times as far off."""
    value, gradient = (ROUNDINGS * first.precision * norm(each) for each in first.numbers)
    allowed = [value, slack * gradient]
    return are_within(distances(first.numbers, second.numbers, second.numbers, 1, 0), allowed)


def norm(numbers: torch.Tensor) -> float:
    return float(numbers.nan_to_num(0, 0, 0).norm())


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().to_dense().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()


def precision_of(tensors: Sequence[torch.Tensor]) -> float:
    """Half precision's is for `Jitter` to measure, and the last rounding is within this."""
    coarsest = max((torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point()), default=0)
    return coarsest / (32 if coarsest > 1e-4 else 1)
