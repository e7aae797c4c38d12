"""What only an accelerator has. These run on the stand-in, and under `make gpu` on a real one."""

import os
import time
import warnings
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep
from instep.device import synchronize
from instep.doctor.trial import try_training
from instep.jobs import toy
from instep.jobs.common.options import Options
from tests import devices, exact_model, stand_in, transformer
from tests.data.test_sources import rows_of_a_changing_data_set
from tests.processes import error_on, on_all, outcome, rows, slow, summary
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
from tests.step.test_step import sequences, token_loss

pytestmark = [pytest.mark.warm, pytest.mark.any_device]
needs_a_gpu = pytest.mark.skipif(not devices.is_real(), reason="the stand-in cannot show this")


@pytest.fixture(autouse=True)
def device(monkeypatch):
    name = os.environ.get(devices.VARIABLE, stand_in.NAME)
    monkeypatch.setenv(devices.VARIABLE, name)
    return name


@pytest.fixture
def shared_device(monkeypatch, device):
    monkeypatch.setenv(devices.VARIABLE, f"{device.partition(':')[0]}:0")


def trained(world, data, loss_fn, hidden=8, **options):
    model = mlp(hidden=hidden).to(world.device)
    loader = instep.Loader(data, 4, micro_batch=1)
    return train(instep.Trainer(world, model, adamw(model), loss_fn, loader, **options))


def expected(data, loss_fn, hidden=8):
    model = mlp(hidden=hidden)
    return plain_loop(model, adamw(model), loss_fn, in_order(data, 4))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("data", "hidden"), [(points(23), 8), (OneByOne(points(23)), 100)])
def test_the_weights_are_the_plain_loops(workers, data, hidden):
    results = on_all(workers, trained, data, cross_entropy, hidden)
    assert_close(results, expected(data, cross_entropy, hidden), 1e-7)


class Branching(nn.Module):
    """Rows that begin with a large value skip the last layer, so workers send unevenly early."""

    def __init__(self):
        super().__init__()
        self.body, self.last = mlp(), nn.Linear(3, 3).double()

    def forward(self, inputs):
        outputs = self.body(inputs)
        return outputs if inputs[0, 0] > 0.5 else self.last(outputs)


@pytest.mark.parametrize("exact", [False, True])
def test_buckets_leave_early_beside_an_idle_worker_an_unused_layer_and_a_failure(exact):
    data = points(21)

    def loss_fn(model, batch):
        if len(batch[1]) == 1 and torch.equal(batch[0].cpu(), data.tensors[0][10:11]):
            raise KeyError
        one_by_one = zip(*(each.split(1) for each in batch), strict=True)
        return torch.stack([cross_entropy(model, row) for row in one_by_one]).mean()

    def work(world):
        model, loader = Branching().to(world.device), instep.Loader(data, 2, micro_batch=1)
        channel = world.group.channel()
        with (
            mock.patch("instep.parallel.flat.bucket_bytes", lambda _: 64),
            mock.patch.object(channel, "start_sum", wraps=channel.start_sum) as sent,
        ):
            trainer = instep.Trainer(world, model, adamw(model), loss_fn, loader)
            for batch in (batch for epoch in trainer.epochs(1) for batch in epoch):
                with suppress(KeyError):
                    trainer.step(batch)
        return model.state_dict(), sent.call_count

    weights, counts = zip(*on_all(2, work, exact=exact), strict=True)
    model, batches = Branching(), list(in_order(data, 2, 1))
    assert_close(weights, plain_loop(model, adamw(model), loss_fn, batches[:5] + batches[6:]), 1e-7)
    assert counts[0] == counts[1] > 11


def test_the_device_may_be_torchs_default():
    def work(world):
        data, model = points(23), mlp().to(world.device)
        with world.device:
            loader = instep.Loader(data, 4, micro_batch=1, shuffle=True)
            trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, run_dir="r")
            train(trainer)
            return trainer.evaluate(lambda *both: {"loss": cross_entropy(*both)}, loader)

    first, second = on_all(2, work)
    assert first == second and first["loss"] < 2


