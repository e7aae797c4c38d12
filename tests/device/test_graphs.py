import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import instep
from tests import exact_model
from tests.device.test_training import expected, needs_a_gpu, trained
from tests.processes import on_all, outcome
from tests.reference import (
    adamw,
    assert_close,
    cross_entropy,
    points,
    train,
)

pytestmark = [pytest.mark.warm, pytest.mark.any_device]


@pytest.mark.parametrize("workers", [1, 2])
def test_cuda_graphs_give_the_plain_loops_weights(workers):
    def work(world):
        return trained(world, points(63), cross_entropy, capture=True)

    assert_close(on_all(workers, work), expected(points(63), cross_entropy))


def test_cuda_graphs_keep_dropout_and_batch_norm_as_they_are():
    def work(world, folder, capture):
        exact_model.train(world, folder, capture=capture)

    on_all(1, work, "plain", False, exact=True)
    on_all(2, work, "captured", True, exact=True)
    assert outcome("captured") == outcome("plain")


@needs_a_gpu
def test_cuda_graphs_of_convolutions_that_cudnn_tunes(capfd):
    def work(world, capture):
        torch.backends.cudnn.benchmark = True
        images = TensorDataset(torch.randn(32, 2, 5, 5).double(), torch.arange(32) % 3)
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 3, 3), nn.Flatten())
        model, loader = model.to(world.device, torch.float64), instep.Loader(images, 4)
        return train(
            instep.Trainer(world, model, adamw(model), cross_entropy, loader, capture=capture)
        )

    assert_close(on_all(1, work, True), on_all(1, work, False)[0])
    assert "not captured" not in capfd.readouterr().err


@needs_a_gpu
def test_cuda_graphs_of_fp32_attention(capfd):
    def loss_fn(model, batch):
        return model(batch[0]).square()[..., 0].mean()

    def work(world, capture):
        model = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True).to(world.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = instep.Loader(TensorDataset(torch.randn(32, 8, 16)), 4)
        return train(instep.Trainer(world, model, optimizer, loss_fn, loader, capture=capture))

    assert_close(on_all(1, work, True), on_all(1, work, False)[0], 1e-5)
    assert "not captured" not in capfd.readouterr().err


@needs_a_gpu
def test_a_pass_with_a_literal_runs_without_a_graph(capfd):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * torch.tensor(2.0, device=batch[0].device)

    results = on_all(1, lambda world: trained(world, points(63), loss_fn, capture=True))
    assert_close(results, expected(points(63), loss_fn))
    assert "uses a tensor on the CPU" in capfd.readouterr().err
