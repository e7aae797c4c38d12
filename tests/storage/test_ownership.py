"""instep replaces and removes only what it wrote, and keeps what a launch has promised to."""

import json
import os
import random
import signal
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import instep
from instep.report import page
from instep.storage.pretrained import is_folder
from tests.processes import contents, error_on, slow
from tests.reference import cross_entropy, mlp, points, sgd

RUNS = ("a", "b", "c")
# Names beside which a run works, and names that it needs for itself.
HARMLESS = [
    "model.pt",
    "model.safetensors",
    "summary.json",
    "report.html",
    "metrics-abandoned-1.jsonl",
    "model.pt.partial",
    "checkpoints/data/train.csv",
    "checkpoints/data/000001-shared",
    "checkpoints/epoch-1/weights.pt",
    "checkpoints/000900-step-2/notes.txt",
    "tensorboard/events.out",
]
NEEDED = ["run.json", "metrics.jsonl", "timeline.jsonl", "checkpoints/rewinds.json"]
KEEPS = [
    instep.Keep(1),
    instep.Keep(2),
    instep.Keep(None),
    instep.Keep(1, every=3),
    instep.Keep(1, lowest="loss"),
    instep.Keep(1, lowest="eval/loss"),
    instep.Keep(1, highest="loss"),
]


