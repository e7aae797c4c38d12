"""Listing and checking a folder of small JPEGs, at two sizes.

python -m benchmarks.listing [--files 50000 500000]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

import instep
from instep.jobs.images.listing import list_folder
from instep.topology.hardware import peak_memory

CLASSES = 10
# Hard links keep the folder small on disk. A file system limits how many one file may have.
LINKS_A_FILE = 10_000


def fill(root: Path, files: int) -> None:
    for number in range(files):
        path = root / f"class {number * CLASSES // files}" / f"photo-{number:07}.jpg"
        if number % (files // CLASSES) == 0:
            path.parent.mkdir()
        if number % LINKS_A_FILE == 0:
            Image.effect_noise((32, 32), 50).convert("RGB").save(original := path)
        else:
            os.link(original, path)


def measure(root: Path) -> tuple[int, float, int]:
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    listing = list_folder(root)
    files = len(listing.train) + len(listing.validation)
    return files, time.perf_counter() - began, peak_memory() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[50_000, 500_000])
    for files in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder), files)
            found, seconds, memory = instep.launch(measure, Path(folder), workers=1)
        print(f"{found:,} files: {seconds:.1f} s, and {memory / 1e6:.0f} MB more at the peak")


if __name__ == "__main__":
    main()
