"""Folders of images whose classes differ in colour: a clean one, and the same as people keep it."""

import unicodedata
from pathlib import Path

import numpy as np
from PIL import Image

# In code-point order. The first would be a formula in a spreadsheet, and a tag in a page.
COLOURS = {"=1+<b>1": (200, 30, 30), "café": (30, 200, 30), "猫": (30, 30, 200)}
ORIENTATION = 0x0112


def picture(colour, number, size=(40, 48)):
    """Its top is darker, so a wrong rotation shows."""
    noise = np.random.RandomState(number).randint(-20, 20, (*size[::-1], 3))
    pixels = (noise + colour).astype(np.uint8)
    pixels[: size[1] // 3] //= 2
    return Image.fromarray(pixels)


def write_clean(root, count=12, splits=("",)):
    for split in splits:
        for name, colour in COLOURS.items():
            (folder := Path(root, split, name)).mkdir(parents=True)
            for number in range(count):
                picture(colour, number).save(folder / f"{number:02}.png")
    return Path(root)


def sideways(image, path):
    """As a phone stores a portrait."""
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=95)


def write_untidy(root, splits=("",)):
    """Twelve images a class, as `write_clean` has."""
    for split in splits:
        for name, colour in COLOURS.items():
            folder = Path(root, split, unicodedata.normalize("NFD", name))
            (folder / "2019" / "May trip").mkdir(parents=True)
            images = (picture(colour, number) for number in range(12))
            sideways(next(images), folder / "IMG_0001.JPG")
            next(images).convert("CMYK").save(folder / "print.jpeg")
            next(images).convert("P").save(folder / "a.GIF")
            next(images).convert("RGBA").save(folder / "b.Png")
            next(images).convert("L").save(folder / "grey.bmp")
            deep = np.asarray(next(images).convert("L"), np.uint16) * 257
            Image.fromarray(deep).save(folder / "scan.tiff")
            next(images).save(folder / "2019" / "c.webp")
            next(images).resize((900, 300)).save(folder / "2019" / "May trip" / "wide.jpg")
            next(images).resize((5, 7)).save(folder / "=tiny.png")
            next(images).save(folder / "really a png.jpg", "PNG")
            next(images).save(folder / "no suffix", "JPEG")
            next(images).save(Path(root, f".store-{split}{name}.png"))
            (folder / "link.png").symlink_to(Path(root, f".store-{split}{name}.png").absolute())
            (folder / "loop").symlink_to(folder.absolute())
            for junk in (".DS_Store", "._IMG_0001.JPG", "Thumbs.db", "desktop.ini", "notes.txt"):
                (folder / junk).write_bytes(b"\0junk")
        for hidden in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            Path(root, split, hidden).mkdir()
            picture((0, 0, 0), 0).save(Path(root, split, hidden, "x.png"))
        Path(root, split, "README.md").write_text("Photos.")
    return Path(root)
