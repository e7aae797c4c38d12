"""How two costs grow at ten times the usual size: python -m benchmarks.tenfold"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import datasets
import torch
from torch import nn

import instep

SIZES, ROUNDS, ROWS_IN_A_FILE = (200, 2000), 3, 8


def stream_epoch(world, folder, files):
    """A function that gives the seconds of an epoch on so many small files."""
    for number in range(files):
        rows = (json.dumps({"x": [float(number), row]}) for row in range(ROWS_IN_A_FILE))
        (folder / f"{number:05}.jsonl").write_text("\n".join(rows))
    paths = sorted(map(str, folder.glob("*.jsonl")))
    dataset = datasets.load_dataset("json", data_files=paths, split="train", streaming=True)

    def seconds():
        began, model = time.perf_counter(), nn.Linear(2, 1)
        loader = instep.Loader(instep.Stream(dataset), 64, micro_batch=32, collate_fn=stacked)
        trainer = trainer_for(world, model, loader)
        for epoch in trainer.epochs(1):
            for batch in epoch:
                trainer.step(batch)
        return time.perf_counter() - began

    return seconds


def stacked(rows):
    return torch.tensor([row["x"] for row in rows])


def trainer_for(world, model, loader, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    return instep.Trainer(
        world, model, optimizer, lambda m, x: m(x).mean(), loader, progress=False, **options
    )


def save_beside(world, folder, checkpoints):
    """A function that gives the seconds of a save in a run that keeps so many checkpoints."""
    loader = instep.Loader(list(torch.ones(64, 2)), 4)
    options = {"run_dir": folder, "keep": instep.Keep(None), "checkpoint_every": 10**9}
    trainer = trainer_for(world, nn.Linear(2, 1), loader, **options)
    batches = trainer.batches(10**9)

    def save():
        trainer.step(next(batches))
        began = time.perf_counter()
        trainer.save(now=True)
        return time.perf_counter() - began

    for _ in range(checkpoints):
        save()
    return lambda: statistics.mean(save() for _ in range(10))


def main():
    world = instep.init(device="cpu")
    datasets.disable_progress_bars()
    for title, prepare in [
        ("An epoch on files", stream_epoch),
        ("A save beside others", save_beside),
    ]:
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            pair = [prepare(world, Path(f), n) for f, n in zip((small, large), SIZES, strict=True)]
            rounds = [[measure() for measure in pair] for _ in range(ROUNDS)]
        few, many = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{title}: {few:.4f} s with {SIZES[0]}, {many:.4f} s with {SIZES[1]}: {many / few:.1f}x"
        )


if __name__ == "__main__":
    main()
