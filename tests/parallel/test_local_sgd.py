import copy
import socket
import struct

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import instep
from tests.processes import on_all, rows
from tests.reference import (
    adamw,
    assert_close,
    cross_entropy,
    in_order,
    mlp,
    plain_loop,
    points,
    sgd,
    train,
)

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(3)]
DATA = points(47)


def trained(world, sync, optimizer=sgd, make_model=mlp, epochs=2, **more):
    model, loader = make_model(), instep.Loader(DATA, 9)
    trainer = instep.Trainer(
        world, model, optimizer(model), cross_entropy, loader, sync=sync, **more
    )
    return train(trainer, epochs)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_local_sgd_every_step_is_all_reduce(workers, transport):
    model = mlp()
    expected = plain_loop(model, sgd(model), cross_entropy, in_order(DATA, 9, 2))
    assert_close(on_all(workers, trained, instep.LocalSGD(1)), expected)


def test_diloco_on_numbers_that_can_be_done_by_hand():
    """The loss is x * w and the rate 1, so a round moves the replicas by -2 and -6: g is 4.

    Round 1: velocity 4, step 0.5 * (4 + 0.5 * 4) = 3. Round 2: velocity 6, step 3.5.
    """

    def work(world):
        model = nn.Linear(1, 1, bias=False)
        nn.init.constant_(model.weight, 10)
        loader = instep.Loader(TensorDataset(torch.tensor([[1.0], [3.0]] * 4)), 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        sync = instep.DiLoCo(2, lr=0.5, momentum=0.5)
        trainer = instep.Trainer(
            world, model, optimizer, lambda m, b: m(b[0]).mean(), loader, sync=sync
        )
        weights = []
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
                weights.append(model.weight.item())
        return weights

    assert on_all(2, work) == [[9, 7, 6, 3.5], [7, 7, 4, 3.5]]


def with_batch_norm():
    # Right before BatchNorm a bias has no gradient but rounding, which Adam would magnify.
    return nn.Sequential(mlp().append(nn.Tanh()), nn.BatchNorm1d(3).double())


def independent_loop(ends, lr, momentum):
    """Two replicas with AdamW, and torch's own Nesterov SGD as the outer optimizer."""
    shared = with_batch_norm()
    outer = torch.optim.SGD(shared.parameters(), lr, momentum, nesterov=momentum > 0)
    replicas = [copy.deepcopy(shared) for _ in range(2)]
    optimizers, counts, losses = [adamw(each) for each in replicas], [0, 0], []
    for step, (inputs, labels) in enumerate(in_order(DATA, 9, 2), 1):
        sizes, total = [5, 4] if len(labels) == 9 else [2], 0
        for index, part in enumerate(zip(inputs.split(sizes), labels.split(sizes), strict=True)):
            optimizers[index].zero_grad()
            (loss := cross_entropy(replicas[index], part)).backward()
            optimizers[index].step()
            counts[index] += sizes[index]
            total += loss.item() * sizes[index]
        losses.append(total / len(labels))
        if step in ends:
            states = [each.state_dict() for each in replicas]
            mean = {
                k: (counts[0] * v + counts[1] * states[1][k]) / sum(counts)
                for k, v in states[0].items()
            }
            for name, parameter in shared.named_parameters():
                parameter.grad = parameter.detach() - mean[name]
            outer.step()
            for name in ("1.running_mean", "1.running_var"):
                shared.get_buffer(name).copy_(mean[name])
            shared[1].num_batches_tracked.copy_(states[0]["1.num_batches_tracked"])
            for each in replicas:
                each.load_state_dict(shared.state_dict())
            counts = [0, 0]
    return shared.state_dict(), losses


@pytest.mark.parametrize(
    ("sync", "ends", "lr", "momentum"),
    [
        (instep.LocalSGD("epoch"), (6, 12), 1, 0),
        (instep.LocalSGD(5), (5, 10, 12), 1, 0),
        (instep.DiLoCo(4, lr=1, momentum=0), (4, 8, 12), 1, 0),
        (instep.DiLoCo(5), (5, 10, 12), 0.7, 0.9),
    ],
    ids=repr,
)
def test_rounds_match_an_independent_loop_and_the_log_has_every_replicas_loss(
    sync, ends, lr, momentum, transport
):
    results = on_all(2, lambda world: trained(world, sync, adamw, with_batch_norm, run_dir="run"))
    expected, losses = independent_loop(ends, lr, momentum)
    assert_close(results, expected)
    assert [row["loss"] for row in rows("run")] == pytest.approx(losses, abs=1e-9)


def test_evaluating_exporting_and_saving_use_the_average_and_move_no_replica():
    def work(world, looks):
        model, loader = with_batch_norm(), instep.Loader(points(32), 8)
        sync, seen = instep.DiLoCo(3), None
        trainer = instep.Trainer(
            world, model, sgd(model), cross_entropy, loader, sync=sync, run_dir=f"{looks}"
        )
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                if looks and trainer.steps == 2:
                    own = world.gather(model[0][0].bias[0].item())
                    seen = trainer.evaluate(lambda m, _: {"bias": m[0][0].bias[0]}, loader)["bias"]
                    trainer.export("average.pt")
                    trainer.save()
                    assert own[0] != own[1] and seen == pytest.approx(sum(own) / 2, abs=1e-12)
                    assert torch.load("average.pt")["0.0.bias"][0] == seen
        return instep.fingerprint(model)

    assert on_all(2, work, True) == on_all(2, work, False)


def bytes_sent_over_tcp(relay):
    """By the kernel's own count, for all of this process's connections but one."""
    total = 0
    for each in psutil.Process().net_connections("tcp"):
        if each.fd not in {c.socket.fileno() for c in (relay._above, *relay._below) if c}:
            with socket.fromfd(each.fd, each.family, each.type) as copied:
                info = copied.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 208)
            total += struct.unpack_from("Q", info, 200)[0]  # tcpi_bytes_sent
    return total


