from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import instep
from instep.doctor.trial import try_training
from instep.jobs import toy
from instep.jobs.common.options import Options
from tests import devices, exact_model, transformer
from tests.data.test_sources import rows_of_a_changing_data_set
from tests.engine.test_step import sequences, token_loss
from tests.processes import error_on, on_all, outcome, slow, summary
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

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(3)]
needs_a_gpu = pytest.mark.skipif(not devices.is_real(), reason="the stand-in cannot show this")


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


def test_a_parameters_gradient_node_is_made_before_a_pass_and_dropped_after_it():
    """A node runs on the stream that it was made on, which must be one for all parameters."""

    def work(world):
        held, notes = [], []

        def noted(model):
            return torch.autograd.graph.get_gradient_edge(model[0].weight).node.metadata

        def loss_fn(model, batch):
            noted(model)["seen"] = True
            held.append("seen" in noted(model))
            return cross_entropy(model, batch)

        model, loader = mlp().to(world.device), instep.Loader(points(8), 4)
        with mock.patch("instep.parallel.flat.bucket_bytes", lambda _: 64):
            trainer = instep.Trainer(world, model, adamw(model), loss_fn, loader)
            for batch in trainer.batches(12):
                trainer.step(batch)
                notes.append(dict(noted(model)))
        return held[-1], notes[-1]

    assert on_all(1, work) == [(True, {})]


@needs_a_gpu
def test_a_layer_may_run_on_a_stream_of_its_own():
    def work(world):
        side, main = torch.cuda.Stream(), torch.cuda.current_stream()

        def loss_fn(model, batch):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                hidden = model[:2](batch[0])
                hidden.register_hook(lambda _: torch.cuda._sleep(10**7))
            main.wait_stream(side)
            return F.cross_entropy(model[2](hidden), batch[1])

        with mock.patch("instep.parallel.flat.bucket_bytes", lambda _: 64):
            return trained(world, points(23), loss_fn)

    assert_close(on_all(2, work), expected(points(23), cross_entropy), 1e-7)


def test_transfers_between_devices_use_the_same_memory_again():
    def work(world):
        channel, like, taken = world.group.channel(), torch.zeros(5, device=world.device), []
        for turn in range(3):
            channel.start_scatter(
                like,
                [0, 1],
                lambda outbox, _, value=10 * turn + world.rank: outbox.fill_(value),
                lambda parts, _: taken.append((parts, [part[0].item() for part in parts])),
            )
        channel.wait()
        places = {part.data_ptr() for parts, _ in taken for part in parts}
        return [values for _, values in taken], channel.name == "gloo" or len(places) == 2

    assert on_all(2, work) == [([[0, 1], [10, 11], [20, 21]], True)] * 2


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


@pytest.mark.slow
def test_a_sharded_model_has_the_whole_models_bits_over_a_resume():
    def work(world, folder, epochs, layout):
        transformer.train(world, folder, epochs, layout=layout, checkpoint_every=2)

    on_all(1, work, "whole", 2, None, exact=True)
    on_all(1, work, "sharded", 1, (), exact=True)
    on_all(2, work, "sharded", 2, (), exact=True)
    assert outcome("sharded") == outcome("whole")


def test_a_sharded_model_uses_the_backends_reduce_scatter_also_with_an_idle_worker():
    def work(world):
        model = instep.shard(world, mlp().to(world.device), nn.Linear)
        loader = instep.Loader(points(23), 6, micro_batch=2)
        trainer = instep.Trainer(world, model, adamw(model), cross_entropy, loader)
        with mock.patch("torch.distributed.batch_isend_irecv", side_effect=AssertionError):
            for batch in trainer.batches(8):
                trainer.step(batch)
        trainer.export("weights.safetensors")

    on_all(2, work)
    plain = plain_loop(model := mlp(), adamw(model), cross_entropy, in_order(points(23), 6, 2))
    assert_close([load_file("weights.safetensors")], plain, 1e-7)


def test_map_gives_back_tensors_of_any_kind_beside_objects_that_move_themselves():
    def results(model, number):
        ids = torch.arange(number + 1, device=model[0].weight.device)
        packed = nn.utils.rnn.pack_sequence([ids.cpu()]).to(ids.device)
        return packed, ids, ids > 0, ids.half()[:0], ids.sum() * 0.5, torch.tensor(number)

    def work(world):
        model = mlp().to(world.device)
        found = instep.Engine(world, model, adamw(model)).map(results, [0, 1, 2])
        return [[(t.is_cpu, t.dtype, t.tolist()) for t in (a.data, *b)] for a, *b in found] == [
            [(t.is_cpu, t.dtype, t.tolist()) for t in (a.data, *b)]
            for a, *b in (results(model, number) for number in range(3))
        ]

    assert on_all(2, work) == [True, True]


def test_compressed_rounds_agree():
    def work(world):
        return exact_model.train(world, "run", sync=instep.DiLoCo(3, compress="int8"))

    assert len(set(on_all(2, work))) == 1


@pytest.mark.parametrize("workers", [1, slow(2)])
def test_the_doctors_trial(workers, capfd):
    on_all(workers, try_training)
    assert "off one CPU process after 10 steps" in capfd.readouterr().out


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
