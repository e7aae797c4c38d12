"""Making a micro-batch from its samples, and counting how many a `collate_fn` has kept."""

from collections import Counter
from collections.abc import Callable
from numbers import Real
from typing import Any

from instep.data import nested
from instep.data.plan import MicroBatch


def collated(planned: MicroBatch, rows: list[Any], collate_fn: Callable | None) -> MicroBatch:
    """A micro-batch weighs what it holds. One that holds nothing gets no pass."""
    if collate_fn is None:
        return MicroBatch(*planned[:3], nested.collate(rows))
    given = list(rows)  # The function may change its list.
    try:
        data = collate_fn(rows)
    except (IndexError, ValueError, RuntimeError) as error:
        if not _has_kept_nothing(given, error):
            raise
        data = None
    return MicroBatch(planned.number, planned.position, _rows_held(data, given), data)


def _has_kept_nothing(given: list[Any], error: Exception) -> bool:
    """A function that is written for whole batches has never had to collate an empty list."""
    trace, got_an_empty_batch = error.__traceback__, False
    while trace is not None:
        frame, trace = trace.tb_frame, trace.tb_next
        if frame.f_globals.get("__name__", "").startswith("torch.utils.data"):
            batch = frame.f_locals.get("batch")
            got_an_empty_batch |= isinstance(batch, list) and not batch
    return got_an_empty_batch or all(row is None for row in given)


def _rows_held(data: Any, given: list[Any]) -> int:
    """Fewer than were given only where the batch's form leaves no doubt."""
    samples = len(given)
    if data is None:
        return 0
    if isinstance(data, list) and all(any(item is row for row in given) for item in data):
        return len(data)  # The samples themselves, as detection code keeps them.
    shapes = [tensor.shape for tensor in nested.tensors(data) if tensor.ndim]
    present = [row for row in given if row is not None]
    if len(present) < samples:
        replaced = shapes and all(shape[0] == samples for shape in shapes)
        return samples if replaced else len(present)
    lengths = {shape[0] for shape in shapes}
    time_comes_first = all(shape[1:2] == (samples,) for shape in shapes)
    one_for_each_sample = len(shapes) >= samples and len(shapes) > len(nested.flatten(given[0])[0])
    if len(lengths) != 1 or time_comes_first or one_for_each_sample:
        return samples
    held = min(samples, lengths.pop())
    return samples if held == 1 and _is_packed(shapes, given) else held


def _is_packed(shapes: list[Any], given: list[Any]) -> bool:
    """Whether one row holds all samples, end to end."""
    totals: Counter[Any] = Counter()
    for row in given:
        for name, field in (nested.fields_of(row) or {None: row}).items():
            if isinstance(field, list) or getattr(field, "ndim", 0) > 0:
                totals[name] += len(field)
    return any(shape[1] in totals.values() for shape in shapes if len(shape) > 1)


def holds_lists_of_numbers(data: Any) -> bool:
    """Whether torch's collation would have made tensors of a field that ours keeps as rows."""
    if isinstance(data, list):
        rows = [row for row in data if isinstance(row, list) and row]
        numbers = all(isinstance(item, Real) for row in rows for item in row)
        return numbers and len(rows) == len(data) and len(set(map(len, rows))) == 1
    return any(map(holds_lists_of_numbers, (nested.fields_of(data) or {}).values()))
