"""The flat buffer in which a step's gradient and its header are sent.

    | gradient | buffer deltas | check | sums | buffer flags | flags: requests, tag, used |

Everything in it is a sum over micro-batches or workers. The gradient comes last parameter first,
the order in which a backward pass finishes them, so that each bucket is one slice.
"""

import math
from collections.abc import Container, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch

from instep import means
from instep.comm.group import Group
from instep.data.plan import LocalBatch
from instep.parallel.reducer import PassId, Totals

#: Totals and counts: the loss's, and those of up to 15 more values that loss_fn returns.
SUMS = 16
#: The flags begin with a worker's stop and save requests, a bit each, and these.
REQUEST_BITS = 3
UNLISTED, FAILED, EXTRAS, SAMPLES = range(REQUEST_BITS, REQUEST_BITS + 4)
#: The bits of a tag for the step and a checksum. If all workers agree, each adds up to none or all.
TAG = slice(SAMPLES + 1, SAMPLES + 33)
#: For each parameter, whether any micro-batch gave it a gradient.
USED = slice(TAG.stop, None)

_TAG_BITS = np.arange(TAG.stop - TAG.start)
_ALIGNMENT = 16
_SMALL = 1 << 18


class Bucket(NamedTuple):
    parameters: list[int]
    start: int
    stop: int


def flat_dtype(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (t.dtype.to_real() for t in tensors), torch.float32)


class Layout:
    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        deltas: int,
        flags: int,
        sparse: Container[torch.Tensor],
    ) -> None:
        self.parameters = parameters
        #: The parameters whose gradients stay sparse, and have no room here.
        self.sparse = {i for i, parameter in enumerate(parameters) if parameter in sparse}
        self.dtype, self.device = flat_dtype(parameters), parameters[0].device
        self.spans: dict[int, slice] = {}
        offset = 0
        for index, parameter in reversed(list(enumerate(parameters))):
            length = 0 if index in self.sparse else parameter.numel() * (1 + parameter.is_complex())
            self.spans[index] = slice(offset, offset + length)
            offset += math.ceil(length / _ALIGNMENT) * _ALIGNMENT
        self.sections = [offset, deltas, 1, 2 * SUMS, flags, USED.start + len(parameters)]

    def new_buffer(self, data: torch.Tensor | None) -> "FlatBuffer":
        if data is None:
            data = torch.zeros(sum(self.sections), dtype=self.dtype, device=self.device)
        small = self.device.type == "cpu" and sum(self.sections) <= _SMALL
        return (NumpyFlatBuffer if small else FlatBuffer)(self, data)

    def buckets(self) -> list[Bucket]:
        """Runs of parameters. The last also has all that follows the gradient."""
        size = 4 << 20 if self.device.type == "cpu" else 25 << 20
        buckets: list[Bucket] = []
        members, start = [], 0
        for index, span in self.spans.items():
            members.append(index)
            if index and (span.stop - start) * self.dtype.itemsize >= size:
                buckets.append(Bucket(members, start, span.stop))
                members, start = [], span.stop
        return [*buckets, Bucket(members, start, sum(self.sections))]


class FlatBuffer:
    def __init__(self, layout: Layout, data: torch.Tensor) -> None:
        self.data = data
        sections = self.data.split(layout.sections)
        self.gradient, self.buffer_deltas, _, _, self.buffer_flags, _ = sections
        self.views = [
            _shaped_like(p[:0] if i in layout.sparse else p, self.gradient[layout.spans[i]])
            for i, p in enumerate(layout.parameters)
        ]
        self._checked, self._header = self.data.tensor_split([sum(layout.sections[:2])])
        self._check, self._sums, self._flags = sections[2], sections[3], sections[5]

    def clear(self) -> None:
        self.data.zero_()

    def add_sum(self, slot: int, mean: torch.Tensor, count: means.Count) -> None:
        self._sums[2 * slot].add_(means.total(mean, count, self.data.dtype))
        self._sums[2 * slot + 1].add_(count)

    def add_flags(self, flags: np.ndarray) -> None:
        self._flags.add_(torch.from_numpy(flags).to(self.data.device, non_blocking=True))

    def read(self) -> list[float]:
        """A number that is finite if the gradient and deltas are, and then the rest of the header.

        The host waits for the device here.
        """
        torch.sum(self._checked, 0, keepdim=True, out=self._check)
        return self._header.tolist()


