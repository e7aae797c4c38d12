"""Reads from a loss's autograd graph what it divides by, without calling the user's function.

A loss is taken as a weighted sum of terms, each of which is one reduction to a scalar. A tensor's
value is read only on a CPU and outside `capture`, so no host waits and a pass can be replayed.
"""

from functools import reduce
from operator import mul, or_
from typing import Any, NamedTuple

import torch

from instep import internals
from instep.base.means import Count, widened

#: A mean over the labels that are not ignored, any other mean, a sum that is divided, one that is
#: not, and whatever else gives a scalar.
LABELS, MEAN, DIVIDED, SUM, OTHER = "labels", "mean", "divided", "sum", "other"
#: A scalar beyond the bend of one of these. A loss's form so tells the two sides apart.
BENT, _BENDS = "bent", ("Clamp", "ClampMin", "ClampMax", "Relu", "Abs")
_KEEP_THE_SCALAR = {"Add", "Sub", "Rsub", "Neg", "View", "Reshape", "UnsafeView", "ToCopy", "Clone"}
_KEEP_THE_SCALAR |= {"Squeeze", "Unsqueeze", "Alias", "NanToNum"}
_BY_MEAN, _BY_SUM = 1, 2
_MOST_TERMS, _DEEPEST_MASK = 32, 6


class Term(NamedTuple):
    kind: str
    #: What it is divided by, where that is known.
    divisor: Count | None = None
    #: For a term that is `DIVIDED`, the sum's node, or once it is detached whether that is empty.
    node: Any = None

    @property
    def is_from_data(self) -> bool:
        return isinstance(self.divisor, torch.Tensor)

    def detached(self) -> "Term":
        """It no longer needs the graph."""
        count = self.divisor.detach() if isinstance(self.divisor, torch.Tensor) else self.divisor
        return Term(self.kind, count, self.node and bool(is_empty(self)))


def terms_of(loss: Any) -> list[Term]:
    """None, unless it is one number with a graph."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        return []
    found: list[Term] = []
    unvisited: list[tuple[Any, tuple[Count, ...], tuple[Count, ...]]] = [(loss.grad_fn, (), ())]
    last: Any = None, None
    while unvisited and len(found) < _MOST_TERMS:
        node, divisors, factors = unvisited.pop()
        name = _name(node)
        if node is None or name == "AccumulateGrad":
            continue
        inputs = _inputs(node) if name in _KEEP_THE_SCALAR or name in ("Mul", "Div") else None
        if name in ("Mul", "Div") and (constant := _constant(node)) is not None:
            if name == "Mul" and not isinstance(constant, torch.Tensor) and constant == 0:
                continue  # So the loss takes a new form when a weight leaves 0.
            if name == "Mul":
                factors += (constant,)
            elif node.next_functions[0][0] is not None:
                divisors += (constant,)
        elif name == "Div":
            inputs = None
        elif name in ("Sum", "Mean") and _name(node.next_functions[0][0]) == "Stack":
            # It may stack the losses of a few heads, or those of the samples.
            found.append(_reduction(node, name, divisors, factors))
            is_flat = len(internals.saved(node, "self_sym_sizes") or ()) == 1
            inputs = _inputs(_inputs(node)[0])[:1] * is_flat
        if name in _BENDS and loss.is_cpu and not internals.is_recorded() and _is_bent(node):
            found.append(Term(BENT))
        elif inputs is None:
            term = _reduction(node, name, divisors, factors)
            # Sums under one division and one weight, as over a decoder's steps, are one term.
            if term.kind != DIVIDED or divisors is not last[0] or factors is not last[1]:
                found.append(term)
            last = (divisors, factors) if term.kind == DIVIDED else (None, None)
        unvisited += [(each, divisors, factors) for each in reversed(inputs or ())]
    return found


def count_of_mean(node: Any) -> Count | None:
    """What the node divides by, if it is one of torch's own means."""
    if internals.saved(node, "reduction") != _BY_MEAN:
        return internals.saved(node, "self_sym_numel") if _name(node) == "Mean" else None
    if (labels := internals.saved(node, "total_weight")) is not None:
        return labels
    return None if (target := internals.saved(node, "target")) is None else target.numel()


def is_empty(term: Term) -> bool | torch.Tensor:
    """Whether a sum is over nothing, as a count under `clamp(min=1)` no longer says."""
    found: list[Any] = []
    if isinstance(node := term.node, bool):
        return node
    for _ in range(_DEEPEST_MASK):
        found.append(_keeps_nothing(node, _name(node)))
        if len(inputs := _inputs(node)) != 1:
            break
        (node,) = inputs
    return reduce(or_, (each for each in found if each is not False), False)


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _is_bent(node: Any) -> bool:
    slopes = node(torch.ones((), device="cpu"))
    slope = slopes[0] if isinstance(slopes, tuple) else slopes
    return slope is not None and bool(slope <= 0)


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _operand(node: Any) -> Any:
    """The one of a product or a quotient that has no gradient."""
    first, *rest = (each for each, _ in node.next_functions)
    return None if first and any(rest) else internals.saved(node, "other" if first else "self")


def _constant(node: Any) -> Count | None:
    value = _operand(node)
    if isinstance(value, torch.Tensor):
        return widened(value.reshape(())) if value.numel() == 1 else None
    return value


def _reduction(
    node: Any, name: str, divisors: tuple[Count, ...], factors: tuple[Count, ...]
) -> Term:
    if (count := count_of_mean(node)) is not None:
        return Term(LABELS if isinstance(count, torch.Tensor) else MEAN, count)
    if name != "Sum" and internals.saved(node, "reduction") != _BY_SUM:
        return Term(OTHER)
    product: Any = reduce(mul, divisors or factors or (1,))
    if divisors:
        return Term(DIVIDED, abs(product), node)
    return Term(SUM, abs(1 / product) if factors else None)


def _keeps_nothing(node: Any, name: str) -> bool | torch.Tensor:
    if name == "Sum":
        return 0 in (internals.saved(node, "self_sym_sizes") or ())
    if internals.saved(node, "reduction") == _BY_SUM and not _elements(node):
        return True
    if name == "Mul" and isinstance(mask := _operand(node), torch.Tensor):
        return ~mask.any()
    if name == "MaskedFill" and (mask := internals.saved(node, "mask")) is not None:
        return mask.all()
    if name == "Where" and (mask := internals.saved(node, "condition")) is not None:
        return ~mask.any() if node.next_functions[0][0] else mask.all()
    if name.startswith("NllLoss") and (target := internals.saved(node, "target")) is not None:
        # The node gives a negative index as an unsigned number.
        return (target == (internals.saved(node, "ignore_index") + 2**63) % 2**64 - 2**63).all()
    return False


def _elements(node: Any) -> int:
    return 1 if (values := internals.saved(node, "self")) is None else values.numel()
