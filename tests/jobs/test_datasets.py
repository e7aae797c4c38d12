import functools
import hashlib
import http.server
import os
import pickle
import shutil
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import instep
from instep.jobs.images.datasets import read_cifar10, read_mnist
from tests.jobs.samples import images, write_cifar, write_mnist
from tests.processes import error_on, free_port, on_all

ALONE = SimpleNamespace(main_first=nullcontext)
ROOT = Path("root")


@pytest.mark.parametrize("place", ["", "raw", "MNIST/raw", "FashionMNIST/raw"])
@pytest.mark.parametrize(("end", "dot"), [("", "-"), (".gz", "-"), ("", ".")])
def test_mnist_in_each_form(place, end, dot):
    write_mnist(ROOT / place, end, dot)
    for (pixels, labels), count in zip(read_mnist(ALONE, ROOT), (70, 30), strict=True):
        assert torch.equal(pixels[:, 0], torch.tensor(images(count, 28, 28)[0]))
        assert labels.tolist() == [index % 10 for index in range(count)]


@pytest.mark.parametrize("place", ["", "cifar-10-batches-py", "cifar-10-batches-bin"])
@pytest.mark.parametrize("form", ["python 2", 2, 4, 5, "binary"])
def test_cifar_in_each_form(place, form):
    write_cifar(ROOT / place, form)
    train, test = read_cifar10(ALONE, ROOT)
    assert train[0].shape == (100, 3, 32, 32) and train[1].tolist() == list(range(10)) * 10
    assert torch.equal(test[0].flatten(1), torch.tensor(images(20, 3072)[0]))


def test_the_real_sets(real_data):
    assert [len(labels) for _, labels in read_mnist(ALONE, real_data)] == [60_000, 10_000]
    pickled, binary = read_cifar10(ALONE, real_data), read_cifar10(ALONE, real_data / "binary")
    assert pickled[1][1].bincount().tolist() == [1000] * 10
    torch.testing.assert_close(pickled, binary)


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("name", "spoil", "words"),
    [
        ("t10k-images-idx3-ubyte.gz", lambda p: os.truncate(p, 99), "cannot be read"),
        ("t10k-images-idx3-ubyte", lambda p: os.truncate(p, 99), "has 99 bytes where its header"),
        ("t10k-images-idx3-ubyte", lambda p: p.write_text("<html>"), "is not an IDX file"),
        (
            "t10k-labels-idx1-ubyte",
            lambda p: p.write_bytes((ROOT / "train-labels-idx1-ubyte").read_bytes()),
            "70 labels for 30",
        ),
        ("t10k-labels-idx1-ubyte", Path.unlink, "Copy the whole data set"),
        ("data_batch_2", lambda p: os.truncate(p, 999), "is not a CIFAR-10 batch"),
        (
            "data_batch_2",
            lambda p: p.write_bytes(pickle.dumps(Hostile())),
            "mkdir, which was not run",
        ),
        ("test_batch.bin", lambda p: os.truncate(p, 4000), "no whole number of images"),
        ("test_batch.bin", lambda p: p.write_bytes(b"\x0b" * 3073), "outside 0 to 9"),
    ],
)
def test_a_bad_file_is_named(name, spoil, words):
    write_mnist(ROOT, ".gz" if name.endswith(".gz") else "")
    write_cifar(ROOT, "binary" if name.endswith(".bin") else 4)
    spoil(ROOT / name)
    with pytest.raises(instep.DataError) as caught:
        (read_mnist if "ubyte" in name else read_cifar10)(ALONE, ROOT)
    assert name in str(caught.value) and words in str(caught.value)
    assert not Path("ran").exists()


def from_mirror(world, port):
    from torchvision.datasets import MNIST

    MNIST.mirrors = [f"http://127.0.0.1:{port}/"]
    served = sorted(Path("served").iterdir())
    MNIST.resources = [(path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in served]
    return len(read_mnist(world, ROOT)[0][1])


@pytest.mark.slow
def test_three_workers_download_once_also_after_a_failed_try(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_mnist(Path("served"), ".gz")
    message = error_on(2, from_mirror, free_port(), kind=instep.DataError)
    assert "Put train-images-idx3-ubyte, " in message and "into root/MNIST/raw" in message
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            if self.command == "GET":
                requests.append(self.path)

    handler = functools.partial(Handler, directory="served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert on_all(3, from_mirror, server.server_port) == [70] * 3
            by_three, requests[:] = list(requests), []
            shutil.rmtree(ROOT)
            on_all(1, from_mirror, server.server_port)
        finally:
            server.shutdown()
    assert by_three == requests and len(set(requests)) == 4