def test_counts_that_stay_on_the_device():
    def loss_fn(model, batch):
        return instep.Mean(token_loss(model, batch), (batch[1] != -100).sum())

    results = on_all(2, trained, sequences(), loss_fn)
    assert_close(results, expected(sequences(), token_loss))


def test_workers_with_a_device_each_use_its_backend_and_unfreezing_opens_no_other():
    def work(world):
        model, opened = mlp().to(world.device), []
        trainer = instep.Trainer(
            world, model, adamw(model), cross_entropy, instep.Loader(points(8), 4)
        )
        for batch in trainer.batches(4):
            model[0].requires_grad_(trainer.steps % 2 == 1)
            trainer.step(batch)
            opened.append(torch.distributed.get_pg_count())
        return world.group.channel().name, len(set(opened)), torch.accelerator.device_count()

    (name, counts, visible), _ = on_all(2, work)
    real = "nccl" if visible > 1 else "gloo"
    assert (name, counts) == (real if devices.is_real() else "standin_ccl", 1)


def test_workers_that_share_a_device_go_through_the_host(shared_device):
    def work(world):
        return trained(world, points(23), cross_entropy), world.group.channel().name

    results, names = zip(*on_all(2, work), strict=True)
    assert_close(results, expected(points(23), cross_entropy))
    assert names == ("gloo", "gloo")


@needs_a_gpu
def test_more_workers_than_gpus():
    (gpus,) = on_all(1, lambda world: torch.accelerator.device_count())
    with pytest.raises(instep.UsageError, match=f"{gpus + 1} GPU workers asked for"):
        instep.launch(instep.init, workers=gpus + 1)


def test_a_tensor_on_the_wrong_device_is_caught():
    def work(world):
        def on_the_host(self, flat, end):
            flat.add_flags(self._flags)

        with mock.patch("instep.parallel.header.Header.write", on_the_host):
            trained(world, points(8), cross_entropy)

    assert "to be on the same device" in error_on(1, work)


@pytest.mark.parametrize("precision", ["fp32", slow("bf16"), slow("fp16")])
def test_exact_mode_resumes_at_another_size(precision, shared_device):
    def work(world, folder, epochs):
        exact_model.train(world, folder, epochs, processes=1, precision=precision)

    on_all(1, work, "whole", 3, exact=True)
    on_all(2, work, "broken", 1, exact=True)
    on_all(1, work, "broken", 3, exact=True)
    assert outcome("broken") == outcome("whole")


@needs_a_gpu
def test_a_sharded_model_has_the_whole_models_bits_over_a_resume():
    def work(world, folder, epochs, layout):
        transformer.train(world, folder, epochs, layout=layout, checkpoint_every=2)

    on_all(1, work, "whole", 2, None, exact=True)
    on_all(1, work, "sharded", 1, (), exact=True)
    on_all(2, work, "sharded", 2, (), exact=True)
    assert outcome("sharded") == outcome("whole")


def test_compressed_rounds_agree():
    def work(world):
        return exact_model.train(world, "run", sync=instep.DiLoCo(3, compress="int8"))

    assert len(set(on_all(2, work))) == 1


