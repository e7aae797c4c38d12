"""Where a worker adds up its rows of a unit's gradient, as the micro-batches' parts arrive."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from instep.comm.collectives.channel import Take
from instep.parallel import tree


class RunningSum:
    def __init__(self, total: torch.Tensor) -> None:
        self.total = total

    def begin(self, micro_batches: int) -> None:
        self._is_empty = True

    def expect(self, arriving: Sequence[int], closed: int) -> Take:
        """Those micro-batches come next. None before `closed` will come any more."""
        replaces, self._is_empty = self._is_empty, False

        def take(parts: Sequence[torch.Tensor], start: int) -> None:
            into, rest = self.total[start : start + len(parts[0])], parts
            if replaces and len(parts) > 1:
                into, rest = torch.add(parts[0], parts[1], out=into), parts[2:]
            elif replaces:
                into, rest = into.copy_(parts[0]), ()
            for part in rest:
                into += part

        return take

    def end(self) -> None:
        if self._is_empty:
            self.total.zero_()


class TreeSum:
    """Exact mode: the brackets of a replicated model's sum.

    Micro-batches arrive roughly in order, so only logarithmically many subtrees are held.
    """

    def __init__(self, total: torch.Tensor) -> None:
        self.total = total

    def begin(self, micro_batches: int) -> None:
        self._root = range(micro_batches)
        self._held: dict[range, torch.Tensor] = {}

    def expect(self, arriving: Sequence[int], closed: int) -> Take:
        held, leaves = dict(self._held), [range(number, number + 1) for number in arriving]
        merges: list[tuple[range, torch.Tensor]] = []
        for node in _complete(self._root, {*held, *leaves}, closed):
            inside = [each for each in (*held, *leaves) if each.start in node]
            if any(each in leaves for each in inside) or len(inside) > 1:
                reused = [self._held.pop(each) for each in inside if each in held]
                if not reused:
                    is_free = not held and not merges
                    reused = [self.total if is_free else torch.empty_like(self.total)]
                merges.append((node, reused[0]))
        self._held.update(merges)

        def take(parts: Sequence[torch.Tensor], start: int) -> None:
            span = slice(start, start + len(parts[0]))
            known = {node: each[span] for node, each in held.items()}
            known.update(zip(leaves, parts, strict=True))
            for node, into in merges:
                into[span] = _total(node, known)

        return take

    def end(self) -> None:
        found = _total(self._root, self._held)
        if found is None:
            self.total.zero_()
        else:
            torch.add(found, 0.0, out=self.total)  # A replicated sum starts from +0, so has no -0.
        self._held = {}


def _complete(node: range, known: Collection[range], closed: int) -> list[range]:
    """The largest subtrees to which nothing more will be added."""
    if node in known or node.stop <= closed:
        return [node]
    if len(node) == 1:
        return []
    left, right = tree.halves(node)
    found = _complete(left, known, closed) + _complete(right, known, closed)
    return [node] if found == [left, right] else found


def _total(node: range, known: dict[range, torch.Tensor]) -> Any:
    """None if no micro-batch there had a gradient."""
    if node in known or not any(each.start in node for each in known):
        return known.get(node)
    left, right = (_total(half, known) for half in tree.halves(node))
    return right if left is None else left if right is None else left + right
