from pathlib import Path

import pytest

from tests.jobs.albums import write_clean
from tests.jobs.samples import write_cifar, write_mnist
from tests.processes import INSTEP, Running, run, slow
from tests.test_examples import EXAMPLES, LINES, language_model, write_texts  # noqa: F401
from tests.verify.scripts import FAULTY, SOUND, script

pytestmark = pytest.mark.usefixtures("namespaces")


@pytest.fixture
def verified():
    """Whether nothing was found, and the answer on one line."""

    def answer(name, *arguments, steps=8):
        module = ["-m"] * (name == "instep")
        job = Running(*INSTEP, "verify", "--steps", steps, *module, name, *arguments)
        job.process.wait()
        return job.process.returncode == 0, " ".join(job.output.split())

    return answer


def cases(scripts):
    return list(map(slow, scripts))


@pytest.mark.parametrize("name", cases(FAULTY))
@pytest.mark.thinned(4)
def test_a_faulty_script_gets_one_finding_with_its_remedy(name, verified):
    Path("script.py").write_text(FAULTY[name][0])
    passed, answer = verified("script.py")
    assert not passed and FAULTY[name][1] in answer.partition("Found 1 problem:")[2], answer


@pytest.mark.parametrize("name", cases(SOUND))
@pytest.mark.thinned(4)
def test_a_sound_script_gets_none(name, verified):
    Path("script.py").write_text(SOUND[name])
    passed, answer = verified("script.py")
    assert passed and answer.endswith("No problem found."), answer
    # It passes by being checked, and not by being given up on.
    checked = answer.partition("Not checked:")[0]
    assert ("a resume" in checked) == (name != "an unseeded generator"), answer
    assert ("two uneven parts" in checked) == (name != "collectives of its own"), answer


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.thinned(4)
def test_a_script_may_write_into_its_run_folder(exists, absolute, verified):
    folder = Path("runs/a").absolute() if absolute else Path("runs/a")
    if exists:
        folder.mkdir(parents=True)
    text = script(after_epoch='if world.is_main: torch.save(1, "runs/a/best.pt")')
    Path("script.py").write_text(text.replace("runs/a", str(folder)))
    assert verified("script.py")[0]
    assert list(Path().glob("runs/**/*")) == [Path("runs/a")] * exists


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("print(1)", 2, "took no step"),
        (script(loss="return 1 / 0"), 1, "ZeroDivisionError"),
        (script(after_step="if world.is_main: world.barrier()"), 1, "fails on 2 workers"),
        ("import argparse; argparse.ArgumentParser().error('no --data')", 1, "no --data"),
    ],
    ids=["no trainer", "an error", "a call on one worker", "a missing argument"],
)
@pytest.mark.thinned(2)
def test_a_script_that_cannot_be_verified_says_why(text, status, words):
    Path("script.py").write_text(text)
    assert words in run(*INSTEP, "verify", "script.py", status=status)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "digits.py",
        "gan.py",
        "ranking_metrics.py",
        "timm_ema.py run --model test_resnet",
        "contrastive.py --data data",
    ],
)
@pytest.mark.thinned(5)
def test_every_example_passes(command, verified):
    write_mnist(Path("data/MNIST/raw"), train=600)
    name, *arguments = command.split()
    passed, answer = verified(EXAMPLES / name, *arguments)
    assert passed and "two uneven parts" in answer.partition("Not checked:")[0], answer


@pytest.mark.slow
@pytest.mark.long
def test_the_language_model_passes(language_model, verified):  # noqa: F811
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    AutoTokenizer.from_pretrained(language_model).save_pretrained("small")
    GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2)).save_pretrained("small")
    Path("text.txt").write_text("\n".join(LINES))
    arguments = ["text.txt", "--model", "small"]
    passed, answer = verified(EXAMPLES / "language_model.py", *arguments, steps=2)
    assert passed and "two uneven parts" in answer.partition("Not checked:")[0], answer


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "toy",
        "mnist --data data",
        "cifar10 --data data",
        "images --data photos --image-size 32 --global-batch 12",
        "inception --samples 12 --global-batch 4",
    ],
)
@pytest.mark.thinned(5)
def test_every_job_passes(command, verified):
    write_mnist(Path("data"))
    write_cifar(Path("data"))
    write_clean("photos")
    passed, answer = verified(
        "instep", "train", *command.split(), steps=2 if "incep" in command else 8
    )
    assert passed and "two uneven parts" in answer.partition("Not checked:")[0], answer
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.long
def test_a_sharded_script_is_checked_with_a_whole_model(verified):
    Path("script.py").write_text(
        "import instep\nfrom tests import transformer\ntransformer.train(instep.init(), 'run')"
    )
    passed, answer = verified("script.py")
    checked, _, unchecked = answer.partition("Not checked:")
    assert passed and "a resume" in checked and "uneven parts" in checked, answer
    assert "sharding" in unchecked


@pytest.mark.slow
@pytest.mark.long
def test_a_script_with_a_stream_and_a_flat_loop(verified):
    write_texts("texts")
    passed, answer = verified(EXAMPLES / "pretrain.py", "texts", steps=4)
    assert passed and "a resume" in answer.partition("Not checked:")[0], answer
