"""The examples are imported in the workers only, so the test process stays small."""

import gzip
import re
import shutil
import signal
from importlib import import_module
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import instep
from tests.processes import (
    Running,
    on_all,
    outcome,
    rows,
    run,
    saved_steps,
    summary,
    under,
    wait_until,
)

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"
LANGUAGE_MODEL = "distilbert/distilgpt2"
LINES = [
    " ".join(["A worker adds its share."] * (1 + number % 3) + ["Go"] * number)
    for number in range(7)
]


def example(name, workers, *argv):
    def main():
        instep.World.warn = lambda world, key, text: pytest.fail(f"An example is warned: {text}")
        return import_module(f"examples.{name}").main(*[list(map(str, argv))] * bool(argv))

    return instep.launch(main, workers=workers)


def test_digits():
    output = run(*under("instep", 2, EXAMPLES / "digits.py"))
    assert "instep: warning" not in output
    assert float(re.search(r"epoch 10: accuracy (.*)%", output)[1]) > 95


def test_the_gan_finds_the_ring_with_the_same_bits_on_one_worker_and_two():
    for workers in (1, 2):
        example("gan", workers, "--epochs", 10, "--out", workers)
    assert summary("1")["fingerprint"] == summary("2")["fingerprint"]
    # An untrained generator's points lie near the centre, 1.8 away.
    assert summary("2")["metrics"]["distance"] < 0.8


@pytest.mark.long
def test_timm_stops_early_and_a_rerun_trains_no_further():
    flags = ["run", "--model", "test_resnet", "--patience", 1]
    example("timm_ema", 2, *flags, "--epochs", 1)
    example("timm_ema", 2, *flags)
    ended = summary("run")
    assert ended["metrics"]["accuracy"] > 0.9 and 1 < rows("run")[-1]["epoch"] < 50
    assert torch.load("run/best-ema.pt").keys() == torch.load("run/model.pt").keys()
    example("timm_ema", 1, *flags)
    assert summary("run") == ended


def test_torchmetrics_gives_the_auc_of_all_pairs():
    auc, scores, labels = example("ranking_metrics", 3)
    margins = scores[labels == 1][:, None] - scores[labels == 0]
    assert len(scores) == 169 and auc == pytest.approx((margins.sign().mean().item() + 1) / 2)
    assert auc > 0.95


@pytest.mark.long
def test_the_contrastive_example_learns_features_that_a_probe_can_use(real_data, capfd):
    Path("MNIST/raw").mkdir(parents=True)
    for packed in real_data.glob("MNIST/raw/*.gz"):  # Or torchvision might download them again.
        Path("MNIST/raw", packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    example("contrastive", 2, "--data", ".", "--epochs", 1)
    before, after = map(float, re.findall(r"probe accuracy (\S+)%", capfd.readouterr().out))
    assert after > 90 and after > before + 5


@pytest.fixture
def language_model():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            LANGUAGE_MODEL,
            allow_patterns=[
                "model.safetensors",
                "config.json",
                "tokenizer*",
                "vocab.json",
                "merges.txt",
            ],
        )
    except OSError as error:
        pytest.skip(f"{LANGUAGE_MODEL} cannot be downloaded: {error}")


@pytest.mark.long
def test_the_language_model_learns_its_text(language_model, capfd):
    Path("text.txt").write_text("\r\n\r\n".join(LINES), "utf-8-sig")
    example("language_model", 2, "text.txt", "--epochs", 2, "--model", language_model)
    first, second = map(float, re.findall(r"perplexity (\S+)", capfd.readouterr().out))
    assert second < 0.9 * first


@pytest.mark.timeout(400)
@pytest.mark.long
def test_the_language_model_agrees_with_a_plain_loop(language_model):
    def make():
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(language_model)
        assert not model.training  # So dropout is off.
        sequences = transformers.AutoTokenizer.from_pretrained(language_model)(LINES)["input_ids"]
        return model, torch.optim.SGD(model.parameters(), 0.001), sequences

    def plain():
        """Unpadded sequences, one at a time, and the loss written out."""
        model, optimizer, sequences = make()
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        for batch in (sequences[:4], sequences[4:]):
            optimizer.zero_grad()
            for tokens in map(torch.tensor, batch):
                logits = model(tokens[None]).logits[0, :-1]
                total = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="sum")
                (total / sum(len(each) - 1 for each in batch)).backward()
            optimizer.step()
        after = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        torch.save(after, "plain.pt")
        return (after - before).abs().max().item()

    def gap(world):
        script = import_module("examples.language_model")
        model, optimizer, sequences = make()
        loader = instep.Loader(sequences, 4, collate_fn=script.collate)
        trainer = instep.Trainer(world, model, optimizer, script.loss_fn, loader)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
        after = torch.nn.utils.parameters_to_vector(model.parameters())
        return (after - torch.load("plain.pt", mmap=True)).abs().max().item()

    moved = instep.launch(plain, workers=1)
    gaps = [max(on_all(workers, gap)) for workers in (1, 2, 3)]
    print(f"The weights moved by {moved:.1e}, and differ by {gaps}.")
    Path("plain.pt").unlink()
    assert max(gaps) < 2e-6 and moved > 1e-3


