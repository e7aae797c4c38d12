"""Adding up an evaluation's values, so that neither the split nor the order can matter."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from instep.base import means
from instep.device import widest_float
from instep.tensors import nested, shards
from instep.trainer.losses import graph
from instep.trainer.losses.reading import Observed, Reading


class _Table(means.Sum):
    """It is known to have no row for each sample, even if it has as many."""


@dataclass
class Tally:
    """A total and a count as exact fractions, so that the order of adding cannot matter."""

    total: Fraction = Fraction(0)
    count: Fraction = Fraction(0)
    #: The sum of the values that no fraction can hold: NaN or an infinity.
    beyond: float = 0.0
    is_sum: bool = False
    #: A `Sum` of tensors element by element, for as long as all have had one shape.
    table: torch.Tensor | None = None
    has_one_shape: bool = True
    #: Each of those tensors had a row for each sample, and so they are summed to a number.
    has_rows: bool = True

    def add(self, value: Any, name: str, samples: int) -> None:
        shards.refuse(f"The metric {name!r}", value)
        if isinstance(value, means.Sum) and isinstance(value.value, np.ndarray):
            value = means.Sum(torch.tensor(value.value, device="cpu"))
        if (
            isinstance(value, means.Sum)
            and isinstance(value.value, torch.Tensor)
            and value.value.ndim
        ):
            is_square = value.value.shape == (samples, samples) and samples > 1
            self.has_rows &= len(value.value) == samples and not (
                is_square or type(value) is _Table
            )
            widest = torch.float64 if value.value.is_floating_point() else torch.int64
            self._add_table(value.value.detach().cpu().to(widest))
        if isinstance(value, torch.Tensor) and value.dim():
            total = float(value.sum(dtype=widest_float(value.device)))
            count, times = Fraction(value.numel()), Fraction(1)
        else:
            key, (mean, weight) = means.entry(
                name, f"The metric {name!r}", _with_count(value, samples), samples
            )
            mean, weight = mean.detach(), means.on_host(key, weight)
            total, count = float(mean), Fraction(float(weight))
            times, self.is_sum = count, self.is_sum or isinstance(value, means.Sum)
        self.count += count
        if math.isfinite(total):
            self.total += Fraction(total) * times
        elif count:
            self.beyond += total

    def _add_table(self, table: torch.Tensor) -> None:
        self.has_one_shape &= self.table is None or self.table.shape == table.shape
        self.table = table if self.table is None or not self.has_one_shape else self.table + table

    def merge(self, other: "Tally") -> None:
        self.has_one_shape &= other.has_one_shape
        self.has_rows &= other.has_rows
        if other.table is not None:
            self._add_table(other.table)
        self.total += other.total
        self.count += other.count
        self.beyond += other.beyond
        self.is_sum |= other.is_sum

    def result(self) -> Any:
        if self.table is not None and self.has_one_shape and not self.has_rows:
            return self.table if self.table.numel() > 1 else float(self.total)
        divisor = 1 if self.is_sum else self.count
        return float(self.total / divisor) + self.beyond if divisor else math.nan


def merged(earlier: dict[str, Tally], later: dict[str, Tally]) -> dict[str, Tally]:
    for name, tally in later.items():
        earlier.setdefault(name, Tally()).merge(tally)
    return earlier


def _with_count(value: Any, samples: int) -> Any:
    """A scalar that is one mean, as a loss over the labels that are not ignored, has its count."""
    terms = graph.terms_of(value)
    counted = [
        t for t in terms if t.kind == graph.LABELS or (t.kind == graph.DIVIDED and t.is_from_data)
    ]
    counted = counted or [term for term in terms if term.kind == graph.MEAN and len(terms) == 1]
    if not counted or any(term.divisor != counted[0].divisor for term in terms):
        return value
    count = Reading(
        counted[0].kind, among=[t.kind for t in terms].count(counted[0].kind), skips_empty=True
    ).count_of(Observed(terms, samples, 1))
    return means.Mean(value, count or 0)


class WithReductions(TorchFunctionMode):
    """Under `no_grad`, it keeps the graph of each reduction to a scalar, and of what follows it."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        self._raised_zero: torch.Tensor | None = None
        #: Tensors with a value for each column or class, whose number says nothing of the samples.
        self._by_column: dict[int, torch.Tensor] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        known = self._by_column
        shapes = [a.shape for a in args if id(a) in known] if known else []
        if shapes and name == "mean":
            result = function(*args, **kwargs)
        else:
            result = self._traced(function, name, args, kwargs)
        is_reduced = name in ("mean", "sum") and self._reduces_samples(*args, **kwargs)
        is_reduced |= name in ("bincount", "histc")
        if is_reduced or (shapes and isinstance(result, torch.Tensor) and result.shape in shapes):
            known[id(result)] = result
        return result

    def stated(self, value: Any) -> Any:
        is_table = isinstance(value, means.Sum) and id(value.value) in self._by_column
        return _Table(value.value) if is_table else value

    def _reduces_samples(self, input: Any, dim: Any = None, *_: Any, **options: Any) -> bool:
        axes = options.get("axis", dim)
        axes = axes if isinstance(axes, list | tuple) else [axes]
        return 0 in axes and input.ndim > len(axes) and len(input) == self._samples

    def _traced(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        has_own_graph = torch.is_grad_enabled()  # As for an adversarial example.
        if first is None or has_own_graph or name not in _TRACKED:
            return function(*args, **kwargs)
        if name in ("clamp", "clamp_min"):
            result = function(*args, **kwargs)
            self._raised_zero = result if not first.ndim and first == 0 else None
            return result
        # A count of 0 under `clamp(min=1)` must weigh nothing. The quotient stays 0.
        if name == "div" and args[-1] is self._raised_zero and not first.ndim and first == 0:
            args = (first, torch.tensor(1e-30, device=first.device))
        if name == "div" and not kwargs and all(torch.is_tensor(a) and not a.ndim for a in args):
            args = (
                _as_a_sum(first),
                args[1].detach(),
            )  # The divisor is a count, whatever it came from.
        if (
            name in _REDUCTIONS
            and first.is_floating_point()
            and first.ndim
            and not first.is_inference()
        ):
            args = (first.detach().requires_grad_(), *args[1:])
        elif not any(each.grad_fn and not each.ndim for each in nested.tensors(args)):
            return function(*args, **kwargs)
        with torch.enable_grad():
            result = function(*args, **kwargs)
        return result.detach() if isinstance(result, torch.Tensor) and result.ndim else result


@torch.enable_grad()
def _as_a_sum(value: torch.Tensor) -> torch.Tensor:
    """A sum of booleans has no graph of its own."""
    return value if value.is_floating_point() else means.widened(value)[None].requires_grad_().sum()


_REDUCTIONS = {"cross_entropy", "nll_loss", "mean", "sum", "mse_loss", "l1_loss", "smooth_l1_loss"}
_REDUCTIONS |= {"huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}
_TRACKED = _REDUCTIONS | {"add", "sub", "mul", "div", "neg", "float", "double", "to"}
_TRACKED |= {"clamp", "clamp_min"}
