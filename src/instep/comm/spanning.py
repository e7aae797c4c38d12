"""The tree along which workers pass objects and reports, so that none talks to more than a few."""

from typing import NamedTuple

_FAN_OUT = 8


class Node(NamedTuple):
    parent: int | None
    #: The members under each child, which is the first of them. They follow each other in order.
    branches: list[range]

    @property
    def children(self) -> list[int]:
        return [branch.start for branch in self.branches]


def node_of(index: int, size: int) -> Node:
    parent, span = None, range(size)
    while span.start != index:
        parent, span = span.start, next(each for each in _branches(span) if index in each)
    return Node(parent, _branches(span))


def _branches(span: range) -> list[range]:
    rest = span[1:]
    each = max(1, -(-len(rest) // _FAN_OUT))
    return [rest[start : start + each] for start in range(0, len(rest), each)]
