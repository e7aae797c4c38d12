"""Making a micro-batch from its samples. A sample that is None has been dropped."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from torch.utils.data import get_worker_info

from instep.base.batches import LoadFailure, MicroBatch
from instep.data.processes import portable
from instep.errors import DataError
from instep.tensors import nested
from instep.tracebacks import describe


class CollateIndexError(DataError, IndexError): ...


class CollateValueError(DataError, ValueError): ...


class CollateRuntimeError(DataError, RuntimeError): ...


# The split may have caused these, so they are instep's errors. A loop catches them as before.
_OF_EMPTY_LISTS: dict[type, type[DataError]] = {
    IndexError: CollateIndexError,
    ValueError: CollateValueError,
    RuntimeError: CollateRuntimeError,
}


def collated(
    planned: MicroBatch, rows: list[Any], collate_fn: Callable | None, keeps_rows: bool = False
) -> MicroBatch:
    """A micro-batch that holds nothing gets no pass. An exception is left for the step to raise."""
    samples, data = sum(row is not None for row in rows), None
    try:
        if samples:
            data = nested.collate(rows) if collate_fn is None else collate_fn(list(rows))
    except Exception as error:
        data = LoadFailure(portable(error if collate_fn is None else _explained(error, samples)))
    held = 0 if data is None else samples
    return MicroBatch(planned.number, planned.position, held, data, rows if keeps_rows else None)


def _explained(error: Exception, samples: int) -> Exception:
    advice = (
        f"collate_fn failed on a micro-batch of {samples} samples, which may lack what a whole "
        "batch always has. Handle that case in it, or return None to leave the micro-batch out."
    )
    if kind := _OF_EMPTY_LISTS.get(type(error)):
        return kind(f"{advice}\n{describe(error)}")
    error.add_note(advice)
    return error


def should_keep_rows(batches_read: int) -> bool:
    """A loader process sends a stream's rows only now and then: that doubles what it sends."""
    return get_worker_info() is None or batches_read & (batches_read - 1) == 0


def holds_lists_of_numbers(data: Any) -> bool:
    """Whether torch's collation would have made tensors of a field that ours keeps as rows."""
    if isinstance(data, list):
        rows = [row for row in data if isinstance(row, list) and row]
        numbers = all(isinstance(item, Real) for row in rows for item in row)
        return numbers and len(rows) == len(data) and len(set(map(len, rows))) == 1
    return any(map(holds_lists_of_numbers, (nested.fields_of(data) or {}).values()))
