"""The order in which the members' tensors are added, and who sends what to add them so.

It is recursive halving (Thakur et al., 2005), for any binary tree. The members that have a term
under a node hold equal slices of that node's sum, and each keeps a part of the slice that it had.
So a member takes part in one exchange for each level, and a value crosses a link once in each.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch


class Term(NamedTuple):
    """One of a member's tensors. They are numbered from left to right."""

    member: int
    number: int = 0

    @property
    def holders(self) -> tuple[int, ...]:
        return (self.member,)


class Pair:
    """The sum of two sums. It is compared by identity, so that it is a cheap key."""

    def __init__(self, left: "Brackets", right: "Brackets") -> None:
        self.sides = left, right

    @cached_property
    def holders(self) -> tuple[int, ...]:
        """The members with a term in it, in the order of the slices that they hold of it."""
        by_middle = [
            ((index + 0.5) / len(side.holders), member)
            for side in self.sides
            for index, member in enumerate(side.holders)
        ]
        return tuple(dict.fromkeys(member for _, member in sorted(by_middle)))


Brackets = Term | Pair


def balanced(parts: Sequence[Brackets]) -> Brackets:
    middle = (len(parts) + 1) // 2
    return Pair(balanced(parts[:middle]), balanced(parts[middle:])) if parts[1:] else parts[0]


@lru_cache(maxsize=16)
def one_term_each(members: int) -> Brackets:
    return balanced(list(map(Term, range(members))))


def terms(brackets: Brackets) -> Iterator[Term]:
    if isinstance(brackets, Term):
        yield brackets
    else:
        for side in brackets.sides:
            yield from terms(side)


def add_up(
    brackets: Brackets, value: Callable[[Term], torch.Tensor], out: torch.Tensor | None = None
) -> torch.Tensor:
    """The sum within one process. It changes no term, unless that is `out`."""
    if isinstance(brackets, Term):
        return value(brackets) if out is None else out.copy_(value(brackets))
    left, right = (add_up(side, value) for side in brackets.sides)
    if out is None and isinstance(brackets.sides[0], Pair):
        out = left
    return torch.add(left, right, out=out)


def by_host(
    brackets: Brackets, host_of: Mapping[int, int]
) -> tuple[Brackets, list[list[Brackets]]]:
    """The same sum with the hosts as members, and for each host the sums that are its terms."""
    within: list[list[Brackets]] = [[] for _ in set(host_of.values())]

    def visit(node: Brackets) -> Brackets:
        host = host_of[node.holders[0]]
        if isinstance(node, Pair) and any(host_of[each] != host for each in node.holders):
            return Pair(*map(visit, node.sides))
        within[host].append(node)
        return Term(host, len(within[host]) - 1)

    return visit(brackets), within


class Move(NamedTuple):
    peer: int
    #: The number of this member's tensor, or None for a spare one.
    tensor: int | None
    start: int
    stop: int


class Round(NamedTuple):
    """An exchange, and then `into[start:stop] += other[start:stop]`, where that is not empty."""

    sends: list[Move]
    receives: list[Move]
    into: int = 0
    other: int | None = None
    start: int = 0
    stop: int = 0


@lru_cache(maxsize=4096)
def rounds_of_sum(brackets: Brackets, member: int, length: int) -> list[Round]:
    """After them, the member's first tensor has the whole sum."""
    rounds: list[Round] = []

    def visit(node: Brackets) -> int | None:
        """The tensor that has this member's slice of that sum."""
        if member not in node.holders:
            return None
        if isinstance(node, Term):
            return node.number
        tensors, mine = [visit(side) for side in node.sides], _slice_of(member, node, length)
        sends, receives = [], []
        for side, tensor in zip(node.sides, tensors, strict=True):
            receives += _moves(mine, side, length, member, tensor)
            if tensor is not None:
                sends += _moves(_slice_of(member, side, length), node, length, member, tensor)
        into, other = tensors[::-1] if tensors[0] is None else tensors
        assert into is not None
        rounds.append(Round(sends, receives, into, other, mine.start, mine.stop))
        return into

    visit(brackets)
    return rounds + rounds_of_gather(brackets.holders, member, length)


def rounds_of_gather(holders: Sequence[int], member: int, length: int) -> list[Round]:
    """A member begins with its slice, and doubles what it has each round (Bruck et al., 1997)."""
    size, index = len(holders), holders.index(member)

    def run(peer: int, first: int, count: int) -> list[Move]:
        first %= size
        spans = (first, min(size, first + count)), (0, max(0, first + count - size))
        moves = (Move(holders[peer % size], 0, *(length * i // size for i in s)) for s in spans)
        return [move for move in moves if move.start < move.stop]

    rounds = []
    for distance in (1 << power for power in range((size - 1).bit_length())):
        count, ahead = min(distance, size - distance), index + distance
        rounds.append(Round(run(index - distance, index, count), run(ahead, ahead, count)))
    return rounds


def _slice_of(member: int, node: Brackets, length: int) -> range:
    index, size = node.holders.index(member), len(node.holders)
    return range(length * index // size, length * (index + 1) // size)


def _moves(span: range, node: Brackets, length: int, member: int, tensor: int | None) -> list[Move]:
    """The parts of `span` that other members hold of that node."""
    size, moves = len(node.holders), []
    for index in range(span.start * size // length, size) if span else ():
        start, stop = length * index // size, length * (index + 1) // size
        if start >= span.stop:
            break
        start, stop = max(start, span.start), min(stop, span.stop)
        if start < stop and node.holders[index] != member:
            moves.append(Move(node.holders[index], tensor, start, stop))
    return moves
