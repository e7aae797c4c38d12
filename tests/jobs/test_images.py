"""`instep train images`, and `instep predict` on every image job."""

import csv
import shutil
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import instep
from instep.cli.main import instep as command
from instep.jobs.common.options import Options
from instep.jobs.images import predict
from instep.jobs.images.classifier import for_model
from instep.jobs.images.datasets import CIFAR10_CLASSES
from instep.jobs.images.job import as_it_began
from tests.jobs import samples
from tests.jobs.albums import COLOURS, write_clean, write_untidy
from tests.jobs.test_jobs import job
from tests.processes import INSTEP, contents, run, summary

SMALL = {"data": Path("data"), "image_size": 32, "model": "timm/test_resnet", "global_batch": 12}


def predicted(*arguments, status=0):
    result = CliRunner().invoke(command, ["predict", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.mark.slow
def test_an_untidy_folder_trains_and_predict_gives_the_accuracy_that_training_reported():
    write_untidy("data", ("train", "val"))
    flags = [
        "--data",
        "data",
        "--image-size",
        32,
        "--global-batch",
        12,
        "--epochs",
        8,
        "--out",
        "run",
    ]
    output = run(*INSTEP, "train", "images", "-w", 2, *flags)
    assert "3 classes, 36 images to train on and 36 to validate with" in output
    shutil.move("data/val", "photos")
    shutil.rmtree("data/train")
    shutil.rmtree("run/checkpoints")

    table = list(csv.DictReader(predicted("run", "photos", "--csv").stdout.splitlines()))
    truths = [unicodedata.normalize("NFC", Path(row["file"]).parts[1]) for row in table]
    right = [truth == row["class"].lstrip("'") for truth, row in zip(truths, table, strict=True)]
    # Two images of each class are grey, and can only be guessed.
    assert 0.7 < sum(right) / 36 == summary("run")["metrics"]["accuracy"] < 1
    assert {row["class"] for row in table} == {"'=1+<b>1", "café", "猫"}

    shutil.copy("photos/猫/b.Png", "=cmd\x1b[2J.png")
    Path("bad.jpg").touch()
    mixed = predicted("run", "bad.jpg", "=cmd\x1b[2J.png", "--csv", status=1)
    assert "\n'=cmd\\x1b[2J.png,猫," in mixed.stdout and "bad.jpg" in mixed.stderr
    assert "%  猫" in predicted("run", "photos/猫/b.Png").stdout


@pytest.mark.slow
def test_exact_mode_and_a_resume_give_one_fingerprint_and_other_images_are_refused():
    write_clean("data")
    options = SMALL | {"exact": True, "epochs": 2, "image_size": 64}
    whole = job("images", 1, out=Path("whole"), **options)
    job("images", 3, steps=4, **options)
    resumed = job("images", 2, **options)
    assert (resumed["fingerprint"], resumed["metrics"]) == (whole["fingerprint"], whole["metrics"])
    before = contents("run")
    Path("data/猫/00.png").rename("data/café/moved.png")
    with pytest.raises(instep.CheckpointError, match="the setting images was"):
        job("images", 1, **options)
    assert contents("run") == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": None}, "needs --data FOLDER"),
        ({"model": "resnet19"}, "no classifier 'resnet19'"),
        ({"model": "timm/resnet19"}, "timm has no model"),
        ({"model": "alexnet"}, "cannot take images of 32 pixels"),
    ],
)
@pytest.mark.slow
def test_a_wrong_flag_is_explained_before_anything_is_written(change, words):
    write_clean("data", 2)
    with pytest.raises(instep.UsageError, match=words):
        job("images", 1, **SMALL | change)
    assert not Path("run").exists()


@pytest.mark.parametrize(("name", "shape"), [("mnist", (28, 28)), ("cifar10", (3072,))])
@pytest.mark.slow
def test_predict_repeats_a_small_jobs_preprocessing(name, shape):
    samples.write_mnist(Path("data"))
    samples.write_cifar(Path("data"))
    metrics = job(name, 1, data=Path("data"), lr=0.01, epochs=6)["metrics"]
    pixels, labels = samples.images(metrics["samples"], *shape)
    Path("photos").mkdir()
    for number, image in enumerate(pixels):
        image = image if name == "mnist" else image.reshape(3, 32, 32).transpose(1, 2, 0)
        Image.fromarray(image).save(f"photos/{number:02}.png")
    classifier, model = predict.load(Path("run"))
    logits = model(
        classifier.normalise(
            torch.stack(list(map(classifier.pixels, sorted(Path("photos").iterdir()))))
        )
    )
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels).long())
    assert loss.item() == pytest.approx(metrics["loss"], rel=1e-4)
    names = CIFAR10_CLASSES if name == "cifar10" else "0123456789"
    found = predict.predict(Path("run"), [Path("photos")])
    assert [each.name for each in found] == [names[index] for index in logits.argmax(1)]


@pytest.mark.slow
def test_inception_reads_the_same_folders():
    write_clean("data", 2)
    assert job("inception", 1, data=Path("data"), global_batch=3)["metrics"]["samples"] == 3
    (found,) = predict.predict(Path("run"), [Path("data/猫/00.png")])
    assert found.name in COLOURS


@pytest.mark.parametrize(
    ("name", "size", "mean"), [("vit_h_14", 518, 0.485), ("efficientnet_v2_l", 480, 0.5)]
)
@pytest.mark.slow
def test_pretrained_weights_get_their_own_input(name, size, mean):
    ours = for_model(name, ["a", "b"], None, pretrained=True)
    assert (ours.image_size, ours.mean[0]) == (size, mean)
    assert for_model(name, ["a", "b"], None, pretrained=False).image_size == 224
    with torch.device("meta"):
        assert ours.build().eval()(torch.zeros(1, 3, size, size)).shape == (1, 2)


def test_a_resume_keeps_the_input_that_the_run_began_with():
    began = {"model": "efficientnet_v2_l", "image_size": 224, "mean": [0.4] * 3, "std": [0.2] * 3}
    run = SimpleNamespace(earlier={"config": {"classifier": began}}, options=Options("images"))
    kept = as_it_began(for_model(began["model"], ["a", "b"], None, pretrained=True), run)
    assert vars(kept).items() >= began.items()


def test_predict_explains_a_folder_that_it_cannot_use():
    def error():
        with pytest.raises(instep.InstepError) as caught:
            predict.load(Path("run"))
        return str(caught.value)

    assert "has no run.json" in error()
    job("toy", 1, steps=1)
    assert "not the run of a job that classifies" in error()
    shutil.rmtree("run")
    samples.write_mnist(Path("data"))
    job("mnist", 1, data=Path("data"), steps=1)
    Path("run/model.pt").write_bytes(Path("run/model.pt").read_bytes()[:1000])
    assert "is damaged" in error()
    Path("run/model.pt").unlink()
    assert "no model.pt yet" in error()
