"""`mistakes.json`: which classes a classifier confuses, and the images it got most wrong."""

import base64
import json
from collections import Counter
from collections.abc import Callable, Sequence
from io import BytesIO
from pathlib import Path

import torch
from PIL import Image

_WORST = 24
_THUMBNAIL = 96


def write(
    path: Path,
    classes: Sequence[str],
    labels: torch.Tensor,
    guesses: torch.Tensor,
    confidences: torch.Tensor,
    pixels_of: Callable[[int], torch.Tensor],
) -> None:
    wrong = (guesses != labels).nonzero().flatten()
    worst = wrong[confidences[wrong].argsort(descending=True, stable=True)[:_WORST]].tolist()
    pairs = Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    found = {
        "classes": list(classes),
        "confusion": [[*pair, count] for pair, count in sorted(pairs.items())],
        "worst": [
            {
                "label": int(labels[index]),
                "guess": int(guesses[index]),
                "probability": confidences[index].nan_to_num().item(),
                "png": _thumbnail(pixels_of(index)),
            }
            for index in worst
        ],
    }
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(found))
    partial.replace(path)


def _thumbnail(pixels: torch.Tensor) -> str:
    image, stream = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy()), BytesIO()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()
