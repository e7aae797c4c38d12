"""Raising one worker's exception on all, so that a loop can catch it and go on."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from operator import or_
from typing import Any, TypeVar, cast

from instep.comm.collectives.group import Group, Merge
from instep.errors import InstepError, WorkerError
from instep.tracebacks import describe

T = TypeVar("T")


def attempt(action: Callable[[], T]) -> tuple[T | None, InstepError | None]:
    try:
        return action(), None
    except InstepError as error:
        return None, error


def on_all(group: Group, call: str, action: Callable[[], T]) -> list[T]:
    """Every worker's result. If `action` fails on one, every worker raises that one's error."""
    # No time limit: a disk may be slow, and an object store has a limit of its own.
    return gather_or_raise(group, call, *attempt(action), unlimited=True)


def each_on_its_own(group: Group, call: str, action: Callable[[], T]) -> T:
    """The same, but a worker's result stays with it."""
    value, error = attempt(action)
    raise_on_all(group, call, error, unlimited=True)
    return cast(T, value)


def raise_on_all(group: Group, call: str, error: Exception | None, unlimited: bool = False) -> None:
    combine_or_raise(group, call, None, lambda *_: None, error, unlimited)


def gather_or_raise(
    group: Group, call: str, value: Any, error: Exception | None, unlimited: bool = False
) -> list[Any]:
    """Every member's value. If any has an error, all raise: their own, or a copy of the first."""
    mine = {} if value is None else {group.index: value}
    values = combine_or_raise(group, call, mine, or_, error, unlimited)
    return list(map(values.get, range(group.size)))


def combine_or_raise(
    group: Group,
    call: str,
    value: Any,
    merge: Merge[Any],
    error: Exception | None,
    unlimited: bool = False,
) -> Any:
    if group.singleton and error is not None:
        raise error

    def merge_or_fail(earlier: Any, later: Any) -> Any:
        failure = earlier[1] or later[1]
        return None if failure else merge(earlier[0], later[0]), failure

    rank = group.transport.rank
    mine = (value, None) if error is None else (None, (rank, _packed(error), describe(error)))
    merged, failure = group.combine(call, mine, merge_or_fail, unlimited)
    if failure is None:
        return merged
    first, packed, description = failure
    copy = _unpacked(group, *packed)
    # Workers that raised different types would take different branches.
    if error is not None and (first == rank or type(error) is type(copy)):
        raise error
    copy.add_note(f"It was raised on worker {first}:\n{description}")
    vars(copy)["instep_origin"] = first, description  # Where it was first raised.
    raise copy


def _packed(error: Exception) -> tuple[list[tuple[str, str]], bytes | None, str]:
    """A class of the script's own cannot always be pickled, so it is named too."""
    data = None
    with suppress(Exception):
        data = pickle.dumps(error)
    return [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__], data, str(error)


def _unpacked(
    group: Group, names: list[tuple[str, str]], data: bytes | None, text: str
) -> Exception:
    with suppress(Exception):
        return group.transport.loads(data or b"")
    known, unvisited = {}, [Exception]
    while unvisited:
        kind = unvisited.pop()
        known[kind.__module__, kind.__qualname__] = kind
        unvisited += kind.__subclasses__()
    kind = next((known[name] for name in names if name in known), WorkerError)
    return kind.__new__(kind, text)
