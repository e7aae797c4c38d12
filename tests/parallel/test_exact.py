"""The same bits on any number of workers."""

import gc
import math

import pytest
import torch

import instep
from tests import exact_model
from tests.processes import on_all, outcome, run, slow, under
from tests.reference import (
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    train,
)

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(5)]


@pytest.mark.parametrize(("workers", "processes"), [(1, 2), (2, 0), (3, 2), slow(7, 0)])
def test_one_fingerprint_and_one_log(workers, processes, transport, unbroken):
    fingerprints = on_all(workers, exact_model.train, "run", 3, processes, exact=True)
    assert fingerprints == [unbroken()[0]] * workers
    assert outcome("run") == unbroken()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "workers", "processes", "shared_memory"),
    [
        ("python", 1, 2, 1),
        ("instep", 7, 0, 1),
        ("torchrun", 3, 2, 0),
        ("openmpi", 2, 0, 1),
        ("mpich", 3, 0, 1),
    ],
)
@pytest.mark.thinned(2)
def test_under_every_launcher(launcher, workers, processes, shared_memory, unbroken):
    command = under(launcher, workers, "-m", "tests.exact_model", "run", "--processes", processes)
    output = run(*command, env={"INSTEP_SHARED_MEMORY": str(shared_memory)})
    assert f"worker {workers - 1} of {workers} on 1 hosts" in output
    assert outcome("run") == unbroken()


def test_the_check_can_fail(unbroken):
    assert on_all(1, exact_model.train, None, exact=True, seed=1)[0] != unbroken()[0]
    assert on_all(3, exact_model.train, None, threads=1)[0] != unbroken()[0]


def test_without_exact_mode_only_rounding_is_left():
    def work(world, folder):
        torch.set_default_dtype(torch.float64)
        exact_model.train(world, folder, epochs=1)
        torch.set_default_dtype(torch.float32)
        return torch.load(f"{folder}/model.pt")

    assert_close(on_all(3, work, "three"), on_all(1, work, "one")[0], tolerance=1e-7)


@pytest.mark.parametrize("hidden", [8, 120_000])
def test_it_agrees_with_a_plain_loop_also_where_the_exchange_takes_many_chunks(hidden, transport):
    def work(world):
        model, loader = mlp(hidden=hidden), instep.Loader(points(29), 13, micro_batch=2)
        return train(instep.Trainer(world, model, adamw(model), cross_entropy, loader))

    model = mlp(hidden=hidden)
    expected = plain_loop(model, adamw(model), cross_entropy, in_order(points(29), 13))
    assert_close(on_all(1, work, exact=True) + on_all(3, work, exact=True), expected)


def test_memory_grows_with_the_logarithm_of_the_micro_batches(monkeypatch):
    """Measured as the most copies of the gradient that are alive, whatever object holds them."""
    size = sum(parameter.nbytes for parameter in mlp(hidden=5000).parameters())

    def copies_alive():
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        return sum(storages.values()) / size

    def work(world):
        model, loader, seen = mlp(hidden=5000), instep.Loader(points(256), 256, micro_batch=1), []

        def loss_fn(model, batch):
            seen.append(copies_alive() if len(seen) % 16 == 15 else 0)
            return instep.Mean(cross_entropy(model, batch), 1)

        gc.collect()
        before = copies_alive()
        train(instep.Trainer(world, model, adamw(model), loss_fn, loader))
        return max(seen) - before

    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")
    found = on_all(3, work, exact=True)
    assert all(2 < copies <= 2 * math.log2(256) for copies in found), found


def test_workers_that_compute_differently_are_warned_of(capfd):
    instep.launch(lambda: instep.init(exact=True, threads=1 + instep.init().rank).rank)
    assert "'threads': 1} and worker 1 with" in capfd.readouterr().err