def finetune(language_model, workers, *flags):
    # Python's own reference manual, which every installation has.
    Path("manual.txt").write_text(
        "\n".join(list(topics.values())[:12]), "utf-8-sig", newline="\r\n"
    )
    flags = ["--model", language_model, "--out", "run", "--length", 32, *flags]
    return Running(*under("instep", workers, EXAMPLES / "finetune.py", "manual.txt", *flags))


@pytest.mark.timeout(600)
@pytest.mark.long
def test_fine_tuning_on_two_shards_is_killed_ends_on_three_and_its_export_writes(language_model):
    flags = ["--steps", 4, "--evaluate-every", 2]
    first = finetune(language_model, 2, *flags)
    wait_until(
        lambda: 2 in saved_steps("run") or first.process.poll(), 300, lambda: first.output, 0.2
    )
    first.process.kill()
    before = re.findall(r"held-out loss (\S+)", first.finish(-signal.SIGKILL))
    output = finetune(language_model, 3, *flags).finish(seconds=300)
    assert "resuming at step" in output and "instep: warning" not in output
    assert summary("run")["metrics"]["loss"] < float(before[1]) < float(before[0]) - 0.1
    assert summary("run")["workers"] == 3

    def write():
        import transformers

        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            "run/export", output_loading_info=True
        )
        assert (
            not any(found.values()) and instep.fingerprint(model) == summary("run")["fingerprint"]
        )
        writer = transformers.pipeline("text-generation", "run/export")
        return writer("A function", max_new_tokens=12, do_sample=False)[0]["generated_text"]

    assert len(instep.launch(write, workers=1).split()) > 6
    shutil.rmtree("run")


@pytest.mark.timeout(400)
@pytest.mark.long
def test_fine_tuning_with_lora_exports_the_adapters_alone(language_model):
    output = finetune(language_model, 2, "--steps", 3, "--lora", 2).finish(seconds=300)
    before, after = map(float, re.findall(r"held-out loss (\S+)", output))
    assert after < before and Path("run/export/adapter_model.safetensors").stat().st_size < 1e6
    shutil.rmtree("run")


def write_texts(folder, **options):
    Path(folder).mkdir()
    for name, text in list(topics.items())[:9]:
        lines = [line for line in text.splitlines() if line.strip()]
        text = "\n\n".join(lines) if options else "\n".join([*lines, ""])
        Path(folder, f"{name}.txt").write_text(text, **options or {"encoding": "utf-8"})


@pytest.mark.long
def test_pretraining_has_the_same_bits_on_untidy_text_and_over_a_stop_and_sharding():
    write_texts("clean")
    write_texts("untidy", encoding="utf-8-sig", newline="\r\n")
    example("pretrain", 2, "clean", "--steps", 20, "--out", "whole")
    flags = ["untidy", "--steps", 20, "--out", "run"]
    first = Running(*under("instep", 1, EXAMPLES / "pretrain.py", *flags))
    log = Path("run/metrics.jsonl")
    wait_until(lambda: log.exists() and log.read_text().count("\n") > 1)
    first.process.terminate()
    first.finish(143)
    example("pretrain", 3, *flags, "--shard")
    assert outcome("run") == outcome("whole") and summary("run")["metrics"]["loss"] < 3.5

    next(Path("untidy").glob("attribute-a*")).write_text("words", "utf-16")
    with pytest.raises(instep.DataError, match=r"cannot read untidy/attribute-access\.txt"):
        example("pretrain", 1, "untidy", "--out", "refused")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_grpo_learns_to_add_with_the_same_bits_however_it_runs():
    def grpo(workers, out, *flags):
        return Running(*under("instep", workers, EXAMPLES / "grpo.py", "--out", out, *flags))

    grpo(1, "long").finish()
    rewards = [row["reward"] for row in rows("long")]
    assert sum(rewards[-10:]) > 3 * sum(rewards[:10])
    killed = grpo(2, "broken", "--shard")
    wait_until(lambda: saved_steps("broken"), 120)
    killed.process.kill()
    killed.finish(None)
    steps = saved_steps("broken")[-1] + 12
    for workers, out, flags in [
        (3, "broken", ["--shard"]),
        (2, "whole", []),
        (1, "one", ["--shard"]),
    ]:
        grpo(workers, out, "--steps", steps, *flags).finish()
        assert rows(out) == rows("long")[:steps] and outcome(out) == outcome("broken")
    grpo(2, "still", "--steps", 6, "--lr", 0).finish()
    assert len({row["tokens"] for row in rows("still")}) > 3


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.long
def test_trl_fine_tunes_a_pretrained_model(language_model):
    Path("text.txt").write_text("\n".join(LINES * 4))
    arguments = [EXAMPLES / "sft.py", "text.txt", "--model", language_model, "--steps", 4]
    output = Running(*under("instep", 2, *arguments)).finish(seconds=400)
    ((before, after),) = re.findall(r"held-out loss (\S+) -> (\S+)", output)
    assert float(after) < float(before) and Path("runs/sft/adapter_model.safetensors").exists()
