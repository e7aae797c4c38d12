"""Damage, hostile files, full disks and kills in mid-save."""

import hashlib
import io
import json
import os
import resource
import shutil
import signal
import threading
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import instep
from instep.checkpoint import draft
from instep.storage.local import LocalFolder
from tests import exact_model
from tests.checkpoint import test_format
from tests.processes import (
    Running,
    contents,
    error_on,
    files_of,
    on_all,
    outcome,
    rows,
    under,
    unnamed_files,
)


def training(world, epochs=3, after_step=None):
    return exact_model.train(world, "run", epochs, 0, after_step, checkpoint_every=3)


@pytest.fixture
def saved():
    """The three checkpoints of a run that has done two epochs, the newest last."""
    on_all(1, training, 2, exact=True)
    return sorted(Path("run/checkpoints").glob("*-step-*"))


@pytest.fixture
def format_1():
    shutil.copytree(test_format.FIXTURES / "format-1-allreduce", "run")
    return max(Path("run/checkpoints").iterdir())


def largest_file(checkpoint):
    tensors = [path for path in files_of(checkpoint) if path.suffix == ".safetensors"]
    return max(tensors, key=lambda path: path.stat().st_size)


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 2
    path.write_bytes(data)


def noticing_every_fault(world, paths, train):
    def resume():
        # Stopped once all has been read, so that nothing is written.
        stop = mock.patch("instep.checkpoint.resuming.Resume._catch_up", side_effect=KeyError)
        with stop, pytest.raises((KeyError, instep.CheckpointError)) as caught:
            train(world)
        return caught.type

    for path in paths:
        whole = path.read_bytes()
        for offset in [*range(0, len(whole) - 1, len(whole) // 25), len(whole) - 2]:
            flip(path, offset)
            assert resume() is instep.CheckpointError, (path, offset)
            path.write_bytes(whole[:offset])
            assert resume() is instep.CheckpointError, (path, offset)
            path.write_bytes(whole)
    assert resume() is KeyError


@pytest.mark.slow
def test_any_flipped_or_missing_byte_is_noticed(saved):
    for older in saved[:-1]:
        shutil.rmtree(older)
    paths = [saved[-1] / "manifest.json", *files_of(saved[-1])]
    on_all(1, noticing_every_fault, paths, training, exact=True)


@pytest.mark.slow
def test_any_flipped_or_missing_byte_of_format_1_is_noticed(format_1):
    train = partial(test_format.training, folder="run", strategy="allreduce", steps=9)
    on_all(1, noticing_every_fault, list(format_1.iterdir()), train)


@pytest.mark.parametrize(
    "damage", [lambda p: flip(p, -50), lambda p: os.truncate(p, 100), Path.unlink]
)
@pytest.mark.slow
def test_the_last_whole_checkpoint_is_used_and_a_line_says_so(saved, damage, unbroken, capfd):
    damage(file := largest_file(saved[-1]))
    on_all(2, training, exact=True)
    output = capfd.readouterr().err
    assert output.count(f"{saved[-1]} is damaged ({file.name}") == 1
    assert "resuming at step 6" in output and outcome("run") == unbroken()
    assert saved[-1].with_suffix(".damaged").exists()


@pytest.mark.parametrize("lost", [largest_file, lambda checkpoint: checkpoint / "manifest.json"])
def test_with_no_whole_checkpoint_there_is_no_fresh_start(saved, lost):
    for path in saved:
        lost(path).unlink()
    before = contents("run")
    assert "No checkpoint in" in error_on(2, training, exact=True, kind=instep.CheckpointError)
    assert contents("run") == before


def test_results_without_checkpoints_are_not_overwritten(saved):
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert "results but no checkpoint" in error_on(1, training, exact=True)
    assert contents("run") == before


@pytest.mark.slow
def test_an_attempt_that_never_saved_keeps_its_log(unbroken):
    on_all(1, training, 1, exact=True)
    shutil.rmtree("run/checkpoints")
    for result in ("model.pt", "summary.json"):
        Path("run", result).unlink()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 9}\n')
    on_all(1, training, exact=True)
    assert rows("run", "metrics-abandoned-1.jsonl") == [{"step": 1, "loss": 9}]
    assert outcome("run") == unbroken()


def test_a_hostile_pickle_is_refused_by_name_and_not_run(format_1):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (os.path.abspath("ran"),)

    torch.save({"model": Hostile()}, stream := io.BytesIO())
    (format_1 / "shared.pt").write_bytes(stream.getvalue())
    names = ["manifest.json", "shared.pt", "workers.pt"]
    sums = [f"{hashlib.sha256((format_1 / n).read_bytes()).hexdigest()}  {n}\n" for n in names]
    (format_1 / "SHA256SUMS").write_text("".join(sums))
    message = error_on(2, test_format.training, "run", "allreduce", 9)
    assert f"{format_1}/shared.pt holds more than tensors" in message
    assert not Path("ran").exists()


def test_a_newer_format_is_refused_by_name(saved):
    described = json.loads((saved[-1] / "manifest.json").read_text())
    (saved[-1] / "manifest.json").write_text(json.dumps(described | {"format": 99}))
    assert f"{saved[-1]} has format version 99" in error_on(2, training, exact=True)


@pytest.mark.slow
def test_a_write_that_fails_in_the_background_is_raised_on_all_and_loses_nothing(saved, unbroken):
    def limit_files(trainer):
        if trainer.world.rank == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, resource.RLIM_INFINITY))

    def caught(world):
        with pytest.raises(instep.CheckpointError) as error:
            training(world, 3, limit_files)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return str(error.value)

    before = contents("run/checkpoints")
    assert "worker 2" in error_on(3, training, 3, limit_files, exact=True).splitlines()[0]
    assert contents("run/checkpoints") == before
    (message,) = set(on_all(3, caught, exact=True))
    assert "-worker-2" in message and "File too large" in message
    on_all(1, training, exact=True)
    assert outcome("run") == unbroken()


