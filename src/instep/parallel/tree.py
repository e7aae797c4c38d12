"""The fixed binary tree along which exact mode adds micro-batches.

Floating-point addition is not associative, so equal bits need equal brackets. The tree depends
only on the number of micro-batches. A worker adds up the largest subtrees that it owns, which are
logarithmically few, and the workers exchange those.
"""

from functools import lru_cache
from typing import NamedTuple

from instep.base.batches import Deal, deal
from instep.comm.collectives.brackets import Brackets, Pair, Term, balanced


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
def subtrees_by_worker(
    leaves: int, workers: int, interleaved: bool = False, dealt: Deal | None = None
) -> list[list[range]]:
    if interleaved and workers > 1:
        return [[range(i, i + 1) for i in range(rank, leaves, workers)] for rank in range(workers)]
    shares = dealt or (
        deal(leaves, workers, rank, in_turn=False, exact=True) for rank in range(workers)
    )
    return [subtrees(range(leaves), share) for share in shares]


@lru_cache(maxsize=256)
def brackets(
    leaves: int, workers: int, interleaved: bool = False, dealt: Deal | None = None
) -> Brackets:
    """The tree, with the workers' subtrees as its terms.

    A worker with no micro-batch has a term too, for its flags. Its zeros change no bit, so it is
    added to the last term before it.
    """
    terms: dict[range, list[Brackets]] = {}
    for worker, nodes in enumerate(subtrees_by_worker(leaves, workers, interleaved, dealt)):
        terms |= {node: [Term(worker, number)] for number, node in enumerate(nodes)}
        if not nodes:
            next(reversed(terms.values())).append(Term(worker))

    def visit(node: range) -> Brackets:
        return balanced(terms[node]) if node in terms else Pair(*map(visit, halves(node)))

    return visit(range(leaves))


class Leaf(NamedTuple):
    """How a worker adds a micro-batch, with a stack of partial sums."""

    depth: int
    #: It begins that partial sum.
    is_first: bool
    #: Afterwards each of these depths gets the sum from the next deeper one.
    merges: tuple[int, ...] = ()


@lru_cache(maxsize=256)
def additions(nodes: tuple[range, ...]) -> list[Leaf]:
    """In order. They leave each node's sum at the depth that is its place among `nodes`."""

    def under(node: range, depth: int) -> list[Leaf]:
        if len(node) == 1:
            return [Leaf(depth, True)]
        left, right = halves(node)
        if len(right) == 1:
            return [*under(left, depth), Leaf(depth, False)]
        *earlier, last = under(left, depth) + under(right, depth + 1)
        return [*earlier, last._replace(merges=(*last.merges, depth))]

    return [leaf for depth, node in enumerate(nodes) for leaf in under(node, depth)]
