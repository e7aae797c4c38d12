"""Reads from a loss's autograd graph what it divides by, without calling the user's function.

A loss is taken as a weighted sum of terms, each of which is one reduction to a scalar. A tensor's
value is read only on a CPU and outside `capture`, so no host waits and a pass can be replayed.
"""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import compress
from operator import mul, or_
from typing import Any, NamedTuple

import torch

from instep import internals
from instep.base.means import Count, widened
from instep.tensors import checksums

#: A mean over the labels that are not ignored, any other mean, a sum that is divided, one that is
#: not, and whatever else gives a scalar.
LABELS, MEAN, DIVIDED, SUM, OTHER = "labels", "mean", "divided", "sum", "other"
#: A scalar beyond the bend of one of these. A loss's form so tells the two sides apart.
BENT, _BENDS = "bent", ("Clamp", "ClampMin", "ClampMax", "Relu", "Abs")
_KEEP_THE_SCALAR = {"Add", "Sub", "Rsub", "Neg", "View", "Reshape", "UnsafeView", "ToCopy", "Clone"}
_KEEP_THE_SCALAR |= {"Squeeze", "Unsqueeze", "Alias", "NanToNum"}
_BY_MEAN, _BY_SUM = 1, 2
_MOST_TERMS, _MOST_HEADS, _DEEPEST_MASK = 32, 4, 6
_RANKING = {"Topk", "Sort", "Median", "Kthvalue"}
_WEIGHTS = {"Dot": "tensor", "Where": "condition", "MaskedFill": "mask"}


class Term(NamedTuple):
    kind: str
    #: What it is divided by, where that is known.
    divisor: Count | None = None
    #: For a term that is `DIVIDED`, the sum's node, or once it is detached whether that is empty.
    node: Any = None
    #: Whether its elements have unequal weights or a mask, and whether they are chosen by rank.
    is_weighted: bool = False
    is_ranked: bool = False
    #: What else it is multiplied and divided by, as far as the host knows that.
    scale: tuple[float, float] = (1, 1)

    @property
    def is_from_data(self) -> bool:
        return isinstance(self.divisor, torch.Tensor)

    def detached(self) -> "Term":
        """It no longer needs the graph."""
        count = self.divisor.detach() if isinstance(self.divisor, torch.Tensor) else self.divisor
        return self._replace(divisor=count, node=self.node and bool(is_empty(self)))


def terms_of(loss: Any) -> list[Term]:
    """None, unless it is one number with a graph."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        return []
    found: list[Term] = []
    unvisited: list[tuple[Any, tuple[Count, ...], tuple[Count, ...]]] = [(loss.grad_fn, (), ())]
    last: Any = None, None
    reads_values = loss.is_cpu and not internals.is_recorded()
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
        elif name in ("Sum", "Mean") and _reduces_a_scalar(node):
            inputs = _inputs(node)
        elif name in ("Sum", "Mean") and _name(node.next_functions[0][0]) == "Stack":
            # It may stack the losses of a few heads, or those of the samples.
            found.append(_reduction(node, name, divisors, factors))
            is_flat = len(internals.saved(node, "self_sym_sizes") or ()) == 1
            inputs = _unlike(_inputs(_inputs(node)[0])[:_MOST_HEADS]) * is_flat
        if name in _BENDS and reads_values and _is_bent(node):
            found.append(Term(BENT))
        elif inputs is None:
            term = _reduction(node, name, divisors, factors)
            # Sums under one division and one weight, as over a decoder's steps, are one term.
            if term.kind != DIVIDED or divisors is not last[0] or factors is not last[1]:
                below = list(_chain(node))
                is_weighted = reads_values and any(map(_has_weights, below))
                is_ranked = any(_name(each) in _RANKING for each in below)
                scale = _on_host(factors), 1 if term.kind == DIVIDED else _on_host(divisors)
                found.append(
                    term._replace(is_weighted=is_weighted, is_ranked=is_ranked, scale=scale)
                )
            last = (divisors, factors) if term.kind == DIVIDED else (None, None)
        unvisited += [(each, divisors, factors) for each in reversed(inputs or ())]
    return found


def is_a_loss_function(node: Any) -> bool:
    """One of torch's, with its own mean. Any other node may come to have a mask below it."""
    return internals.saved(node, "reduction") == _BY_MEAN


def count_of_mean(node: Any) -> Count | None:
    """What the node divides by, if it is one of torch's own means."""
    if internals.saved(node, "reduction") != _BY_MEAN:
        return internals.saved(node, "self_sym_numel") if _name(node) == "Mean" else None
    if (labels := internals.saved(node, "total_weight")) is not None:
        return labels
    return None if (target := internals.saved(node, "target")) is None else target.numel()


def is_empty(term: Term) -> bool | torch.Tensor:
    """Whether a sum is over nothing, as a count under `clamp(min=1)` no longer says."""
    if isinstance(term.node, bool):
        return term.node
    found = (_keeps_nothing(node, _name(node)) for node in _chain(term.node))
    return reduce(or_, (each for each in found if each is not False), False)


def _on_host(factors: tuple[Count, ...]) -> float:
    known = (each for each in factors if getattr(each, "is_cpu", True))
    return 1 if internals.is_recorded() else math.prod(map(float, known))


def _chain(node: Any) -> Iterator[Any]:
    """The node, and the nearest of those before it for as long as each has one input."""
    for _ in range(_DEEPEST_MASK):
        yield node
        if len(inputs := _inputs(node)) != 1:
            return
        (node,) = inputs


def _has_weights(node: Any) -> bool:
    if (name := _name(node)) in ("Mul", "Div"):
        weights = _operand(node)
    else:
        weights = internals.saved(node, _WEIGHTS[name]) if name in _WEIGHTS else None
    has_several = checksums.is_plain(weights) and weights.numel() > 1
    return has_several and bool((weights != weights[(0,) * weights.ndim]).any())


def _reduces_a_scalar(node: Any) -> bool:
    """As `loss.mean()` does, which scripts keep from the days of `DataParallel`."""
    sizes = internals.saved(node, "self_sym_sizes")
    return sizes == () or (sizes == (1,) and _name(_inputs(node)[0]) == "Unsqueeze")


def _unlike(stacked: list[Any]) -> list[Any]:
    """One of each kind stands for the samples' losses. Each head may ignore other labels."""
    kinds = [_name(each) for each in stacked]
    is_new = (kind.startswith("NllLoss") or kind not in kinds[:n] for n, kind in enumerate(kinds))
    return list(compress(stacked, is_new))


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
    if name not in ("Sum", "Nansum", "Dot") and internals.saved(node, "reduction") != _BY_SUM:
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