def plant(path, choose):
    """A file as a user's own script would write it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pt":
        torch.save({"weight": torch.tensor(choose.random())}, path)
    elif path.suffix == ".safetensors":
        save_file({"weight": torch.tensor(choose.random())}, path, {"format": "pt"})
    else:
        path.write_text(f'{{"step": 1, "loss": {choose.random()}}}\n')
    return path.read_bytes()


def train(run_dir, keep, more, killed, **options):
    world, model = instep.init(), mlp()
    loader = instep.Loader(points(24), 4)
    options |= {"keep": keep, "checkpoint_every": 1, "progress": False}
    trainer = instep.Trainer(
        world, model, sgd(model), cross_entropy, loader, run_dir=run_dir, **options
    )
    end = trainer.steps + more
    for batch in trainer.batches(end + killed):
        if trainer.steps == end:
            os.kill(os.getpid(), signal.SIGKILL)
        trainer.step(batch)
        trainer.evaluate(
            lambda *given: {"loss": cross_entropy(*given)}, instep.Loader(points(8), 8)
        )


def launch(*arguments, **options):
    try:
        instep.launch(lambda: train(*arguments, **options), workers=1)
    except instep.InstepError as error:
        assert "SIGKILL" in str(error) or "did not write" in str(error), error


def listed(run):
    return instep.SavedRun(run).checkpoints()


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
@pytest.mark.thinned(2)
def test_no_sequence_of_commands_changes_a_users_file_or_loses_a_promised_checkpoint(seed):
    choose = random.Random(seed)
    names = {run: choose.sample(HARMLESS, 7) for run in RUNS}
    names["c"].append(choose.choice(NEEDED))
    users = {(p := Path(run, name)): plant(p, choose) for run in RUNS for name in names[run]}
    promised, bests = set(), {}
    for action in ["train", *choose.choices(["train", "train", "rewind", "fork", "export"], k=11)]:
        started = [run for run in RUNS if listed(run)]
        run = choose.choice(RUNS if action == "train" and started else started or ["a"])
        before, saved = listed(run), instep.SavedRun(run)
        if action == "train":
            keep, killed = choose.choice(KEEPS), choose.random() < 0.4
            origin = {"start_from": choose.choice(started)} if started and not before else {}
            launch(run, keep, choose.randint(2, 4), killed, **origin)
            new = [each for each in listed(run) if each.path not in {c.path for c in before}]
            promised |= {c.path for c in new if keep.last is None or keep.pins(c.steps)}
            if keep.lowest or keep.highest:  # Only a better one at the same goal replaces a best.
                bests[run, bool(keep.highest)] = {each.path for each in listed(run) if each.best}
        with suppress(instep.UsageError, instep.CheckpointError):
            if action == "rewind":
                saved.rewind(choose.choice(before))
                bests = {key: path for key, path in bests.items() if key[0] != run}
            elif action == "fork":
                saved.fork(choose.choice(RUNS), choose.choice(before))
            elif action == "export":
                page.write([run])
                saved.export(choose.choice([*users, Path(run, "new.pt")]))
        assert {path: path.read_bytes() for path in users} == users
        kept = {each.path: each for run in RUNS for each in listed(run)}
        for path in promised.union(*bests.values()):
            assert kept[path].status != "damaged"
            assert instep.SavedRun(path.partition("/checkpoints/")[0]).weights(kept[path])
    assert any(map(listed, RUNS)) and not listed("c")


def test_a_run_beside_a_users_model_writes_its_own_under_another_name():
    mine = plant(Path("run/model.pt"), random.Random(0))
    launch("run", 1, 2, False)
    assert Path("run/model.pt").read_bytes() == mine
    assert torch.load("run/model.instep.pt").keys() == mlp().state_dict().keys()


def test_export_replaces_its_own_file_and_no_other():
    launch("run", 1, 2, False)
    Path("train.py").write_text("mine")
    for name in ("out.pt", "out.safetensors") * 2:
        instep.SavedRun("run").export(name)
    before = contents(".")
    for name in ("train.py", "best", "new/", "run/run.json"):
        with pytest.raises(instep.InstepError):
            instep.SavedRun("run").export(name)
    assert contents(".") == before


def trainer_in(run_dir, **options):
    model, loader = mlp(), instep.Loader(points(24), 4)
    options |= {"run_dir": run_dir, "checkpoint_every": 1, "progress": False}
    return instep.Trainer(instep.init(), model, sgd(model), cross_entropy, loader, **options)


def trained_to(trainer, steps):
    for batch in trainer.batches(steps):
        trainer.step(batch)
    return trainer


def test_a_job_that_has_left_its_loop_writes_nothing_over_its_successor():
    def work():
        first = trained_to(trainer_in("run"), 2)
        trained_to(trainer_in("run"), 6)
        before = instep.init().broadcast(contents("run"))
        first.log(late=1), first.set_metrics(late=1)
        with pytest.raises(instep.CheckpointError, match="Another job has used"):
            trained_to(first, 4)
        return contents("run") == before

    assert instep.launch(work)


def test_dropping_an_old_loop_leaves_a_new_trainer_its_lease():
    def work():
        old = trainer_in("memory://run")
        old.step(next(batches := old.batches(9)))
        new = trainer_in("memory://run")
        batches.close()
        return trained_to(new, 3).summary["steps"]

    assert instep.launch(work, workers=1) == 3


def test_a_checkpoint_that_has_lost_its_manifest_is_passed_over():
    instep.launch(lambda: trained_to(trainer_in("run"), 3).steps)
    max(Path("run/checkpoints").glob("*/manifest.json")).unlink()
    assert instep.launch(lambda: trained_to(trainer_in("run"), 5).steps) == 5
    assert [each.steps for each in instep.SavedRun("run").checkpoints()][-3:] == [3, 4, 5]


def test_a_fork_of_a_run_without_marks_spares_a_users_model():
    def work():
        trained_to(trainer_in("old"), 2)
        described = json.loads(Path("old/run.json").read_text())
        Path("old/run.json").write_text(json.dumps(described | {"marks": 0}).replace("marks", "x"))
        Path("new").mkdir()
        with open("new/model.pt", "wb") as file:
            torch.save({"mine": torch.ones(1)}, file)
        trained_to(trainer_in("new", start_from="old"), 4)

    instep.launch(work, workers=1)
    assert "mine" in torch.load("new/model.pt") and Path("new/model.instep.pt").exists()


def test_a_fork_goes_back_to_a_best_that_came_after_its_start():
    def work():
        trainer = trainer_in("run", keep=instep.Keep(1, every=2, lowest="loss"))
        for batch in trainer.batches(5):
            trainer.step(batch)
            trainer.save(score=-trainer.steps if trainer.steps % 2 else 0)

    instep.launch(work, workers=1)
    fork = instep.SavedRun("run").fork("fork", 2)
    fork.rewind("best")
    assert fork.checkpoint().steps == fork.checkpoint("best").steps == 5


@pytest.mark.parametrize("name", ["out/llama-3.2-1b", "out/v1.5/", "out", "s3://bucket/a.b/model"])
def test_a_name_without_a_suffix_is_a_folder(name):
    assert is_folder(name) and not is_folder(f"{name}.pt")


def test_rows_that_the_script_adds_to_the_log_are_not_erased():
    def work(_):
        for batch in (trainer := trainer_in("run")).batches(4):
            trainer.step(batch)
            with open("run/metrics.jsonl", "a") as log:
                log.write('{"mine": 1}\n')

    assert "has added rows" in error_on(1, work)
    assert "did not write" in error_on(1, work)
    assert b"mine" in Path("run/metrics.jsonl").read_bytes()


def test_the_loops_own_export_and_a_copy_of_a_piece_stay():
    trainer = trainer_in("run", keep=1)
    for batch in trainer.batches(4):
        trainer.step(batch)
        if trainer.steps == 2:
            trainer.save(now=True)
            trainer.export("run/model.pt")
            best, piece = Path("run/model.pt").read_bytes(), max(Path("run").rglob("0*tensors"))
            (copy := Path(f"{piece}.bak")).write_bytes(piece.read_bytes())
    trainer = trained_to(trainer_in("run", keep=1), 6)
    assert Path("run/model.pt").read_bytes() == best and copy.exists()
    assert torch.equal(torch.load("run/model.instep.pt")["0.bias"], trainer.model[0].bias)
