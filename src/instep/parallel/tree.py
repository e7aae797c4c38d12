"""The fixed binary tree along which exact mode adds micro-batches.

Floating-point addition is not associative, so equal bits need equal brackets. The tree depends
only on the number of micro-batches. A worker adds up the largest subtrees that it owns, which are
logarithmically few, and the workers exchange those.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeVar

from instep.data import plan

T = TypeVar("T")


def halves(node: range) -> tuple[range, range]:
    # Split as the batch is between two workers, so that each of them owns one subtree.
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


def subtrees(node: range, owned: range) -> list[range]:
    """The largest subtrees of `node` that lie within `owned`, from left to right."""
    if not owned or not node or node.stop <= owned.start or owned.stop <= node.start:
        return []
    if owned.start <= node.start and node.stop <= owned.stop:
        return [node]
    return [found for half in halves(node) for found in subtrees(half, owned)]


@lru_cache(maxsize=256)
def subtrees_by_worker(leaves: int, workers: int, interleaved: bool = False) -> list[list[range]]:
    if interleaved and workers > 1:
        return [[range(i, i + 1) for i in range(rank, leaves, workers)] for rank in range(workers)]
    return [subtrees(range(leaves), plan.part(leaves, workers, rank)) for rank in range(workers)]


def total(node: range, known: Mapping[range, T], add: Callable[[T, T], T]) -> T:
    """The sum at `node`, from the sums of subtrees that cover it."""
    if node in known:
        return known[node]
    left, right = halves(node)
    return add(total(left, known, add), total(right, known, add))
