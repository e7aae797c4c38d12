"""Streams beside `datasets`, resuming far into one, huge data sets, and cutting by tokens.

python -m benchmarks.streams rows | resume | huge | tokens | bigram FOLDER
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import instep
from benchmarks.large import Gpt, ratio
from instep.data.choosing import make_source
from instep.topology.hardware import peak_memory

BATCH, MICRO_BATCH, FILES = 256, 32, 16


def _write(folder: str, kind: str, rows: int) -> None:
    import pyarrow
    import pyarrow.parquet

    Path(folder).mkdir()
    for index, numbers in enumerate(np.array_split(np.arange(rows), FILES)):
        table = pyarrow.table({"x": np.sin(numbers), "y": np.cos(numbers), "id": numbers})
        if kind == "parquet":
            pyarrow.parquet.write_table(table, f"{folder}/{index}.parquet", row_group_size=20_000)
        else:
            table.to_pandas().to_json(f"{folder}/{index}.jsonl.gz", orient="records", lines=True)


def _dataset(folder: str, kind: str):
    import datasets

    files = sorted(map(str, Path(folder).iterdir()))
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True)


def _doubled(row: dict) -> dict:
    return {"x": 2 * row["x"]}


def _race_rows(kind: str, maps: bool, processes: int, rounds: int) -> dict[str, list[float]]:
    """Shuffled and collated batches, with no model. Each round is 20,480 rows of each."""
    from datasets.distributed import split_dataset_by_node

    world, rows = instep.init(threads=1), _dataset(kind, kind)
    rows = rows.map(_doubled) if maps else rows

    def ours() -> Iterator[object]:
        options = {"micro_batch": MICRO_BATCH, "shuffle": True, "num_workers": processes}
        source = make_source(world, instep.Loader(instep.Stream(rows), BATCH, **options), True)
        source.begin(0)
        return source.batches()

    def theirs() -> Iterator[object]:
        own = split_dataset_by_node(rows, world.rank, world.size)
        own = own.shuffle(seed=0, buffer_size=10_000 // world.size)
        return iter(DataLoader(own, BATCH // world.size, num_workers=processes))

    running, times = {"instep": ours(), "datasets": theirs()}, {"instep": [], "datasets": []}
    for turn in range(-1, rounds):
        for name in sorted(running, reverse=turn % 2):
            world.barrier()
            began = time.perf_counter()
            assert sum(1 for _ in islice(running[name], 80)) == 80
            if turn >= 0:
                times[name].append(max(world.gather(time.perf_counter() - began)))
    return times


def rows(rounds: int) -> None:
    print("| Rows a second | instep | datasets | Times as fast |\n|---|---|---|---|")
    for kind in ("parquet", "json"):
        instep.launch(_write, kind, kind, (rounds + 3) * 80 * BATCH, workers=1)
    for kind, maps, processes in [
        ("parquet", 0, 0),
        ("json", 0, 0),
        ("parquet", 1, 0),
        ("parquet", 1, 1),
    ]:
        times = instep.launch(_race_rows, kind, maps, processes, rounds)
        speeds = " | ".join(f"{80 * BATCH / median(each):,.0f}" for each in times.values())
        name = f"{kind}{', map' * maps}{', a loader process' * processes}"
        print(f"| {name} | {speeds} | {ratio(times['datasets'], times['instep'])} |")


def _until_a_step(make_loader, loss_fn, steps: int) -> tuple[float, float]:
    """The seconds from making the trainer to the last step, and the most MB of any worker."""
    world, model, loader = instep.init(), nn.Linear(1, 1), make_loader()
    optimizer, began = torch.optim.SGD(model.parameters(), 1e-3), time.perf_counter()
    trainer = instep.Trainer(
        world, model, optimizer, loss_fn, loader, run_dir="run", progress=False
    )
    for batch in trainer.batches(steps):
        trainer.step(batch)
        taken = time.perf_counter() - began
    return taken, max(world.gather(peak_memory())) / 1e6


def _show(name: str, found: list[tuple[float, float]]) -> None:
    seconds, memory = zip(*found, strict=True)
    span = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"{name}: {median(seconds):.2f} s ({span}), {median(memory):.0f} MB")


def _of_columns(model: nn.Module, batch: dict) -> torch.Tensor:
    return F.mse_loss(model(batch["x"][:, None].float()), batch["y"][:, None].float())


def resume(rounds: int) -> None:
    """Both have 16 files, so the larger one's are ten times as long."""
    for count in (10**6, 10**7):
        instep.launch(_write, folder := str(count), "parquet", count, workers=1)

        def make_loader(folder: str = folder) -> instep.Loader:
            stream = instep.Stream(_dataset(folder, "parquet"))
            return instep.Loader(stream, 2000, micro_batch=500, shuffle=True)

        ends = range(count * 9 // 20_000, count * 9 // 20_000 + 1 + rounds)
        _, *found = (instep.launch(_until_a_step, make_loader, _of_columns, end) for end in ends)
        _show(f"A resume at nine tenths of {count:,} rows", found)
        shutil.rmtree("run")


class _Computed:
    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict:
        return {"x": float(index % 7), "y": 1.0}


def huge(rounds: int) -> None:
    for count in (10**4, 10**10):

        def make_loader(count: int = count) -> instep.Loader:
            return instep.Loader(_Computed(count), 64, shuffle=True)

        found = []
        for _ in range(rounds):
            found.append(
                [instep.launch(_until_a_step, make_loader, _of_columns, n) for n in (1, 2)]
            )
            shutil.rmtree("run")
        for name, column in zip(("first step", "resume"), zip(*found, strict=True), strict=True):
            _show(f"{count:,} rows, {name}", list(column))


LONGEST, TOKENS_BATCH, FIXED = 512, 64, 4


def _documents() -> list[torch.Tensor]:
    """As long as the sections of Python's own reference manual, in words, up to the longest."""
    from pydoc_data.topics import topics

    parts = (part for text in topics.values() for part in text.split("\n\n\n"))
    lengths = [min(LONGEST, len(part.split())) for part in parts]
    return [torch.randint(1, 2000, [length]) for length in lengths * 20 if length > 1]


def _token_steps(world: instep.World, by_size: bool) -> Iterator[int]:
    torch.manual_seed(0)
    texts, model = _documents(), Gpt(2000, 128, 2)
    lengths = list(map(len, texts))
    cut = {"sizes": lengths, "micro_budget": FIXED * LONGEST} if by_size else {"micro_batch": FIXED}

    def loss_fn(model: nn.Module, padded: torch.Tensor) -> instep.Mean:
        logits, labels = model(padded[:, :-1]).flatten(0, 1), padded[:, 1:].flatten()
        return instep.Mean(F.cross_entropy(logits, labels, ignore_index=0), (labels != 0).sum())

    cut |= {"collate_fn": lambda rows: pad_sequence(rows, batch_first=True), "shuffle": True}
    optimizer, loader = (
        torch.optim.AdamW(model.parameters()),
        instep.Loader(texts, TOKENS_BATCH, **cut),
    )
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, progress=False)
    for batch in trainer.batches(10**6):
        trainer.step(batch)
        yield sum(lengths[index] for index in batch.indices)