@contextmanager
def noting_waits(into):
    """Reading what an earlier step has computed is no wait: the device has this one to work on."""
    if not devices.is_real():
        stand_in.waits.clear()
        stand_in.caught_up_to = time.perf_counter()
        yield
        into.append(list(stand_in.waits))
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    into.append(
        [f"{w.filename}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    )


class WithState(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.unused = nn.Linear(2, 2)
        self.register_buffer("mask", torch.ones(3))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("peak", torch.zeros(3))
        self.double()

    def forward(self, inputs):
        outputs = self.layers(inputs) * self.mask
        self.calls += 1
        self.rows += len(inputs)
        self.peak = torch.maximum(self.peak, outputs.detach().amax(0))
        return outputs


def counted_loss(model, batch):
    logits, carried = model(batch[0]), instep.carried()
    logits = logits + carried.get("last", 0) * 0.1
    carried["last"] = logits.mean(0)
    loss = instep.Mean(F.cross_entropy(logits, batch[1]), (batch[1] != -100).sum())
    return {"loss": loss, "spread": logits.std(1)}


def with_everything(world, folder, fused, steps=30, reads=False, **options):
    """Step 20 has a NaN, and step 22 no label."""
    model, data, waits = WithState().to(world.device), points(320), []
    data.tensors[0][19 * 8], data.tensors[1][21 * 8 : 22 * 8] = torch.nan, -100
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    loader = instep.Loader(OneByOne(data), 8, micro_batch=4)
    options = {"run_dir": folder, "on_nonfinite": "skip", "progress": False} | options
    rules = {"rows": "sum", "peak": "max"}
    trainer = instep.Trainer(
        world, model, optimizer, counted_loss, loader, buffers=rules, **options
    )
    batches = trainer.batches(steps)
    for _ in range(steps):
        with noting_waits(waits) if world.device.type != "cpu" else nullcontext():
            loss = trainer.backward(next(batches))
            norm = trainer.clip_grad_norm(0.5)
            trainer.update()
            trainer.log(norm=norm, twice=loss.item() * 2 if reads else loss * 2)
    list(batches)
    counts = [float(state["step"]) for state in optimizer.state.values()]
    return model.state_dict(), counts, {n: found for n, found in enumerate(waits, 1) if found}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("fused", "exact"), [(False, False), (True, True)])
def test_a_usual_step_makes_no_wait_and_skips_as_the_cpu_does(workers, fused, exact, monkeypatch):
    results = on_all(workers, with_everything, "device", fused, exact=exact)
    shares_a_gpu = (
        devices.is_real() and on_all(workers, lambda w: w.group.channel().name)[0] == "gloo"
    )
    monkeypatch.delenv(devices.VARIABLE)
    ((weights, counts, _),) = on_all(1, with_everything, "cpu", fused, exact=exact, device="cpu")
    assert_close([each for each, _, _ in results], weights, 1e-7)
    assert results[0][1] == counts == [28] * 6
    for ours, theirs in zip(rows("device"), rows("cpu"), strict=True):
        assert ours.keys() >= theirs.keys() and ("skipped" in ours) == (ours["step"] == 20)
        assert ours["step"] in (20, 22) or ours == pytest.approx(theirs)
    # The checks during training read the device in the first steps, and then ever more rarely.
    assert shares_a_gpu or all(set(waits) == {*range(1, 9), 16} for _, _, waits in results), (
        results[0][2]
    )


def test_a_wait_would_be_counted():
    ((_, _, waits),) = on_all(1, with_everything, None, True, 12, True)
    assert len(waits[12]) == 1


@pytest.mark.parametrize(
    ("fused", "words"), [(True, "no update was made"), (False, "in no checkpoint")]
)
def test_a_nan_is_raised_a_step_later_and_is_never_saved(fused, words):
    def work(world):
        with_everything(
            world, "run", fused, on_nonfinite="raise", checkpoint_every=1 if fused else 19
        )

    message = error_on(2, work, kind=instep.NonFiniteError)
    assert "at step 20 (epoch 0, batch 19)" in message and words in message
    assert instep.SavedRun("run").checkpoints()[-1].steps == 19


def test_a_nan_in_the_last_step_before_a_break_is_reported():
    def work(world):
        model, data = mlp().to(world.device), points(16)
        data.tensors[0][9] = torch.nan
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, instep.Loader(data, 4))
        for batch in trainer.batches(4):
            trainer.step(batch)
            if trainer.steps == 3:
                break
        return list(world.warnings.values())

    assert "NaN or infinite at step 3" in on_all(1, work)[0][0]


def test_the_log_is_written_while_a_step_is_still_unread():
    def work(world):
        model, loader = mlp().to(world.device), instep.Loader(points(80), 4)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, run_dir="run")
        for batch in trainer.batches(8):
            trainer.log(again=trainer.step(batch))
            time.sleep(0.3 * (trainer.steps == 7))
            written = rows("run") if trainer.steps == 8 else None
        return written

    (written,) = on_all(1, work)
    assert [row["step"] for row in written] == [1, 2, 3, 4, 5, 6]
    assert all(row["again"] == pytest.approx(row["loss"]) for row in written)