@pytest.mark.slow
def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(unbroken):
    def work(world):
        may_write, plain_write, seen = threading.Event(), LocalFolder.write, []

        def held_up(*arguments):
            assert threading.current_thread() is threading.main_thread() or may_write.wait(60)
            plain_write(*arguments)

        def after_step(trainer):
            if trainer.steps == 6:
                seen.extend(instep.SavedRun("run").checkpoints())
                world.barrier()
                may_write.set()

        with mock.patch.object(LocalFolder, "write", held_up):
            exact_model.train(world, "run", 2, 0, after_step, checkpoint_every=3)
        return seen

    assert on_all(2, work, exact=True) == [[], []]
    instep.SavedRun("run").rewind(3)
    on_all(1, training, exact=True)
    assert outcome("run") == unbroken()


def test_a_full_disk_under_the_log_is_named(saved):
    os.remove("run/timeline.jsonl")
    os.symlink("/dev/full", "run/timeline.jsonl")
    assert "timeline.jsonl: No space left on device" in error_on(2, training, exact=True)


@pytest.mark.slow
@pytest.mark.long
def test_a_kill_at_each_system_call_of_a_save(saved, unbroken):
    shutil.copytree("run", "original")

    def work(world, fatal_call):
        calls = iter(range(1, 10_000))

        def deadly(function):
            def wrapper(*args, **kwargs):
                if next(calls) == fatal_call:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **kwargs)

            return wrapper

        def arm(trainer):
            if trainer.steps == 12:
                for name in ("fsync", "rename", "replace", "rmdir", "unlink"):
                    setattr(os, name, deadly(getattr(os, name)))

        exact_model.train(world, "run", 3, 0, arm, checkpoint_every=5)

    for fatal_call in range(1, 200):
        shutil.rmtree("run")
        shutil.copytree("original", "run")
        try:
            on_all(1, work, fatal_call, exact=True)
            break
        except instep.WorkerError as error:
            assert "SIGKILL" in str(error)
        on_all(1, training, exact=True)
        assert outcome("run") == unbroken()
        on_all(1, training, 4, exact=True)
        assert unnamed_files("run") == []
    assert 12 < fatal_call < 199


@pytest.mark.slow
def test_a_second_job_in_the_same_folder_is_refused(unbroken):
    arguments = ["-m", "tests.exact_model", "run", "--pause", 1, "--epochs", 20, "--hurry", "go"]
    first = Running(*under("python", 1, *arguments))
    first.wait_for("step 1 on")
    assert "Another job is running in" in error_on(2, training, exact=True)
    Path("go").touch()
    first.finish()
    assert outcome("run") == unbroken(20)


def test_tensors_that_were_saved_on_a_gpu_resume_without_one(unbroken):
    def as_on_a_gpu(world):
        entry = draft._entry
        with mock.patch("instep.checkpoint.draft._entry", lambda t: entry(t) | {"gpu": True}):
            training(world, 2)

    on_all(1, as_on_a_gpu, exact=True)
    assert b'"gpu":true' in max(Path("run/checkpoints").glob("data/*shared.json")).read_bytes()
    on_all(1, training, exact=True)
    assert outcome("run") == unbroken()
