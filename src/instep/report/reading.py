"""What a run's folder says, also while the run is writing to it."""

import json
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from instep.errors import UsageError
from instep.storage.folder import Folder

#: Steps, and a value at each.
Series = tuple["array[float]", "array[float]"]
_CHANGES = {
    "rewind": "went back from step {from_step} to step {step}",
    "fork": "from a checkpoint of {source}",
    "override": "{what} changed from {before} to {now}",
}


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
    #: For each time that the run went back, the curves of the steps that it gave up.
    abandoned: list[dict[str, Series]]


def read(folder: Folder, name: str) -> Record:
    if folder.size("run.json") is None and folder.size("metrics.jsonl") is None:
        raise UsageError(
            f"{folder.location} is not a run's folder: it has no run.json or metrics.jsonl."
        )
    series, steps = _curves(folder, "metrics.jsonl")
    events = [each for each in _rows(folder, "timeline.jsonl") if "event" in each]
    rewinds = [each for each in events if each["event"] == "rewind"]
    speed = _series()
    for event in sorted(events, key=lambda event: event["step"]):
        if event["event"] == "speed":
            speed[0].append(event["step"])
            speed[1].append(event["samples_per_second"])
    reports = [event["workers"] for event in events if event["event"] in ("checkpoint", "end")]
    described, summary = _document(folder, "run.json"), _document(folder, "summary.json")
    ended = summary.get("steps", -1) >= steps
    return Record(
        name,
        described.get("settings", {}) | described.get("config", {}),
        summary if ended else {},
        steps,
        series,
        speed,
        _attempts(events),
        reports[-1] if reports else [],
        _document(folder, "mistakes.json") if ended else {},
        [_curves(folder, each["log"], first=each["step"])[0] for each in rewinds],
    )


def _curves(folder: Folder, log: str, first: int = 0) -> tuple[dict[str, Series], int]:
    """Each name's values from the step `first` on, and the last step."""
    series: dict[str, Series] = defaultdict(_series)
    steps = 0
    for row in _rows(folder, log):
        steps = row["step"]
        for key, value in row.items() if steps >= first else ():
            is_number = isinstance(value, int | float) and abs(value) <= sys.float_info.max
            if is_number and key not in ("step", "epoch"):
                series[key][0].append(steps)
                series[key][1].append(value)
    return dict(series), steps


def _series() -> Series:
    return array("d"), array("d")


def _attempts(events: list[dict[str, Any]]) -> list[Attempt]:
    attempts: list[Attempt] = []
    ended, since_last = False, list[str]()
    for event in events:
        if event["event"] in _CHANGES:
            since_last.append(_CHANGES[event["event"]].format_map(event))
        if event["event"] == "start":
            changes = ["started"]
            if attempts:
                changes = ["extended" if ended else "restarted"]
                if attempts[-1].workers != event["workers"]:
                    changes.append(f"resized from {attempts[-1].workers}")
            facts = (event[name] for name in ("step", "workers", "hosts", "time"))
            attempts.append(Attempt(*facts, change=", ".join(changes + since_last)))  # type: ignore[misc]
            since_last = []
        ended = event["event"] == "end" or (ended and event["event"] == "override")
    return attempts


def _rows(folder: Folder, name: str) -> Iterator[dict[str, Any]]:
    """A line that a kill cut short, or that is being written, is left out."""
    for line in BytesIO(folder.read(name) or b""):
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                yield row


def _document(folder: Folder, name: str) -> dict[str, Any]:
    try:
        return {} if (data := folder.read(name)) is None else dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{folder.location}/{name} is damaged ({error}). Remove it to report without it."
        ) from None
