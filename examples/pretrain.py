"""Pre-train a small GPT on the bytes of many text files, which no worker reads all of.

instep run -w 2 examples/pretrain.py /usr/share/doc/python3.11/html/_sources --out runs/gpt

That folder comes with Debian's python3.11-doc. Kill the run, and go on with other workers, or
with --shard: it ends with the same bits.
"""

import argparse
import gzip
import math
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import instep

BYTES, CONTEXT, WIDTH, HEADS, DEPTH = 256, 64, 128, 4, 4
SUFFIXES = (".txt", ".rst", ".md")


def read(path):
    """A file's text in pieces of 50 lines, without blank lines."""
    with (gzip.open if path.suffix.lower() == ".gz" else open)(
        path, "rt", encoding="utf-8-sig"
    ) as file:
        lines = (line.rstrip() + "\n" for line in file if not line.isspace())
        while text := "".join(islice(lines, 50)):
            if "\0" in text:
                raise ValueError("It is not UTF-8 text. It may be UTF-16.")
            yield text.encode()


def rows_of(files):
    # Dealt in turn and not by size, so that how a file's lines end changes nothing.
    return instep.Stream(read, files=files, balance=False).packed(CONTEXT + 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.into_heads, self.from_heads = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        heads = self.into_heads(self.before_attention(hidden)).unflatten(2, (3, HEADS, -1))
        attended = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        hidden = hidden + self.from_heads(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.before_mlp(hidden))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(BYTES, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(DEPTH)))
        self.norm = nn.LayerNorm(WIDTH)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, tokens):
        hidden = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        return self.norm(self.blocks(hidden)) @ self.tokens.weight.T


def loss_fn(model, rows):
    return {"loss": F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())}


def write(model, prompts, length=240):
    for _ in range(length):
        chances = (model(prompts[:, -CONTEXT:])[:, -1] / 0.7).softmax(1)
        prompts = torch.cat([prompts, chances.multinomial(1)], 1)
    return prompts


def rate_factor(step, steps):
    return min((step + 1) / (0.05 * steps), 0.55 + 0.45 * math.cos(math.pi * min(1, step / steps)))


def find_files(folder):
    """Those to train on, and every twentieth to hold out."""
    files = sorted(
        p for p in folder.rglob("*") if p.name.lower().removesuffix(".gz").endswith(SUFFIXES)
    )
    if len(files) < 2:
        raise SystemExit(f"{folder} needs at least two files that end in {' or '.join(SUFFIXES)}.")
    return [path for index, path in enumerate(files) if index % 20], files[::20]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with UTF-8 text files, which may be gzipped")
    parser.add_argument("--out", default="runs/pretrain")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--shard", action="store_true", help="divide the model among the workers")
    args = parser.parse_args(argv)
    training, held_out = find_files(args.folder)

    world = instep.init(seed=0, exact=True)
    model = instep.shard(world, Gpt(), [Block]) if args.shard else Gpt().to(world.device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate_factor(n, args.steps))
    loader = instep.Loader(rows_of(training).repeated(), 48, micro_batch=8, shuffle=True)
    validation = instep.Loader(rows_of(held_out), 96, micro_batch=16)
    options = {"run_dir": args.out, "state": {"schedule": schedule}, "checkpoint_every": 100}
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, **options)

    for batch in trainer.batches(args.steps):
        trainer.backward(batch)
        trainer.clip_grad_norm(1.0)
        trainer.update()
        schedule.step()
        if trainer.steps % 250 == 0 or trainer.steps == args.steps:
            loss = trainer.evaluate(loss_fn, validation, batches=30)["loss"]
            world.print(f"step {trainer.steps}: held-out loss {loss:.3f} a byte")

    (written,) = trainer.predict(write, instep.Loader([torch.tensor(list(b"The function "))], 1))
    text = bytes(written.tolist()).decode(errors="replace")
    world.print("".join(each if each.isprintable() or each == "\n" else "?" for each in text))


if __name__ == "__main__":
    main()
