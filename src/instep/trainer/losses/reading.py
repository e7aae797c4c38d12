"""What a bare loss may mean: each reading turns it into a `Mean` or a `Sum`."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from instep.base.means import Count, widened
from instep.trainer.losses import graph
from instep.trainer.losses.graph import Term

#: A mean over the samples, or over the elements of a tensor; or a sum, which has no count.
SAMPLES, ELEMENTS, TOTAL = "samples", "elements", "total"


class Observed(NamedTuple):
    """What a loss showed on one micro-batch."""

    terms: Sequence[Term]
    samples: int
    #: 1 for a scalar.
    elements: int


class Reading(NamedTuple):
    #: One of the three above, or the kind of the term whose count is the loss's.
    kind: str = SAMPLES
    #: That term's place among those of its kind, and how many such there are.
    place: int = 0
    among: int = 1
    #: The term's usual count for one sample, and the count that weighs 1. With a unit near a
    #: sample's, the gradient keeps its scale and a plain mean the bits that it has by samples.
    per_sample: float = 1
    unit: float = 1
    #: Whether a micro-batch weighs nothing if the term is missing or is a sum of nothing.
    skips_empty: bool = False

    def count_of(self, seen: Observed) -> Count | None:
        """None for a sum."""
        if self.kind in (SAMPLES, ELEMENTS, TOTAL):
            return {SAMPLES: seen.samples, ELEMENTS: seen.elements}.get(self.kind)
        alike = [term for term in seen.terms if term.kind == self.kind]
        if len(alike) != self.among or (count := alike[self.place].divisor) is None:
            weighs = alike or not self.skips_empty
            return seen.samples * self.per_sample / self.unit if weighs else 0
        if self.skips_empty and self.kind == graph.DIVIDED:
            count = _unless_empty(count, alike[self.place])
        return self.in_units(count)

    def in_units(self, count: Count) -> Count:
        if self.unit == 1:
            return count
        return (widened(count) if isinstance(count, torch.Tensor) else count) / self.unit


def _unless_empty(count: Count, term: Term) -> Count:
    if not isinstance(count, torch.Tensor):
        return 0 if count <= 1 and graph.is_empty(term) else count
    return torch.where((count <= 1) & graph.is_empty(term), 0, count)


def readings(parts: Sequence[Observed], has_units: bool) -> Iterator[Reading]:
    """All that could explain the losses of these parts of a batch, the likeliest first."""
    if any(each.elements != 1 for each in parts):
        yield Reading(ELEMENTS)
    terms = max((each.terms for each in parts), key=len)
    # A count that the data decides comes first, since it may differ where these samples do not.
    by_likelihood = sorted(
        range(len(terms)), key=lambda n: terms[n].kind not in (graph.LABELS, graph.DIVIDED)
    )
    late = []
    for number in (n for n in by_likelihood if terms[n].divisor is not None):
        kinds = [term.kind for term in terms]
        kind = kinds[number]
        raw = Reading(kind, kinds[:number].count(kind), kinds.count(kind))
        ratios = [float(raw.count_of(each) or 0) / each.samples for each in parts if each.terms]
        is_even = len(set(ratios)) == 1 and ratios[0] > 0
        usual = ratios[0] if is_even else sum(ratios) / len(ratios)
        if not 0 <= usual < math.inf:
            continue
        unit = usual if is_even else 2.0 ** round(math.log2(usual or 1))
        reading = raw._replace(per_sample=usual or 1, unit=unit if has_units else 1)
        skips = not is_even or kind == graph.LABELS or terms[number].is_from_data
        both = [reading._replace(skips_empty=each) for each in (skips, not skips)]
        if kind == graph.SUM:  # A factor is more often a weight than 1 over a count.
            late += both
        else:
            yield from both
    yield from (Reading(SAMPLES), Reading(TOTAL), *late)


def likeliest(parts: Sequence[Observed], has_units: bool) -> Reading:
    """Where no comparison can be made."""
    terms = max((each.terms for each in parts), key=len)
    if terms and all(term.kind == graph.SUM and term.divisor is None for term in terms):
        return Reading(TOTAL)
    has_one_count = len({term.divisor is not None and float(term.divisor) for term in terms}) == 1
    is_plain = has_one_count or any(each.elements != 1 for each in parts)
    return next(readings(parts, has_units)) if is_plain else Reading(SAMPLES)
