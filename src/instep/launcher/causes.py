"""Finding the first cause among the workers' failures, most of which follow from it."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from instep.errors import InstepError, WorkerError, WorkerLost
from instep.launcher.worker import Failure

_SIGNAL_NAMES = {each.value: each.name for each in signal.Signals}


@dataclass
class Member:
    rank: int
    pid: int
    status: int | None = None
    failures: list[Failure] = field(default_factory=list)
    killed_by_us: bool = False


def first_cause(members: Sequence[Member], host: str) -> InstepError:
    reported = [(member, failure) for member in members for failure in member.failures]
    verdict = next((failure.verdict for _, failure in reported if failure.verdict), None)
    for member in members:
        if (member.status or 0) < 0 and not member.killed_by_us and not member.failures:
            number = -(member.status or 0)
            name = _SIGNAL_NAMES.get(number, f"signal {number}")
            hint = " (out of memory?)" if name == "SIGKILL" else ""
            where = f", last seen at {verdict.died_at}" if verdict and verdict.died_at else ""
            return WorkerError(f"worker {member.rank} on {host} was killed by {name}{hint}{where}.")
    for member, failure in reported:
        # Where the watchdog gave a verdict, only the exception that it names came first.
        if not failure.verdict and (not verdict or failure.text == verdict.exception):
            on_all = all(failure in each.failures for each in members)
            if failure.kind is WorkerError or (failure.kind and on_all):
                return failure.kind(failure.text)
            text = f"worker {member.rank} on {host} failed:\n{failure.text}"
            return (failure.kind or WorkerError)(text)
    if verdict:
        return (WorkerLost if verdict.lost else WorkerError)(verdict.text)
    member = next(member for member in members if member.status and not member.killed_by_us)
    return WorkerError(f"worker {member.rank} on {host} exited with status {member.status}.")
