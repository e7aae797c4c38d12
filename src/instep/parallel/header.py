"""The numbers that travel with a gradient: the sums, and flags that say how the pass went.

The host knows the flags without asking the device. So beside a device the hosts exchange them,
and every worker acts on a failure or a request at once, while its device is still computing.
"""

import math
from functools import partial
from operator import add

import numpy as np
import torch

from instep.base import means
from instep.base.batches import LocalBatch
from instep.comm.collectives.group import Group
from instep.device import Mark, Readback, widest_float
from instep.parallel.flat import FIXED_FLAGS, SUMS, FlatBuffer, Layout
from instep.parallel.reducer import HostSums, PassEnd, PendingSums, Reduced

#: The flags begin with a worker's requests, a bit each, and these.
REQUEST_BITS = 4
UNLISTED, FAILED, EXTRAS, READS_NOW, SAMPLES = range(REQUEST_BITS, REQUEST_BITS + 5)
#: The bits of a tag for the step and a checksum. If all workers agree, each adds up to none or all.
TAG = slice(SAMPLES + 1, FIXED_FLAGS)
#: For each parameter, whether any micro-batch gave it a gradient.
USED = slice(FIXED_FLAGS, None)

_TAG_BITS = np.arange(TAG.stop - TAG.start)


class Header:
    def __init__(self, group: Group, layout: Layout) -> None:
        self._group, self._device = group, layout.device
        self._among_hosts = None if layout.device.type == "cpu" else group.host_channel()
        self._tensor = torch.zeros(layout.tail[-1], dtype=layout.dtype, device="cpu")
        self._flags = self._tensor.numpy()
        #: For each parameter, whether a micro-batch gave it a gradient: here, and on any worker.
        self.used, self.used_by_any = self._flags[USED], [0.0]
        #: The names that have a slot in the buffer, in an order that the workers agreed on.
        self.listed = {means.LOSS: 0}
        #: The current one's number, where the order of adding matters.
        self.micro_batch = 0

    def begin(self, batch: LocalBatch) -> None:
        self._flags.fill(0)
        self._flags[SAMPLES] = batch.samples
        self._batch = batch._replace(micro_batches=[])
        self._shares = tuple(map(len, batch.deal or ()))
        self._unlisted: list[tuple[int, means.Key, float, float]] = []
        #: Gradients that travel beside the buffer, by the parameter's index: this worker's, and
        #: after `read` all workers', in the order of the micro-batches.
        self.extras: list[tuple[int, torch.Tensor]] = []

    def add_values(self, values: means.Values, flat: FlatBuffer) -> None:
        for name, (mean, count) in values.items():
            if name in self.listed:
                flat.add_sum(self.listed[name], mean, count)
            else:
                total = means.total(mean, count, widest_float(mean.device))
                self._unlisted.append((self.micro_batch, name, float(total), float(count)))
                self._flags[UNLISTED] = 1

    def write(self, flat: FlatBuffer, end: PassEnd) -> None:
        flags = self._flags
        if end.failed or self.extras or end.reads_now:
            flags[FAILED], flags[EXTRAS], flags[READS_NOW] = end.failed, bool(self.extras), 1
        for bit in range(REQUEST_BITS if end.requests else 0):
            flags[bit] = end.requests >> bit & 1
        if not self._group.singleton:
            flags[TAG] = (
                hash((*end.id, self._batch.global_samples, self._shares, end.checksum)) >> _TAG_BITS
                & 1
            )
        if self._among_hosts is None:
            flat.add_flags(flags)
        else:
            self._computed = Mark(self._device)
            self._among_hosts.sum(self._tensor)

    def read(self, flat: FlatBuffer, end: PassEnd) -> Reduced:
        pending = None
        if self._among_hosts is None:
            values = flat.read()
            flags = values[-len(self._flags) :]
        else:
            flags, header = self._flags.tolist(), flat.header()
            pending = self._pending(header, Readback(header))
        if not (equal := set(flags[TAG]) <= {0, self._group.size}):
            # All workers see this. If they are at different steps, each raises the same error.
            dealt = f", dealt as {self._shares}" * bool(self._shares)
            self._group.gather(f"{end.id} of {self._batch.size}{dealt}")
        requests = 0
        if any(flags[:REQUEST_BITS]):
            requests = sum(1 << bit for bit in range(REQUEST_BITS) if flags[bit])
        self.used_by_any, failed = flags[USED], bool(flags[FAILED])
        numbers: HostSums | PendingSums
        if pending and not flags[READS_NOW] and not flags[UNLISTED]:
            numbers = pending
        else:
            numbers = pending.read() if pending else self._host_sums(self.listed, values)
            if not failed and (flags[UNLISTED] or flags[EXTRAS]):
                numbers = self._with_the_rest(numbers, flags)
        return Reduced(numbers, flags[SAMPLES], requests, failed, equal, flat.buffer_deltas)

    def _pending(self, header: torch.Tensor, copy: Readback) -> PendingSums:
        names = (name for name in (means.LOSS, means.SUMMED_LOSS) if name in self.listed)
        losses = {name: header[1 + 2 * self.listed[name] :][:2] for name in names}
        read = partial(self._host_sums, dict(self.listed))
        return PendingSums(losses, header[0], lambda: read(copy.value()), self._computed, copy.mark)

    def _host_sums(self, listed: dict[means.Key, int], values: list[float]) -> HostSums:
        sums = {name: (values[1 + 2 * i], values[2 + 2 * i]) for name, i in listed.items()}
        return HostSums(sums, math.isfinite(values[0]), values[1 + 2 * SUMS : -len(self._flags)])

    def _with_the_rest(self, numbers: HostSums, flags: list[float]) -> HostSums:
        sums, finite = numbers.values, numbers.gradient_is_finite
        if flags[UNLISTED]:
            sums |= self._sum_unlisted()
        if flags[EXTRAS]:
            self.extras = self._group.combine("step", self.extras, add)
            finite &= all(bool(each.sum().isfinite()) for _, each in self.extras)
        return HostSums(sums, finite, numbers.buffer_flags)

    def _sum_unlisted(self) -> means.Sums:
        """Add up the values that have no slot in the buffer, and list them while there is room."""

        def add_in_order(entries: list[tuple[int, means.Key, float, float]]) -> means.Sums:
            sums: means.Sums = {}
            for _, name, total, count in sorted(entries, key=lambda entry: entry[0]):
                means.add_to(sums, name, total, count)
            return sums

        sums: means.Sums = self._group.combine("step", self._unlisted, add, finish=add_in_order)
        for name in sums:
            if len(self.listed) < SUMS:
                self.listed.setdefault(name, len(self.listed))
        return sums
