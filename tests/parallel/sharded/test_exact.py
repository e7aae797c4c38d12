"""A sharded model has the whole model's bits, at any size and over any change of layout."""

import functools
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import instep
from tests import transformer
from tests.processes import on_all, outcome, slow, summary
from tests.reference import train

pytestmark = [pytest.mark.warm, pytest.mark.sampled(4)]


def trained(workers, folder, **options):
    results = on_all(workers, lambda world: transformer.train(world, folder, **options), exact=True)
    assert set(results) == {summary(folder)["fingerprint"]} and not summary(folder)["warnings"]
    return outcome(folder)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    @functools.cache
    def result(**options):
        return trained(1, tmp_path_factory.mktemp("whole"), layout=None, **options)

    return result


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
@pytest.mark.slow
def test_any_number_of_shards_has_the_whole_models_fingerprint_and_log(workers, whole):
    assert trained(workers, "run") == whole()
    model = transformer.Transformer()
    model.load_state_dict(torch.load("run/model.pt"))
    assert instep.fingerprint(model) == whole()[0]


@pytest.mark.slow
def test_also_over_gloo(whole, monkeypatch):
    monkeypatch.setenv("INSTEP_SHARED_MEMORY", "0")
    assert trained(3, "run") == whole()


@pytest.mark.parametrize(
    "layout",
    [
        {"units": ()},
        {"reshard": False},
        {"units": [nn.Linear, nn.MultiheadAttention, nn.Embedding]},
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_units_do_not_matter(layout, whole):
    assert trained(3, "run", layout=layout) == whole()


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "bf16"},
        slow({"precision": "fp16"}),
        {"recompute": "plain"},
        {"recompute": "reentrant"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_mixed_precision_and_activation_checkpointing(option, whole):
    assert trained(2, "run", **option) == whole(**option)


@pytest.mark.parametrize(
    ("first", "second"),
    [((2, ()), (3, ())), ((3, ()), (2, None)), ((2, None), (3, ())), slow((5, ()), (1, ()))],
)
@pytest.mark.slow
@pytest.mark.thinned(2)
def test_a_killed_run_resumes_at_another_size_and_layout(first, second, whole):
    def die(trainer):
        if trainer.steps == 6 and trainer.world.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def killed():
        world = instep.init(exact=True)
        transformer.train(world, "run", after_step=die, layout=first[1], checkpoint_every=1)

    with pytest.raises(instep.WorkerError, match="SIGKILL"):
        instep.launch(killed, workers=first[0])
    assert instep.SavedRun("run").checkpoint().steps in (4, 5)
    assert trained(second[0], "run", layout=second[1]) == whole()


class Decoder(nn.Module):
    """Every layer reads the memory twice, so the order in which its gradients are added shows."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Embedding(transformer.WORDS, 8)
        self.layers = nn.ModuleList(Reading() for _ in range(3))

    def forward(self, tokens):
        hidden = memory = self.encoder(tokens)
        for layer in self.layers:
            hidden = hidden + layer(hidden, memory=memory)[0]
        return hidden


class Reading(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden, memory):
        return (hidden @ self.key(memory).mT).softmax(-1) @ self.value(memory) * hidden, None


def contrast(model, rows):
    logits = rows @ rows.roll(1, 1).T * model.scale + model.head.bias.sum() * rows[:, :1].T
    return F.cross_entropy(logits, torch.arange(len(rows)))


CASES = {
    "an input that is used inside and outside a unit": (
        Decoder,
        Reading,
        lambda model, batch: model(batch[0]).square().mean(),
    ),
    "a GlobalLoss that uses parameters itself": (
        transformer.Transformer,
        transformer.Block,
        instep.GlobalLoss(lambda model, batch: model.features(batch[0]).mean(1), contrast),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_other_graphs(case):
    make_model, unit, loss_fn = CASES[case]

    def work(world, shards):
        model = instep.shard(world, make_model(), unit) if shards else make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        loader = instep.Loader(transformer.sentences(), 14, micro_batch=2)
        trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False)
        train(trainer)
        return trainer.summary["fingerprint"], trainer.evaluate(
            loss_fn
            if isinstance(loss_fn, instep.GlobalLoss)
            else lambda *each: {"loss": loss_fn(*each)},
            loader,
        )

    (expected,) = on_all(1, work, False, exact=True)
    assert on_all(3, work, True, exact=True) == [expected] * 3
