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


def curves(runs: Sequence[tuple[str, Series, Sequence[int]]], from_zero: bool = False) -> str:
    """Each run is its colour, its values, and the steps at which it started again."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.6, 2.6), layout="constrained")
        axes = figure.subplots()
        for colour, (steps, values), restarts in runs:
            parts = min(_POINTS, len(steps))
            xs, ys = (np.array_split(np.asarray(column), parts) for column in (steps, values))
            x, y = ([part.mean() for part in column] for column in (xs, ys))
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
