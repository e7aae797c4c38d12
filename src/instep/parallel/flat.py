"""The flat buffer in which a step's gradient and its header are sent.

    | gradient | buffer deltas | check | sums | buffer flags | flags: requests, tag, used |

Everything in it is a sum over micro-batches or workers. The gradient is in the order in which a
backward pass finishes the parameters, so that each bucket is one slice.
"""

import math
from collections.abc import Callable, Container, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch

from instep.base import means

#: Totals and counts: the loss's, and those of up to 15 more values that loss_fn returns.
SUMS = 16
#: The header's flags, before the one for each parameter.
FIXED_FLAGS = 40
#: Gives a tensor of zeros for a length, a dtype and a device.
Zeros = Callable[[int, torch.dtype, torch.device], torch.Tensor]

_ALIGNMENT = 16
_SMALL = 1 << 18


class Bucket(NamedTuple):
    parameters: list[int]
    start: int
    stop: int


def flat_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (t.dtype.to_real() for t in tensors), torch.float32)


def bucket_bytes(device: torch.device) -> int:
    return 4 << 20 if device.type == "cpu" else 25 << 20


class Layout:
    """`gradient_dtype` may be narrower than the rest, which then is a tensor of its own."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        deltas: int,
        flags: int,
        sparse: Container[torch.Tensor],
        gradient_dtype: torch.dtype | None = None,
    ) -> None:
        self.parameters = parameters
        #: The parameters whose gradients stay sparse, and have no room here.
        self.sparse = {i for i, parameter in enumerate(parameters) if parameter in sparse}
        self.dtype, self.device = flat_dtype(parameters), parameters[0].device
        self.gradient_dtype = gradient_dtype or self.dtype
        self.arrange([])
        self.tail = [deltas, 1, 2 * SUMS, flags, FIXED_FLAGS + len(parameters)]

    def arrange(self, first: Sequence[int]) -> None:
        """Those parameters, and then the others from the last on."""
        self.spans: dict[int, slice] = {}
        self.length = 0
        for index in dict.fromkeys([*first, *reversed(range(len(self.parameters)))]):
            parameter = self.parameters[index]
            length = 0 if index in self.sparse else parameter.numel() * (1 + parameter.is_complex())
            self.spans[index] = slice(self.length, self.length + length)
            self.length += math.ceil(length / _ALIGNMENT) * _ALIGNMENT
        self.buckets: list[Bucket] = []
        members, start, least = [], 0, bucket_bytes(self.device) // self.gradient_dtype.itemsize
        for place, (index, span) in enumerate(self.spans.items(), 1):
            members.append(index)
            if place < len(self.spans) and span.stop - start >= least:
                self.buckets.append(Bucket(members, start, span.stop))
                members, start = [], span.stop
        self.buckets.append(Bucket(members, start, self.length))

    def new_buffer(self, zeros: Zeros) -> "FlatBuffer":
        small = self.device.type == "cpu" and self.length + sum(self.tail) <= _SMALL
        is_one = self.gradient_dtype == self.dtype
        return (NumpyFlatBuffer if small and is_one else FlatBuffer)(self, zeros)


class FlatBuffer:
    def __init__(self, layout: Layout, zeros: Zeros) -> None:
        is_one, last = layout.gradient_dtype == layout.dtype, layout.buckets[-1]
        self.data = zeros(
            layout.length + sum(layout.tail) * is_one, layout.gradient_dtype, layout.device
        )
        self.gradient, self.tail = self.data.tensor_split([layout.length])
        #: What is sent at a time: the buckets. The last, or one after it, has the tail.
        self.segments = [self.data[each.start : each.stop] for each in layout.buckets[:-1]]
        self.segments.append(self.data[last.start :])
        if not is_one:
            self.tail = self.data.new_zeros(sum(layout.tail), dtype=layout.dtype)
            self.segments.append(self.tail)
        sections = self.tail.split(layout.tail)
        self.buffer_deltas, self._check, self._sums, self.buffer_flags, self._flags = sections
        self._header = self.tail[layout.tail[0] :]
        self.views = [
            _shaped_like(p[:0] if i in layout.sparse else p, self.gradient[layout.spans[i]])
            for i, p in enumerate(layout.parameters)
        ]

    def clear(self) -> None:
        self.gradient.zero_()
        self.tail.zero_()

    def add_sum(self, slot: int, mean: torch.Tensor, count: means.Count) -> None:
        self._sums[2 * slot].add_(means.total(mean, count, self._sums.dtype))
        self._sums[2 * slot + 1].add_(count)

    def add_flags(self, flags: np.ndarray) -> None:
        self._flags.add_(torch.from_numpy(flags))

    def header(self) -> torch.Tensor:
        """A number that is finite if the gradient and deltas are, and then the rest."""
        self._check.copy_(self.gradient.sum(dtype=self._check.dtype))
        if len(self.buffer_deltas):
            self._check.add_(self.buffer_deltas.sum())
        return self._header

    def read(self) -> list[float]:
        return self.header().tolist()


class NumpyFlatBuffer(FlatBuffer):
    """The same through NumPy, whose calls cost a small model's step far less than torch's."""

    def __init__(self, layout: Layout, zeros: Zeros) -> None:
        super().__init__(layout, zeros)
        self._array = self.data.numpy()
        self._checked_array = self._array[: layout.length + layout.tail[0]]
        self._header_array, self._flags_array = self._header.numpy(), self._flags.numpy()

    def clear(self) -> None:
        self._array.fill(0)

    def add_sum(self, slot: int, mean: torch.Tensor, count: means.Count) -> None:
        if count:
            self._header_array[1 + 2 * slot] += mean.item() * count
            self._header_array[2 + 2 * slot] += count

    def add_flags(self, flags: np.ndarray) -> None:
        self._flags_array += flags

    def read(self) -> list[float]:
        header = self._header_array.tolist()
        header[0] = 0.0 if np.isfinite(self._checked_array).all() else math.nan
        return header


def _shaped_like(parameter: torch.Tensor, span: torch.Tensor) -> torch.Tensor:
    if parameter.is_complex():
        span = span.view(span.dtype.to_complex())
    # Fused optimizers need a channels-last parameter's gradient to have its strides.
    strides = torch.empty_like(parameter, device="meta").stride()
    return span.as_strided(parameter.shape, strides)
