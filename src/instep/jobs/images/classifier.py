"""All that it takes to use a job's weights: the model, its classes and its preprocessing.

A job keeps this in `run.json`, so `instep predict` needs only the run's folder.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

import instep
from instep.jobs.images import decoding

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_JOBS_OWN = ("mnist", "cifar10", "inception")


@dataclass(frozen=True)
class Classifier:
    #: A job that has a model of its own, one of torchvision's, or "timm/NAME".
    model: str
    classes: Sequence[str]
    image_size: int
    #: Of each channel, with pixels from 0 to 1. One channel means grey.
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    pretrained: bool = False

    def pixels(self, path: str | Path) -> torch.Tensor:
        """The image's middle square, as uint8."""
        size = self.image_size
        image = ImageOps.fit(decoding.read(path, size), (size, size), Image.Resampling.BILINEAR)
        return as_tensor(image.convert("L") if len(self.mean) == 1 else image)

    def normalise(self, pixels: torch.Tensor) -> torch.Tensor:
        mean, std = (torch.tensor(v, device=pixels.device) * 255 for v in (self.mean, self.std))
        return pixels.float().sub_(mean[:, None, None]).div_(std[:, None, None])

    def normalise_batch(self, batch: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return self.normalise(batch[0]), batch[1]

    def build(self, download: bool = False) -> nn.Module:
        """With `download`, a pretrained model gets its published weights, but for the head."""
        if self.model in _JOBS_OWN:
            return import_module(f"instep.jobs.{self.model}").make_model(len(self.classes))
        download = download and self.pretrained
        try:
            if self.model.startswith("timm/"):
                timm, name = _timm(self.model)
                return timm.create_model(name, download, num_classes=len(self.classes))
            return self._from_torchvision(download)
        except (OSError, RuntimeError) as error:
            raise instep.DataError(
                f"Cannot get the model {self.model}: {' '.join(str(error).split())[:200]}"
            ) from None

    def _from_torchvision(self, download: bool) -> nn.Module:
        from torchvision import models  # Slow to import.

        if self.model not in models.list_models(models):
            raise instep.UsageError(
                f"torchvision has no classifier {self.model!r}. Try resnet18, convnext_tiny or "
                "efficientnet_b0, or one of timm's as timm/NAME."
            )
        options: dict[str, Any] = {"num_classes": len(self.classes)}
        if self.model in ("googlenet", "inception_v3"):
            options |= {"aux_logits": False, "init_weights": True}
            options |= {"transform_input": self.pretrained}
        if self.model.startswith("vit_"):  # It has a position embedding for each patch.
            options["image_size"] = self.image_size
        model = models.get_model(self.model, **options)
        if download:
            own, theirs = model.state_dict(), models.get_model(self.model, weights="DEFAULT")
            published = theirs.state_dict()
            model.load_state_dict(
                {k: published[k] if published[k].shape == v.shape else v for k, v in own.items()}
            )
        return model


def for_model(name: str, classes: Sequence[str], size: int | None, pretrained: bool) -> Classifier:
    """With the input that the model's makers give it."""
    if name in _JOBS_OWN:
        raise instep.UsageError(f"{name} is a job and no model. Try --model resnet18.")
    if not name.startswith("timm/"):
        from torchvision import models  # Slow to import.

        if not pretrained or name not in models.list_models(models):
            return Classifier(name, classes, size or (299 if name == "inception_v3" else 224))
        own = models.get_model_weights(name).DEFAULT.transforms()
        return Classifier(name, classes, size or own.crop_size[0], own.mean, own.std, pretrained)
    timm, bare = _timm(name)
    known = timm.get_pretrained_cfg(bare)
    return Classifier(name, classes, size or known.input_size[1], known.mean, known.std, pretrained)


def _timm(model: str) -> tuple[Any, str]:
    try:
        timm = import_module("timm")
    except ImportError:
        raise instep.UsageError(f"{model} needs timm. Install it, or the extra `timm`.") from None
    name = model.removeprefix("timm/")
    if name not in {*timm.list_models(), *timm.list_pretrained()}:
        raise instep.UsageError(f"timm has no model {name!r}. timm.list_pretrained() lists them.")
    return timm, name


def as_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
