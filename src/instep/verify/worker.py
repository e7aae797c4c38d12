"""Runs the user's script with a `Trainer` that stops after a few steps, and records them."""

import copy
import inspect
import math
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

import instep
from instep.base.batches import LocalBatch
from instep.checkpoint import background
from instep.data.loader import Loader
from instep.data.source import Source
from instep.engine import checks
from instep.engine.collectives import OnCollective
from instep.internals import BatchNorm
from instep.parallel.sync import AllReduce
from instep.tensors import checksums, nested
from instep.tracebacks import current_line, line_of
from instep.trainer import at_exit
from instep.trainer.handles import Batch, Epoch
from instep.trainer.losses.samples import samples_of
from instep.trainer.losses.splitting import Splitter, Verdict
from instep.trainer.trainer import Trainer
from instep.verify import variables
from instep.verify.engines import RecordingEngine
from instep.verify.records import EPOCH_STEPS, Enough, Finding, Moment, Orders, Record

_EVALUATED_BATCHES, _PROBES = 2, 3


def run(script: Callable[[], None], orders: Orders) -> Record:
    for stream, path in enumerate([Path(os.devnull), orders.errors], 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    RecordingTrainer.orders = RecordingEngine.orders = orders
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    vars(instep).update(Trainer=RecordingTrainer, Engine=RecordingEngine, shard=_without_sharding)
    try:
        script()
    except SystemExit as stop:
        if stop.code:
            raise
    except Enough:
        pass
    except Exception:  # The probes call loss_fn in ways that a script need not survive.
        if not orders.probes or RecordingTrainer.first is None:
            raise
    at_exit.forget(str(orders.run_dir))
    background.wait_for_all()
    return RecordingTrainer.first.conclude() if RecordingTrainer.first else RecordingEngine.record


def _without_sharding(*arguments: Any, **options: Any) -> nn.Module:
    """The checks compare whole tensors, and run parts of a batch on one worker."""
    RecordingTrainer.skipped_sharding = True
    return import_module("instep.parallel.sharded.shard").fill_whole(*arguments, **options)


@contextmanager
def _in_float64(model: nn.Module) -> Iterator[None]:
    tensors = (*model.parameters(), *model.buffers())
    before = {each: each.data for each in tensors if each.dtype == torch.float32}
    for tensor, values in before.items():
        tensor.grad, tensor.data = None, values.double()
    try:
        yield
    finally:
        for tensor, values in before.items():
            tensor.grad, tensor.data = None, values


def _widening(loss_fn: Any, model: nn.Module, batch: Any) -> Any:
    def widened(value: Any) -> Any:
        return value.double() if getattr(value, "dtype", None) == torch.float32 else value

    return loss_fn(model, nested.map_tensors(batch, widened))


class _ShortEpochs:
    """A source whose epochs end early."""

    def __init__(self, source: Source, length: int) -> None:
        self._source, self._length = source, length

    def batches(self) -> Generator[LocalBatch, None, None]:
        yield from takewhile(lambda batch: batch.number < self._length, self._source.batches())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)