class NumpyFlatBuffer(FlatBuffer):
    """The same through NumPy, whose calls cost a small model's step far less than torch's."""

    def __init__(self, layout: Layout, data: torch.Tensor) -> None:
        super().__init__(layout, data)
        self._array, self._checked_array = self.data.numpy(), self._checked.numpy()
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


class Header:
    """Writes and reads the numbers that follow the gradient: the sums, the flags and the tag."""

    def __init__(self, group: Group, layout: Layout) -> None:
        self._group = group
        # Filled on the host, and added to the buffer in one operation.
        self._flags = torch.zeros(layout.sections[-1], dtype=layout.dtype).numpy()
        #: For each parameter, whether a micro-batch gave it a gradient: here, and on any worker.
        self.used, self.used_by_any = self._flags[USED], [0.0]
        #: The names that have a slot in the buffer, in an order that the workers agreed on.
        self.listed = {"loss": 0}
        #: The current one's number, where the order of adding matters.
        self.micro_batch = 0

    def begin(self, batch: LocalBatch) -> None:
        self._flags.fill(0)
        self._flags[SAMPLES] = sum(each.samples for each in batch.micro_batches)
        self._global_samples = batch.global_samples
        self._unlisted: list[tuple[int, str, float, float]] = []
        #: Gradients that travel beside the buffer, by the parameter's index: this worker's, and
        #: after `read` all workers', in the order of the micro-batches.
        self.extras: list[tuple[int, torch.Tensor]] = []

    def add_values(self, values: means.Values, flat: FlatBuffer) -> None:
        for name, (mean, count) in values.items():
            if name in self.listed:
                flat.add_sum(self.listed[name], mean, count)
            else:
                total = means.total(mean, count, torch.float64)
                self._unlisted.append((self.micro_batch, name, float(total), float(count)))
                self._flags[UNLISTED] = 1

    def write(
        self, flat: FlatBuffer, pass_id: PassId, requests: int, checksum: int, failed: bool
    ) -> None:
        self._flags[FAILED], self._flags[EXTRAS] = failed, bool(self.extras)
        for bit in range(REQUEST_BITS if requests else 0):
            self._flags[bit] = requests >> bit & 1
        if not self._group.singleton:
            self._flags[TAG] = hash((*pass_id, self._global_samples, checksum)) >> _TAG_BITS & 1
        flat.add_flags(self._flags)

    def read(self, flat: FlatBuffer, pass_id: PassId) -> Totals:
        check, *numbers = flat.read()
        flags = numbers[-len(self._flags) :]
        if not (equal := set(flags[TAG]) <= {0, self._group.size}):
            # All workers see this. If they are at different steps, each raises the same error.
            self._group.gather(f"{pass_id} of {self._global_samples} samples")
        sums = {name: (numbers[2 * i], numbers[2 * i + 1]) for name, i in self.listed.items()}
        if flags[UNLISTED] and not flags[FAILED]:
            sums |= self._sum_unlisted()
        finite = math.isfinite(check)
        if flags[EXTRAS] and not flags[FAILED]:
            by_worker = self._group.gather("step", self.extras)
            self.extras = [each for theirs in by_worker for each in theirs]
            finite &= all(bool(each.sum().isfinite()) for _, each in self.extras)
        requests = 0
        if any(flags[:REQUEST_BITS]):
            requests = sum(1 << bit for bit in range(REQUEST_BITS) if flags[bit])
        self.used_by_any = flags[USED]
        buffers = flat.buffer_deltas, numbers[2 * SUMS : -len(flags)]
        return Totals(sums, flags[SAMPLES], finite, requests, bool(flags[FAILED]), equal, *buffers)

    def _sum_unlisted(self) -> means.Sums:
        """Add up the values that have no slot in the buffer, and list them while there is room."""

        def add_in_order(entries: list[tuple[int, str, float, float]]) -> means.Sums:
            sums: means.Sums = {}
            for _, name, total, count in sorted(entries, key=lambda entry: entry[0]):
                means.add_to(sums, name, total, count)
            return sums

        sums = self._group.combine("step", self._unlisted, add, finish=add_in_order)
        for name in sums:
            if len(self.listed) < SUMS:
                self.listed.setdefault(name, len(self.listed))
        return sums
