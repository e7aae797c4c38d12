"""Tensors from one worker to another. A connection is opened only once it is used."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

#: A rank, and the flat tensor that goes to it or comes from it.
Transfer = tuple[int, torch.Tensor]

# The watchdog enforces the user's timeout. This one only has to fit in gloo's milliseconds.
_NEVER = timedelta(days=24)
_LAZY = "TORCH_GLOO_LAZY_INIT"


class Links(Protocol):
    """For one thread at a time."""

    name: str

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer], tag: int) -> None:
        """Transfers between two workers are matched in order, among those with one `tag`."""


@contextmanager
def connecting_lazily() -> Iterator[None]:
    """Otherwise a new gloo group connects each worker with every other. The user's choice wins."""
    chosen = _LAZY in os.environ
    os.environ.setdefault(_LAZY, "1")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_LAZY]


class GlooLinks:
    """A device's tensors are copied through the host, which waits for the device."""

    name = "gloo"

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        with connecting_lazily():
            self._group: Any = dist.ProcessGroupGloo(store, rank, size, _NEVER)

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer], tag: int) -> None:
        landing = [t if t.is_cpu else torch.empty_like(t, device="cpu") for _, t in receives]
        calls = [
            (rank, self._group.recv, t) for (rank, _), t in zip(receives, landing, strict=True)
        ]
        calls += [(rank, self._group.send, tensor.cpu()) for rank, tensor in sends]
        # Connecting waits for the other end. In the order of the ranks no waits form a circle.
        calls.sort(key=lambda call: call[0])
        for work in [post([tensor], rank, tag) for rank, post, tensor in calls]:
            work.wait()
        for (_, tensor), landed in zip(receives, landing, strict=True):
            if landed is not tensor:
                tensor.copy_(landed)


class DeviceLinks:
    """Between devices, as by NCCL. The device waits for a transfer, and the host does not."""

    def __init__(self, group: dist.ProcessGroup, name: str) -> None:
        self.group, self.name = group, name

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer], tag: int) -> None:
        calls = [
            dist.P2POp(post, tensor, rank, self.group)
            for post, transfers in ((dist.irecv, receives), (dist.isend, sends))
            for rank, tensor in transfers
        ]
        for work in dist.batch_isend_irecv(calls) if calls else ():
            work.wait()