@pytest.mark.slow
@pytest.mark.skipif(devices.is_real(), reason="only the stand-in can be made to hang")
@pytest.mark.parametrize("reads_the_loss", [False, True])
def test_an_exchange_that_hangs_on_the_device_is_named(reads_the_loss):
    def work():
        world = devices.init(timeout=3)
        model, loader = mlp().to(world.device), instep.Loader(points(80), 4)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader)
        add = world.group.channel().sum

        def hangs(*tensors, **more):
            add(*tensors, **more)
            stand_in.stuck_from = min(stand_in.stuck_from, time.perf_counter())

        for batch in trainer.batches(20):
            if trainer.steps == 10:
                world.group.channel().sum = hangs
            trainer.step(batch)
            if reads_the_loss:
                synchronize(world.device)

    with pytest.raises(
        instep.WorkerError, match="every worker is in the exchange, but it does not"
    ):
        instep.launch(work)


@pytest.mark.parametrize("workers", [1, slow(2)])
def test_the_doctors_trial(workers, capfd):
    on_all(workers, try_training)
    assert "off one CPU process after 10 steps" in capfd.readouterr().out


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
def test_a_pass_with_a_literal_runs_without_a_graph(capfd):
    def loss_fn(model, batch):
        return cross_entropy(model, batch) * torch.tensor(2.0, device=batch[0].device)

    results = on_all(1, lambda world: trained(world, points(63), loss_fn, capture=True))
    assert_close(results, expected(points(63), loss_fn))
    assert "uses a tensor on the CPU" in capfd.readouterr().err


def test_resident_tensors_follow_the_data_set():
    assert on_all(1, rows_of_a_changing_data_set) == [[[0, 1], [10, 11], [20, 21], [23, 22]]]


def test_the_users_state_resumes_where_it_was(device, monkeypatch):
    def work(world):
        model, state = mlp().to(world.device), {}
        loader, options = instep.Loader(points(8), 4), {"run_dir": "run", "state": {"s": state}}
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader, **options)
        restored = {name: value.device.type for name, value in state.items()}
        state.update(host=torch.ones(1), card=torch.ones(1, device=world.device))
        train(trainer, 1)
        return restored

    assert on_all(1, work) == [{}]
    assert on_all(1, work) == [{"host": "cpu", "card": device.partition(":")[0]}]
    monkeypatch.delenv(devices.VARIABLE)
    assert on_all(1, work, device="cpu") == [{"host": "cpu", "card": "cpu"}]


@pytest.mark.parametrize("workers", [1, 2])
def test_tensors_arrive_on_the_cpu_for_their_sender_too(workers):
    def work(world):
        mine = torch.ones(1, device=world.device)
        return {each.device.type for each in [*world.gather(mine), world.broadcast(mine)]}

    assert on_all(workers, work) == [{"cpu"}] * workers


@pytest.mark.slow
def test_a_job_learns():
    def work(world):
        toy.train(Options("toy", out=Path("run"), epochs=40, lr=0.01))
        return instep.init().device.type

    assert on_all(1, work) != ["cpu"] and summary("run")["metrics"]["loss"] < 4
    assert all(value.is_cpu for value in torch.load("run/model.pt").values())
