"""Large models: a worker's memory, the wait for a checkpoint, and a sharded step beside FSDP2's.

python -m benchmarks.large memory [--workers 2 4 8] [--model wide gpt] | checkpoints | step
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import TensorDataset

import instep
from instep.topology.hardware import peak_memory

Block = nn.TransformerEncoderLayer


class Gpt(nn.Module):
    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.Sequential(
            *(Block(width, 8, 4 * width, 0.0, batch_first=True) for _ in range(depth))
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(tokens)))


def _layers(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.Tanh())))


def _tokens(model: nn.Module, batch: tuple[torch.Tensor]) -> torch.Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[0].roll(1, 1).flatten())


def _squares(model: nn.Module, batch: tuple[torch.Tensor]) -> torch.Tensor:
    return (model(batch[0]) - batch[0]).square().mean()


#: With 134 M parameters each: the model, its units, its loss, and a batch of samples.
MODELS = {
    "wide": (lambda: _layers(4096, 8), nn.Linear, _squares, lambda: torch.randn(16, 4096)),
    "deep": (lambda: _layers(2048, 32), nn.Linear, _squares, lambda: torch.randn(16, 2048)),
    "gpt": (lambda: Gpt(8000, 1024, 10), Block, _tokens, lambda: torch.randint(8000, (16, 16))),
    "gpt, large vocabulary": (
        lambda: Gpt(64000, 768, 12),
        Block,
        _tokens,
        lambda: torch.randint(64000, (16, 16)),
    ),
}


def _peak(name: str, is_sharded: bool, steps: int) -> float:
    """In model sizes over an idle worker, on the worker with the most."""
    world, (make_model, unit, loss_fn, samples) = instep.init(), MODELS[name]
    _train(world, instep.shard(world, _layers(8, 1)), _squares, torch.randn(16, 8), 1, None)
    idle = psutil.Process().memory_info().rss
    with torch.device("meta" if is_sharded else "cpu"):
        model = make_model()
    size = sum(parameter.numel() for parameter in model.parameters()) * 4
    model = instep.shard(world, model, unit) if is_sharded else model
    _train(world, model, loss_fn, samples(), steps, "run")
    return max(world.gather((peak_memory() - idle) / size))


def _train(world, model, loss_fn, samples, steps: int, run_dir: str | None) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    loader, saving = instep.Loader(TensorDataset(samples), 16), {"checkpoint_every": 2, "keep": 1}
    trainer = instep.Trainer(
        world, model, optimizer, loss_fn, loader, run_dir=run_dir, progress=False, **saving
    )
    for epoch in trainer.epochs(steps):
        for batch in epoch:
            trainer.backward(batch)
            trainer.clip_grad_norm(1.0)
            trainer.update()


def memory(names: list[str], sizes: list[int], whole: bool) -> None:
    """Five steps with saves in the background and the run's end, then a resume for four more."""
    for name in names:
        for workers, is_sharded in [(each, not whole) for each in sizes]:
            peaks = [instep.launch(_peak, name, is_sharded, n, workers=workers) for n in (5, 9)]
            shutil.rmtree("run")
            layout = "sharded" if is_sharded else "whole"
            print(f"{name}, {layout} on {workers}: {peaks[0]:.2f}, and resumed {peaks[1]:.2f}")


def _timed(world: instep.World, work: Callable[[], object]) -> float:
    world.barrier()
    began = time.perf_counter()
    work()
    return max(world.gather(time.perf_counter() - began))


def _fifty_million() -> tuple[nn.Module, torch.optim.Optimizer]:
    return (model := _layers(2048, 12)), torch.optim.AdamW(model.parameters(), 1e-4)


def _trainer(world: instep.World, model: nn.Module, optimizer) -> instep.Trainer:
    loader = instep.Loader(TensorDataset(torch.randn(64, 2048)), 8)
    return instep.Trainer(world, model, optimizer, _squares, loader, run_dir="run", progress=False)


def _saves() -> dict[str, float]:
    """Both on the same state, each by the slowest worker."""
    world, (model, optimizer), seconds = instep.init(), _fifty_million(), {}

    def torch_save() -> None:
        with open("plain.pt", "wb") as file:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
            file.flush()
            os.fsync(file.fileno())

    trainer, began = _trainer(world, model, optimizer), 0.0
    for epoch in trainer.epochs(1, steps=3):
        for batch in epoch:
            if trainer.steps == 2:  # The save began after this loop's last line.
                seconds["save"] = max(world.gather(time.perf_counter() - began))
            trainer.step(batch)
            if trainer.steps == 2:
                seconds["torch.save"] = _timed(world, torch_save if world.is_main else lambda: 0)
                trainer.save()
                began = time.perf_counter()
    return seconds


def _loading(name: str) -> float:
    """In new processes, as after a restart. A resume is all of making the trainer."""
    world, made = instep.init(), _fifty_million()

    def torch_load() -> None:
        for live, saved in zip(made, torch.load("plain.pt"), strict=True):
            live.load_state_dict(saved)

    return _timed(world, torch_load if name == "torch.load" else lambda: _trainer(world, *made))


