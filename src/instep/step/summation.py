"""Three ways to add up a step's micro-batches over the workers."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from instep.comm.compression import Compressor
from instep.comm.group import Group
from instep.data.sources import Piece, Work
from instep.step import tree
from instep.step.flat import Flat, Layout, new_flat

#: Adds a micro-batch to a buffer. The third argument, if any, hears of each finished bucket.
AddPiece = Callable[[Piece, Flat, Callable[[int], None] | None], None]


class Summation(Protocol):
    #: Holds this worker's first partial sum, and after `exchange` the total.
    flat: Flat

    def accumulate(self, work: Work, add: AddPiece) -> None: ...

    def exchange(self) -> None: ...


class InPlace:
    """Accumulates in one buffer, whose buckets leave during the last backward pass.

    Buckets always leave in the same order. One that waits for an unused parameter holds up those
    behind it until the pass ends, so workers agree whatever each of them used.
    """

    def __init__(self, group: Group, layout: Layout) -> None:
        self.flat = new_flat(layout)
        self.channel = group.channel((layout.dtype, *layout.sections))
        self.buckets = layout.buckets(self.channel.bucket_bytes)
        self._slices = [self.flat.data[bucket.start : bucket.stop] for bucket in self.buckets]

    def accumulate(self, work: Work, add: AddPiece) -> None:
        self.flat.clear()
        self._finished: set[int] = set()
        self._sent = 0
        for piece in work.pieces:
            add(piece, self.flat, self._send if piece is work.pieces[-1] else None)

    def _send(self, bucket: int) -> None:
        self._finished.add(bucket)
        # The last bucket has the counts and flags, which are not complete yet.
        while self._sent in self._finished and self._sent < len(self._slices) - 1:
            self.channel.start_sum(self._slices[self._sent])
            self._sent += 1

    def exchange(self) -> None:
        for unsent in self._slices[self._sent :]:
            self.channel.start_sum(unsent)
        self.channel.wait()


class Compressed(InPlace):
    """Sends the gradient in fewer bits, and the rest as it is."""

    def __init__(self, group: Group, layout: Layout, kind: str) -> None:
        super().__init__(group, layout)
        link = group.network_channel((kind, *layout.sections))
        self.compressor = Compressor(kind, link, self.flat.gradient)
        self._rest = self.flat.data[len(self.flat.gradient) :]

    def _send(self, bucket: int) -> None:
        pass

    def exchange(self) -> None:
        self.channel.start_sum(self._rest)
        self.compressor.sum(self.flat.gradient)
        self.channel.wait()


class AlongTree:
    """Exact mode: the same additions in the same order, whoever makes them.

    Every partial sum starts from +0, so none is ever -0, and adding an idle worker's zeros or an
    unused parameter's changes no bit.
    """

    def __init__(self, group: Group, layout: Layout) -> None:
        self.flat = new_flat(layout)
        self.channel = group.channel((layout.dtype, *layout.sections))
        self.buckets = layout.buckets(self.channel.bucket_bytes)
        self._group, self._layout = group, layout
        self._stack = [self.flat]

    def accumulate(self, work: Work, add: AddPiece) -> None:
        self._root = range(work.micro_batches)
        self._nodes = tree.subtrees_by_worker(work.micro_batches, self._group.size)
        pieces = {piece.number: piece for piece in work.pieces}
        for depth, node in enumerate(self._nodes[self._group.index]):
            self._add_up(node, depth, pieces, add)
        if not pieces:
            self.flat.clear()

    def _add_up(self, node: range, depth: int, pieces: dict[int, Piece], add: AddPiece) -> None:
        if depth == len(self._stack):
            self._stack.append(new_flat(self._layout))
        into = self._stack[depth]
        if len(node) == 1:
            into.clear()
            add(pieces[node.start], into, None)
            return
        left, right = tree.halves(node)
        self._add_up(left, depth, pieces, add)
        if len(right) == 1:
            add(pieces[right.start], into, None)
        else:
            self._add_up(right, depth + 1, pieces, add)
            into.data += self._stack[depth + 1].data

    def exchange(self) -> None:
        # An idle worker sends one piece too, for its flags.
        counts = [len(nodes) or 1 for nodes in self._nodes]
        mine = [flat.data for flat in self._stack[: counts[self._group.index]]]
        self.channel.reduce_with(mine, counts, self._combine)

    def _combine(self, parts: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        nodes = [node for owned in self._nodes for node in owned]
        known = dict(zip(nodes, parts, strict=False))
        if self._root in known:
            out.copy_(known[self._root])
        else:
            left, right = (tree.total(half, known, torch.add) for half in tree.halves(self._root))
            torch.add(left, right, out=out)
        for idle in parts[len(nodes) :]:
            out += idle
