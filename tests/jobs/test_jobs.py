import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

import instep
from instep import jobs
from instep.jobs.common.options import Options
from instep.jobs.common.run import Run
from tests.jobs.samples import write_cifar, write_mnist
from tests.processes import INSTEP, Running, contents, free_port, rows, run, summary, under
from tests.reference import assert_close


def job(name, workers, **options):
    instep.launch(jobs.train, Options(name, **{"out": Path("run")} | options), workers=workers)
    found = summary(options.get("out", "run"))
    assert found["warnings"] == []
    return found


@pytest.mark.slow
@pytest.mark.long
def test_toy_learns_under_torchrun_and_two_hosts_give_the_weights_of_two_workers():
    output = run(*under("torchrun", 2, "-m", "instep", "train", "toy", "--epochs", 20))
    before, after = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    (folder,) = Path("runs").iterdir()
    assert after < 0.98 * before and summary(folder)["steps"] == len(rows(folder)) == 640
    assert output.count("step 640/640") == 1 and "\r" not in output

    flags = f"--nepochs 20 --out hosts -n 2 -w 1 --master 127.0.0.1:{free_port()}".split()
    for host in [Running(*INSTEP, "train", "toy", *flags, "-nr", index) for index in (1, 0)]:
        host.finish()
    assert summary("hosts")["bytes_sent"] > 0 and summary(folder)["bytes_sent"] > 0
    assert_close([torch.load("hosts/model.pt")], torch.load(folder / "model.pt"), 1e-6)


@pytest.mark.slow
def test_mnist_under_mpirun_with_the_old_flags():
    write_mnist(Path("data"))
    flags = ["--data", "data", "--lr", 0.001, "--momentum", 0.9, "--batch_size", 16, "--nepochs", 2]
    output = run(*under("openmpi", 3, "-m", "instep", "train", "mnist", *flags, "--world_size", 3))
    assert "3 workers on cpu, global batch 48" in output
    assert output.count("epoch 1: validation loss") == output.count("epoch 2: validation loss") == 1


@pytest.mark.slow
def test_mnist_learns_the_real_digits_by_local_sgd(real_data):
    metrics = job("mnist", 2, data=real_data, lr=0.02, steps=400, sync_every=20)["metrics"]
    assert metrics["accuracy"] > 0.94 and metrics["samples"] == 10_000


@pytest.mark.slow
def test_cifar10_reports_each_class_and_writes_plain_weights(real_data):
    metrics = job("cifar10", 2, data=real_data, lr=0.02, global_batch=64, steps=500)["metrics"]
    classes = [value for name, value in metrics.items() if name.startswith("accuracy/")]
    assert metrics["samples"] == 10_000 and metrics["accuracy"] > 0.3
    assert len(classes) == 10 and sum(classes) / 10 == pytest.approx(metrics["accuracy"])
    assert Image.open("run/predictions.png").width > 800
    import_module("instep.jobs.cifar10").LeNet().load_state_dict(torch.load("run/model.pt"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("toy", {"epochs": 2}),
        ("mnist", {"epochs": 2, "sync": "allreduce", "data": Path("data")}),
        ("cifar10", {"global_batch": 64, "data": Path("data")}),
    ],
)
@pytest.mark.slow
def test_exact_jobs_have_one_fingerprint(name, options):
    write_mnist(Path("data"))
    write_cifar(Path("data"))
    one, three = (job(name, n, out=Path(str(n)), exact=True, **options) for n in (1, 3))
    assert (one["fingerprint"], one["metrics"]) == (three["fingerprint"], three["metrics"])


@pytest.mark.slow
def test_inception_reports_speed_and_memory(capfd):
    found = job("inception", 2, samples=5, batch_size=2)
    assert found["steps"] == 1 and found["metrics"]["loss"] > 1
    assert re.search(r"images/s\nworker 0: peak memory .* GB\nworker 1: ", capfd.readouterr().out)


def test_placing_a_model_changes_its_kernels_and_not_its_numbers():
    def gradients(placed):
        run = Run(Options("images", out=Path("run"), device="cpu"), global_batch=4)
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1, padding=1), nn.Conv2d(8, 2, 1))
        with torch.profiler.profile() as profile:
            (run.place(model) if placed else model)(
                torch.randn(4, 3, 9, 9)
            ).square().mean().backward()
        calls = sum(event.name == "aten::mkldnn_convolution" for event in profile.events())
        return calls, {name: parameter.grad for name, parameter in model.named_parameters()}

    (_, plain), (calls, placed) = (instep.launch(gradients, p, workers=1) for p in (False, True))
    assert calls == 3 or not torch.backends.mkldnn.is_available()
    assert_close([placed], plain, 1e-6)


@pytest.mark.slow
def test_a_resume_keeps_the_global_batch_that_batch_size_first_gave():
    job("toy", 2, batch_size=32, steps=10, exact=True)
    resumed = job("toy", 3, batch_size=32, steps=20, exact=True)
    whole = job("toy", 1, out=Path("whole"), global_batch=64, steps=20, exact=True)
    assert resumed["fingerprint"] == whole["fingerprint"]
    before = contents("run")
    for change, words in [
        ({"batch_size": 16}, "global_batch was 64"),
        ({"lr": 0.5}, "lr was 0.001"),
    ]:
        with pytest.raises(instep.CheckpointError, match=words):
            job("toy", 3, **{"batch_size": 32, "exact": True} | change)
    assert contents("run") == before


@pytest.mark.slow
def test_a_job_keeps_checkpoints_and_goes_back_with_another_rate():
    train = [*INSTEP, "train", "toy", "--out", "run", "--steps", 12, "--keep", 1]
    run(*train, "--keep-every", 5, "--keep-best", "loss")
    saved = instep.SavedRun("run")
    assert [each.steps for each in saved.checkpoints()] == [5, 10, 12]
    assert saved.checkpoint("best").best["value"] == summary("run")["metrics"]["loss"]
    run(*INSTEP, "rewind", "run", 5)
    assert "holds another run" in run(*train, "--lr", 0.0001, status=1)
    run(*train, "--lr", 0.0001, "--override-lr")
    assert [(each["step"], each["now"]) for each in summary("run")["overrides"]] == [(5, 0.0001)]
