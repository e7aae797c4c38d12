"""`GlobalLoss`, against the plain loop on the whole batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import instep
from tests.processes import error_on, on_all, outcome, rows
from tests.reference import adamw, assert_close, mlp, points, sgd, sizes, train
from tests.trials import Trial

pytestmark = [pytest.mark.warm, pytest.mark.any_device]


class Towers(nn.Module):
    def __init__(self, *between):
        super().__init__()
        self.left, self.right = nn.Sequential(mlp(0), *between), mlp(1)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.double()


def embed(model, batch):
    return F.normalize(model.left(batch[0])), F.normalize(model.right(batch[0].flip(1)))


def info_nce(model, rows):
    logits = rows[0] @ rows[1].T * model.scale.exp()
    targets = torch.arange(len(logits), device=logits.device)
    return F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)


def segment(model, batch):
    return {"guess": model.left(batch[0]).softmax(1), "truth": F.one_hot(batch[1], 3)}


def dice(model, rows):
    overlap, size = (rows["guess"] * rows["truth"]).sum(0), (rows["guess"] + rows["truth"]).sum(0)
    return {"loss": 1 - (2 * overlap / size).mean(), "size": size.sum()}


def risk(model, batch):
    return torch.stack([model.left(batch[0])[:, 0], batch[0][:, 0], batch[1] > 0], dim=1)


def cox(model, rows):
    risks, _, events = rows[rows[:, 1].argsort(descending=True)].unbind(1)
    return -((risks - risks.logcumsumexp(0)) * events).sum() / events.sum()


CONTRASTIVE = instep.GlobalLoss(embed, info_nce)


@sizes
@pytest.mark.parametrize("micro_batch", [None, 5])
@pytest.mark.parametrize("pair", [(embed, info_nce), (segment, dice), (risk, cox)])
def test_it_has_the_plain_loops_weights(workers, micro_batch, pair):
    forward, loss = pair

    def plain(model, batch):
        returned = loss(model, forward(model, batch))
        return returned["loss"] if isinstance(returned, dict) else returned

    trial = Trial(instep.GlobalLoss(*pair), Towers, points(26), 12, micro_batch)
    trial.assert_right(workers, plain)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_one_fingerprint_with_dropout_and_batch_norm_and_over_a_resume(precision):
    def work(world, folder, epochs):
        data = TensorDataset(points(40).tensors[0].float())
        make_model = lambda: Towers(nn.BatchNorm1d(3), nn.Dropout(0.3)).float()  # noqa: E731
        loss_fn = instep.GlobalLoss(lambda m, b: (m.left(b[0]), m.right(b[0])), info_nce)
        trial = Trial(loss_fn, make_model, data, 12, 4, adamw)
        train(trial.trainer(world, run_dir=folder, precision=precision), epochs)

    on_all(1, work, "whole", 3, exact=True)
    on_all(2, work, "broken", 1, exact=True)
    on_all(3, work, "broken", 3, exact=True)
    assert outcome("broken") == outcome("whole") and "skipped" not in rows("whole")[-1]
    tracked = torch.load("whole/model.pt")["left.1.num_batches_tracked"]
    assert tracked == sum("skipped" not in row for row in rows("whole"))


def test_both_passes_draw_alike_and_one_micro_batch_of_each_worker_runs_only_once():
    def work(world):
        draws = []

        def forward(model, batch):
            draws.append((torch.is_grad_enabled(), torch.rand(()).item()))
            return embed(model, batch)

        train(Trial(instep.GlobalLoss(forward, info_nce), Towers, points(12)).trainer(world))
        return draws

    two, one = on_all(2, work)
    assert [graph for graph, _ in two] == [False, True, True] and len(one) == 1
    assert two[0][1] == two[2][1] != two[1][1]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_buffer_that_the_loss_changes_moves_once(workers):
    def make_model():
        model = Towers()
        model.register_buffer("queue", torch.zeros(5, 3, dtype=torch.float64))
        return model

    def with_a_queue(model, rows):
        logits = rows[0] @ torch.cat([rows[1], model.queue]).T
        model.queue = torch.cat([model.queue, rows[1].detach()])[-5:]
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    Trial(instep.GlobalLoss(embed, with_a_queue), make_model).assert_right(workers)


def test_only_one_micro_batchs_activations_are_alive():
    def work(world):
        alive, most = set(), [0]

        class Saved:
            def __init__(self, tensor):
                self.tensor = tensor
                alive.add((id(self), tensor.nbytes if 999 in tensor.shape[1:] else 0))
                most[0] = max(most[0], sum(size for _, size in alive))

            def __del__(self):
                alive.difference_update({each for each in alive if each[0] == id(self)})

        loss_fn = instep.GlobalLoss(lambda m, b: m(b[0]), lambda m, rows: rows.std())
        peaks = []
        for micro_batch in (None, 8):
            trial, most[0] = (
                Trial(loss_fn, lambda: mlp(hidden=999), points(256), 256, micro_batch),
                0,
            )
            with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
                train(trial.trainer(world))
            peaks.append(most[0])
        return peaks

    ((whole, split),) = on_all(1, work)
    assert 0 < split <= whole / 32


def test_an_evaluation_takes_it_on_each_global_batch():
    data = points(23)

    def work(world):
        return instep.evaluate(world, Towers(), CONTRASTIVE, instep.Loader(data, 10, micro_batch=3))

    batches = [data[start : start + 10] for start in (0, 10, 20)]
    losses = [info_nce(Towers(), embed(Towers(), b)).item() * len(b[0]) for b in batches]
    assert on_all(3, work) == [{"loss": pytest.approx(sum(losses) / 23, abs=1e-12)}] * 3


def test_under_local_sgd_it_sees_the_replicas_rows():
    def by_halves(model, batch):
        return sum(CONTRASTIVE(model, (half,)) for half in batch[0].chunk(2)) / 2

    options = {"sync": instep.LocalSGD(1)}
    trial = Trial(CONTRASTIVE, Towers, points(24), 12, 3, sgd, options=options)
    trial.assert_right(2, by_halves)


def test_a_forward_that_returns_no_rows_says_so():
    trial = Trial(instep.GlobalLoss(lambda m, b: m(b[0]).mean(), lambda m, rows: rows))
    message = error_on(2, lambda world: train(trial.trainer(world)), kind=instep.UsageError)
    assert "GlobalLoss cannot join forward's output" in message


def test_it_trains_beside_capture():
    trial = Trial(CONTRASTIVE, Towers, options={"capture": True})
    assert_close(trial.run(2)[0], trial.plain())
