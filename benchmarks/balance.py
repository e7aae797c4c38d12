"""Dealing by speed, on two CPU workers: python -m benchmarks.balance

A worker is slowed to half speed by a sleep in each micro-batch, as long as the pass itself.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from statistics import median

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

import instep
from benchmarks.peers import ratio
from benchmarks.workloads import WORKLOADS, Workload

MICRO_BATCHES = 12
GPT = WORKLOADS["gpt"]
SMALL_GPT = dataclasses.replace(GPT, gpt=(2, 128, 4, 1024))
#: From the number of steps so far to the rank of the slow worker, or None.
Slow = Callable[[int], int | None]


def pass_seconds(work: Workload) -> float:
    model, batch, taken = work.model(), [each[:1] for each in work.tensors()], []
    for _ in range(7):
        began = time.perf_counter()
        work.loss_fn(model, batch).backward()
        taken.append(time.perf_counter() - began)
    return instep.init().broadcast(median(taken))


def steps(name: str, work: Workload, slow: Slow, pause: float) -> Iterator[None]:
    world, model = instep.init(exact=name == "exact", threads=1), work.model()
    optimizer, (inputs, targets), step = work.optimizer(model), work.tensors(), 0

    def loss_fn(model, batch):
        time.sleep(pause * (slow(step) == world.rank))
        return instep.Mean(work.loss_fn(model, batch), len(batch[0]))

    if name == "DDP":
        wrapped, rows = DistributedDataParallel(model), range(MICRO_BATCHES)[world.rank :: 2]
        while True:
            optimizer.zero_grad()
            for row in rows:
                with nullcontext() if row == rows[-1] else wrapped.no_sync():
                    loss = loss_fn(wrapped, (inputs[row : row + 1], targets[row : row + 1])).value
                    (loss / len(rows)).backward()
            optimizer.step()
            yield (step := step + 1)
    if name == "engine":
        engine = instep.Engine(world, model, optimizer)
        for x, y in itertools.cycle(
            torch.utils.data.DataLoader(TensorDataset(inputs, targets), 12)
        ):
            engine.step(loss_fn, list(zip(x.split(1), y.split(1), strict=True)))
            yield (step := step + 1)
    loader = instep.Loader(TensorDataset(inputs, targets), MICRO_BATCHES, micro_batch=1)
    options = {"balance": name != "unbalanced", "progress": False}
    trainer = instep.Trainer(world, model, optimizer, loss_fn, loader, **options)
    for batch in trainer.batches(10**6):
        trainer.step(batch)
        yield (step := step + 1)


def race(running: dict[str, Iterator], block: int, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in running}
    for each in running.values():
        list(itertools.islice(each, 6))
    for turn in range(rounds):
        for name in sorted(running, reverse=bool(turn % 2)):
            instep.init(exact=name == "exact", threads=1).barrier()
            began = time.perf_counter()
            list(itertools.islice(running[name], block))
            times[name].append(time.perf_counter() - began)
    return times


def uneven_text() -> str:
    """The steps' times against the best deal of the same micro-batches, from their own passes."""
    world, work = instep.init(threads=1), dataclasses.replace(SMALL_GPT, shape=(256,))
    lengths = (256 * torch.rand(48 * 40) ** 2).long().clamp(min=8).tolist()
    texts, model, passes = [torch.randint(1024, (n,)) for n in lengths], work.model(), []

    def loss_fn(model, tokens):
        passes[-1].append(time.perf_counter())
        hidden = model.tokens(tokens)
        for block in model.blocks:
            hidden = block(hidden)
        return instep.Mean(
            F.cross_entropy(model.head(hidden).flatten(0, 1), tokens.flatten()), len(tokens)
        )

    pad = lambda rows: pad_sequence(rows, batch_first=True)  # noqa: E731
    loader = instep.Loader(texts, 48, micro_batch=4, sizes=lengths, collate_fn=pad)
    trainer = instep.Trainer(world, model, work.optimizer(model), loss_fn, loader, progress=False)
    model.tokens.weight.register_post_accumulate_grad_hook(
        lambda _: passes[-1].append(time.perf_counter())
    )
    ours, in_turn = [], []
    for batch in trainer.batches(40):
        passes.append([])
        trainer.step(batch)
        shares = world.gather(
            [b - a for a, b in zip(passes[-1][::2], passes[-1][1::2], strict=True)]
        )
        every = sorted(itertools.chain(*shares), reverse=True)
        sums = (
            sum(itertools.compress(every, mask)) for mask in itertools.product((0, 1), repeat=12)
        )
        best = min(max(each, sum(every) - each) for each in sums)
        ours.append(max(map(sum, shares)) / best)
        in_turn.append(sum(every[::2]) / best)
    return (
        f"Uneven text, against the best deal: {median(ours):.3f}, and in turn {median(in_turn):.3f}"
    )


def measure() -> str:
    torch.set_num_threads(1)
    lines = []
    for title, work, slow, names, block, rounds in [
        ("Equal workers", GPT, lambda _: None, "DDP balanced unbalanced exact engine", 1, 9),
        ("One at half speed", GPT, lambda _: 1, "DDP balanced exact", 1, 7),
        ("Small GPT, equal", SMALL_GPT, lambda _: None, "DDP balanced unbalanced", 10, 9),
        ("Small GPT, each in turn", SMALL_GPT, lambda n: n // 50 % 2, "DDP balanced", 50, 4),
    ]:
        pause = pass_seconds(work)
        times = race(
            {name: steps(name, work, slow, pause) for name in names.split()}, block, rounds
        )
        lines += [
            f"{title}, {n} against DDP: {ratio(times, ('DDP',), n)}" for n in names.split()[1:]
        ]
        if "unbalanced" in times:
            lines.append(
                f"{title}, time with balancing: {ratio(times, ('balanced',), 'unbalanced')}"
            )
        if "engine" in times:
            lines.append(f"{title}, time of an Engine: {ratio(times, ('engine',), 'balanced')}")
    return "\n".join([*lines, uneven_text()])


if __name__ == "__main__":
    print(instep.launch(measure, workers=2))
