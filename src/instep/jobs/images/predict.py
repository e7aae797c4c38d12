"""`instep predict`: an image job's model, on files and folders."""

import json
import pickle
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import instep
from instep.jobs.images import decoding
from instep.jobs.images.classifier import Classifier
from instep.jobs.images.listing import files_under

_AT_ONCE = 32


class Prediction(NamedTuple):
    path: str
    name: str
    probability: float


def load(run_dir: str | Path) -> tuple[Classifier, nn.Module]:
    run = instep.SavedRun(run_dir)
    if (description := run.read("run.json")) is None:
        raise instep.UsageError(f"{run_dir} is not a run's folder: it has no run.json.")
    try:
        described = json.loads(description)["config"].get("classifier")
        if not described:
            raise instep.UsageError(
                f"{run_dir} is not the run of a job that classifies images. Load its model.pt "
                "into your own model."
            )
        if (weights := run.read("model.pt")) is None:
            raise instep.UsageError(f"{run_dir} has no model.pt yet. Let its training end first.")
        classifier = Classifier(**described)
        model = classifier.build()
        model.load_state_dict(torch.load(BytesIO(weights), weights_only=True))
    except instep.InstepError:
        raise
    except (ValueError, LookupError, TypeError, RuntimeError, EOFError, OSError) as error:
        raise _damaged(run_dir, str(error).splitlines()[0] if str(error) else "cut short") from None
    except pickle.UnpicklingError:
        raise _damaged(run_dir, "more than tensors, none of which was run") from None
    return classifier, model.eval()


def _damaged(run_dir: str | Path, cause: str) -> "instep.CheckpointError":
    return instep.CheckpointError(
        f"run.json or model.pt in {run_dir} is damaged ({cause}). Delete that file, and run the "
        "training's command again."
    )


def predict(run_dir: str | Path, places: Sequence[Path]) -> Iterator[Prediction | instep.DataError]:
    """An error stands for each file that cannot be read."""
    classifier, model = load(run_dir)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    model.to(device)
    listed = ((files_under(p) if p.is_dir() else [str(p)], p.is_dir()) for p in places)
    files = ((path, in_a_folder) for paths, in_a_folder in listed for path in paths)
    while chunk := list(islice(files, _AT_ONCE)):
        read = []
        for path, in_a_folder in chunk:
            try:
                read.append((path, classifier.pixels(path)))
            except instep.DataError as error:
                if not in_a_folder or decoding.is_named_as_an_image(path):
                    yield error
        if read:
            paths, pixels = zip(*read, strict=True)
            with torch.inference_mode():
                logits = model(classifier.normalise(torch.stack(pixels).to(device)))
                best = logits.softmax(1).max(1)
            names = [classifier.classes[index] for index in best.indices.tolist()]
            yield from map(Prediction, paths, names, best.values.tolist())
