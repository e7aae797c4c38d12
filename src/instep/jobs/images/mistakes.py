"""What a classifier gets wrong: `mistakes.json` for the report, and a picture of predictions."""

import base64
import json
from collections import Counter
from collections.abc import Callable, Sequence
from io import BytesIO

from PIL import Image
from torch import Tensor

_WORST = 24
_THUMBNAIL = 96
_ROWS, _COLUMNS = 4, 8


def as_json(
    classes: Sequence[str],
    labels: Tensor,
    guesses: Tensor,
    confidences: Tensor,
    pixels_of: Callable[[int], Tensor],
) -> bytes:
    wrong = (guesses != labels).nonzero().flatten()
    worst = wrong[confidences[wrong].argsort(descending=True, stable=True)[:_WORST]].tolist()
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    found = {
        "classes": list(classes),
        "confusion": [[*pair, count] for pair, count in sorted(pairs.items())],
        "worst": [
            {"label": int(labels[i]), "guess": int(guesses[i]), "png": _thumbnail(pixels_of(i))}
            | {"probability": confidences[i].nan_to_num().item()}
            for i in worst
        ],
    }
    return json.dumps(found).encode()


def _thumbnail(pixels: Tensor) -> str:
    image, stream = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()), BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def draw_predictions(
    pixels: Tensor, labels: Tensor, guesses: Tensor, names: Sequence[str]
) -> bytes:
    """A PNG."""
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
    figure.savefig(stream := BytesIO(), format="png", dpi=110)
    return stream.getvalue()
