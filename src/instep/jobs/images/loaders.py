"""A folder's images as loaders: cropped and flipped at random for training, and whole otherwise."""

from pathlib import Path

import torch
from torch.utils.data import Dataset
from torchvision.transforms import v2

import instep
from instep.jobs.common.run import Run
from instep.jobs.images import decoding
from instep.jobs.images.classifier import Classifier, as_tensor
from instep.jobs.images.listing import Listing, Split

# Below this size, zooming would blur away what little there is, so the image is only shifted.
_SMALL = 64


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, root: Path, split: Split, classifier: Classifier, augments: bool) -> None:
        self._root, self._split, self._classifier = root, split, classifier
        self._augments, size = augments, classifier.image_size
        self._shift = v2.RandomCrop(size, size // 8, padding_mode="reflect")
        self._zoom = v2.RandomResizedCrop(size, scale=(0.5, 1.0))

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels(index), int(self._split.labels[index])

    def pixels(self, index: int) -> torch.Tensor:
        path, size = self._root / self._split.path(index), self._classifier.image_size
        if not self._augments:
            return self._classifier.pixels(path)
        if size < _SMALL:
            pixels = self._shift(self._classifier.pixels(path))
        else:
            pixels = as_tensor(self._zoom(decoding.read(path, size * 3 // 2)))
        return pixels.flip(2) if torch.rand(()) < 0.5 else pixels


def from_listing(
    run: Run, listing: Listing, classifier: Classifier
) -> tuple[instep.Loader, instep.Loader]:
    world = run.world
    # A CPU worker's cores are better spent on the model.
    spare = 0 if world.device.type == "cpu" else int(world.cores) - 1
    common = {"num_workers": max(0, min(8, spare)), "batch_transform": classifier.normalise_batch}
    images = Images(listing.root, listing.train, classifier, True)
    train = run.loader(images, batch_norm=True, **common)
    validation = Images(listing.root, listing.validation, classifier, False)
    world.print(
        f"{len(listing.classes)} classes, {len(listing.train):,} images to train on and "
        f"{len(validation):,} to validate with"
    )
    return train, instep.Loader(validation, 256, micro_batch=32, **common)  # type: ignore[arg-type]
