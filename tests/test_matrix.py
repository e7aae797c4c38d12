"""Each feature, and each pair of features, on several numbers of workers against the plain loop."""

import copy
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import instep
from tests.processes import on_all
from tests.reference import OneByOne, assert_close, in_order, points

pytestmark = [pytest.mark.warm, pytest.mark.sampled(3)]
#: 29 samples in batches of 11 end with one of 7, and micro-batches of 3 are uneven in each.
SAMPLES, BATCH, MICRO_BATCH, STEPS = 29, 11, 3, 5
LOSSES = ["ignored labels", "class weights", "a sum", "a global loss"]
CLIENTS = ["an Engine", "lists of micro-batches", "a resume", "samples one by one"]
LAYERS = ["a frozen layer", "a rare head", "tied weights", "checkpointing", "a summed buffer"]
MODES = ["exact", "sharded", "capture", "tune", "local SGD", "clipping", "two optimizers"]
FEATURES = LOSSES + CLIENTS + LAYERS + MODES
#: Refused together, or not the plain loop's algorithm.
APART = [
    *map(set, combinations(LOSSES, 2)),
    *map(set, combinations(CLIENTS, 2)),
    *({"local SGD", each} for each in ("exact", "sharded", "clipping", "a global loss")),
    {"local SGD", "two optimizers"},
    {"sharded", "capture"},
]
WEIGHTS = torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)


class Block(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).tanh()


class Net(nn.Module):
    def __init__(self, has):
        super().__init__()
        torch.manual_seed(0)
        self.has = has
        self.first, self.second, self.third = Block(6, 6), Block(6, 6), Block(6, 6)
        self.rare, self.head = Block(6, 6), nn.Linear(6, 3)
        self.register_buffer("total", torch.zeros(6))
        self.first.requires_grad_("a frozen layer" not in has)
        if "tied weights" in has:
            self.third.weight = self.second.weight
        self.double()

    def forward(self, inputs):
        hidden = self.second(self.first(inputs - self.total / 50))
        if "a summed buffer" in self.has:
            self.total = self.total + inputs.sum(0)
        if "a rare head" in self.has and (is_rare := inputs[:, :1] > 1.2).any():
            hidden = hidden + is_rare * self.rare(hidden)
        if "checkpointing" in self.has:
            return self.head(checkpoint(self.third, hidden, use_reentrant=False))
        return self.head(self.third(hidden))


def data_for(has):
    inputs, labels = points(SAMPLES).tensors
    ignored = (torch.arange(SAMPLES) % BATCH < 4) & ("ignored labels" in has)
    return TensorDataset(inputs, labels.masked_fill(ignored, -100))


def loss_for(has, stated):
    weights = WEIGHTS if "class weights" in has else torch.ones_like(WEIGHTS)

    def loss_fn(model, batch):
        inputs, labels = batch
        if "a sum" in has:
            loss = F.cross_entropy(model(inputs), labels, reduction="sum") / 10
            return instep.Sum(loss) if stated else loss
        loss = F.cross_entropy(model(inputs), labels, weights)
        return (
            instep.Mean(loss, (weights[labels.clamp(min=0)] * (labels >= 0)).sum())
            if stated
            else loss
        )

    def contrast(model, rows):
        return F.cross_entropy(rows @ rows.T, torch.arange(len(rows)))

    return instep.GlobalLoss(lambda m, b: m(b[0]), contrast) if "a global loss" in has else loss_fn


def optimizers_for(has, model):
    if "local SGD" in has:  # Averaged at each step, that alone is all-reduce.
        return [torch.optim.SGD(model.parameters(), 0.1)]
    if "two optimizers" in has:
        body = [each for name, each in model.named_parameters() if "head" not in name]
        return [torch.optim.AdamW(body, 0.01), torch.optim.SGD(model.head.parameters(), 0.1, 0.5)]
    return [torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)]


def plain(has):
    model, loss_fn = Net(has), loss_for(has, stated=False)
    optimizers = optimizers_for(has, model)
    for batch in in_order(data_for(has), BATCH, 2)[:STEPS]:
        for optimizer in optimizers:
            model.zero_grad()
            loss_fn(model, batch).backward()
            if "clipping" in has:
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.step()
    return model.state_dict()


def cut(batch):
    return list(zip(*(each.split(MICRO_BATCH) for each in batch), strict=True))


def with_instep(world, has, steps=STEPS):
    model, data = Net(has), data_for(has)
    if "sharded" in has:
        instep.shard(world, model, [Block])
    optimizers = optimizers_for(has, model)
    options = {"capture": "capture" in has, "tune": "tune" in has}
    options["sync"] = instep.LocalSGD(1) if "local SGD" in has else instep.AllReduce()
    options["buffers"] = {"total": "sum"}
    loss_fn = loss_for(has, stated=bool({"an Engine", "lists of micro-batches"} & has))

    def step(client, backward):
        for optimizer in optimizers:
            backward(optimizer=optimizer)
            if "clipping" in has:
                client.clip_grad_norm(0.2)
            client.update()

    if "an Engine" in has:
        client = instep.Engine(world, model, optimizers, **options)
        for batch in in_order(data, BATCH, 2)[:steps]:
            step(client, lambda batch=batch, **o: client.backward(loss_fn, cut(batch), **o))
    else:
        source = OneByOne(data) if "samples one by one" in has else data
        loader = instep.Loader(source, BATCH, micro_batch=MICRO_BATCH)
        options |= {"run_dir": "run" if "a resume" in has else None, "progress": False}
        client = instep.Trainer(world, model, optimizers, loss_fn, loader, **options)
        for batch in client.batches(steps):
            given = cut(data[batch.indices]) if "lists of micro-batches" in has else batch
            step(client, lambda given=given, **o: client.backward(given, **o))
    assert client.steps == steps
    state = model.state_dict()
    return copy.deepcopy(
        {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    )


def check(has, workers):
    exact = "exact" in has
    if "a resume" in has:
        on_all(workers % 3 + 1, with_instep, has, 2, exact=exact)
    results = on_all(workers, with_instep, has, exact=exact)
    assert_close(results, plain(has), 1e-12)
    if exact and "a resume" not in has:
        assert_close(results, on_all(1, with_instep, has, exact=True)[0], tolerance=0)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature(feature, workers, transport):
    check({feature}, workers)


PAIRS = [pair for pair in combinations(FEATURES, 2) if set(pair) not in APART]


@pytest.mark.parametrize(
    ("pair", "workers"), [(pair, 2 + n % 2) for n, pair in enumerate(PAIRS)], ids=str
)
def test_each_pair_of_features(pair, workers):
    check(set(pair), workers)


@pytest.mark.parametrize("feature", FEATURES)
def test_without_the_speedups(feature):
    def work(world):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("INSTEP_SPEEDUPS", "0")
            patch.setattr("instep.speedups.speedups.Speedups", None)
            return with_instep(world, {feature})

    assert_close(on_all(2, work, exact=feature == "exact"), plain({feature}), 1e-12)
