"""Buckets leave during the backward pass, where a link can carry them meanwhile."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from tests.processes import error_on, on_all, on_hosts, slow
from tests.reference import assert_close, cross_entropy, in_order, plain_loop, points, sgd, train


class Deep(nn.Module):
    """Three layers of 5 MB, which are made in the opposite order of their use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last = nn.Linear(800, 3)
        self.middle = nn.ModuleList(nn.Linear(800, 800) for _ in range(3))
        self.first = nn.Linear(6, 800)
        self.double()

    def forward(self, inputs):
        hidden = self.first(inputs).tanh()
        for layer in reversed(self.middle):
            hidden = layer(hidden).tanh()
        return self.last(hidden)


def noted(world, compile=False):
    """The weights, and for the last step what happened in which order."""
    model, events, channel = Deep(), [], world.group.channel()
    model.first.weight.register_post_accumulate_grad_hook(lambda _: events.append("a pass ends"))
    loader = instep.Loader(points(14), 7, micro_batch=1)
    trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, compile=compile)
    begin = channel.start_sum

    def start_sum(*tensors, **more):
        events.append("sent")
        begin(*tensors, **more)

    with mock.patch.object(channel, "start_sum", start_sum):
        for batch in trainer.batches(2):
            events.clear()
            trainer.step(batch)
    return model.state_dict(), events


@pytest.mark.parametrize("transport", ["gloo"], indirect=True)
@pytest.mark.parametrize(("exact", "compile"), [(False, False), (True, False), slow(False, True)])
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_in_the_last_pass_and_in_the_order_of_arrival(transport, exact, compile):
    model, results = Deep(), on_all(2, noted, compile, exact=exact)
    expected = plain_loop(model, sgd(model), cross_entropy, in_order(points(14), 7))
    assert_close([weights for weights, _ in results], expected)
    events = results[1][1]
    early = 2 if compile else 3  # The first layer may be compiled together with the second.
    assert events[: 2 + early] == ["a pass ends"] * 2 + ["sent"] * early


@pytest.mark.slow
def test_exact_mode_keeps_its_bits_on_two_hosts():
    ((alone, _),) = on_all(1, noted, exact=True)
    assert_close([weights for weights, _ in on_hosts("aab", noted, exact=True)], alone, 0)


def shared_layer(world, from_step):
    model, loader = Deep(), instep.Loader(points(12), 4, micro_batch=1)

    def loss_fn(model, batch):
        hidden = model.first(batch[0])
        for _ in range(2 if trainer.steps >= from_step else 1):
            hidden = checkpoint(model.middle[2], hidden, use_reentrant=True).tanh()
        return nn.functional.cross_entropy(model.last(hidden), batch[1])

    trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader)
    return train(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["gloo"], indirect=True)
def test_a_gradient_that_comes_twice(transport):
    (alone,) = on_all(1, shared_layer, 0, exact=True)
    assert_close(on_all(2, shared_layer, 0, exact=True), alone, 0)
    assert_close(on_all(2, shared_layer, 2), on_all(1, shared_layer, 2)[0])
    assert "use_reentrant=False" in error_on(2, shared_layer, 2, exact=True)


def test_a_bf16_model_may_keep_its_gradient_in_bf16():
    def work(world, sync):
        model = Deep().bfloat16()
        loader = instep.Loader(points(8), 8, micro_batch=2)

        def loss_fn(model, batch):
            return cross_entropy(model, (batch[0].bfloat16(), batch[1])).float()

        trainer = instep.Trainer(world, model, sgd(model), loss_fn, loader, sync=sync)
        train(trainer)
        gradients = [each.grad for each in model.parameters()]
        buffers = {each.untyped_storage().data_ptr() for each in gradients}
        return gradients[2].float(), len(buffers), trainer.summary["bytes_sent"]

    (wide, _, all_bytes), _ = on_all(2, work, instep.AllReduce())
    (narrow, buffers, sent), _ = on_all(2, work, instep.AllReduce(dtype=torch.bfloat16))
    assert buffers == 1 and sent < 0.51 * all_bytes
    assert (narrow - wide).norm() < 0.02 * wide.norm()