def _race_tokens(rounds: int) -> dict[bool, list[float]]:
    world = instep.init(threads=1)
    running, speeds = (
        {each: _token_steps(world, each) for each in (False, True)},
        {False: [], True: []},
    )
    for turn in range(-1, rounds):
        for by_size in sorted(running, reverse=turn % 2):
            began, tokens = time.perf_counter(), sum(islice(running[by_size], 3))
            if turn >= 0:
                speeds[by_size].append(tokens / (time.perf_counter() - began))
    return speeds


def _peak_of(by_size: bool) -> float:
    world = instep.init(threads=1)
    assert sum(islice(_token_steps(world, by_size), 10))
    return max(world.gather(peak_memory())) / 1e6


def tokens(rounds: int) -> None:
    speeds = instep.launch(_race_tokens, rounds)
    for by_size, name in ((False, f"micro_batch={FIXED}"), (True, "by size")):
        peak = instep.launch(_peak_of, by_size)
        print(f"{name}: {median(speeds[by_size]):,.0f} real tokens a second, {peak:.0f} MB")
    print(ratio(speeds[True], speeds[False]))


def bigram(folder: Path) -> None:
    """The loss of a table of byte pairs, on the rows on which examples/pretrain.py evaluates."""
    from examples import pretrain

    world, (training, held_out) = instep.init(exact=True), pretrain.find_files(folder)
    counts = torch.full([256 * 256], 0.01)
    for path in training:
        text = torch.tensor(list(b"".join(pretrain.read(path))), dtype=torch.int64)
        counts += (text[:-1] * 256 + text[1:]).bincount(minlength=len(counts))
    table = nn.Embedding.from_pretrained(counts.view(256, 256).log())
    loader = instep.Loader(pretrain.rows_of(held_out), 96, micro_batch=16)
    print(instep.evaluate(world, table, pretrain.loss_fn, loader, batches=30))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rows", "resume", "huge", "tokens", "bigram"])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    if args.what == "bigram":
        bigram(args.folder)
        return
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        {"rows": rows, "resume": resume, "huge": huge, "tokens": tokens}[args.what](args.rounds)


if __name__ == "__main__":
    main()
