"""Damage, hostile files, full disks and kills in mid-save."""

import hashlib
import io
import json
import os
import resource
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import instep
from instep.checkpoint.format1 import Directory
from tests import exact_model
from tests.processes import Running, contents, error_on, on_all, outcome, rows, under

FILES = ["SHA256SUMS", "manifest.json", "shared.pt", "workers.pt"]


def training(world, epochs=3, after_step=None):
    return exact_model.train(world, "run", epochs, 0, after_step, checkpoint_every=3)


@pytest.fixture
def saved():
    """The three checkpoints of a run that has done two epochs, the newest last."""
    on_all(1, training, 2, exact=True)
    return sorted(Path("run/checkpoints").iterdir())


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 2
    path.write_bytes(data)


def test_any_flipped_or_missing_byte_is_noticed(saved, capsys):
    assert sorted(os.listdir(saved[-1])) == FILES
    for path in (saved[-1] / name for name in FILES):
        whole = path.read_bytes()
        for offset in range(0, len(whole) - 1, max(1, len(whole) // 400)):
            flip(path, offset)
            assert Directory(saved[-1].parent).newest_whole().path == saved[-2], (path, offset)
            path.write_bytes(whole[:offset])
            assert Directory(saved[-1].parent).newest_whole().path == saved[-2], (path, offset)
            path.write_bytes(whole)
    assert Directory(saved[-1].parent).newest_whole().path == saved[-1]


@pytest.mark.parametrize(
    "damage", [lambda p: flip(p, 5000), lambda p: os.truncate(p, 100), Path.unlink]
)
def test_the_last_whole_checkpoint_is_used_and_a_line_says_so(saved, damage, unbroken, capfd):
    damage(saved[-1] / "shared.pt")
    on_all(2, training, exact=True)
    output = capfd.readouterr().err
    assert (
        output.count(f"{saved[-1]} is damaged (shared.pt") == 1 and "resuming at step 6" in output
    )
    assert outcome("run") == unbroken()
    assert saved[-1].with_suffix(".damaged").exists()


def test_with_no_whole_checkpoint_there_is_no_fresh_start(saved):
    for path in saved:
        flip(path / "shared.pt", 5000)
    before = contents("run")
    assert "No checkpoint in" in error_on(2, training, exact=True, kind=instep.CheckpointError)
    assert contents("run") == before


def test_results_without_checkpoints_are_not_overwritten(saved):
    shutil.rmtree("run/checkpoints")
    before = contents("run")
    assert "results but no checkpoint" in error_on(1, training, exact=True)
    assert contents("run") == before


def test_an_attempt_that_never_saved_keeps_its_log(unbroken):
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1, "loss": 9}\n')
    on_all(1, training, exact=True)
    assert rows("run", "metrics-abandoned-1.jsonl") == [{"step": 1, "loss": 9}]
    assert outcome("run") == unbroken()


def rewrite(folder, name, data):
    (folder / name).write_bytes(data)
    sums = [f"{hashlib.sha256((folder / n).read_bytes()).hexdigest()}  {n}\n" for n in FILES[1:]]
    (folder / "SHA256SUMS").write_text("".join(sums))


def test_a_hostile_pickle_is_refused_by_name_and_not_run(saved):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (os.path.abspath("ran"),)

    torch.save({"model": Hostile()}, stream := io.BytesIO())
    rewrite(saved[-1], "shared.pt", stream.getvalue())
    assert f"{saved[-1]}/shared.pt holds more than tensors" in error_on(2, training, exact=True)
    assert not Path("ran").exists()


def test_a_newer_format_is_refused_by_name(saved):
    manifest = json.loads((saved[-1] / "manifest.json").read_text())
    rewrite(saved[-1], "manifest.json", json.dumps(manifest | {"format": 99}).encode())
    assert f"{saved[-1]} has format version 99" in error_on(2, training, exact=True)


def test_a_refused_write_stops_all_workers_and_loses_nothing(saved, unbroken):
    def limit_files(trainer):
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    before = contents("run/checkpoints")
    message = error_on(3, training, 3, limit_files, exact=True, kind=instep.CheckpointError)
    assert "run/checkpoints/000004-step-9: File too large" in message
    assert contents("run/checkpoints") == before and len(os.listdir("run/checkpoints")) == 3
    on_all(1, training, exact=True)
    assert outcome("run") == unbroken()


def test_a_full_disk_under_the_log_is_named(saved):
    os.remove("run/timeline.jsonl")
    os.symlink("/dev/full", "run/timeline.jsonl")
    assert "timeline.jsonl: No space left on device" in error_on(2, training, exact=True)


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
                for name in ("fsync", "rename", "replace", "rmdir"):
                    setattr(os, name, deadly(getattr(os, name)))

        exact_model.train(world, "run", 3, 0, arm, checkpoint_every=5)

    for fatal_call in range(1, 100):
        shutil.rmtree("run")
        shutil.copytree("original", "run")
        try:
            on_all(1, work, fatal_call, exact=True)
            break
        except instep.WorkerError as error:
            assert "SIGKILL" in str(error)
        on_all(1, training, exact=True)
        assert outcome("run") == unbroken()
    assert 12 < fatal_call < 99


@pytest.mark.slow
def test_a_second_job_in_the_same_folder_is_refused(unbroken):
    arguments = ["-m", "tests.exact_model", "run", "--pause", 1, "--epochs", 20, "--hurry", "go"]
    first = Running(*under("python", 1, *arguments))
    first.wait_for("step 1 on")
    assert "Another job is running in" in error_on(2, training, exact=True)
    Path("go").touch()
    first.finish()
    assert outcome("run") == unbroken(20)


def test_tensors_that_were_saved_on_a_gpu_resume_without_one():
    def as_on_a_gpu(world):
        with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
            training(world, 2)

    on_all(1, as_on_a_gpu, exact=True)
    assert b"cuda:3" in max(Path("run/checkpoints").glob("*/shared.pt")).read_bytes()
    on_all(1, training, exact=True)
    on_all(1, exact_model.train, "whole", 3, exact=True)
    assert outcome("run") == outcome("whole")
