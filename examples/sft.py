"""Fine-tune a pretrained language model with TRL and LoRA, on any number of workers.

instep run -w 2 examples/sft.py TEXT_FILE [--model distilbert/distilgpt2]

It needs trl and peft. `instep.prepare` is its one line that a script for one process lacks.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import instep


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, with a sample in each line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--out", default="runs/sft")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args(argv)

    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"{args.text} cannot be read as UTF-8 text: {error}") from None
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if "\0" in text or len(lines) < 10:
        raise SystemExit(f"{args.text} needs at least ten lines of UTF-8 text.")
    rows = Dataset.from_dict({"text": lines}).train_test_split(min(64, len(lines) // 5), seed=0)
    config = SFTConfig(
        args.out,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=1e-3,
        max_length=128,
        save_steps=10,
        bf16=False,
        gradient_checkpointing=False,
    )
    lora = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    data = {"train_dataset": rows["train"], "eval_dataset": rows["test"]}
    trainer = instep.prepare(
        SFTTrainer(args.model, config, peft_config=lora, **data), global_batch=16
    )

    before = trainer.evaluate()["eval_loss"]
    trainer.train(get_last_checkpoint(args.out) if Path(args.out).is_dir() else None)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    trainer.accelerator.print(f"held-out loss {before:.3f} -> {after:.3f}")


if __name__ == "__main__":
    main()
