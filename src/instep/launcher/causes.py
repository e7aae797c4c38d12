"""Picking the first cause out of what the workers said, most of which is an echo of it."""

import re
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
    said = [(member, failure) for member in members for failure in member.failures]
    verdicts = [failure for _, failure in said if failure.kind in (WorkerError, WorkerLost)]
    verdict = verdicts[0].text if verdicts else ""
    for member in members:
        if (member.status or 0) < 0 and not member.killed_by_us and not member.failures:
            number = -(member.status or 0)
            name = _SIGNAL_NAMES.get(number, f"signal {number}")
            hint = " (out of memory?)" if name == "SIGKILL" else ""
            seen = re.search(r", last seen at .*(?=\. It was killed)", verdict)
            where = seen[0] if seen else ""
            return WorkerError(f"worker {member.rank} on {host} was killed by {name}{hint}{where}.")
    for member, failure in said:
        # Where the watchdog gave a verdict, only the exception that it quotes came first.
        if failure not in verdicts and (not verdict or failure.text in verdict):
            return (failure.kind or WorkerError)(
                failure.text
                if failure.kind and all(failure in each.failures for each in members)
                else f"worker {member.rank} on {host} failed:\n{failure.text}"
            )
    if verdicts:
        return (verdicts[0].kind or WorkerError)(verdict)
    member = next(member for member in members if member.status and not member.killed_by_us)
    return WorkerError(f"worker {member.rank} on {host} exited with status {member.status}.")
