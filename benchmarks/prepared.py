"""Prepared trainers beside the stock ones, on the same two workers and global batch.

python -m benchmarks.prepared speed    # interleaved rounds
python -m benchmarks.prepared gaps     # how far two workers end from one process, in float64
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, redirect_stdout
from functools import partial
from io import StringIO
from multiprocessing.connection import Client, Listener
from statistics import median

import torch
from torch.utils.data import DataLoader

import instep
from benchmarks.contenders import TORCHRUN
from benchmarks.peers import ratio
from benchmarks.workloads import WORKLOADS, PerSample

ROUNDS, WORKERS = 5, 2


def sft(is_prepared: bool, stamps: list[float]) -> None:
    import datasets
    import peft
    import transformers as hf
    import trl

    from tests.adapters.hugging_face import tokenizer

    class Stamping(hf.TrainerCallback):
        def on_step_end(self, *_, **__):
            stamps.append(time.perf_counter())

    hf.set_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=2048, num_hidden_layers=4, **sizes))
    rows = [torch.randint(2048, (n,)).tolist() for n in torch.randint(16, 97, (160,)).tolist()]
    config = trl.SFTConfig(
        "run",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4 // (1 if is_prepared else WORKERS),
        num_train_epochs=1,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    trainer = trl.SFTTrainer(
        model,
        config,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer(),
        callbacks=[Stamping()],
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear"),
    )
    (instep.prepare(trainer) if is_prepared else trainer).train()


def classifier(kind: str, steps: int, is_prepared: bool, stamps: list[float]) -> None:
    import lightning
    import torchmetrics
    import torchvision

    work = WORKLOADS["mnist" if kind == "mnist" else "cifar10"]
    make = work.model if kind == "mnist" else partial(torchvision.models.resnet18, num_classes=10)

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.accuracy = (
                make(),
                torchmetrics.Accuracy("multiclass", num_classes=10),
            )

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(logits := self.net(batch[0]), batch[1])
            self.accuracy(logits, batch[1])
            self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True)
            return loss

        def on_before_optimizer_step(self, _):
            stamps.append(time.perf_counter())

        def configure_optimizers(self):
            return work.optimizer(self)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    options = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    options |= {"accelerator": "cpu", "max_steps": steps, "enable_model_summary": False}
    if is_prepared:
        trainer = instep.prepare(lightning.Trainer(accumulate_grad_batches=WORKERS, **options))
    else:
        trainer = lightning.Trainer(strategy="ddp", devices=WORKERS, **options)
    trainer.fit(Classifier(), DataLoader(PerSample(*work.tensors()), 32, shuffle=True))


TRAININGS = {
    "SFT with LoRA": sft,
    "ResNet-18": partial(classifier, "resnet", 8),
    "The mnist job's model": partial(classifier, "mnist", 80),
}


def contend(name: str, address: str) -> None:
    """A worker. The stock ones are processes of their own, since instep sets up a whole process."""
    referee = Client(address)
    os.chdir(os.path.dirname(address))
    while title := referee.recv():
        TRAININGS[title](name == "prepared", stamps := [])
        referee.send((stamps[-1] - stamps[1]) / (len(stamps) - 2) * 1e3)


def speed() -> Iterator[str]:
    with ExitStack() as stack:
        address = f"{stack.enter_context(tempfile.TemporaryDirectory())}/referee"
        listener, pairs = stack.enter_context(Listener(address)), {}
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.getcwd()}
        for name in ("stock", "prepared"):
            command = [*TORCHRUN, "-m", "benchmarks.prepared", name, address]
            stack.enter_context(subprocess.Popen(command, env=variables, **quiet))
            pairs[name] = [stack.enter_context(listener.accept()) for _ in range(WORKERS)]
        for title in TRAININGS:
            times: dict[str, list[float]] = {name: [] for name in pairs}
            for turn in range(ROUNDS):
                for name in sorted(pairs, reverse=bool(turn % 2)):
                    for worker in pairs[name]:
                        worker.send(title)
                    times[name].append(max(worker.recv() for worker in pairs[name]))
            steps = ", ".join(f"{name} {median(each):.1f} ms" for name, each in times.items())
            yield f"{title}: {steps}: {ratio(times, ('stock',), 'prepared')}"
        for worker in (*pairs["stock"], *pairs["prepared"]):
            worker.send(None)


def weights(kind: str, how: str) -> dict[str, torch.Tensor]:
    """After the tests' own script, with a step of four micro-batches over all workers."""
    from tests.adapters import hugging_face, lightning

    count = 4 // (WORKERS if how == "stock" else 1)
    if kind == "lightning":
        os.environ["TORCHELASTIC_RUN_ID"] = "bench"
        more = {"strategy": "ddp", "devices": WORKERS} if how == "stock" else {}
        trainer, (model, *loaders) = lightning.make(
            "every batch", how, accumulate_grad_batches=count, **more
        )
        (instep.prepare(trainer) if how == "prepared" else trainer).fit(model, *loaders)
        return dict(model.named_parameters())
    options = {"gradient_accumulation_steps": count, "ddp_find_unused_parameters": True}
    trainer = hugging_face.make(kind, f"{how}/{kind}", **options, gradient_checkpointing=False)
    with redirect_stdout(StringIO()):
        (instep.prepare(trainer) if how == "prepared" else trainer).train()
    return dict(trainer.model.named_parameters())


def gaps() -> str:
    from tests.adapters.comparing import stock

    kinds = [
        "causal",
        "seq2seq",
        "class_weights",
        "sft",
        "dpo",
        "reward",
        "embeddings",
        "lightning",
    ]

    def every(how: str) -> list[dict[str, torch.Tensor]]:
        return [{k: v.detach() for k, v in weights(kind, how).items()} for kind in kinds]

    alone, lines = stock(every, "alone"), [" | ".join(["", *kinds])]
    for how in ("stock", "prepared"):
        pairs = zip(alone, instep.launch(every, how, workers=WORKERS), strict=True)
        found = (max((a[key] - b[key]).abs().max() for key in a) for a, b in pairs)
        lines.append(" | ".join([how, *(f"{each:.0e}" for each in found)]))
    return "\n".join(lines)


if __name__ == "__main__":
    if sys.argv[1] == "speed":
        print(*speed(), sep="\n")
    elif sys.argv[1] == "gaps":
        sys.path.insert(0, os.getcwd())
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            print(gaps())
    else:
        contend(*sys.argv[1:])
