"""The CUDA path. These skip without a GPU; two workers share one card through gloo."""

import functools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep.jobs import toy
from instep.jobs.common.options import Options
from tests import exact_model, transformer
from tests.data.test_sources import rows_of_a_changing_data_set
from tests.processes import error_on, on_all, outcome, summary
from tests.reference import (
    OneByOne,
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    train,
)
from tests.step.test_precision import skipped_with_a_half_loss
from tests.step.test_step import sequences, token_loss


@functools.cache
def gpu_count():
    if not Path("/dev/nvidiactl").exists():
        return 0
    count = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", count]))


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ["INSTEP_TEST_GPUS"])
    if os.environ["INSTEP_TEST_GPUS"] == "all":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if not gpu_count():
        pytest.skip("there is no GPU")
    return gpu_count()


def trained(world, data, loss_fn, hidden=8, **options):
    model = mlp(hidden=hidden).to(world.device)
    loader = instep.Loader(data, 4, micro_batch=1)
    return train(instep.Trainer(world, model, adamw(model), loss_fn, loader, **options))


def expected(data, loss_fn, hidden=8):
    model = mlp(hidden=hidden)
    return plain_loop(model, adamw(model), loss_fn, in_order(data, 4))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("data", "hidden"), [(points(23), 8), (OneByOne(points(23)), 120_000)])
def test_the_weights_are_the_plain_loops(workers, data, hidden):
    results = on_all(workers, trained, data, cross_entropy, hidden, device="cuda:0")
    assert_close(results, expected(data, cross_entropy, hidden), 1e-7)


def test_counts_that_stay_on_the_device():
    def loss_fn(model, batch):
        return instep.Mean(token_loss(model, batch), (batch[1] != -100).sum())

    results = on_all(2, trained, sequences(), loss_fn, device="cuda:0")
    assert_close(results, expected(sequences(), token_loss))


def test_nccl_between_two_gpus(gpus):
    if gpus < 2:
        pytest.skip("there is only one GPU")
    assert on_all(2, lambda world: (world.group.transport.backend, world.device.index)) == [
        ("nccl", 0),
        ("nccl", 1),
    ]
    assert_close(on_all(2, trained, points(23), cross_entropy), expected(points(23), cross_entropy))


def test_more_workers_than_gpus(gpus):
    assert f"{gpus + 1} GPU workers asked for" in error_on(gpus + 1, lambda world: None)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_exact_mode_resumes_at_another_size(precision):
    def work(world, folder, epochs):
        exact_model.train(world, folder, epochs, processes=1, precision=precision)

    on_all(1, work, "whole", 3, exact=True, device="cuda:0")
    on_all(2, work, "broken", 1, exact=True, device="cuda:0")
    on_all(3, work, "broken", 3, exact=True, device="cuda:0")
    assert outcome("broken") == outcome("whole")


def test_a_sharded_model_has_the_whole_models_bits_over_a_resume():
    def work(world, folder, epochs, layout):
        transformer.train(world, folder, epochs, layout=layout, checkpoint_every=2)

    on_all(1, work, "whole", 2, None, exact=True, device="cuda:0")
    on_all(1, work, "sharded", 1, (), exact=True, device="cuda:0")
    on_all(2, work, "sharded", 2, (), exact=True, device="cuda:0")
    assert outcome("sharded") == outcome("whole")


def test_compressed_rounds_agree():
    def work(world):
        return exact_model.train(world, "run", sync=instep.DiLoCo(3, compress="int8"))

    assert len(set(on_all(2, work, device="cuda:0"))) == 1


def test_a_step_waits_for_the_device_once():
    def work(world):
        model = mlp().to(world.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        loader = instep.Loader(points(16), 4, micro_batch=2)
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader)
        torch.cuda.set_sync_debug_mode("warn")
        waits = []
        for epoch in trainer.epochs(1):
            for batch in epoch:
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    trainer.step(batch)
                waits.append(sum("synchroniz" in str(each.message) for each in caught))
        return waits[1:]

    assert on_all(1, work) == [[1, 1, 1]]


@pytest.mark.parametrize("workers", [1, 2])
def test_cuda_graphs_give_the_plain_loops_weights(workers):
    def work(world):
        return trained(world, points(63), cross_entropy, capture=True)

    assert_close(on_all(workers, work, device="cuda:0"), expected(points(63), cross_entropy))


def test_cuda_graphs_keep_dropout_and_batch_norm_as_they_are():
    def work(world, folder, capture):
        exact_model.train(world, folder, capture=capture)

    on_all(1, work, "plain", False, exact=True, device="cuda:0")
    on_all(2, work, "captured", True, exact=True, device="cuda:0")
    assert outcome("captured") == outcome("plain")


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


def test_a_pass_with_a_literal_runs_without_a_graph(capfd):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * torch.tensor(2.0, device=batch[0].device)

    results = on_all(1, lambda world: trained(world, points(63), loss_fn, capture=True))
    assert_close(results, expected(points(63), loss_fn))
    assert "uses a tensor on the CPU" in capfd.readouterr().err


def test_a_scale_that_a_half_loss_cannot_hold_backs_off():
    assert on_all(1, skipped_with_a_half_loss) == [[True, False, False]]


def test_resident_tensors_follow_the_data_set():
    assert on_all(1, rows_of_a_changing_data_set) == [[[0, 1], [10, 11], [20, 21], [23, 22]]]


def test_the_users_state_resumes_where_it_was():
    def work(world):
        model, state = mlp().to(world.device), {}
        loader, options = instep.Loader(points(8), 4), {"run_dir": "run", "state": {"s": state}}
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, **options)
        restored = {name: value.device.type for name, value in state.items()}
        state.update(host=torch.ones(1), card=torch.ones(1, device=world.device))
        train(trainer, 1)
        return restored

    assert on_all(1, work) == [{}]
    assert on_all(1, work) == [{"host": "cpu", "card": "cuda"}]
    assert on_all(1, work, device="cpu") == [{"host": "cpu", "card": "cpu"}]


@pytest.mark.parametrize("workers", [1, 2])
def test_tensors_arrive_on_the_cpu_for_their_sender_too(workers):
    def work(world):
        mine = torch.ones(1, device=world.device)
        return {each.device.type for each in [*world.gather(mine), world.broadcast(mine)]}

    assert on_all(workers, work, device="cuda:0") == [{"cpu"}] * workers


def test_a_job_learns():
    instep.launch(toy.train, Options("toy", out=Path("run"), device="cuda"), workers=1)
    assert summary("run")["metrics"]["loss"] < 4
    assert not any(value.is_cuda for value in torch.load("run/model.pt").values())
