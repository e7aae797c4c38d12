"""Runs the script four times, and says what that showed."""

import pickle
import textwrap
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from instep.errors import InstepError, UsageError
from instep.launcher.function import pickled
from instep.launcher.server import Server
from instep.launcher.supervisor import Plan, supervise
from instep.launcher.worker import Script
from instep.verify import comparing
from instep.verify.records import Finding, Orders, Record
from instep.verify.sandbox import Scratch

_LAST_LINES = 5


class _Failed(InstepError):
    """A run of the script has ended with an error, or instep has stopped it."""


def verify(server: Server, script: Script, scratch: Scratch, workers: int, steps: int) -> bool:
    """Print the answer, and return whether nothing was found."""
    answer = _Verification(server, script, scratch, workers, steps).answer()
    findings = list({finding.key: finding for finding in reversed(answer.findings)}.values())[::-1]
    for title, lines in [("Checked", answer.checked), ("Not checked", answer.unchecked)]:
        print(f"{title}:", *(_wrapped(line, "  - ") for line in dict.fromkeys(lines)), sep="\n")
    print(
        f"Found {len(findings)} problem{'s' * (len(findings) > 1)}:"
        if findings
        else "No problem found."
    )
    for number, finding in enumerate(findings, 1):
        cause, *remedy = (finding.text[0].upper() + finding.text[1:]).split("\n")
        print(
            _wrapped(cause, f"  {number}. "),
            *(_wrapped(each, "     ") for each in remedy),
            sep="\n",
        )
    return not findings


def _wrapped(text: str, start: str) -> str:
    lines = textwrap.wrap(text, 100 - len(start), break_long_words=False, break_on_hyphens=False)
    return start + f"\n{' ' * len(start)}".join(lines)


def _in_worker(script: Script, orders: Orders) -> Record | None:
    return import_module("instep.verify.worker").run(script, orders)


class _Verification:
    def __init__(
        self, server: Server, script: Script, scratch: Scratch, workers: int, steps: int
    ) -> None:
        self._server, self._script, self._scratch = server, script, scratch
        self._root, self._workers, self._steps = scratch.path, workers, steps
        self._answer = Record()

    def answer(self) -> Record:
        answer, workers = self._answer, self._workers
        stop = self._steps // 2
        try:
            whole = self._run("whole", workers, keeps=(0, 1, stop))
        except _Failed as error:
            answer.unchecked.append("all else")
            where = ""
            with suppress(_Failed):
                self._run("alone", 1)
                answer.checked.append("that the script runs on 1 worker")
                where = f" on {workers} workers"
            answer.findings.append(Finding("fails", f"the script fails{where}:\n{error}"))
            return answer
        if whole.has_a_loop_of_its_own:
            self._check_workers(whole, whole)
            answer.unchecked.append("a resume, whose checkpoints are the script's or its trainer's")
            answer.unchecked.append(f"all that follows step {max(whole.moments)}")
            return answer
        probed = self._check_losses(whole)
        answer.findings += whole.findings
        self._check_workers(whole, probed or whole)
        self._check_resume(whole, stop if stop + 1 in whole.moments else 1)
        answer.unchecked += whole.unchecked
        answer.unchecked.append(
            f"the metrics of evaluations, and all that follows step {max(whole.moments)}"
        )
        return answer

    def _check_losses(self, whole: Record) -> Record | None:
        if whole.has_own_collectives:
            self._answer.unchecked.append(
                "whether the loss can be split, as it makes collective calls"
            )
            return None
        probed = self._run("probed", 1, probes=True)
        self._answer.findings += probed.findings
        self._answer.checked += probed.checked
        self._answer.unchecked += probed.unchecked
        return probed

    def _check_workers(self, whole: Record, probed: Record) -> None:
        what = f"{max(whole.moments)} steps on 1 worker against {self._workers}"
        if reason := whole.depends_on_workers or (self._workers == 1 and "-w is 1"):
            self._answer.unchecked.append(f"the result on another number of workers: {reason}")
            return
        if finding := comparing.of_batches(whole, probed, self._workers):
            self._answer.findings.append(finding)
            return
        alone = self._run("alone", 1, start=0, micro_batch=whole.micro_batch)
        self._conclude(whole, what, comparing.of_workers(whole, alone, self._workers))

    def _check_resume(self, whole: Record, stop: int) -> None:
        if stop + 1 not in whole.moments:
            self._answer.unchecked.append("a resume, since the script takes too few steps")
            return
        what = f"a stop after step {stop} and a resume, against the unbroken run"
        try:
            resumed = self._run("resumed", self._workers, start=stop)
        except _Failed as error:
            self._answer.findings.append(
                Finding("fails", f"the script fails at a resume:\n{error}")
            )
            return
        self._answer.findings += resumed.findings
        self._conclude(whole, what, comparing.of_resume(whole, resumed, stop))

    def _conclude(self, whole: Record, what: str, finding: Finding | None) -> None:
        if finding and not self._is_repeatable(whole):
            self._answer.unchecked.append(
                f"{what}, since two unbroken runs differ as well. The script may draw from an "
                "unseeded generator, or use a GPU kernel that is not deterministic"
            )
            return
        self._answer.checked.append(f"{what}, bit for bit")
        self._answer.findings += filter(None, [finding])

    def _is_repeatable(self, whole: Record) -> bool:
        if not hasattr(self, "_again"):
            self._again = self._run("again", self._workers, start=0)
        return comparing.first_difference(whole, self._again) is None

    def _run(self, name: str, workers: int, start: int | None = None, **more: Any) -> Record:
        """With `start`, it goes on from the first run's checkpoint of that step."""
        run_dir = self._root / name
        if start is not None and (self._root / "whole").exists():
            more["start"] = min((self._root / "whole").glob(f"checkpoints/*-step-{start}"))
        orders = Orders(self._root, run_dir, self._steps, self._workers, **more)
        target = pickled(partial(_in_worker, self._script, orders))
        with self._scratch.overlaid():
            outcome = supervise(self._server, Plan(workers), target)
        if outcome.error is not None:
            # A script that calls sys.exit has printed its reason.
            printed = orders.errors.read_text(errors="replace") if orders.errors.exists() else ""
            last = printed.splitlines()[-_LAST_LINES:]
            raise _Failed("\n".join([*last, str(outcome.error)]))
        if outcome.status:
            raise SystemExit(outcome.status)
        record = outcome.result and pickle.loads(outcome.result)
        if not record or not record.moments:
            raise UsageError(
                f"{self._script.name} took no step with instep, so nothing can be verified."
            )
        return record
