"""What a sharded pass sends, and how often the workers ask each other."""

import random
from unittest import mock

import pytest
import torch
from torch import nn

import instep
from instep.parallel.sharded.exchange import Exchange
from tests import transformer
from tests.parallel.sharded.test_training import whole_state
from tests.processes import on_all
from tests.reference import assert_close, sgd

pytestmark = [pytest.mark.warm, pytest.mark.sampled(2)]


def test_gathering_in_bf16_sends_less_and_changes_no_bit_under_autocast(transport):
    def work(world, narrow):
        torch.manual_seed(0)
        model = instep.shard(world, transformer.Transformer(dropout=0.0), transformer.Block)
        loader = instep.Loader(transformer.sentences(), 8, micro_batch=2)
        trainer = instep.Trainer(
            world, model, sgd(model), transformer.loss_fn, loader, precision="bf16", progress=False
        )
        trainer.engine.parts.strategy._gathers_in_bf16 &= narrow
        before = world.group.transport.bytes_sent
        for batch in trainer.batches(3):
            trainer.step(batch)
        return world.group.transport.bytes_sent - before, whole_state(model)

    (fewer, narrow), (more, wide) = (on_all(3, work, narrow)[0] for narrow in (True, False))
    assert_close([narrow], wide, 0)
    assert fewer < 0.9 * more  # The gradients and the root are sent as before.


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(6))

    def forward(self, x, route):
        for index in route:
            x = self.layers[index](x).tanh()
        return x.square().mean()


def routed(world, steps):
    model = instep.shard(world, Layers(), nn.Linear)
    engine, asked = instep.Engine(world, model, sgd(model)), []
    for parts in steps:
        meet = Exchange._meet_the_first
        with mock.patch.object(Exchange, "_meet_the_first", autospec=True, side_effect=meet) as spy:
            engine.step(lambda model, part: instep.Sum(model(*part)), parts)
        asked.append(spy.call_count)
    return whole_state(model), asked


def plain(steps):
    optimizer = sgd(model := Layers())
    for parts in steps:
        optimizer.zero_grad()
        sum(model(*part) for part in parts).backward()
        optimizer.step()
    return model.state_dict()


def test_workers_with_the_same_work_ask_once_for_a_forward_pass():
    steps = [[(torch.randn(2, 4).double(), range(6)) for _ in range(2)] for _ in range(3)]
    weights, asked = on_all(2, routed, steps)[0]
    assert_close([weights], plain(steps))
    # Of the six gathers of each direction, only the very first is left.
    assert asked[0] - asked[-1] == 11


@pytest.mark.parametrize("exact", [False, True])
def test_a_worker_may_leave_the_expected_route(exact, transport):
    draw = random.Random(0)

    def route():
        return range(6) if draw.random() < 0.7 else draw.choices(range(6), k=draw.randint(1, 7))

    counts = draw.choices([3, 3, 3, 6, 1, 4], k=25)
    steps = [[(torch.randn(2, 4).double(), route()) for _ in range(count)] for count in counts]
    assert_close([weights for weights, _ in on_all(3, routed, steps, exact=exact)], plain(steps))


@pytest.mark.parametrize("kind", ["all_reduce", "SyncBatchNorm"])
def test_one_worker_may_need_another_unit_before_a_call_that_all_must_join(kind):
    class Joining(Layers):
        def __init__(self):
            super().__init__()
            self.norm = nn.SyncBatchNorm(4).double() if kind == "SyncBatchNorm" else nn.Identity()

        def forward(self, x, takes_the_detour):
            x = self.layers[0](x)
            x = self.norm(self.layers[2](self.layers[1](x) if takes_the_detour else x))
            if kind == "all_reduce":
                torch.distributed.all_reduce(torch.zeros(1))
            return self.layers[3](x).square().mean()

    def work(world, shards):
        model = (
            instep.shard(world, Joining().requires_grad_(False), nn.Linear)
            if shards
            else Joining().requires_grad_(False)
        )
        model.layers[3].requires_grad_()
        engine = instep.Engine(world, model, sgd(model))
        for step in range(5):
            parts = [(torch.randn(3, 4).double(), step == 3 and not number) for number in range(2)]
            engine.step(lambda model, part: instep.Sum(model(*part)), parts)
        return whole_state(model)

    assert_close(on_all(2, work, True), on_all(2, work, False)[0])


def test_exact_mode_has_the_same_bits_with_a_teacher_that_torch_would_fuse():
    def work(world):
        teacher = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        model = nn.Linear(16, 16)

        def distil(model, x):
            with torch.no_grad():
                target = teacher(x)
            return instep.Sum((model(x) - target).square().sum())

        engine = instep.Engine(world, model, sgd(model))
        engine.step(distil, list(torch.randn(3, 2, 5, 16)))
        return instep.fingerprint(model)

    assert on_all(1, work, exact=True)[0] == on_all(2, work, exact=True)[0]
