import math

from hypothesis import given
from hypothesis import strategies as st

from instep.parallel import tree


def brackets(node):
    if len(node) == 1:
        return str(node.start)
    return "({}+{})".format(*map(brackets, tree.halves(node)))


@given(st.integers(1, 300), st.integers(1, 20))
def test_any_number_of_workers_adds_with_the_same_brackets(leaves, workers):
    owned = tree.subtrees_by_worker(leaves, workers)
    known = {node: brackets(node) for nodes in owned for node in nodes}
    assert [leaf for node in known for leaf in node] == list(range(leaves))
    assert tree.total(range(leaves), known, "({}+{})".format) == brackets(range(leaves))
    assert max(map(len, owned)) <= max(1, 2 * math.ceil(math.log2(leaves)))
