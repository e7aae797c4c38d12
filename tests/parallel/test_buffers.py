import copy

import pytest
import torch
from torch import nn

import instep
from tests.processes import error_on, on_all
from tests.reference import assert_close, cross_entropy, in_order, mlp, points, sgd, train

pytestmark = [pytest.mark.warm, pytest.mark.any_device, pytest.mark.sampled(5)]


class Observer(nn.Module):
    """Buffers that change in place, through .data and by replacement, and one that does not."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(2**60))
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))
        self.register_buffer("history", torch.zeros(0, dtype=torch.float64))
        self.register_buffer("constant", torch.tensor([0.1, -0.0], dtype=torch.float64))

    def forward(self, inputs):
        self.calls += 1
        self.largest.data.copy_(torch.maximum(self.largest, inputs.detach().max()))
        self.history = torch.cat([self.history, inputs.detach()[0, :1]])
        return inputs / (1 + self.largest.clone())


def make_model():
    frozen = nn.BatchNorm1d(3).double().eval()
    frozen.running_var.fill_(1 / 3)
    return nn.Sequential(mlp(), nn.BatchNorm1d(3).double(), Observer(), frozen)


def by_the_stated_rule(data, batch_size, cuts):
    """Each micro-batch runs on its own copy of the step's first model."""
    model = make_model()
    optimizer = sgd(model)
    for inputs, labels in in_order(data, batch_size, 2):
        copies, sizes = [], cuts[len(labels)]
        for part in zip(inputs.split(sizes), labels.split(sizes), strict=True):
            copies.append((copy.deepcopy(model), len(part[1]) / len(labels)))
            cross_entropy(copies[-1][0], part).backward()
        for name, parameter in model.named_parameters():
            parameter.grad = sum(share * each.get_parameter(name).grad for each, share in copies)
        for name in ("running_mean", "running_var"):
            setattr(model[1], name, sum(share * getattr(each[1], name) for each, share in copies))
        model[1].num_batches_tracked += 1
        model[2] = copies[0][0][2]
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(
    ("workers", "exact"), [(1, False), (2, False), (3, False), (1, True), (3, True)]
)
def test_buffers_are_merged_by_the_stated_rule(workers, exact, transport):
    def work(world):
        model, loader = make_model(), instep.Loader(points(27), 11, micro_batch=4)
        loss_fn = lambda m, b: instep.Mean(cross_entropy(m, b), len(b[0]))  # noqa: E731
        rules = {"*.largest": "first", "*.history": "first"}
        return train(instep.Trainer(world, model, sgd(model), loss_fn, loader, buffers=rules), 2)

    results = on_all(workers, work, exact=exact)
    assert_close(results, by_the_stated_rule(points(27), 11, {11: [4, 4, 3], 5: [3, 2]}))
    assert results[0]["2.calls"] == 2**60 + 6
    for name in ("2.constant", "3.running_var"):
        untouched = make_model().state_dict()[name]
        assert torch.equal(results[0][name].view(torch.int64), untouched.view(torch.int64))


def train_with_batch_norm(world, samples, **options):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(3).double())
    loader = instep.Loader(points(samples), 33, **options)
    return train(instep.Trainer(world, model, sgd(model), cross_entropy, loader))


def test_the_cut_leaves_no_sample_alone_with_batch_norm():
    def work(world):
        train_with_batch_norm(world, 33, micro_batch=32)
        return train_with_batch_norm(world, 33 + 4)["1.num_batches_tracked"]

    assert on_all(3, work) == [2] * 3


def test_a_last_batch_of_one_sample_names_the_remedy():
    assert "drop_last=True" in error_on(2, train_with_batch_norm, 34, kind=instep.UsageError)