@pytest.mark.parametrize("transport", ["gloo"], indirect=True)
def test_only_the_watchdog_uses_the_link_inside_a_round(transport):
    def work(world):
        model, loader, sent = mlp(), instep.Loader(DATA, 9), []
        trainer = instep.Trainer(
            world, model, sgd(model), cross_entropy, loader, sync=instep.LocalSGD(4)
        )
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                sent.append(bytes_sent_over_tcp(world.job.watchdog.relay))
        return [step for step in range(2, 13) if sent[step - 1] != sent[step - 2]]

    assert on_all(2, work) == [[4, 8, 12]] * 2


@pytest.mark.parametrize(("kind", "most_bytes"), [("bf16", 0.55), ("int8", 0.31)])
@pytest.mark.parametrize("strategy", [instep.AllReduce, lambda **more: instep.DiLoCo(3, **more)])
def test_compression_sends_less_and_stays_close(strategy, kind, most_bytes, monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")

    def work(world, sync):
        model = mlp(hidden=2000).float()
        loader = instep.Loader(TensorDataset(DATA.tensors[0].float(), DATA.tensors[1]), 9)
        optimizer = torch.optim.SGD(model.parameters(), 0.002)
        trainer = instep.Trainer(world, model, optimizer, cross_entropy, loader, sync=sync)
        return train(trainer, 3), trainer.summary["bytes_sent"]

    (exact, all_bytes), *_ = on_all(3, work, strategy())
    results = on_all(3, work, strategy(compress=kind))
    moved = (exact["2.weight"] - mlp(hidden=2000)[2].weight).abs().max().item()
    assert_close([weights for weights, _ in results], exact, tolerance=0.02 * moved)
    assert 0 < results[0][1] < most_bytes * all_bytes


@pytest.mark.parametrize(
    "make",
    [
        lambda: instep.LocalSGD(0),
        lambda: instep.LocalSGD("day"),
        lambda: instep.DiLoCo(2, momentum=1),
        lambda: instep.AllReduce("zip"),
    ],
)
def test_settings_that_cannot_work_are_refused(make):
    with pytest.raises(instep.UsageError):
        make()
