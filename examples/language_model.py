"""Fine-tune a Hugging Face language model on the lines of a text file, which differ in length.

instep run -w 2 examples/language_model.py TEXT_FILE --out runs/lm      (needs transformers)
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import instep

IGNORED = -100


def collate(sequences):
    padded = partial(pad_sequence, list(map(torch.tensor, sequences)), batch_first=True)
    labels = padded(padding_value=IGNORED)
    return {"input_ids": padded(), "attention_mask": (labels != IGNORED).long(), "labels": labels}


def loss_fn(model, batch):
    # The model's loss is a mean over its targets, and a sequence's first token is no target.
    return instep.Mean(model(**batch).loss, (batch["labels"][:, 1:] != IGNORED).sum())


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="UTF-8, with a sample on each line")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out")
    args = parser.parse_args(argv)
    lines = list(filter(None, map(str.strip, args.text.read_text("utf-8-sig").splitlines())))

    world = instep.init(seed=0)
    with world.main_first():
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        # from_pretrained gives a model in eval mode, with dropout off.
        model = AutoModelForCausalLM.from_pretrained(args.model).to(world.device).train()
    texts = [line + tokenizer.eos_token for line in lines]
    sequences = tokenizer(texts, truncation=True, max_length=128)["input_ids"]
    loader = instep.Loader(sequences, 16, micro_batch=4, shuffle=True, collate_fn=collate)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, run_dir=args.out)

    for epoch in trainer.epochs(args.epochs):
        for batch in epoch:
            trainer.backward(batch)
            trainer.clip_grad_norm(1.0)
            trainer.update()
        means = trainer.evaluate(lambda model, batch: {"loss": loss_fn(model, batch)}, loader)
        world.print(f"epoch {epoch.index + 1}: training perplexity {math.exp(means['loss']):.2f}")


if __name__ == "__main__":
    main()
