"""How the workers agree on a model's buffers within a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from instep.base.means import widened
from instep.comm.collectives.group import Group
from instep.engine.buffer_changes import Changes
from instep.parallel.buffers import (
    Buffers,
    Rules,
    SavedBuffers,
    SavedNumbers,
    Slot,
    has_numbers,
    like_buffer,
    merged,
)
from instep.parallel.reducer import Accumulator, BufferSizes, PendingSums, Reduced

#: What micro-batches made of the other buffers, by their index.
_Results = dict[int, torch.Tensor]
_BY_FIRST = (None, "first")


class BufferMerger:
    def __init__(self, model: nn.Module, rules: Rules, group: Group) -> None:
        # A moving average may lie on the CPU beside a GPU, and no pass changes it.
        place = group.transport.device.type
        kinds = (
            [s for s in kind if s.get().device.type == place] for kind in Buffers.of(model, rules)
        )
        self._buffers, self._group = Buffers(*kinds), group
        self._tracked = self._buffers.statistics + self._buffers.counters
        self._lengths = [slot.get().numel() for slot in self._tracked + self._buffers.added]
        # After the changes comes the number of samples that made them.
        self._lengths += [1] * bool(self._lengths)
        self.sizes = BufferSizes(sum(self._lengths), len(self._buffers.others))
        self.is_needed = any(self.sizes)
        self._tracked_size = sum(self._lengths[: len(self._tracked)])
        self._averaged = self._tracked_size - len(self._buffers.counters)
        self._added = self._others = SavedBuffers([])
        self._shared_changes: list[tuple[Slot, torch.Tensor]] = []
        holders = dict.fromkeys(slot.module for slot in self._buffers.others)
        self._holders = [each for each in holders if has_numbers(each)]
        self._numbers = SavedNumbers(())
        self._unruled = [slot for slot in self._buffers.others if slot.rule is None]

    def begin(self, age: int) -> None:
        self._results: _Results = {}
        #: The device cannot merge by itself: the host compares, or a buffer has another shape.
        self.needs_the_host = False
        if not self.is_needed:
            return
        self._shared_changes = []
        self._added = SavedBuffers(self._buffers.added)
        self._others = SavedBuffers(self._buffers.others)
        #: A module's numbers go with its buffers: at the start, and as a micro-batch left them.
        self._numbers, self._new_numbers = SavedNumbers(self._holders), SavedNumbers(())
        # Comparing makes the host wait for a device, so there it is done at doubling gaps.
        is_due = age & (age - 1) == 0 or all(slot.get().is_cpu for slot in self._unruled)
        self.needs_the_host, self._changes = is_due and bool(self._unruled), Changes()
        self._compares = self.needs_the_host
        if self._tracked:
            # Through `data`, since a graph that is still to be walked may have saved them.
            self._live = [slot.get().data.view(-1) for slot in self._tracked]
            self._start = self._read()

    def collect(self, into: Accumulator, samples: float, divisor: int, first: bool) -> None:
        """Add what a micro-batch did to the buffers, and undo it in the model."""
        weight = samples / divisor
        if self._lengths:
            into.buffer_deltas[-1] += samples
        if self._tracked:
            deltas = self._read() - self._start
            deltas[: self._averaged] *= weight
            deltas[self._averaged :] *= first
            into.buffer_deltas[: self._tracked_size] += deltas.to(into.buffer_deltas.dtype)
        for slot, start, place in self._added_places(into.buffer_deltas):
            delta = (widened(slot.get().detach()) - start).flatten()
            place += (delta * weight if slot.rule == "mean" else delta).to(place.dtype)
        for index, (slot, start) in enumerate(self._others):
            is_kept = first or slot.rule not in _BY_FIRST
            compares = self._compares and slot.rule is None and samples
            if is_kept or compares:
                after = slot.get().detach()
                is_other = after.shape != start.shape or after.dtype != start.dtype
                self.needs_the_host |= is_other
                into.buffer_flags[index] += (changed := is_other or (after != start).any())
            if compares:
                self._changes.add(slot.path, start, after if changed else None, samples)
            if is_kept:
                earlier = [self._results[index]] if index in self._results else []
                self._results[index] = merged(slot.rule, start, [*earlier, after.clone()], ())
        if self._numbers.has_changed():
            self._new_numbers = SavedNumbers(self._holders)
        self.undo()

    def check(self, reduced: Reduced, micro_batches: int) -> None:
        """Refuse changes that depend on the micro-batch, where no rule says how to merge them."""
        if not self._unruled or not self._compares or micro_batches < 2:
            return
        assert not isinstance(reduced.sums, PendingSums)
        pairs = zip(self._others.slots, reduced.sums.buffer_flags, strict=True)
        if any(flag and slot.rule is None for slot, flag in pairs):
            self._group.combine("step", self._changes, Changes.joined).refuse_if_unlike()

    def undo(self) -> None:
        if self._tracked:
            self._write(self._start)
        self._added.restore()
        self._others.restore()
        if self._numbers.has_changed():
            self._numbers.restore()

    @contextmanager
    def shared_change(self) -> Iterator[None]:
        """For code that every worker runs alike. Its changes are put off until the merge."""
        slots = [slot for kind in self._buffers for slot in kind]
        current, numbers = SavedBuffers(slots), SavedNumbers(self._holders)
        self.undo()
        start = SavedBuffers(slots).values
        yield
        if self._numbers.has_changed():
            numbers = self._new_numbers = SavedNumbers(self._holders)
        for slot, before, after in zip(slots, start, SavedBuffers(slots).values, strict=True):
            if before.shape != after.shape or not torch.equal(before, after):
                self.needs_the_host |= before.shape != after.shape
                self._shared_changes.append((slot, after))
        current.restore()
        numbers.restore()

    def merge(self, reduced: Reduced, divisor: int, finite: bool | torch.Tensor) -> None:
        """Apply the replica's changes, if the pass was finite. Each of its workers must call it."""
        if finite is False or not self.is_needed:
            return
        if self._lengths:
            samples = widened(reduced.buffer_deltas[-1])
            scale = torch.full_like(samples, divisor) / torch.where(samples > 0, samples, 1)

        def chosen(new: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
            return new if finite is True else torch.where(finite, new, start)

        if self._tracked:
            deltas = widened(reduced.buffer_deltas[: self._tracked_size]).clone()
            deltas[: self._averaged] *= scale
            moved = torch.where(deltas == 0, self._start, self._start + deltas)
            self._write(chosen(moved, self._start))
        for slot, start, total in self._added_places(reduced.buffer_deltas):
            delta = widened(total).view(start.shape) * (scale if slot.rule == "mean" else 1)
            slot.put(chosen(like_buffer(start, start + delta), start))
        if isinstance(reduced.sums, PendingSums):
            results = self._merge_on_device() if reduced.samples else {}
        else:
            results = self._merge_changed(reduced.sums.buffer_flags)
        for index, value in results.items():
            self._others.slots[index].put(chosen(value, self._others.values[index]))
        for slot, value in self._shared_changes:
            slot.put(chosen(value, slot.get()))
        self._new_numbers.restore()

    def _merge_changed(self, flags: Sequence[float]) -> _Results:
        mine = {index: value for index, value in self._results.items() if flags[index]}
        return self._group.combine("step", mine, self._merged_results) if any(flags) else {}

    def _merge_on_device(self) -> _Results:
        """The host does not know which have changed, so all are sent, as DDP sends them."""
        if self._group.singleton:
            return self._results
        channel, results = self._group.channel(), {}
        starts = {
            i: start for i, (slot, start) in enumerate(self._others) if slot.rule in _BY_FIRST
        }
        if starts:
            # One worker has a change, as bytes that wrap around, and the others add zeros to it.
            before = torch.cat(list(map(_as_bytes, starts.values())))
            changes = (
                torch.cat([_as_bytes(self._results.get(*each)) for each in starts.items()]) - before
            )
            channel.sum(changes)
            parts = (before + changes).split([start.nbytes for start in starts.values()])
            results = dict(zip(starts, map(_from_bytes, parts, starts.values()), strict=True))
        for index, (slot, start) in enumerate(self._others):
            if index not in starts:
                mine = _as_bytes(self._results.get(index, _neutral(slot.rule, start)))
                channel.all_gather(mine, everyone := mine.new_empty(self._group.size * len(mine)))
                values = [
                    _from_bytes(each, start) for each in everyone.tensor_split(self._group.size)
                ]
                results[index] = merged(slot.rule, start, values, ())
        return results

    def _merged_results(self, earlier: _Results, later: _Results) -> _Results:
        others = list(self._others)
        both = {
            i: merged(others[i][0].rule, others[i][1], [earlier[i], later[i]], ())
            for i in earlier.keys() & later.keys()
        }
        return earlier | later | both

    def _added_places(self, deltas: torch.Tensor) -> list[tuple[Slot, torch.Tensor, torch.Tensor]]:
        if not self._added.slots:
            return []
        places = deltas.split(self._lengths)[len(self._tracked) : -1]
        return list(zip(self._added.slots, self._added.values, places, strict=True))

    def _read(self) -> torch.Tensor:
        # float64 holds every statistic and any realistic count exactly.
        split = len(self._buffers.statistics)
        groups = (self._live[:split], self._live[split:])
        return torch.cat([widened(torch.cat(group)) for group in groups if group])

    def _write(self, values: torch.Tensor) -> None:
        parts = values.split(self._lengths[: len(self._tracked)])
        for buffer, part in zip(self._live, parts, strict=True):
            buffer.copy_(part)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).contiguous().view(torch.uint8)


def _from_bytes(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return data.clone().view(like.dtype).view(like.shape)  # The copy is aligned.


def _neutral(rule: str | None, start: torch.Tensor) -> torch.Tensor:
    """For a worker that had no micro-batch."""
    if rule == "sum":
        return start
    if start.dtype == torch.bool:
        return torch.full_like(start, rule == "min")
    if start.is_floating_point():
        return torch.full_like(start, torch.inf if rule == "min" else -torch.inf)
    return torch.full_like(
        start, getattr(torch.iinfo(start.dtype), "max" if rule == "min" else "min")
    )
