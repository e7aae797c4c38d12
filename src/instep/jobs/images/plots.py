"""A picture of sample predictions."""

from collections.abc import Sequence
from pathlib import Path

import torch

_ROWS, _COLUMNS = 4, 8


def draw_predictions(
    path: Path,
    pixels: torch.Tensor,
    labels: torch.Tensor,
    guesses: torch.Tensor,
    names: Sequence[str],
) -> None:
    from matplotlib.figure import Figure  # Slow to import, and only worker 0 needs it.

    figure = Figure(figsize=(1.3 * _COLUMNS, 1.6 * _ROWS), layout="constrained")
    figure.suptitle("Predictions for the first test images (the true class in brackets)")
    for index, axes in enumerate(figure.subplots(_ROWS, _COLUMNS).flat):
        axes.set_axis_off()
        if index < len(pixels):
            guess, truth = names[int(guesses[index])], names[int(labels[index])]
            axes.imshow(pixels[index].permute(1, 2, 0).numpy())
            title = guess if guess == truth else f"{guess}\n({truth})"
            axes.set_title(title, fontsize=9, color="black" if guess == truth else "firebrick")
    figure.savefig(path, dpi=110)
