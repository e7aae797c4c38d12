"""`report.html`: one file, with no script and no request."""

import os
import time
from collections.abc import Sequence
from importlib.resources import files
from itertools import cycle
from typing import Any

import jinja2

from instep.report import charts
from instep.report.reading import Record, read
from instep.storage.locations import Location, open_folder

ACTIVITIES = ("computing", "loading", "waiting", "evaluating", "saving")
# With more classes than this a matrix cannot be read, and the commonest confusions are listed.
_LARGEST_MATRIX = 30
# A chart takes a tenth of a second and 30 kB. Further names get a small line, and then only a row.
_MOST_CHARTS, _MOST_SMALL_LINES = 24, 1000


def write(locations: Sequence[Location]) -> str:
    folders = [open_folder(each) for each in locations]
    whole = [os.path.realpath(f.location) if f.is_local else f"/{f.location}" for f in folders]
    above = os.path.commonpath([os.path.dirname(each) for each in whole])
    runs = [read(f, os.path.relpath(w, above)) for f, w in zip(folders, whole, strict=True)]
    name = folders[0].free_name("report.html")
    folders[0].write(name, render(runs).encode(errors="replace"))
    return f"{os.fspath(locations[0]).rstrip('/')}/{name}"


def render(runs: Sequence[Record]) -> str:
    coloured = list(zip(runs, cycle(charts.COLOURS), strict=False))
    names = {name for run in runs for name in run.series}
    order = sorted(names, key=lambda name: (name != "loss", not name.startswith("eval"), name))
    drawn, listed = {}, {}
    for index, name in enumerate(order):
        lines = [(c, run.series[name], _restarts(run)) for run, c in coloured if name in run.series]
        if index < _MOST_CHARTS:
            given_up = [
                (c, old[name]) for run, c in coloured for old in run.abandoned if name in old
            ]
            drawn[name] = charts.curves(lines, given_up)
        else:
            small = (
                charts.small_lines([line[:2] for line in lines])
                if index < _MOST_SMALL_LINES
                else ""
            )
            listed[name] = small, [values[-1] for _, (_, values), _ in lines]
    speeds = [(colour, run.speed, _restarts(run)) for run, colour in coloured if run.speed[0]]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"shown": _shown, "clock": _clock}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        runs=coloured,
        now=time.time(),
        results=_side_by_side([_results(run) for run in runs]),
        settings=_side_by_side([run.settings for run in runs]),
        curves=drawn,
        listed=listed,
        speed=speeds and charts.curves(speeds, from_zero=True),
        activities=ACTIVITIES,
        confusion=_confusion,
    )


def _restarts(run: Record) -> list[int]:
    return [attempt.step for attempt in run.attempts[1:]]


def _results(run: Record) -> dict[str, Any]:
    summary, last = run.summary, {name: values[-1] for name, (_, values) in run.series.items()}
    found = {
        "state": "ended" if summary else "running or stopped",
        "steps": run.steps,
        "workers": run.attempts[-1].workers if run.attempts else None,
        "last training loss": last.get("loss"),
    }
    if not summary:
        # Named as a summary names them, so that they share their rows with an ended run's.
        evaluated = (name for name in last if name.startswith("eval/"))
        return found | {name.removeprefix("eval/"): last[name] for name in evaluated}
    found |= {"samples a second": summary["samples_per_second"]}
    found |= {"seconds of training": summary["seconds"], "fingerprint": summary["fingerprint"][:16]}
    return found | {k: v for k, v in summary["metrics"].items() if not k.startswith("accuracy/")}


def _side_by_side(columns: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name) for column in columns] for name in names}


def _confusion(mistakes: dict[str, Any]) -> dict[str, Any]:
    counts = {(label, guess): count for label, guess, count in mistakes["confusion"]}
    totals = [0] * len(mistakes["classes"])
    for (label, _), count in counts.items():
        totals[label] += count
    wrong = sorted((pair for pair in counts if pair[0] != pair[1]), key=lambda p: -counts[p])
    whole = len(totals) <= _LARGEST_MATRIX
    return {"counts": counts, "totals": totals, "whole": whole, "commonest": wrong[:20]}


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "-", True: "yes", False: "no"}[value]
    if isinstance(value, int | float):
        if isinstance(value, int):
            return f"{value:,}"
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_shown(item)}" for name, item in value.items())
    if isinstance(value, list):
        more = f" and {len(value) - 12} more" if len(value) > 12 else ""
        return ", ".join(map(_shown, value[:12])) + more
    return str(value)


def _clock(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(moment))
