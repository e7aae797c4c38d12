"""Numbered rows in files of several kinds, and a training that records which it has seen."""

import gzip
import io
import json
import os
import random
import signal
import tarfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import instep
from tests.processes import on_all, rows

EVEN, FEW, UNEVEN = [9] * 9, [40, 33], [3, 70, 0, 1, 8, 5]


def write(kind, lengths, folder="files"):
    Path(folder).mkdir(exist_ok=True)
    start = 0
    for index, length in enumerate(lengths):
        numbers, path = range(start, start := start + length), Path(folder, f"{index:02d}.{kind}")
        lines = "".join(f"{json.dumps({'id': number})}\n" for number in numbers)
        if kind == "parquet":
            import pyarrow
            import pyarrow.parquet

            table = pyarrow.table({"id": pyarrow.array(numbers, "int64")})
            pyarrow.parquet.write_table(table, path, row_group_size=16)
        elif kind == "tar":
            with tarfile.open(path, "w") as archive:
                for number in numbers:
                    (entry := tarfile.TarInfo(f"{number}.cls")).size = len(str(number))
                    archive.addfile(entry, io.BytesIO(str(number).encode()))
        else:
            path.write_bytes(gzip.compress(lines.encode()) if "gz" in kind else lines.encode())


def noisy(row):
    return {"id": row["id"], "noise": random.random()}


def read_lines(path):
    with open(path) as lines:
        yield from (noisy(json.loads(line)) for line in lines)


def read_tar(path):
    import webdataset

    options = {"shardshuffle": False, "nodesplitter": list, "empty_check": False}
    return webdataset.WebDataset([str(path)], **options).map(
        lambda row: noisy({"id": int(row["cls"])})
    )


def dataset(kind, folder="files"):
    import datasets

    files = sorted(map(str, Path(folder).iterdir()))
    builder = "parquet" if kind == "parquet" else "json"
    return datasets.load_dataset(builder, data_files=files, split="train", streaming=True)


def stream(kind, keeps=None, window=30):
    """With `keeps`, only every so manyth row passes a filter."""
    if kind in ("parquet", "jsonl.gz"):
        found = dataset(kind)
        found = found.filter(lambda row: row["id"] % keeps == 0).map(noisy) if keeps else found
        return instep.Stream(found, window=window)

    def read(path):
        if kind != "tar":
            return read_lines(path)
        return read_tar(path).select(lambda row: row["id"] % (keeps or 1) == 0)

    return instep.Stream(read, files=sorted(Path("files").iterdir()), window=window)


def loss_fn(model, batch):
    factors = torch.arange(1, 5, device=batch["id"].device)
    inputs = (batch["id"][:, None] * factors + batch.get("noise", batch["id"])[:, None]).sin()
    return {"loss": F.mse_loss(model(inputs.float()), inputs[:, :1].float())}


def train(world, make_stream, folder, epochs=2, steps=None, dies_at=None, shards=False, **loading):
    """Four lanes, of 3, 3, 3 and 2 rows."""
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(0.2), nn.Linear(5, 1))
    model = instep.shard(world, model, nn.Linear) if shards else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader = instep.Loader(make_stream(), 11, micro_batch=3, **{"shuffle": True} | loading)
    saving = {"run_dir": folder, "checkpoint_every": 1 if dies_at else None, "progress": False}
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, **saving)
    for epoch in trainer.epochs(epochs, steps=steps):
        for batch in epoch:
            trainer.step(batch)
            mine = [number for each in batch.micro_batches for number in each["id"].tolist()]
            trainer.log(ids=sorted(number for theirs in world.gather(mine) for number in theirs))
            if trainer.steps == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return trainer


def run(workers, make_stream, folder, **options):
    on_all(workers, lambda world: train(world, make_stream, folder, **options) and None, exact=True)


def seen(folder):
    """For each epoch, the rows that it trained on, step after step."""
    epochs = {}
    for row in rows(folder):
        epochs.setdefault(row["epoch"], []).extend(row["ids"])
    return list(epochs.values())
