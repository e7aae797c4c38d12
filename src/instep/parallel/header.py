"""The numbers that travel with the gradient: losses and their counts, flags, and a tag."""

import math

import numpy as np
import torch

from instep import means
from instep.comm.group import Group
from instep.data.plan import LocalBatch
from instep.parallel.flat import (
    REQUEST_BITS,
    SAMPLES,
    SUMS,
    TAG,
    UNLISTED,
    USED,
    FlatBuffer,
    Layout,
)
from instep.parallel.reducer import PassId, Totals

_TAG_BITS = np.arange(TAG.stop - TAG.start)


class Header:
    def __init__(self, group: Group, layout: Layout) -> None:
        self._group = group
        # Filled on the host, and added to the buffer in one operation.
        self._flags = torch.zeros(layout.sections[-1], dtype=layout.dtype).numpy()
        #: For each parameter, whether a micro-batch gave it a gradient: here, and on any worker.
        self.used, self.used_by_any = self._flags[USED], [0.0]
        #: The names that have a slot in the buffer, in an order that the workers agreed on.
        self.listed = {"loss": 0}

    def begin(self, batch: LocalBatch) -> None:
        self._flags.fill(0)
        self._flags[SAMPLES] = sum(each.samples for each in batch.micro_batches)
        self._global_samples = batch.global_samples
        self._unlisted: list[tuple[str, float, float]] = []

    def add_values(self, values: means.Values, flat: FlatBuffer) -> None:
        for name, (mean, count) in values.items():
            if name in self.listed:
                flat.add_sum(self.listed[name], mean, count)
            else:
                total = means.total(mean, count, torch.float64)
                self._unlisted.append((name, float(total), float(count)))
                self._flags[UNLISTED] = 1

    def write(self, flat: FlatBuffer, pass_id: PassId, requests: int) -> None:
        for bit in range(REQUEST_BITS if requests else 0):
            self._flags[bit] = requests >> bit & 1
        if not self._group.singleton:
            self._flags[TAG] = hash((*pass_id, self._global_samples)) >> _TAG_BITS & 1
        flat.add_flags(self._flags)

    def read(self, flat: FlatBuffer, pass_id: PassId) -> Totals:
        check, *numbers = flat.read()
        flags = numbers[-len(self._flags) :]
        if not set(flags[TAG]) <= {0, self._group.size}:
            # All workers see this, and their differing calls make each raise the same error.
            self._group.gather(f"{pass_id} of {self._global_samples} samples")
        sums = {name: (numbers[2 * i], numbers[2 * i + 1]) for name, i in self.listed.items()}
        if flags[UNLISTED]:
            sums |= self._sum_unlisted()
        requests = 0
        if any(flags[:REQUEST_BITS]):
            requests = sum(1 << bit for bit in range(REQUEST_BITS) if flags[bit])
        self.used_by_any = flags[USED]
        buffers = flat.buffer_deltas, numbers[2 * SUMS : -len(flags)]
        return Totals(sums, flags[SAMPLES], math.isfinite(check), requests, *buffers)

    def _sum_unlisted(self) -> means.Sums:
        """Add up the values that have no slot in the buffer, and list them while there is room."""
        sums: means.Sums = {}
        for theirs in self._group.gather("step", self._unlisted):
            for name, total, count in theirs:  # In the order of the micro-batches, at any size.
                means.add_to(sums, name, total, count)
                if len(self.listed) < SUMS:
                    self.listed.setdefault(name, len(self.listed))
        return sums
