"""Workers whose models come apart."""

import copy

import pytest
import torch
from torch import nn

import instep
from tests.processes import on_all
from tests.reference import cross_entropy, mlp, points, sizes, train
from tests.trials import Trial

pytestmark = [pytest.mark.warm, pytest.mark.sampled(5)]


def metrics(model, batch):
    return {"loss": cross_entropy(model, batch)}


def optimizer_of(trainer):
    (optimizer,) = trainer.engine.parts.replica.optimizers
    return optimizer


EDITS = {
    "0.0.weight": lambda trainer: trainer.model[0][0].weight.data[0, 0].zero_(),
    "0.2.weight": lambda trainer: (w := trainer.model[0][2].weight.data).copy_(w.flip(0)),
    "the optimizer's lr": lambda trainer: optimizer_of(trainer).param_groups[0].update(lr=0.2),
    "the optimizer's state": lambda trainer: optimizer_of(trainer).state.popitem(),
    "train() or eval() mode": lambda trainer: trainer.model.eval(),
}


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.parametrize(("workers", "rank"), [(2, 0), (3, 2)])
def test_an_edit_on_one_worker_stops_all_before_the_next_update(name, workers, rank):
    def work(world):
        make = lambda: nn.Sequential(mlp(), nn.Dropout())  # noqa: E731
        trainer = Trial(make_model=make, data=points(200), batch=3, micro_batch=1).trainer(world)
        with pytest.raises(instep.MismatchError) as caught:
            for batch in trainer.batches(60):
                trainer.step(batch)
                if trainer.steps == 45 and world.rank == rank:
                    EDITS[name](trainer)
        return trainer.steps, f"differ in {name}," in str(caught.value)

    assert on_all(workers, work) == [(45, True)] * workers


@pytest.mark.parametrize("sync", [instep.AllReduce(), instep.LocalSGD(3)], ids=repr)
@pytest.mark.parametrize(
    "call",
    [
        lambda trainer: trainer.save(),
        lambda trainer: trainer.export("model.pt"),
        lambda trainer: trainer.evaluate(metrics, trainer.loader),
    ],
)
def test_it_is_found_before_a_checkpoint_an_export_or_an_evaluation(call, sync):
    def work(world):
        train(trainer := Trial().trainer(world, run_dir="run", sync=sync))
        trainer.model[2].bias.data += world.rank
        with pytest.raises(instep.MismatchError, match=r"differ in 2\.bias"):
            call(trainer)

    on_all(2, work)


def test_statistics_that_worker_0_alone_has_moved_are_the_runs():
    """As when it draws samples from a GAN, in train mode."""

    def work(world):
        make = lambda: nn.Sequential(nn.BatchNorm1d(6).double(), mlp())  # noqa: E731
        train(trainer := Trial(make_model=make).trainer(world))
        if world.is_main:
            trainer.model(points(5)[:][0])
        mine = trainer.model[0].running_mean.clone()
        trainer.evaluate(metrics, trainer.loader)
        return mine, trainer.model[0].running_mean

    (first, _), (second, afterwards) = on_all(2, work)
    assert torch.equal(afterwards, first) and not torch.equal(first, second)


@sizes
def test_the_moving_averages_of_replicas_give_one_models_score_and_stay_their_own(workers):
    def work(world):
        trainer = Trial().trainer(world, sync=instep.DiLoCo(5))
        average = copy.deepcopy(trainer.model)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
                for ours, theirs in zip(
                    average.parameters(), trainer.model.parameters(), strict=True
                ):
                    ours.data.lerp_(theirs.data, 0.5)
        own = cross_entropy(average, points(30)[:]).item()
        score = trainer.evaluate(metrics, trainer.loader, model=average)["loss"]
        assert cross_entropy(average, points(30)[:]).item() == own and not world.warnings
        return score, own

    results = on_all(workers, work)
    assert [score for score, _ in results] == [pytest.approx(results[0][1], abs=1e-12)] * workers
    assert len({own for _, own in results}) == workers


@sizes
def test_a_batch_that_is_stepped_twice_gets_one_outer_step(workers):
    """Each update moves the weight by -1, so a round of two batches moves it by -4.

    Round 1: velocity 4, step 4 + 0.5 * 4 = 6. Round 2: velocity 6, step 4 + 0.5 * 6 = 7.
    """

    def work(world):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        loader = instep.Loader(torch.utils.data.TensorDataset(torch.ones(12, 1)), 3)
        optimizer, sync = torch.optim.SGD(model.parameters(), 1), instep.DiLoCo(2, 1, 0.5)
        trainer = instep.Trainer(world, model, optimizer, lambda m, b: m(b[0]), loader, sync=sync)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
                trainer.step(batch)
        return model.weight.item()

    assert on_all(workers, work) == [pytest.approx(-13)] * workers
