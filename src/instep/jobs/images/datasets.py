"""MNIST and CIFAR-10, in the forms that users have on disk. Files are checked by structure."""

import gzip
import math
import pickle
import socket
import struct
import zlib
from collections.abc import Callable, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

import instep

#: Pixels as uint8 in NCHW, and labels.
Split = tuple[torch.Tensor, torch.Tensor]

_CIFAR_NAMES = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR10_CLASSES = tuple(_CIFAR_NAMES.split())
_CIFAR_FILES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
_CIFAR_PLACES = ("", "cifar-10-batches-py", "cifar-10-batches-bin")
_CIFAR_RECORD = 1 + 3 * 32 * 32
_MNIST_FILES = [f"{s}-{k}-ubyte" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]
_MNIST_PLACES = ("", "raw", "MNIST/raw", "MNIST", "FashionMNIST/raw", "FashionMNIST")
_USUAL_PLACES = {"MNIST": "MNIST/raw", "CIFAR10": "cifar-10-batches-py"}
_DOWNLOAD_TIMEOUT = 5


def read_mnist(world: instep.World, root: Path | None) -> tuple[Split, Split]:
    paths = _obtain(world, root, "MNIST", _MNIST_FILES, _MNIST_PLACES)
    train, test = (
        _split(_read_idx(images, (28, 28))[:, None], _read_idx(labels, ()), images, labels)
        for images, labels in (paths[:2], paths[2:])
    )
    return train, test


def read_cifar10(world: instep.World, root: Path | None) -> tuple[Split, Split]:
    paths = _obtain(world, root, "CIFAR10", _CIFAR_FILES, _CIFAR_PLACES)
    *train, test = map(_read_cifar_batch, paths)
    pixels, labels = zip(*train, strict=True)
    return (torch.cat(pixels), torch.cat(labels)), test


def _obtain(
    world: instep.World, root: Path | None, name: str, files: Sequence[str], places: Sequence[str]
) -> list[Path]:
    root = (root or Path("data")).expanduser()
    if root.is_file():
        raise instep.DataError(f"--data takes a folder, and {root} is a file. Unpack it first.")
    with world.main_first():
        if not _find(root, files, places):
            usual = root / _USUAL_PLACES[name]
            advice = f"Put {', '.join(files)} into {usual}, or pass --data DIR."
            _download(name, root, advice, lambda: _find(root, files, places))
    return _find(root, files, places)


def _find(root: Path, files: Sequence[str], places: Sequence[str]) -> list[Path]:
    """The files from the first place that has all, or none if no place has any."""
    incomplete = None
    for folder in (root / place for place in places):
        found = {name: _spelling(folder, name) for name in files}
        if all(found.values()):
            return [path for path in found.values() if path]
        if any(found.values()) and not (root / ".instep-downloading").exists():
            incomplete = incomplete or (folder, [name for name in files if not found[name]])
    if incomplete:
        raise instep.DataError(
            f"{incomplete[0]} lacks {', '.join(incomplete[1])}. Copy the whole data set there."
        )
    return []


def _spelling(folder: Path, name: str) -> Path | None:
    # Some unpackers turn train-images-idx3-ubyte.gz into train-images.idx3-ubyte.
    stems = (name, name.replace("-idx", ".idx"))
    paths = (folder / f"{stem}{end}" for stem in stems for end in ("", ".gz", ".bin", ".bin.gz"))
    return next((path for path in paths if path.is_file()), None)


def _download(name: str, root: Path, advice: str, find: Callable[[], list[Path]]) -> None:
    from torchvision import datasets  # Slow to import.

    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / ".instep-lock"):
            if not find():
                # Marks files of an interrupted download as ours to complete.
                (root / ".instep-downloading").touch()
                getattr(datasets, name)(root, download=True)
                (root / ".instep-downloading").unlink()
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())[-160:]
        raise instep.DataError(
            f"{name} is not in {root}, and downloading it failed ({cause}). {advice}"
        ) from None
    finally:
        socket.setdefaulttimeout(before)


def _damaged(path: Path, problem: str) -> "instep.DataError":
    return instep.DataError(f"{path} {problem}. Replace it with a fresh copy.")


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
        # By content, because browsers unpack a .gz and keep its name.
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise _damaged(path, f"cannot be read ({error})") from None


def _read_idx(path: Path, row_shape: tuple[int, ...]) -> np.ndarray:
    data, header = _read_bytes(path), struct.Struct(f">{2 + len(row_shape)}I")
    magic, *shape = header.unpack(data[: header.size].ljust(header.size, b"\xff"))
    if magic != 0x800 + len(shape) or tuple(shape[1:]) != row_shape:
        raise _damaged(path, f"is not an IDX file of {'28x28 images' if row_shape else 'labels'}")
    if len(data) != (size := header.size + math.prod(shape)):
        raise _damaged(path, f"has {len(data):,} bytes where its header promises {size:,}")
    return np.frombuffer(data, np.uint8, offset=header.size).reshape(shape)


class _ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and refuses to import anything else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
            ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
        }
        if (key := (module.replace("numpy._core", "numpy.core"), name)) not in allowed:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which was not run")
        return allowed[key]


def _read_cifar_batch(path: Path) -> Split:
    data = _read_bytes(path)
    if ".bin" in path.suffixes:
        if not data or len(data) % _CIFAR_RECORD:
            raise _damaged(path, f"has {len(data):,} bytes, which is no whole number of images")
        records = np.frombuffer(data, np.uint8).reshape(-1, _CIFAR_RECORD)
        return _split(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0], path, path)
    try:
        # The official files were pickled by Python 2, whose strings are bytes.
        content = _ArraysOnly(BytesIO(data), encoding="latin1").load()
        fields = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
        pixels = fields["data"].reshape(len(fields["data"]), 3, 32, 32)
        labels = np.asarray(fields["labels"], np.int64)
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise _damaged(path, f"is not a CIFAR-10 batch ({error!r})") from None
    return _split(pixels, labels, path, path)


def _split(pixels: np.ndarray, labels: np.ndarray, pixels_path: Path, labels_path: Path) -> Split:
    if not len(pixels) or pixels.dtype != np.uint8:
        raise _damaged(pixels_path, "holds no 8-bit images")
    if labels.shape != (len(pixels),):
        raise _damaged(labels_path, f"has {labels.size:,} labels for {len(pixels):,} images")
    if labels.min() < 0 or labels.max() > 9:
        raise _damaged(labels_path, "has labels outside 0 to 9")
    return torch.tensor(pixels), torch.tensor(labels, dtype=torch.int64)
