import math

from hypothesis import given
from hypothesis import strategies as st

from instep.comm.collectives.brackets import Term
from instep.data.plan import Splitter
from instep.parallel import tree


def brackets(node):
    if len(node) == 1:
        return str(node.start)
    return "({}+{})".format(*map(brackets, tree.halves(node)))


def shown(node, owned):
    """An idle worker's term is left out."""
    if isinstance(node, Term):
        return brackets(owned[node.member][node.number]) if owned[node.member] else None
    left, right = (shown(side, owned) for side in node.sides)
    return f"({left}+{right})" if left and right else left or right


@given(st.integers(1, 300), st.integers(1, 20), st.booleans())
def test_any_number_of_workers_adds_with_the_same_brackets(leaves, workers, interleaved):
    owned = tree.subtrees_by_worker(leaves, workers, interleaved)
    whole = tree.brackets(leaves, workers, interleaved)
    assert shown(whole, owned) == brackets(range(leaves))
    assert sorted(whole.holders) == list(range(workers))
    splitter = Splitter(1, workers, 0, interleaves=interleaved, in_runs=True)
    for rank, nodes in enumerate(owned):
        assert [leaf for node in nodes for leaf in node] == list(splitter.numbers(leaves, rank))
        assert sum(map(len, nodes)) in (leaves // workers, -(-leaves // workers))
    assert interleaved or max(map(len, owned)) <= max(1, 2 * math.ceil(math.log2(leaves)))


@given(st.integers(1, 5000), st.integers(0, 7))
def test_a_power_of_two_of_workers_own_one_subtree_each(leaves, power):
    assert max(map(len, tree.subtrees_by_worker(leaves, 2**power))) == 1
