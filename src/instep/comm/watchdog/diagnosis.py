"""From what each worker last reported to one message: pure functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from instep.errors import Verdict, name_workers

#: Seconds between a worker's reports.
HEARTBEAT = 0.5
EXIT = "exit"
# The most statuses in a summary.
_MOST_KINDS = 12


class Call(NamedTuple):
    """Where a worker is in the sequence of calls that all workers must make alike."""

    ordinal: int = 0
    #: Empty between calls.
    name: str = ""
    #: It has no timeout.
    unlimited: bool = False
    #: It is part of the sequence, so the others' call with this ordinal must have this name.
    shared: bool = True


@dataclass
class WorkerStatus:
    """What a worker last reported."""

    rank: int
    host: str
    call: Call
    line: str = "its start"
    #: Seconds since `call` last changed, and since the last report.
    unchanged: float = 0.0
    unheard: float = 0.0
    debugging: bool = False
    #: With the workers of higher rank that are in the same state, and that it stands for.
    count: int = 1

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> "WorkerStatus":
        return cls(values[0], values[1], Call(*values[2]), *values[3:])

    def __str__(self) -> str:
        return f"worker {self.rank} on {self.host}"

    def update(self, call: Call, line: str) -> None:
        if call != self.call:
            self.unchanged = 0.0
        self.call, self.line, self.unheard = call, line, 0.0

    def age(self, seconds: float, is_neighbour: bool = True) -> None:
        """Only a worker that it reports to itself can tell that it is silent."""
        # Capped, so that a job that was suspended as a whole does not time out on waking.
        self.unchanged += min(seconds, 2 * HEARTBEAT)
        self.unheard += min(seconds, 2 * HEARTBEAT) * is_neighbour


def summarise(workers: Sequence[WorkerStatus]) -> list[WorkerStatus]:
    """A few statuses that `diagnose` reads as it would all. Those that move on are left out."""
    kinds: dict[Any, WorkerStatus] = {}
    for each in workers:
        key = each.call, each.call.name and each.line, each.debugging, each.unheard > 2 * HEARTBEAT
        if (kept := kinds.get(key)) is None:
            kinds[key] = replace(each)
        else:
            kept.count, kept.unchanged = (
                kept.count + each.count,
                max(kept.unchanged, each.unchanged),
            )
    by_interest = sorted(kinds, key=lambda key: (*key[2:], kinds[key].unchanged), reverse=True)
    kept_kinds, rest = by_interest[:_MOST_KINDS], by_interest[_MOST_KINDS:]
    # The end of the job is told by counting, and scripts end at different lines.
    if ended := [kinds[key] for key in rest if key[0].name == EXIT]:
        kinds[EXIT] = replace(ended[0], count=sum(each.count for each in ended))
        kept_kinds.append(EXIT)
    return sorted((kinds[key] for key in kept_kinds), key=lambda each: each.rank)


class Finding(NamedTuple):
    text: str
    fatal: bool
    #: The call that is held up, so that each stall is warned of once.
    ordinal: int


def warning_time(timeout: float) -> float:
    return min(30.0, timeout / 2)


def different_calls(places: Sequence[tuple[int, str, str, int]]) -> str:
    """The message for workers, as (rank, call, line, count), that did not all make one call."""
    groups: dict[tuple[str, str], list[tuple[int, int]]] = {}
    for rank, call, line, count in places:
        groups.setdefault((call, line), []).append((rank, count))
    rows = [
        f"  {name_workers([rank for rank, _ in found], sum(count for _, count in found))}: "
        + (f"the end of the script, last seen at {line}" if call == EXIT else f"{call} at {line}")
        for (call, line), found in groups.items()
    ]
    remedy = "Every worker must make the same calls in the same order."
    return "\n".join(["The workers made different calls:", *rows[:8], remedy])


def lost(worker: WorkerStatus, closed: bool) -> Verdict:
    seen = f"last seen at {worker.line}"
    if closed:
        text = f"{worker} died, {seen}. It was killed (out of memory?) or crashed outside Python."
        return Verdict(text, lost=True, died_at=worker.line)
    return Verdict(f"{worker} cannot be reached, {seen}. Its host or the link is down.", lost=True)


def diagnose(workers: Sequence[WorkerStatus], timeout: float) -> Finding | None:
    waiting = [worker for worker in workers if worker.call.name]
    in_sequence = [worker for worker in waiting if worker.call.shared]
    names: dict[int, str] = {}
    for worker in in_sequence:
        ordinal = worker.call.ordinal
        differs = names.setdefault(ordinal, worker.call.name) != worker.call.name
        # The moment's delay lets the other workers' reports come in, for a whole list.
        if differs and min(w.unchanged for w in in_sequence) >= 1.5 * HEARTBEAT:
            places = [(w.rank, w.call.name, w.line, w.count) for w in in_sequence]
            return Finding(different_calls(places), True, ordinal)

    silent = [worker for worker in workers if worker.unheard > min(6 * HEARTBEAT, timeout / 3)]
    waiting = [worker for worker in waiting if worker not in silent]
    longest = max(waiting, key=lambda worker: worker.unchanged, default=None)
    if longest is None or longest.unchanged < warning_time(timeout):
        return None
    # A call outside the sequence, as in a sharded pass, does not raise the ordinal.
    reached = longest.call.ordinal + (not longest.call.shared)
    late = [w for w in workers if not w.call.name and w.call.ordinal < reached]
    if silent:
        cause = f"{silent[0]} does not answer (stopped, or frozen), last seen at {silent[0].line}"
    elif late:
        more = sum(each.count for each in late) - 1
        others = f" (and {more} more)" if more else ""
        cause = f"{late[0]}{others} is stuck or slow at {late[0].line}"
    else:
        cause = "every worker is in the exchange, but it does not end: check the link"
    fatal = longest.unchanged >= timeout and not longest.call.unlimited
    where = "at the end of the script"
    if longest.call.name != EXIT:
        where = f"in {longest.call.name} at {longest.line}"
    text = f"{cause}.\n  Worker {longest.rank} has waited {longest.unchanged:.0f} s {where}."
    if fatal:
        text += "\n  If that much time is normal, raise init(timeout=...)."
    elif longest.call.unlimited:
        text += "\n  This wait has no time limit: if that work is long, nothing is wrong."
    return Finding(text, fatal, longest.call.ordinal)
