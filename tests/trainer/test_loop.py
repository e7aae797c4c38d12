"""Leaving the loop, coming back to it, and what a script does around it."""

import os
import signal

import pytest
import torch
from torch import nn

import instep
from tests.processes import contents, error_on, on_all, outcome, rows
from tests.reference import adamw, cross_entropy, mlp, points, train
from tests.trainer.test_resume import checkpoints

LOADER = instep.Loader(points(20), 4, shuffle=True)


def make(world, folder="run", model=None, optimizer=None, **options):
    model = model or mlp()
    return instep.Trainer(
        world, model, optimizer or adamw(model), cross_entropy, LOADER, run_dir=folder, **options
    )


def one(model, batch):
    return {"one": 1.0}


@pytest.mark.parametrize("where", ["before the break", "after the break"])
@pytest.mark.slow
def test_save_and_log_work_around_a_break(where):
    def work(world):
        trainer = make(world)
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 3:
                    break
            if where == "before the break":
                trainer.save()
            break
        if where == "after the break":
            trainer.save()
        trainer.log(late=1)
        trainer.evaluate(one, LOADER)

    on_all(2, work)
    assert checkpoints() == [3]
    assert rows("run")[-1].items() >= {"step": 3, "late": 1, "eval/one": 1}.items()
    for folder in ("run", "whole"):
        on_all(2, lambda world, folder: train(make(world, folder), 2), folder)
    assert outcome("run") == outcome("whole")


def test_a_worker_that_fails_after_asking_to_save_reports_its_own_error():
    def work(world):
        trainer = make(world)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
                trainer.save()
                trainer.evaluate(lambda *_: {"x": 1 / (1 - world.rank)}, LOADER)

    assert "ZeroDivisionError" in error_on(2, work)


def test_each_epoch_closes_once_when_the_outer_loop_is_left_and_entered_again():
    def work(world):
        trainer, closed = make(world), []
        while trainer.summary is None:
            for epoch in trainer.epochs(3):
                for batch in epoch:
                    trainer.step(batch)
                closed.append((epoch.index, trainer.steps))
                break
        return closed

    assert on_all(2, work) == [[(0, 5), (1, 10), (2, 15)]] * 2


def test_leaving_only_the_inner_loop_skips_batches_and_says_so_once(capfd):
    def work(world):
        trainer = make(world)
        for epoch in trainer.epochs(3):
            trainer.step(next(iter(epoch)))
        return trainer.steps

    assert on_all(2, work) == [3, 3]
    assert capfd.readouterr().err.count("its other batches are skipped") == 1


@pytest.mark.slow
def test_an_evaluation_ahead_of_the_loop_is_logged_once():
    def work(world, folder, steps):
        trainer = make(world, folder)
        trainer.evaluate(one, LOADER)
        for epoch in trainer.epochs(2, steps=steps):
            for batch in epoch:
                trainer.step(batch)

    for folder, steps in [("run", 3), ("run", None), ("whole", None)]:
        on_all(2, work, folder, steps)
    assert outcome("run") == outcome("whole")
    assert [row["step"] for row in rows("run") if "eval/one" in row] == [0]


def test_a_signal_after_the_last_step_still_stops_the_script():
    def work(world):
        trainer = make(world)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
            if world.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        on_all(2, work)
    assert os.path.exists("run/model.pt")


def test_a_trainer_goes_on_after_an_interrupt_that_the_script_caught():
    def work(world):
        trainer, before = make(world), signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            for epoch in trainer.epochs(1):
                for batch in epoch:
                    os.kill(os.getpid(), signal.SIGINT)
                    trainer.step(batch)
        assert (trainer.steps, signal.getsignal(signal.SIGTERM)) == (1, before)
        train(trainer)
        return trainer.steps

    assert on_all(2, work) == [5, 5]


def test_a_dict_is_restored_into_the_objects_that_it_holds():
    def work(world):
        average, history, best = torch.zeros(2), [], {"loss": 9.0}
        trainer = make(world, state={"mine": {"average": average, "seen": history, "best": best}})
        if not trainer.steps:
            average += 1
            history.append(5)
            best["loss"] = 2.0
        train(trainer)
        return average.tolist(), history, best

    assert on_all(2, work) == on_all(2, work) == [([1, 1], [5], {"loss": 2})] * 2


@pytest.mark.slow
def test_layers_that_the_loop_unfroze_and_added_stay_so_after_a_resume():
    def work(world, folder, steps):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = torch.optim.AdamW(model[2].parameters())
        trainer = make(world, folder, model, optimizer)
        for epoch in trainer.epochs(2, steps=steps):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 2:
                    model[0].requires_grad_(True)
                    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})

    for folder, steps in [("run", 3), ("run", 7), ("run", None), ("whole", None)]:
        on_all(2, work, folder, steps)
    assert outcome("run") == outcome("whole")


def test_a_run_of_replicas_that_has_ended_keeps_its_model_at_another_size():
    def work(world):
        trainer = make(world, sync=instep.DiLoCo(3))
        train(trainer)
        return instep.fingerprint(trainer.model)

    first, before = on_all(2, work)[0], contents("run")
    assert on_all(3, work) == [first] * 3
    assert contents("run") == before


class Merging(nn.Linear):
    """Like a LoRA layer, it does more in `train` than set a flag."""

    merged = False

    def train(self, mode=True):
        self.merged = not mode
        return super().train(mode)


def test_evaluation_restores_modes_through_the_layers_own_method():
    def work(world):
        model = nn.Sequential(Merging(6, 3), nn.Dropout().eval()).double()
        instep.evaluate(world, model, one, LOADER)
        return model[0].merged, [module.training for module in model.modules()]

    assert on_all(1, work) == [(False, [True, True, False])]


@pytest.mark.parametrize(
    ("finishes", "advice"), [(False, "Ask for more epochs"), (True, "finish() has ended it")]
)
@pytest.mark.slow
def test_a_rerun_that_has_nothing_to_train_says_so(finishes, advice, capfd):
    def work(world, epochs):
        train(trainer := make(world), epochs)
        if finishes and epochs == 2:
            trainer.finish()

    on_all(1, work, 1)
    on_all(1, work, 2)
    assert "nothing left" not in capfd.readouterr().err
    on_all(1, work, 2)
    assert f"step 10, and this loop has nothing left to train. {advice}" in capfd.readouterr().err


def test_a_second_trainer_takes_a_layer_that_was_resized_in_place():
    """As `resize_token_embeddings` does it, while the first trainer is still there."""

    def work(world):
        train(first := make(world, None, model := mlp()), 1)
        for parameter in model[2].parameters():
            parameter.data = torch.cat([parameter.data, parameter.data[:1]])
        before = model[2].weight.detach().clone()
        train(make(world, None, model), 1)
        return first.steps, bool((model[2].weight != before).all())

    assert on_all(1, work) == [(5, True)]
