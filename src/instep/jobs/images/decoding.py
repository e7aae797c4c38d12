"""One image file, as people keep them, to upright 8-bit RGB."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import instep

PIXEL_LIMIT = 120_000_000
# Pillow knows these, but decodes them only through another program or not at all.
_NOT_DECODED = {"EPS", "WMF", "MPEG", "HDF5", "BUFR", "GRIB"}
# Images that Pillow has no reader for. They are named as unreadable, and not passed over.
_FOREIGN_SUFFIXES = {".heic", ".heif", ".jxl", ".svg", ".dng", ".cr2", ".cr3", ".nef", ".arw"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # The limit is ours.


@cache
def _formats() -> list[str]:
    Image.init()
    return sorted(set(Image.OPEN) - _NOT_DECODED, key=lambda name: (name != "JPEG", name))


@cache
def _suffixes() -> set[str]:
    known = Image.registered_extensions()
    return {suffix for suffix in known if known[suffix] in _formats()} | _FOREIGN_SUFFIXES


def is_named_as_an_image(path: str | Path) -> bool:
    return Path(path).suffix.lower() in _suffixes()


def read(path: str | Path, least: int) -> Image.Image:
    """A JPEG is decoded at a smaller size, where that leaves `least` pixels on each side."""
    try:
        with Image.open(path, formats=_formats()) as image:
            if image.width * image.height > PIXEL_LIMIT:
                raise Image.DecompressionBombError
            image.draft("RGB", (least, least))
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.DecompressionBombError:
        problem = f"has more than {PIXEL_LIMIT:,} pixels"
    except Image.UnidentifiedImageError:
        problem = "is in no format that Pillow reads"
    except Exception as error:  # A decoder can raise almost anything.
        problem = f"cannot be read ({error})"
    raise instep.DataError(f"{path} {problem}")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip these at 255, and so turn a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        top = values.max()
        white = 65535 if "16" in image.mode or top > 255 else 255 if top > 1 else 1
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")
