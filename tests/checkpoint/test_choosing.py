"""Keeping checkpoints, going back to one, forking one and exporting one."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from torch import nn

import instep
from instep.checkpoint import catalog
from instep.cli import main
from instep.report import page
from tests import exact_model
from tests.checkpoint.test_stores import flip, largest_file
from tests.processes import (
    contents,
    error_on,
    on_all,
    outcome,
    rows,
    saved_steps,
    summary,
    unnamed_files,
)
from tests.reference import assert_close, cross_entropy, mlp, points, sgd, train

pytestmark = pytest.mark.warm


def command(*arguments):
    return CliRunner().invoke(main.instep, list(map(str, arguments)), catch_exceptions=False).output


def training(folder="run", epochs=3, workers=2, **options):
    on_all(workers, lambda world: exact_model.train(world, folder, epochs, **options), exact=True)


@pytest.mark.parametrize(
    ("keep", "steps"),
    [
        (1, [12]),
        (instep.Keep(None), [2, 4, 6, 8, 10, 12]),
        (instep.Keep(2, every=5), [5, 10, 12]),
    ],
)
@pytest.mark.slow
def test_keep(keep, steps):
    training(keep=keep, checkpoint_every=2)
    assert saved_steps("run") == steps and unnamed_files("run") == []


@pytest.mark.parametrize(
    "keep", [instep.Keep(None), instep.Keep(2, every=3), instep.Keep(4, every=2, lowest="loss")]
)
def test_among_many_checkpoints_a_save_looks_at_few_and_keeps_the_same(keep):
    def work(world, folder, few):
        with mock.patch.object(catalog, "_FEW", few):
            exact_model.train(world, folder, 5, keep=keep, checkpoint_every=1)

    for folder, few in [("recent", 1), ("all", 100)]:
        on_all(1, work, folder, few, exact=True)
    assert saved_steps("recent") == saved_steps("all") and unnamed_files("recent") == []
    assert len(list(Path("recent").rglob("*"))) == len(list(Path("all").rglob("*")))


def test_what_was_kept_for_good_survives_a_resume_without_keep():
    training(epochs=1, keep=instep.Keep(1, every=3, lowest="loss"))
    best = instep.SavedRun("run").checkpoint("best")
    training(checkpoint_every=1)
    assert saved_steps("run") == [3, 4, 10, 11, 12] and best.steps == 4


SCORES = [5.0, 3.0, float("nan"), 2.0, 2.0, 4.0, 6.0, 3.0, 7.0]


@pytest.mark.parametrize("kind", ["whole", "sharded", "local SGD", "an average", "a score"])
@pytest.mark.slow
def test_the_best_checkpoint_has_the_weights_that_were_evaluated(kind):
    def work(world, steps):
        model, average = mlp(), mlp(1)
        model = instep.shard(world, model, nn.Linear) if kind == "sharded" else model
        options = {"keep": instep.Keep(1, lowest="score"), "checkpoint_every": 1, "run_dir": "run"}
        options |= {"sync": instep.LocalSGD(5)} if kind == "local SGD" else {}
        loader = instep.Loader(points(54), 6)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, **options)
        evaluated = average if kind == "an average" else None
        for epoch in trainer.epochs(1, steps=steps):
            for batch in epoch:
                # Before the step, so the weights have changed by the time that the loop saves.
                score = SCORES[trainer.steps]
                if kind == "a score":
                    trainer.save(score=score)
                else:
                    trainer.evaluate(lambda *_, s=score: {"score": s}, loader, evaluated)
                trainer.export(f"at-{trainer.steps}.pt", model=evaluated)
                trainer.step(batch)

    on_all(2, work, 5)
    on_all(2, work, 9)
    run = instep.SavedRun("run")
    assert saved_steps("run") == [4, 9]
    assert run.checkpoint("best").best == {
        "metric": "score",
        "goal": "lowest",
        "value": 2,
        "steps": 3,
    }
    command("export", "run", "best.safetensors", "--checkpoint", "best")
    assert_close([run.weights("best"), load_file("best.safetensors")], torch.load("at-3.pt"), 0)
    assert "best: 'score' is 2 at step 3" in command("checkpoints", "run")


def test_the_best_at_a_step_that_is_saved_again_is_one_checkpoint():
    training(epochs=2, checkpoint_every=4, keep=instep.Keep(None, lowest="eval/loss"))
    assert saved_steps("run") == [4, 8]
    run = instep.SavedRun("run")
    assert_close([run.weights("best")], run.weights(run.checkpoint("best").steps), 0)


def test_a_metric_that_never_comes_is_an_error_once_the_run_is_saved():
    with pytest.raises(instep.UsageError, match=r"no trainer\.evaluate gave 'acuracy'"):
        training(epochs=1, keep=instep.Keep(highest="acuracy"))
    assert summary("run")["steps"] == 4


def spiking(world, folder, rate, **options):
    """A bad batch at step 13 throws a high rate off, and not a low one."""
    model, loader = mlp(), instep.Loader(points(24), 6)
    optimizer = torch.optim.SGD(model.parameters(), rate, 0.9)

    def loss_fn(model, batch):
        return cross_entropy(model, batch) * (300 if trainer.steps == 12 else 1)

    options |= {"run_dir": folder, "keep": instep.Keep(every=5), "override": ["lr"]}
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False, **options)
    train(trainer, 6)


@pytest.mark.slow
def test_a_run_goes_back_to_before_a_spike_with_a_lower_rate():
    def gone_back(world):
        spiking(world, "run", 0.0002, rewind_to=10)

    on_all(2, spiking, "run", 0.1)
    spiked, weights = rows("run"), torch.load("run/model.pt")
    on_all(3, gone_back)
    calm = rows("run")
    assert calm[:10] == spiked[:10] and [row["step"] for row in calm] == list(range(1, 25))
    assert max(row["loss"] for row in calm[13:]) < 1.5 < 5 < max(row["loss"] for row in spiked[13:])
    assert rows("run", "metrics-abandoned-1.jsonl") == spiked
    events = [each["event"] for each in rows("run", "timeline.jsonl")]
    assert events[events.index("rewind") :][:3] == ["rewind", "override", "start"]
    shown = Path(page.write(["run"])).read_text()
    assert "went back from step 24 to step 10" in shown and "changed from 0.1 to 0.0002" in shown
    assert "A dashed curve" in shown

    listed = instep.SavedRun("run").checkpoints()
    abandoned = [each for each in listed if each.status == "abandoned"]
    assert [each.steps for each in abandoned] == [15, 20, 24]
    assert_close([instep.SavedRun("run").weights(abandoned[-1])], weights, 0)
    before = contents("run")
    on_all(1, gone_back)  # It acts once.
    assert contents("run") == before


@pytest.mark.slow
def test_going_back_and_forward_again_changes_no_bit(unbroken):
    training(epochs=2, checkpoint_every=1, keep=8)
    assert "starts from step 2" in command("rewind", "run", 2)
    training(epochs=1, workers=3, keep=1)
    assert command("checkpoints", "run").count("abandoned") == 6
    command("rewind", "run", 7)
    training(workers=1)
    assert outcome("run") == unbroken() and unnamed_files("run") == []


def test_a_fork_is_independent_of_its_source(unbroken):
    training(epochs=2, checkpoint_every=3)
    before = contents("run")
    command("fork", "run", "first", "--checkpoint", 3)
    training("second", epochs=2, start_from=instep.SavedRun("run").checkpoint(6))
    assert contents("run") == before
    shutil.rmtree("run")
    for folder in ("first", "second"):
        training(folder, workers=3, start_from="run")
        assert outcome(folder) == unbroken()
    with pytest.raises(instep.UsageError, match="holds a run already"):
        command("fork", "first", "second")


def test_a_wrong_choice_says_what_there_is_and_changes_nothing():
    training(epochs=1, checkpoint_every=2)
    before = contents("run")
    with pytest.raises(instep.UsageError, match=r"no checkpoint '3'\. It has the steps 2, 4\."):
        command("rewind", "run", 3)
    with pytest.raises(instep.UsageError, match="no best checkpoint"):
        command("export", "run", "model.pt", "--checkpoint", "best")
    with pytest.raises(instep.UsageError, match="has no checkpoint"):
        command("checkpoints", "elsewhere")
    message = error_on(2, lambda world: exact_model.train(world, "run", rewind_to=3), exact=True)
    assert "It has the steps 2, 4" in message and contents("run") == before
    for wrong in ({"last": 0}, {"every": 1.5}, {"lowest": "a", "highest": "b"}, {"lowest": min}):
        with pytest.raises(instep.UsageError):
            instep.Keep(**wrong)


@pytest.mark.parametrize("shards", [False, True])
def test_an_export_of_what_was_trained_has_that_and_the_buffers_that_moved(shards):
    def make_model():
        model = mlp().insert(1, nn.BatchNorm1d(8).double()).insert(2, nn.Linear(8, 8).double())
        model.register_buffer("constant", torch.ones(2))
        model[:3].requires_grad_(False)
        return model

    def work(world, epochs):
        model = instep.shard(world, make_model(), nn.Linear) if shards else make_model()
        loader = instep.Loader(points(12), 6)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir="run")
        for epoch in trainer.epochs(epochs):
            for batch in epoch:
                model[2].requires_grad_(trainer.steps == 0)
                trainer.step(batch)
        trainer.export("out/live.safetensors", trained_only=True)

    on_all(2, work, 1)
    on_all(2, work, 2)
    command("export", "run", "out/saved.pt", "--trained-only")
    live, whole = load_file("out/live.safetensors"), torch.load("run/model.pt")
    assert whole.keys() - live.keys() == {"constant", "0.weight", "0.bias", "1.weight", "1.bias"}
    assert_close([live, torch.load("out/saved.pt")], {name: whole[name] for name in live}, 0)


def test_a_failed_export_is_raised_on_all_and_leaves_the_old_file():
    def work(world):
        model = instep.shard(world, mlp(), nn.Linear)
        model.register_buffer("wide", torch.ones(2, dtype=torch.complex128))
        trainer = instep.Trainer(
            world, model, sgd(model), cross_entropy, instep.Loader(points(6), 6)
        )
        with pytest.raises(instep.UsageError, match="safetensors cannot hold wide"):
            trainer.export("old.safetensors")
        with pytest.raises(instep.CheckpointError, match="A file is there"):
            trainer.export("old.safetensors/model.pt")
        trainer.export("model.pt")
        return instep.fingerprint(model)

    save_file({"kept": torch.ones(1)}, "old.safetensors", {"made": "written by instep"})
    before = Path("old.safetensors").read_bytes()
    fingerprint, _ = on_all(2, work)
    (model := mlp()).register_buffer("wide", torch.zeros(2, dtype=torch.complex128))
    model.load_state_dict(torch.load("model.pt", mmap=True))
    assert (
        instep.fingerprint(model) == fingerprint and Path("old.safetensors").read_bytes() == before
    )


def scored(world, **options):
    model, loader = mlp(), instep.Loader(points(24), 6)
    options = {"run_dir": "run", "keep": instep.Keep(lowest="score"), "progress": False} | options
    trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, **options)
    return trainer, lambda score, on=loader: trainer.evaluate(lambda *_: {"score": score}, on)


def test_after_the_loop_only_the_same_data_and_model_can_be_the_best():
    def work(world):
        trainer, evaluate = scored(world)
        for epochs, score in enumerate([5, 3, 4], 1):
            train(trainer, epochs)
            evaluate(score)
        evaluate(1, instep.Loader(points(24), 6))
        trainer.model.load_state_dict(instep.SavedRun("run").weights("best"))
        evaluate(2)

    on_all(2, work)
    run = instep.SavedRun("run")
    assert run.checkpoint("best").best["value"] == 3 and not summary("run")["warnings"]
    assert_close([run.weights()], torch.load("run/model.pt"), 0)


def test_a_best_after_finish_is_kept_and_a_run_can_go_on_from_it():
    def stopped_early(world):
        trainer, evaluate = scored(world)
        for epoch in trainer.epochs(9):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 6:
                    trainer.finish()
            evaluate(-trainer.steps)

    on_all(2, stopped_early)
    assert instep.SavedRun("run").checkpoint("best").best["value"] == -6
    for options in ({"run_dir": "new", "start_from": "run"}, {}):
        for _ in range(2):
            on_all(
                1, lambda world, more=options: train(scored(world, rewind_to="best", **more)[0], 3)
            )
    assert summary("run")["steps"] == summary("new")["steps"] == 12


def test_a_step_to_keep_is_saved_even_if_the_loop_paused_there():
    def work(world):
        trainer, _ = scored(world, keep=instep.Keep(1, every=3))
        for epoch in trainer.epochs(2):
            for batch in epoch:
                trainer.step(batch)
                if trainer.steps == 3:
                    break
            break
        train(trainer, 2)

    on_all(2, work)
    assert saved_steps("run") == [3, 6, 8]


def test_a_checkpoint_that_a_resume_would_refuse_is_not_gone_back_to_or_forked():
    def refusal(folder, **options):
        return error_on(1, lambda world: exact_model.train(world, folder, **options), exact=True)

    training(epochs=1, checkpoint_every=1)
    before = contents("run")
    assert "holds another run" in refusal("run", rewind_to=2, config={"new": 1})
    assert "holds another run" in refusal("new", start_from="run", config={"new": 1})
    assert contents("run") == before and not contents("new")
    flip(largest_file(instep.SavedRun("run").checkpoint(2)), -9)
    assert "is damaged" in refusal("run", rewind_to=2) and saved_steps("run") == [2, 3, 4]
    assert not Path("run/checkpoints/rewinds.json").exists()


def test_a_damaged_best_does_not_keep_later_ones_from_being_the_best():
    def work(world, scores):
        model, keep = mlp(), instep.Keep(highest="score")
        loader = instep.Loader(points(20), 4)
        trainer = instep.Trainer(
            world, model, sgd(model), cross_entropy, loader, run_dir="run", keep=keep
        )
        for batch in trainer.batches(len(scores)):
            trainer.step(batch)
            trainer.save(score=scores[trainer.steps - 1])

    on_all(1, work, [1, 9])
    for each in instep.SavedRun("run").checkpoints()[1:]:
        serial = Path(each.path).name[:6]
        flip(next(Path("run/checkpoints/data").glob(f"{serial}-*shared.json")), 20)
    on_all(1, work, [1, 7, 8, 2])
    assert instep.SavedRun("run").checkpoint("best").steps == 3
    assert "--checkpoint best" in str(CliRunner().invoke(main.instep, "export run best").exception)
