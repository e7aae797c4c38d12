"""The library's errors, and its notes on standard error."""

import operator
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple


class InstepError(Exception):
    """The base of the library's errors. Each says what to change."""


class UsageError(InstepError, ValueError):
    """An argument, a flag or a returned value that cannot work."""


class DataError(InstepError):
    """Data that is missing, damaged or cannot be batched."""


class CheckpointError(InstepError):
    """A run's folder that cannot be read, written or resumed."""


class NonFiniteError(InstepError, FloatingPointError):
    """A loss, gradient or weight that is NaN or infinite."""


class MismatchError(InstepError):
    """Workers that differ in what they hold or in the calls they make."""


class WorkerError(InstepError):
    """A worker that failed, died, got stuck or never arrived."""


class Verdict(NamedTuple):
    """Why the watchdog ended a job. The launcher reads the fields, and the user the text."""

    text: str
    #: A worker's connection closed or went silent before it reported any failure.
    lost: bool = False
    #: The last known line of a worker whose process ended.
    died_at: str | None = None
    #: The description of the exception that a worker raised.
    exception: str | None = None


class JobFailed(WorkerError):
    """The watchdog's verdict, as an exception."""

    @property
    def verdict(self) -> Verdict:
        return self.args[0]

    def __str__(self) -> str:
        return self.verdict.text


def notice(text: str) -> None:
    # One write, so that lines from several workers do not mix.
    sys.stderr.write(f"instep: {text}\n")
    sys.stderr.flush()


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as an int, or a UsageError that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def name_some(names: Iterable[str]) -> str:
    """'a', 'a, b and c', or for many the first few and a count."""
    first, *rest = names
    if len(rest) > 3:
        return f"{', '.join([first, *rest[:2]])} and {len(rest) - 2} more"
    return f"{', '.join([first, *rest[:-1]])} and {rest[-1]}" if rest else first


def name_workers(ranks: list[int], total: int = 0) -> str:
    """'worker 1', 'workers 0 and 2', or for many the first few and a count. `total` may be more."""
    total = max(total, len(ranks))
    if total == 1:
        return f"worker {ranks[0]}"
    if total > min(6, len(ranks)):
        return f"workers {', '.join(map(str, ranks[:5]))} and {total - len(ranks[:5])} more"
    return f"workers {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
