"""Reads from a loss's autograd graph how it was reduced, without calling the user's function."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from instep import internals

_SAME_SCALAR = ("View", "Reshape", "UnsafeView", "ToCopy", "Clone", "Squeeze", "Alias", "Neg")
_NONE, _MEAN, _SUM = range(3)
_MOST_NODES = 200


class Term(NamedTuple):
    """One reduction over the batch, in a loss that is a weighted sum of such."""

    #: What its total is divided by: by its own mean or by later divisions, and with all factors.
    denominator: float
    with_factors: float
    #: It is a sum that nothing divides by the micro-batch's size.
    is_undivided: bool


def of(loss: torch.Tensor, samples: int) -> list[Term]:
    return list(_terms(loss.grad_fn, samples, (), ()))


def disagree(by_micro_batch: Sequence[tuple[int, list[Term]]]) -> bool:
    """Whether a step's micro-batches, each with its samples, divide by unlike amounts a sample."""

    def vary(amounts: list[float]) -> bool:
        return max(amounts) > min(amounts) * (1 + 1e-2)  # Half precision rounds a count.

    samples, terms = zip(*by_micro_batch, strict=True)
    if len(set(map(len, terms))) > 1:
        return False
    # Each test rules out a false alarm: a mean over weights, a random mixing weight, and a mean
    # times its count.
    return any(
        vary([term.denominator for term in alike])
        and vary([term.denominator / n for term, n in zip(alike, samples, strict=True)])
        and vary([term.with_factors / n for term, n in zip(alike, samples, strict=True)])
        for alike in zip(*terms, strict=True)
    )


def _terms(
    node: Any, samples: int, divisors: tuple[float, ...], factors: tuple[float, ...]
) -> Iterator[Term]:
    kind = type(node).__name__.partition("Backward")[0]
    inputs = [child for child, _ in getattr(node, "next_functions", ())]
    constant = _constant(node, inputs) if kind in ("Mul", "Div") else None
    if kind in ("Add", "Sub", "Rsub", *_SAME_SCALAR):
        for child in inputs:
            yield from _terms(child, samples, divisors, factors)
    elif kind == "Mul" and constant:
        yield from _terms(inputs[0] or inputs[1], samples, divisors, (*factors, 1 / constant))
    elif kind == "Div" and constant and inputs[0]:
        yield from _terms(inputs[0], samples, (*divisors, constant), factors)
    elif reduction := _reduction(node, kind):
        count, shape, is_sum = reduction
        if not _is_regulariser(node, shape, samples, is_named=kind not in ("Sum", "Mean")):
            rest = math.prod(divisors) * math.prod(factors)
            candidates = [*divisors, *factors, rest]
            divided = any(_is_about_rows(each, samples, shape) for each in candidates)
            if is_sum:
                yield Term(math.prod(divisors), rest, not divided)
            else:
                yield Term(count, count * rest, False)


def _constant(node: Any, inputs: list[Any]) -> float | None:
    """The operand of a product or a quotient that has no gradient."""
    if len(inputs) == 2 and all(inputs):
        return None
    value = internals.saved(node, "other" if inputs[0] else "self")
    if value is None or (isinstance(value, torch.Tensor) and value.numel() != 1):
        return None
    return abs(float(value)) if math.isfinite(abs(value)) else None


def _reduction(node: Any, kind: str) -> tuple[float, tuple[int, ...], bool] | None:
    """A mean's denominator, the shape that was reduced, and whether it is a sum."""
    if kind in ("Sum", "Mean"):
        shape = internals.saved(node, "self_sym_sizes")
        return (math.prod(shape), tuple(shape), kind == "Sum") if shape else None
    reduction, target = internals.saved(node, "reduction"), internals.saved(node, "target")
    if reduction not in (_MEAN, _SUM) or target is None:
        return None
    total_weight = internals.saved(node, "total_weight") if reduction == _MEAN else None
    count = target.numel() if total_weight is None else float(total_weight)
    return count, tuple(target.shape), reduction == _SUM


def _is_about_rows(divisor: float, samples: int, shape: tuple[int, ...]) -> bool:
    multiple = divisor / samples
    is_multiple = round(multiple) >= 1 and math.isclose(multiple, round(multiple), rel_tol=1e-3)
    return is_multiple or any(math.isclose(divisor, n) for n in (math.prod(shape), *shape[:1]))


def _is_regulariser(node: Any, shape: tuple[int, ...], samples: int, is_named: bool) -> bool:
    """Whether it may be a reduction over weights. Data leaves no trace in the graph."""
    leaves: list[torch.Tensor] = []
    seen, unvisited = {node}, [node]
    while unvisited and len(seen) < _MOST_NODES and len(leaves) < 2:
        for child, _ in unvisited.pop().next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                unvisited.append(child)
                leaves += [child.variable] if hasattr(child, "variable") else []
    if len(leaves) == 1 and not unvisited:
        return not is_named or leaves[0].numel() == math.prod(shape)
    gathers_terms = type(node.next_functions[0][0]).__name__.startswith(("Stack", "Cat"))
    is_sum = type(node).__name__.startswith("Sum")
    return not is_named and (gathers_terms or (is_sum and not _has_rows(shape, samples)))


def _has_rows(shape: tuple[int, ...], samples: int) -> bool:
    return shape[0] % samples == 0 if len(shape) == 1 else samples in shape[:2]
