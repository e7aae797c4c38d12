"""What a run's folder says, also while the run is writing to it."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep.errors import UsageError

#: Steps, and a value at each.
Series = tuple["array[float]", "array[float]"]


@dataclass
class Attempt:
    """From one start of the training to its end or its last sign of life."""

    step: int
    workers: int
    hosts: int
    time: float
    change: str


@dataclass
class Record:
    name: str
    settings: dict[str, Any]
    #: Empty until the run has ended, and again while it is being extended.
    summary: dict[str, Any]
    steps: int
    series: dict[str, Series]
    speed: Series
    attempts: list[Attempt]
    #: Where each worker's time went, in the last attempt that has saved.
    workers: list[dict[str, Any]]
    mistakes: dict[str, Any]


def read(folder: Path, name: str) -> Record:
    if not (folder / "run.json").exists() and not (folder / "metrics.jsonl").exists():
        raise UsageError(f"{folder} is not a run's folder: it has no run.json or metrics.jsonl.")
    series: dict[str, Series] = defaultdict(_series)
    steps = 0
    for row in _rows(folder / "metrics.jsonl"):
        steps = row["step"]
        for key, value in row.items():
            if key not in ("step", "epoch") and isinstance(value, int | float):
                series[key][0].append(steps)
                series[key][1].append(value)
    events = list(_rows(folder / "timeline.jsonl"))
    speed = _series()
    for event in sorted(events, key=lambda event: event["step"]):
        if event["event"] == "speed":
            speed[0].append(event["step"])
            speed[1].append(event["samples_per_second"])
    reports = [event["workers"] for event in events if event["event"] in ("checkpoint", "end")]
    described, summary = _document(folder / "run.json"), _document(folder / "summary.json")
    ended = summary.get("steps", -1) >= steps
    return Record(
        name,
        described.get("settings", {}) | described.get("config", {}),
        summary if ended else {},
        steps,
        dict(series),
        speed,
        _attempts(events),
        reports[-1] if reports else [],
        _document(folder / "mistakes.json") if ended else {},
    )


def _series() -> Series:
    return array("d"), array("d")


def _attempts(events: list[dict[str, Any]]) -> list[Attempt]:
    attempts: list[Attempt] = []
    ended = False
    for event in events:
        if event["event"] == "start":
            change = "started"
            if attempts:
                change = "extended" if ended else "restarted"
                if attempts[-1].workers != event["workers"]:
                    change += f", resized from {attempts[-1].workers}"
            facts = (event[name] for name in ("step", "workers", "hosts", "time"))
            attempts.append(Attempt(*facts, change=change))  # type: ignore[misc]
        ended = event["event"] == "end"
    return attempts


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short, or that is being written, is left out."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "step" in row:
                    yield row


def _document(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error}). Remove it to report without it.") from None
