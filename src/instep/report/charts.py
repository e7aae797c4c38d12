"""Curves as SVG. They hold numbers only: all of a user's text is in the page, which escapes it."""

from collections.abc import Sequence
from io import StringIO

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from instep.report.reading import Series

# Okabe and Ito's, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
_POINTS = 300
_FEW = 40
_STYLE = {"svg.fonttype": "none", "font.size": 9, "axes.edgecolor": "#999999"}


def curves(
    runs: Sequence[tuple[str, Series, Sequence[int]]],
    abandoned: Sequence[tuple[str, Series]] = (),
    from_zero: bool = False,
) -> str:
    """Each run is its colour, its values, and the steps at which it started again."""
    unit = _unit([each[1] for each in runs] + [each[1] for each in abandoned])
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.6, 2.6), layout="constrained")
        axes = figure.subplots()
        axes.set_ylabel(f"in units of {unit:.0e}" if unit != 1 else "")
        for colour, series in abandoned:
            x, ys = _binned(series, _POINTS, unit)
            peaks = [part[np.abs(part).argmax()] for part in ys]
            axes.plot(x, peaks, color=colour, linewidth=1, linestyle="--", alpha=0.6)
        for colour, (steps, values), restarts in runs:
            x, ys = _binned((steps, values), _POINTS, unit)
            parts, y = len(x), [part.mean() for part in ys]
            axes.plot(x, y, marker="." * (parts < _FEW), color=colour, linewidth=1.3)
            if parts < len(steps):  # Means would hide a spike.
                low, high = ([pick(part) for part in ys] for pick in (np.min, np.max))
                axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
            for step in restarts:
                axes.axvline(step, color=colour, linewidth=0.7, linestyle=":")
        axes.set_xlabel("step")
        axes.set_ylim(bottom=0 if from_zero else None)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#eeeeee")
        figure.savefig(stream := StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return stream.getvalue()[stream.getvalue().index("<svg") :]


def small_lines(runs: Sequence[tuple[str, Series]]) -> str:
    """A line for each run, with no axes."""
    unit = _unit([series for _, series in runs])
    binned = [_binned(series, _FEW, unit) for _, series in runs]
    points = [np.array([x, [part.mean() for part in ys]]).T for x, ys in binned]
    low, span = np.vstack(points).min(0), np.ptp(np.vstack(points), axis=0)
    lines = []
    for (colour, _), each in zip(runs, points, strict=True):
        placed = (each - low) / np.where(span, span, 1) * (158, -22) + (1, 23)
        text = " ".join(f"{x:.0f},{y:.1f}" for x, y in placed)
        lines.append(f'<polyline stroke="{colour}" points="{text}"/>')
    return f'<svg viewBox="0 0 160 24">{"".join(lines)}</svg>'


def _unit(all_series: Sequence[Series]) -> float:
    """Near the largest float, a mean or an axis's length would overflow."""
    largest = max(float(np.abs(values).max()) for _, values in all_series)
    return 10.0 ** np.floor(np.log10(largest)) if largest > 1e100 else 1


def _binned(series: Series, most: int, unit: float) -> tuple[list[float], list[np.ndarray]]:
    parts = min(most, len(series[0]))
    steps, values = np.asarray(series[0]), np.asarray(series[1]) / unit
    return [part.mean() for part in np.array_split(steps, parts)], np.array_split(values, parts)
