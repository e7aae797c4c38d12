"""Making a micro-batch from its samples. A sample that is None has been dropped."""

from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any

from torch.utils.data import get_worker_info

from instep.base.batches import LoadFailure, MicroBatch
from instep.data.processes import portable
from instep.errors import DataError
from instep.tensors import nested
from instep.tracebacks import describe


def collated(
    planned: MicroBatch, rows: list[Any], collate_fn: Callable | None, keeps_rows: bool = False
) -> MicroBatch:
    """A micro-batch that holds nothing gets no pass. An exception is left for the step to raise."""
    samples, data = sum(row is not None for row in rows), None
    try:
        if samples:
            data = nested.collate(rows) if collate_fn is None else collate_fn(list(rows))
    except Exception as error:
        data = LoadFailure(
            portable(error if collate_fn is None else _of_collate_fn(error, samples))
        )
    held = 0 if data is None else samples
    return MicroBatch(planned.number, planned.position, held, data, rows if keeps_rows else None)


def _of_collate_fn(error: Exception, samples: int) -> Exception:
    """A `DataError`, which a loop that catches the function's own kind of error catches too."""
    made = _data_error(
        type(error),
        f"collate_fn failed on a micro-batch of {samples} samples, which may lack what a whole "
        "batch always has. To leave a micro-batch out, return None from it.\n" + describe(error),
    )
    made.__cause__ = error
    return made


def _data_error(kind: Any, text: str) -> Exception:
    builtin = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    try:
        error = builtin.__new__(_data_error_type(kind))
    except TypeError:  # Not every class can be extended.
        error = builtin.__new__(_data_error_type(builtin))
    error.args = (text,)
    return error


@cache
def _data_error_type(kind: type[Exception]) -> type[Exception]:
    def reduce(error: Exception) -> Any:
        return _data_error, (kind, error.args[0]), vars(error)

    return type(
        "DataError", (DataError, kind), {"__reduce__": reduce, "__str__": Exception.__str__}
    )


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
