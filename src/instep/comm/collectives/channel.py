"""What a group's workers can do together with tensors."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from instep.comm.collectives.brackets import Brackets

Tensors = Sequence[torch.Tensor]
#: Writes a slice for each member into the rows of its first argument, given the slice's start.
Fill = Callable[[torch.Tensor, int], None]
#: Gets this member's slice from each sender, and the slice's start.
Take = Callable[[Tensors, int], None]

_SLICE_BYTES = 4 << 20


class Channel(Protocol):
    """Every member must make the same calls. Tensors are flat."""

    name: str
    #: A sum that is begun goes on while the worker computes.
    overlaps: bool

    @property
    def bytes_sent(self) -> int: ...

    def zeros(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """A tensor whose slices this channel adds fastest."""

    def sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        """Complete the sums that were begun, and then this one.

        The first tensor is replaced by the sum of all members' tensors, and the others are spoilt.
        Without `brackets` each member has one, and the order of adding is the channel's choice.
        """

    def start_sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        """Begin a `sum`. The next `sum` or `wait` completes it."""

    def wait(self) -> None: ...

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        """Put every member's tensor into `out`, in order. A member with None only sends."""

    def start_scatter(
        self,
        like: torch.Tensor,
        senders: Sequence[int],
        fill: Fill | None,
        take: Take,
        adds: bool = False,
    ) -> None:
        """Each of `senders` gives every member a tensor such as `like`, a slice at a time.

        With `adds`, the channel may hand `take` the senders' sum as one part. The next of these
        calls completes it, or `wait`.
        """


class LocalChannel:
    """The channel of a group of one."""

    name = "nothing, as there is one worker"
    bytes_sent = 0
    overlaps = False

    def zeros(self, length: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.zeros(length, dtype=dtype, device=device)

    def sum(self, *tensors: torch.Tensor, brackets: Brackets | None = None) -> None:
        assert len(tensors) == 1, "a lone worker has added all that it has"

    start_sum = sum

    def wait(self) -> None:
        pass

    def all_gather(self, mine: torch.Tensor, out: torch.Tensor | None) -> None:
        if out is not None:
            out.copy_(mine)

    def start_scatter(
        self,
        like: torch.Tensor,
        senders: Sequence[int],
        fill: Fill | None,
        take: Take,
        adds: bool = False,
    ) -> None:
        assert fill is not None
        outbox = like.new_empty(1, min(len(like), _SLICE_BYTES // like.itemsize))
        for start in range(0, len(like), outbox.shape[1]):
            fill(part := outbox[:, : len(like) - start], start)
            take([part[0]], start)
