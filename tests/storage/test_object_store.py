"""Whole runs on a real S3 server."""

import itertools
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load

import instep
from tests import exact_model, s3, transformer
from tests.jobs import albums
from tests.processes import (
    INSTEP,
    Running,
    error_on,
    on_all,
    outcome,
    read,
    rows,
    run,
    saved_steps,
    under,
    unnamed_files,
    wait_until,
)
from tests.reference import cross_entropy, mlp, points, sgd

pytestmark = pytest.mark.slow
MODEL = ["-m", "tests.exact_model"]
_numbers = itertools.count()


@pytest.fixture(scope="module")
def relay():
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's weed is not installed")
    with s3.server() as relay:
        yield relay


@pytest.fixture
def url(relay):
    relay.is_away, relay.delay = False, 0.0
    return f"s3://{s3.BUCKET}/a run {next(_numbers)}"


@pytest.mark.thinned(2)
def test_a_run_lives_in_the_store_and_resumes_at_another_size(url, unbroken):
    options = {"checkpoint_every": 2, "tensorboard": True}
    on_all(2, lambda world: exact_model.train(world, url, 1, **options), exact=True)
    on_all(3, lambda world: exact_model.train(world, Path(url), **options), exact=True)
    assert outcome(url) == unbroken() and saved_steps(url) == [8, 10, 12]
    assert unnamed_files(url) == [] and not list(Path().glob("s3*"))
    assert len(fsspec.filesystem("s3").find(f"{url}/tensorboard")) == 2
    assert [each["workers"] for each in rows(url, "timeline.jsonl") if "hosts" in each] == [2, 3]
    assert run(*INSTEP, "report", url).strip() == f"{url}/report.html"
    assert b"extended, resized from 2" in read(url, "report.html")


@pytest.mark.long
def test_a_sharded_run_goes_back_forks_and_exports_there(url):
    on_all(2, lambda world: transformer.train(world, url, checkpoint_every=2), exact=True)
    expected = outcome(url)
    run(*INSTEP, "fork", url, "local", "--checkpoint", 6)
    run(*INSTEP, "rewind", url, 4)
    for folder in (url, "local"):
        on_all(3, transformer.train, folder, exact=True)
        assert outcome(folder) == expected
    instep.SavedRun(url).export(f"{url}/out/model.safetensors")
    exported = load(read(url, "out/model.safetensors"))
    torch.testing.assert_close(exported, torch.load("local/model.pt"), rtol=0, atol=0)


@pytest.mark.long
def test_an_image_job_trains_and_predicts_there(url):
    albums.write_clean(Path("photos"))
    flags = ["--data", "photos", "--image-size", 32, "--epochs", 1, "--out", url]
    run(*INSTEP, "train", "images", "-w", 1, *flags)
    assert "probability" in run(*INSTEP, "predict", url, "photos") and read(url, "mistakes.json")


@pytest.mark.long
def test_a_store_that_is_away_and_then_slow_loses_nothing(url, relay, unbroken):
    command = under("instep", 2, *MODEL, url, "--checkpoint-every", 2, "--pause", 0.1)
    job = Running(*command, env={"AWS_MAX_ATTEMPTS": "1"})  # The client's own retries take minutes.
    job.wait_for("step 3 on")
    relay.is_away = True
    job.wait_for("does not answer")
    relay.is_away, relay.delay = False, 0.01
    job.finish()
    relay.delay = 0
    assert outcome(url) == unbroken() and unnamed_files(url) == []


@pytest.mark.long
def test_one_that_stays_away_ends_the_job_and_the_run_goes_on_later(url, relay, unbroken):
    arguments = [*MODEL, url, "--checkpoint-every", 2, "--timeout", 8, "--pause", 0.3]
    job = Running(*under("instep", 2, *arguments))
    wait_until(lambda: saved_steps(url), pause=0.2)
    relay.is_away = True
    assert "Check the store's address" in job.finish(status=1, seconds=170)
    relay.is_away = False
    on_all(2, exact_model.train, url, exact=True)
    assert outcome(url) == unbroken()


def test_steps_before_a_break_are_saved_when_the_script_ends(url):
    def work(world):
        model = mlp()
        loader = instep.Loader(points(20), 4)
        trainer = instep.Trainer(world, model, sgd(model), cross_entropy, loader, run_dir=url)
        for batch in next(epochs := trainer.epochs(1)):
            trainer.step(batch)
            if trainer.steps == 3:
                break
        epochs.close()

    on_all(2, work)
    assert saved_steps(url) == [3] and len(rows(url)) == 3


def test_a_second_job_is_refused(url, unbroken):
    first = Running(*under("python", 1, *MODEL, url, "--pause", 1, "--epochs", 20, "--hurry", "go"))
    first.wait_for("step 1 on")
    assert "Another job is running in" in error_on(2, exact_model.train, url, exact=True)
    Path("go").touch()
    first.finish()
    assert outcome(url) == unbroken(20)


def test_what_is_wrong_with_a_store_is_an_error_at_the_start(url, monkeypatch):
    def refusal(folder, prepare=lambda: None):
        def work(world):
            prepare()
            exact_model.train(world, folder, after_step=lambda _: sys.exit("it trained"))

        return error_on(2, work, exact=True)

    assert "'nowhere', which does not exist" in refusal("s3://nowhere/run")
    assert "extra `s3`" in refusal(url, lambda: sys.modules.update(s3fs=None))
    assert "Protocol not known: s4" in refusal("s4://runs/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "refuses these keys" in refusal(url)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "Unable to locate credentials" in refusal(url)
    assert not list(Path().iterdir())
