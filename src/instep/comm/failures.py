"""Raising one worker's exception on all, so that a loop can catch it and go on."""

import pickle
from contextlib import suppress
from typing import Any

from instep.comm.group import Group
from instep.errors import Origin, WorkerError
from instep.tracebacks import describe


def gather_or_raise(
    group: Group, call: str, value: Any, error: Exception | None, unlimited: bool = False
) -> list[Any]:
    """Every member's value. If any has an error, all raise: their own, or a copy of the first."""
    if group.singleton and error is not None:
        raise error
    packed = None if error is None else (_packed(error), describe(error))
    values, errors = zip(*group.gather(call, (value, packed), unlimited), strict=True)
    for rank, theirs in zip(group.members, errors, strict=True):
        if theirs is None:
            continue
        copy = _unpacked(*theirs[0])
        # Workers that raised different types would take different branches.
        if error is not None and (rank == group.transport.rank or type(error) is type(copy)):
            raise error
        copy.add_note(f"It was raised on worker {rank}:\n{theirs[1]}")
        vars(copy)["instep_origin"] = Origin(rank, theirs[1])
        raise copy
    return list(values)


def _packed(error: Exception) -> tuple[list[tuple[str, str]], bytes | None, str]:
    """A class of the script's own cannot always be pickled, so it is named too."""
    data = None
    with suppress(Exception):
        data = pickle.dumps(error)
    return [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__], data, str(error)


def _unpacked(names: list[tuple[str, str]], data: bytes | None, text: str) -> Exception:
    with suppress(Exception):
        return pickle.loads(data or b"")
    known, unvisited = {}, [Exception]
    while unvisited:
        kind = unvisited.pop()
        known[kind.__module__, kind.__qualname__] = kind
        unvisited += kind.__subclasses__()
    kind = next((known[name] for name in names if name in known), WorkerError)
    return kind.__new__(kind, text)
