"""Workers whose models come apart."""

import copy

import pytest
import torch
from torch import nn

import instep
from tests.processes import on_all
from tests.reference import assert_close, cross_entropy, mlp, points, sizes, train
from tests.trials import Trial

pytestmark = pytest.mark.warm


def metrics(model, batch):
    return {"loss": cross_entropy(model, batch)}


@sizes
def test_an_edit_on_worker_0_between_epochs_is_named_and_all_take_it(workers):
    def work(world):
        trainer = Trial().trainer(world)
        for epoch in trainer.epochs(3):
            for batch in epoch:
                trainer.step(batch)
            if world.is_main:
                trainer.model[0].weight.data[0] = 0
        return trainer.model.state_dict(), trainer.summary["warnings"]

    weights, warnings = zip(*on_all(workers, work), strict=True)
    assert_close(weights, weights[0], tolerance=0)
    assert not weights[0]["0.weight"][0].any()
    assert ["different values in 0.weight." in each for each in warnings[0]] == [True] * (
        workers > 1
    )


def test_an_edit_within_an_epoch_is_found_in_a_few_dozen_steps_even_a_swap_of_rows():
    def work(world):
        trainer, found = Trial(data=points(200), batch=2, micro_batch=1).trainer(world), []
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 45 and world.rank == 1:
                    trainer.model[2].weight.data.copy_(trainer.model[2].weight.flip(0))
                found += [trainer.steps] * bool(world.warnings)
        return found[0]

    assert all(45 < step <= 45 + 33 for step in on_all(2, work))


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
        call(trainer)
        return (
            instep.fingerprint(trainer.model),
            list(world.warnings),
            trainer.summary["fingerprint"],
        )

    for now, warnings, before in on_all(2, work):
        assert now == before and warnings == ["drift"]


@sizes
def test_eval_mode_that_is_left_on_on_one_worker_gets_a_warning(workers):
    def work(world):
        trainer = Trial(make_model=lambda: nn.Sequential(mlp(), nn.Dropout())).trainer(world)
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                if world.is_main and trainer.steps == 2:
                    trainer.model.eval()
        return trainer.summary["warnings"]

    assert ["modes differ" in each for each in on_all(workers, work)[0]] == [True] * (workers > 1)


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
