"""The host does not wait for the device, and so learns of a NaN a step late."""

import time
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import instep
from instep.device import synchronize
from tests import devices, stand_in
from tests.processes import error_on, on_all, rows
from tests.reference import (
    OneByOne,
    adamw,
    assert_close,
    cross_entropy,
    mlp,
    points,
)

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(4)]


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
    assert shares_a_gpu or all(
        {1, 16} <= set(waits) <= {*range(1, 9), 16} for _, _, waits in results
    ), results[0][2]


def contrast(model, rows):
    counted = rows[1] >= 0
    return instep.Mean(F.cross_entropy(rows[0] - rows[0].mean(0), rows[1]), counted.sum())


def in_a_mode(world, mode):
    """Step 12 has a NaN, or under fp16 overflows."""
    model, data, waits = mlp().to(world.device), points(120), []
    options, loss_fn = {"on_nonfinite": "skip"}, cross_entropy
    if mode == "fp16":
        model, options = model.float(), {"precision": "fp16"}
        data.tensors = data.tensors[0].float(), data.tensors[1]

        def loss_fn(model, batch):
            return cross_entropy(model, batch) * (100 if engine.steps == 11 else 1)
    else:
        data.tensors[0][11 * 8] = torch.nan
    if mode == "GlobalLoss":
        loss_fn = instep.GlobalLoss(lambda model, batch: (model(batch[0]), batch[1]), contrast)
    if mode == "sharded":
        instep.shard(world, model, nn.Linear)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=mode == "fp16")
    loader = instep.Loader(data, 8, micro_batch=2)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False, **options)
    engine, batches = trainer.engine, trainer.batches(15)
    for _ in range(15):
        with noting_waits(waits) if world.device.type != "cpu" else nullcontext():
            trainer.backward(next(batches))
            trainer.clip_grad_norm(0.5)
            trainer.update()
    list(batches)
    trainer.export("weights.safetensors")
    scale = engine.state_dict()["shared"]["precision"]["scale"]
    return load_file("weights.safetensors"), scale, [each for step in waits[8:] for each in step]


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("mode", ["fp16", "GlobalLoss", "sharded"])
def test_no_mode_makes_the_host_wait(workers, mode, monkeypatch):
    weights, scale, waits = on_all(workers, in_a_mode, mode)[0]
    shares_a_gpu = devices.is_real() and workers > torch.accelerator.device_count()
    monkeypatch.delenv(devices.VARIABLE)
    ((expected, expected_scale, _),) = on_all(1, in_a_mode, mode, device="cpu")
    assert_close([weights], expected, 2e-3 if mode == "fp16" else 1e-7)
    assert scale == expected_scale and (1 < scale < 2**16) == (mode == "fp16")
    assert shares_a_gpu or not waits


def test_a_moving_average_in_state_may_have_buffers_on_the_cpu():
    def work(world):
        average = torch.optim.swa_utils.AveragedModel(WithState())
        return with_everything(world, None, True, 12, state={"average": average})[1]

    assert on_all(2, work) == [[12] * 6] * 2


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


def test_a_nan_in_the_last_step_before_a_break_is_raised_at_the_scripts_end():
    def work():
        world = devices.init()
        model, data = mlp().to(world.device), points(16)
        data.tensors[0][9] = torch.nan
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, instep.Loader(data, 4))
        for batch in trainer.batches(4):
            trainer.step(batch)
            if trainer.steps == 3:
                break

    with pytest.raises(instep.InstepError, match="NaN or infinite at step 3"):
        instep.launch(work, workers=1)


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