def _frozen_share() -> float:
    world, model = instep.init(), _layers(2048, 12).requires_grad_(False)
    model.append(nn.Linear(2048, 10))
    optimizer = torch.optim.AdamW(model[-1].parameters())
    loader, options = (
        instep.Loader(TensorDataset(torch.randn(40, 2048)), 8),
        {"checkpoint_every": 1},
    )
    trainer = instep.Trainer(
        world, model, optimizer, lambda m, b: m(b[0]).mean(), loader, run_dir="run", **options
    )
    for epoch in trainer.epochs(1):
        for batch in epoch:
            trainer.step(batch)
    assert len(instep.SavedRun("run").checkpoints()) == 3
    stored = sum(p.stat().st_size for p in Path("run/checkpoints").rglob("*") if p.is_file())
    return stored / sum(parameter.nbytes for parameter in model.parameters())


def checkpoints(sizes: list[int], rounds: int) -> None:
    for workers in sizes:
        found = []
        for turn in range(rounds):
            found.append(instep.launch(_saves, workers=workers))
            for name in sorted(["resume", "torch.load"], reverse=turn % 2):
                found[-1][name] = instep.launch(_loading, name, workers=workers)
            shutil.rmtree("run")
        for ours, plain in (("save", "torch.save"), ("resume", "torch.load")):
            times = [[each[name] for each in found] for name in (ours, plain)]
            print(
                f"{workers} workers, {ours} {median(times[0]):.2f} s, {plain} "
                f"{median(times[1]):.2f} s: {ratio(*times)}"
            )
    print(
        f"Three checkpoints of a frozen model: {instep.launch(_frozen_share):.3f} times the model"
    )


def ratio(first: list[float], second: list[float]) -> str:
    ratios = [a / b for a, b in zip(first, second, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def _race(width: int, depth: int, rounds: int) -> dict[str, list[float]]:
    """Both take turns in the same processes, on the same model, samples and optimizer."""
    world, tokens = instep.init(threads=1), torch.randint(2000, (8, 64))

    def model_and_optimizer(shard: Callable[[nn.Module], object]) -> tuple:
        torch.manual_seed(0)
        shard(model := Gpt(2000, width, depth))
        return model, torch.optim.AdamW(model.parameters(), 1e-4)

    def ours() -> Iterator[float]:
        model, optimizer = model_and_optimizer(lambda each: instep.shard(world, each, Block))
        loader = instep.Loader(TensorDataset(tokens), len(tokens))
        trainer = instep.Trainer(world, model, optimizer, _tokens, loader, progress=False)
        for epoch in trainer.epochs(10**6):
            yield from (float(trainer.step(batch)) for batch in epoch)

    def plain() -> Iterator[float]:
        model, optimizer = model_and_optimizer(lambda m: list(map(fully_shard, [*m.blocks, m])))
        while True:
            optimizer.zero_grad()
            (loss := _tokens(model, [tokens.chunk(world.size)[world.rank]])).backward()
            optimizer.step()
            yield float(loss.detach())

    running, times, losses = {"instep": ours(), "FSDP2": plain()}, {"instep": [], "FSDP2": []}, {}
    for turn in range(-3, rounds):  # instep's checks end within the first rounds.
        for name in sorted(running, reverse=turn % 2):
            dist.barrier()
            began = time.perf_counter()
            *_, losses[name] = islice(running[name], 3)
            if turn >= 0:
                times[name].append(max(world.gather((time.perf_counter() - began) / 3)))
    mean = sum(world.gather(losses["FSDP2"])) / world.size
    assert abs(mean - losses["instep"]) < 0.01 * mean, "the two did not train alike"
    return times


def step(rounds: int) -> None:
    print("| Sharded on 2 workers | instep, ms | FSDP2, ms | Times as fast |\n|---|---|---|---|")
    for link, shared in (("shared memory", "1"), ("gloo", "0")):
        os.environ["INSTEP_SHARED_MEMORY"] = shared
        for name, (width, depth) in {"3.7 M": (256, 4), "26 M": (512, 8)}.items():
            times = instep.launch(_race, width, depth, rounds, workers=2)
            cells = [f"{median(times[each]) * 1e3:.0f}" for each in ("instep", "FSDP2")]
            cells.append(ratio(times["FSDP2"], times["instep"]))
            print(f"| {name}, {link} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "checkpoints", "step"])
    parser.add_argument("--workers", nargs="+", type=int)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--whole", action="store_true", help="measure memory without sharding")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        {
            "memory": lambda: memory(args.model, args.workers or [2, 4, 8], args.whole),
            "checkpoints": lambda: checkpoints(args.workers or [1, 2], args.rounds),
            "step": lambda: step(args.rounds),
        }[args.what]()


if __name__ == "__main__":
    main()
