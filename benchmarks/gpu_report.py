"""`make gpu`: every test and benchmark for GPUs, as one table for a bug report.

It needs no network and no installed instep. With no GPU it runs on the tests' stand-in device.
Each part has a time limit, so that on one card all of them end within ten minutes.
"""

import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from instep import __version__, device
from tests import devices, stand_in

OUT = Path("runs/gpu")
INSTEP = [sys.executable, "-m", "instep"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE"]
HEAD = (
    "| What | Result | Against the plain loop | Against the tuned one | Learned |\n"
    + "|---" * 5
    + "|"
)


def run(name: str, command: list[str], seconds: int, **variables: str) -> tuple[bool, str]:
    """Whether it succeeded, and its output, which is kept in a file too."""
    log, began = OUT / f"{name.replace(' ', '-')}.log", time.monotonic()
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": file}
        try:
            status = subprocess.call(
                command, timeout=seconds, env=os.environ | variables, **streams
            )
        except subprocess.TimeoutExpired:
            status = None
    ending = {0: "done", None: "out of time"}.get(status, f"failed, see {log}")
    print(f"{name}: {ending} after {time.monotonic() - began:.0f} s", file=sys.stderr)
    return status == 0, log.read_text(errors="replace") + f"\n{ending}"


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    cards, kind = device.count(), device.default_kind()
    where = "a stand-in device, whose times mean nothing"
    if cards:
        where = f"{cards} x {device.processor_name(torch.device(kind, 0))}"
    rows = [
        f"| instep {__version__}, torch {torch.__version__}, Python {platform.python_version()} "
        f"| {where} |"
    ]
    target, passes = {devices.VARIABLE: kind if cards else stand_in.NAME}, []
    for name, chosen, seconds in (
        ("device tests", ["tests/device", "-m", "slow or not slow"], 170),
        ("other tests", ["--deselect", "tests/device"], 230),
    ):
        # The stand-in computes in Python, perhaps on a busy machine.
        passed, output = run(name, [*PYTEST, *chosen], seconds if cards else 900, **target)
        counts = re.findall(
            r"\d+ (?:passed|failed|skipped|errors?)", "".join(output.splitlines()[-3:])
        )
        rows.append(f"| {name} | {', '.join(counts) or output.splitlines()[-1]} |")
        rows += [
            f"| {test} | **failed** |"
            for test in re.findall(r"^(?:FAILED|ERROR) (\S+)", output, re.M)[:20]
        ]
        passes.append(passed)
    for workers in sorted({1, cards or 2}):
        command = [*INSTEP, "run", "-n", "1", "-w", str(workers), "-m", "benchmarks.gpu"]
        passed, output = run(
            f"benchmarks on {workers}", command + ["--stand-in"] * (not cards), 180
        )
        rows += re.findall(r"^\|.*\|$", output, re.M)
        rows += [] if passed else [f"| benchmarks on {workers} | **{output.splitlines()[-1]}** |"]
        passes.append(passed and "**no**" not in output)
    if cards == 1:
        rows.append("| NCCL between workers, and its overlap | not run: it takes two cards |")
    table = "\n".join([HEAD, *rows, ""])
    (OUT / "report.md").write_text(table)
    print(f"{table}\nThis table is in {OUT / 'report.md'}.")
    sys.exit(0 if all(passes) else 1)


if __name__ == "__main__":
    main()
