"""Fine-tune a Hugging Face language model that no worker ever holds whole.

instep run -w 2 examples/finetune.py TEXT_FILE... --out runs/tuned [--lora 8]

It needs transformers, and peft for --lora. Kill it, and run it again on any number of workers.
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch.utils.data import TensorDataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import instep

FILES = ["*.json", "*.txt", "*.model", "model*.safetensors"]


def read_rows(paths, tokenizer, length):
    """The texts' tokens, cut into rows. Every twentieth row is held out."""
    tokens = []
    for path in paths:
        try:
            text = path.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SystemExit(f"{path} cannot be read as UTF-8 text: {error}") from None
        if "\0" in text:
            raise SystemExit(f"{path} is not UTF-8 text. It may be UTF-16.")
        tokens += tokenizer(text + tokenizer.eos_token, verbose=False)["input_ids"]
    if len(tokens) < 2 * length:
        raise SystemExit(f"The text has {len(tokens)} tokens, and two rows take {2 * length}.")
    rows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    is_held_out = torch.arange(len(rows)) % 20 == 0
    return TensorDataset(rows[~is_held_out]), TensorDataset(rows[is_held_out])


def loss_fn(model, batch):
    # Every row has as many targets, so the model's own mean is a mean over samples.
    return {"loss": model(batch[0], labels=batch[0], use_cache=False).loss}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--out", default="runs/finetune", help="the run's folder or URL")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters alone")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--evaluate-every", type=int, default=50)
    args = parser.parse_args(argv)

    world = instep.init(seed=0)
    with world.main_first():
        folder = args.model
        if not Path(folder).is_dir():
            folder = snapshot_download(args.model, allow_patterns=FILES)
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    training, held_out = read_rows(args.texts, tokenizer, args.length)

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    blocks = {type(m) for m in model.modules() if type(m).__name__ in model._no_split_modules}
    instep.shard(world, model, blocks, weights=folder)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=args.lora, target_modules="all-linear"))

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3 if args.lora else 1e-4)
    loader = instep.Loader(training, 12, micro_batch=2, shuffle=True)
    validation = instep.Loader(held_out, 12, micro_batch=2)
    options = {"run_dir": args.out, "keep": instep.Keep(2, lowest="loss")}
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, **options)

    def evaluate():
        loss = trainer.evaluate(loss_fn, validation, batches=8)["loss"]
        world.print(f"step {trainer.steps}: held-out loss {loss:.3f}")

    if trainer.steps == 0:
        evaluate()
    for epoch in trainer.epochs(args.steps, steps=args.steps):
        for batch in epoch:
            trainer.backward(batch)
            trainer.clip_grad_norm(1.0)
            trainer.update()
            if trainer.steps % args.evaluate_every == 0 or trainer.steps == args.steps:
                evaluate()

    # from_pretrained loads this folder, and with --lora peft does.
    trainer.export(f"{args.out}/export/", trained_only=bool(args.lora))
    for path in Path(folder).glob("*") if world.is_main else ():
        if path.stem in ("tokenizer", "tokenizer_config", "vocab", "merges"):
            instep.SavedRun(args.out).write(f"export/{path.name}", path.read_bytes())


if __name__ == "__main__":
    main()