class RecordingTrainer(Trainer):
    """Trains in exact mode wherever that is possible, so that runs can be compared bit for bit."""

    orders: Orders
    record: Record
    first: "RecordingTrainer | None" = None
    skipped_sharding = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if self.first is not None:
            self.first.record.unchecked.append(f"the second Trainer, at {current_line()}")
            raise Enough
        given = inspect.signature(Trainer.__init__).bind(self, *arguments, **options)
        given.apply_defaults()
        values, self.record = given.arguments, Record()
        world, sync, run_dir = values["world"], values["sync"], values["run_dir"]
        if self.skipped_sharding:
            self.record.unchecked.append("sharding, since every worker held the whole model here")
        checks.check_model(world, values["model"])
        values["loader"] = self._with_a_fixed_split(values["loader"], values["model"], sync)
        torch.set_num_threads(1)
        if sync == AllReduce() and not getattr(values["loader"], "sharded", True):
            world.exact = values["loader"].has_fixed_cut
        values |= {"run_dir": self.orders.run_dir, "checkpoint_every": 10**9, "progress": False}
        values |= {"compile": False, "capture": False, "tensorboard": False, "trackers": ()}
        values |= {"keep": instep.Keep(None), "rewind_to": None, "start_from": self.orders.start}
        super().__init__(*given.args[1:], **given.kwargs)

        RecordingTrainer.first = self
        self._all_optimizers = self.engine.parts.replica.optimizers
        self._default_loss, self._source = values["loss_fn"], self._loop.source
        self._last_batch: Batch | None = None
        self._probed: dict[str, list[Verdict]] = {}
        self.record.loss_line = line_of(values["loss_fn"])
        if run_dir is not None and "://" not in str(run_dir):
            os.makedirs(run_dir, exist_ok=True)  # The script counts on its Trainer to make it.
        if self.steps == 0 and 0 in self.orders.keeps:
            super().save()

    def _with_a_fixed_split(self, loader: Loader, model: nn.Module, sync: Any) -> Loader:
        if not isinstance(loader, Loader):
            return loader
        record = self.record
        if any(isinstance(each, BatchNorm) and each.training for each in model.modules()):
            group = "the micro-batch" if loader.micro_batch else "here a worker's share"
            record.unchecked.append(f"BatchNorm, whose result follows its group, {group}")
        if sync != AllReduce():
            record.depends_on_workers = f"{sync!r} makes their number part of the algorithm"
        elif loader.sharded:
            record.depends_on_workers = "a sharded stream splits itself by their number"
        elif any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            record.depends_on_workers = "SyncBatchNorm needs a worker for each micro-batch"
            if self.orders.probes:
                (loader := copy.copy(loader)).micro_batch = None
        elif loader.has_lanes or loader.sizes is not None:
            pass
        elif self.orders.micro_batch:
            (loader := copy.copy(loader)).micro_batch = self.orders.micro_batch
        elif loader.micro_batch is None:
            loader = copy.copy(loader)
            size = loader.global_batch or max(map(len, loader.sampled(0, 0) or [[0]]))
            loader.micro_batch = -(-size // self.orders.workers)
        record.global_batch, record.micro_batch = loader.global_batch, loader.micro_batch
        return loader

    def epochs(self, n: int, *, steps: int | None = None) -> Iterator[Epoch]:
        # With few epochs they stay longer, so that there are enough steps.
        length = max(EPOCH_STEPS, self.orders.steps // max(1, n) + 1)
        self._loop.source = cast(Source, _ShortEpochs(self._source, length))
        return super().epochs(n, steps=steps)

    def batches(self, steps: int) -> Iterator[Batch]:
        return (batch for epoch in self.epochs(sys.maxsize, steps=steps) for batch in epoch)

    def backward(self, batch: Any, *, loss_fn: Any = None, optimizer: Any = None) -> torch.Tensor:
        if self._loop.batch is not self._last_batch:
            self._last_batch = self._loop.batch
            self._note_moment()
        if self.orders.probes and isinstance(batch, Batch):
            self._probe(batch, loss_fn or self._default_loss, optimizer)
        watches = self.steps == 0 and self.orders.keeps
        with OnCollective(self._note_collective) if watches else nullcontext():
            return super().backward(batch, loss_fn=loss_fn, optimizer=optimizer)

    def _note_collective(self, _: str) -> None:
        if not self.world.group.calls.current.name:  # Otherwise it is one of instep's own.
            self.record.has_own_collectives = True
            self.record.depends_on_workers = "the model makes collective calls of its own"

    def update(self, **options: Any) -> None:
        super().update(**options)
        if self.steps in self.orders.keeps:
            self._run.requests.ask_to_save(by_user=False)

    def evaluate(self, *arguments: Any, batches: int | None = None, **options: Any) -> Any:
        return super().evaluate(*arguments, batches=_EVALUATED_BATCHES, **options)

    def export(self, path: Any, **options: Any) -> None:
        super().export(
            self.orders.scratch / "exported.pt" if "://" in str(path) else path, **options
        )

    def save(self, *, score: float | None = None, now: bool = False) -> None:
        pass

    def _note_moment(self) -> None:
        groups = [group for each in self._all_optimizers for group in each.param_groups]
        ours = [self, self.world, self.loader, *self._all_optimizers, *groups]
        rates = [float(group.get("lr") or 0) for group in groups]
        found = variables.of_script(self.model, ours)
        self.record.moments.setdefault(
            self.steps, Moment(checksums.of_model(self.model), rates, found)
        )
        if self.steps >= self.orders.steps:
            raise Enough

    def _probe(self, batch: Batch, loss_fn: Any, optimizer: Any) -> None:
        verdicts = self._probed.setdefault(line_of(loss_fn), [])
        if len(verdicts) >= _PROBES or self.steps % 2:
            return
        optimizers = self.engine.parts.optimizers
        parameters = list(dict.fromkeys(optimizers.parameters(optimizers.choose(optimizer))))
        samples = samples_of(
            self.world.group, self.loader, batch, batch.local.micro_batches, turn=len(verdicts)
        )
        judge = partial(Splitter.judge, samples=samples, known=(), most_with_graph=math.inf)
        verdict = Verdict(unknown="its rows are compared as they are")
        if not isinstance(loss_fn, instep.GlobalLoss):
            with _in_float64(self.engine.parts.modules):  # There a far smaller term shows.
                verdict = judge(Splitter(self.engine, partial(_widening, loss_fn), parameters))
        if verdict.unknown:
            verdict = judge(Splitter(self.engine, loss_fn, parameters))
            small = f"a term of the loss at {line_of(loss_fn)} that is as small as its rounding"
            self.record.unchecked.append(small)
        verdicts.append(verdict)

    def conclude(self) -> Record:
        record = self.record
        for line, verdicts in self._probed.items():
            faults = [each for each in verdicts if each.fault]
            if faults:
                worst = max(faults, key=lambda each: each.gap)
                record.findings.append(
                    Finding(f"loss at {line}", f"the loss at {line} {worst.explanation()}")
                )
            elif verdicts and all(each.unknown for each in verdicts):
                record.unchecked.append(
                    f"whether the loss at {line} can be split: {verdicts[0].unknown}"
                )
            elif verdicts:
                record.checked.append(
                    f"the loss at {line} on a batch, against two uneven parts of it"
                )
        record.findings += map(Finding._make, self.world.warnings.items())
        return record
