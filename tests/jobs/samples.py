"""Tiny data sets in the real formats."""

import gzip
import pickle
import struct

import numpy as np

CIFAR_FILES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]


def images(count, *shape):
    labels = np.arange(count, dtype=np.uint8) % 10
    noise = np.random.RandomState(count).randint(0, 20, (count, *shape))
    return (noise + 25 * labels.reshape(-1, *[1] * len(shape))).astype(np.uint8), labels


def write_mnist(folder, end="", dot="-", train=70):
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("t10k", 30)):
        for kind, array in zip(("images", "labels"), images(count, 28, 28), strict=True):
            data = (
                struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
                + array.tobytes()
            )
            path = folder / f"{split}-{kind}{dot}idx{array.ndim}-ubyte{end}"
            path.write_bytes(gzip.compress(data) if end else data)


def python_2_pickle(pixels, labels):
    """The opcodes of the official files: byte strings throughout, and `numpy.core`."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    shape = b"".join(b"J" + struct.pack("<i", size) for size in pixels.shape) + b"\x86"
    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\x00K\x01\x87R(K\x03" + text(b"|")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85" + text(b"b")
    array += b"\x87R(K\x01" + shape + dtype + b"\x89" + text(pixels.tobytes()) + b"tb"
    numbers = b"](" + b"".join(b"K" + bytes([label]) for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


def write_cifar(folder, form=4):
    folder.mkdir(parents=True, exist_ok=True)
    pixels, labels = images(20, 3072)
    for name in CIFAR_FILES:
        if form == "binary":
            (folder / f"{name}.bin").write_bytes(np.column_stack([labels, pixels]).tobytes())
        elif form == "python 2":
            (folder / name).write_bytes(python_2_pickle(pixels, labels))
        else:
            (folder / name).write_bytes(
                pickle.dumps({b"data": pixels, b"labels": labels.tolist()}, form)
            )
