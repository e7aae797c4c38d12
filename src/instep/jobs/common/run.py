"""From the flags that all jobs share to a world, loaders and a trainer."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

import instep
from instep.jobs.common.options import Options

# With --exact and no --micro-batch. It is also the most workers that such a run can use.
_EXACT_MICRO_BATCHES = 8
_SMALLEST_MICRO_BATCH = 4


class Run:
    """`global_batch` and the other keywords are the job's defaults for flags that were not given.

    `most_at_once` is the largest micro-batch that should run on a CPU.
    """

    def __init__(
        self, options: Options, global_batch: int, most_at_once: int | None = None, **defaults: Any
    ) -> None:
        self.options = options = options.with_defaults(**defaults)
        self._sync = _strategy(options)
        self.world = instep.init(options.seed, exact=options.exact, device=options.device)
        self.folder = self.world.broadcast(options.out or options.new_folder)
        self.files = instep.SavedRun(self.folder)
        if self.world.device.type != "cpu" and not options.exact:
            torch.backends.cudnn.benchmark = True
            # A GPU takes a worker's whole share, which is then BatchNorm's group, as in DDP.
            most_at_once = most_at_once and sys.maxsize

        self.earlier = earlier = self._earlier_run()
        self.global_batch = options.global_batch or global_batch
        self._batch_size = options.batch_size
        if options.batch_size:
            self.global_batch = options.batch_size * self.world.size
        self.micro_batch = options.micro_batch or most_at_once
        if options.exact and not options.micro_batch:
            size = max(_SMALLEST_MICRO_BATCH, -(-self.global_batch // _EXACT_MICRO_BATCHES))
            self.micro_batch = min(size, most_at_once or size)
        elif self.micro_batch and not options.micro_batch:
            # No worker should idle for the sake of a limit that its share is already under.
            share = max(_SMALLEST_MICRO_BATCH, self.global_batch // self.world.size)
            self.micro_batch = min(self.micro_batch, share)
        if earlier:
            self._keep_batches(earlier["settings"], earlier["config"].get("batch_size"))

    def _earlier_run(self) -> dict[str, Any] | None:
        """The `run.json` of the run that this one resumes, from whichever host has it."""
        path, text = f"{self.files.location}/run.json", None
        if self.world.local_rank == 0 and self.files.checkpoints(verify=False):
            text = self.files.read("run.json")
        text = next(filter(None, self.world.gather(text)), None)
        try:
            return json.loads(text) if text else None
        except ValueError as error:
            raise instep.CheckpointError(
                f"{path} is damaged ({error}). Delete it, and resume with the run's "
                "--global-batch and --micro-batch."
            ) from None

    def _keep_batches(self, settings: dict[str, Any], batch_size: int | None) -> None:
        """What the number of workers decided at the start must not change with it."""
        if self.options.batch_size and self.options.batch_size == batch_size:
            self.global_batch = settings["global_batch"]
        if self.global_batch == settings["global_batch"]:
            self._batch_size = batch_size
            self.micro_batch = self.options.micro_batch or settings["micro_batch"]

    def loader(self, dataset: Any, batch_norm: bool = False, **more: Any) -> instep.Loader:
        """BatchNorm over 1x1 maps cannot train on one sample, so such a last batch is dropped."""
        if batch_norm and len(dataset) % self.global_batch == 1 < len(dataset):
            more["drop_last"] = True
        return instep.Loader(
            dataset, self.global_batch, micro_batch=self.micro_batch, shuffle=True, **more
        )

    def sgd(self, parameters: Iterable[nn.Parameter]) -> torch.optim.SGD:
        assert self.options.lr is not None
        return torch.optim.SGD(parameters, self.options.lr, self.options.momentum or 0, fused=True)

    def place(self, model: nn.Module) -> nn.Module:
        """On the device, with convolutions in channels-last layout, which is faster on both.

        `tune` would make this choice by timing, and a job's bits must not depend on a clock.
        """
        if self.world.device.type == "cpu":
            _send_pointwise_to_onednn(model)
        return model.to(self.world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def trainer(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Any],
        loader: instep.Loader,
        *,
        state: dict[str, Any] | None = None,
        small: bool = False,
        classifier: Any = None,
        **config: Any,
    ) -> instep.Trainer:
        """`small` is for a model whose step is mostly Python, and is worth capturing."""
        options = self.options
        capture = small and self.world.device.type == "cpu" and not options.compile
        flags = {"lr": options.lr, "momentum": options.momentum, "batch_size": self._batch_size}
        if options.override_lr and self.earlier:  # The timeline records the change.
            flags["lr"] = self.earlier["config"]["lr"]
        best = {"lowest" if options.keep_best == "loss" else "highest": options.keep_best}
        if classifier:
            config["classifier"] = asdict(classifier)
        self._trainer = instep.Trainer(
            self.world,
            model,
            optimizer,
            loss_fn,
            loader,
            sync=self._sync,
            state=state,
            run_dir=self.folder,
            checkpoint_every=options.checkpoint_every,
            precision=options.precision,
            compile=options.compile,
            capture=capture if options.capture is None else options.capture,
            tensorboard=options.tensorboard,
            progress=options.progress,
            config={"job": options.job, **flags, **config},
            keep=instep.Keep(options.keep, every=options.keep_every, **best),
            override=["lr"] if options.override_lr else [],
        )
        workers = f"{self.world.size} worker{'s' * (self.world.size > 1)}"
        self.world.print(
            f"{options.job}: {workers} on {self.world.device.type}, global batch "
            f"{self.global_batch}, in {self.folder}"
        )
        return self._trainer

    def epochs(self) -> Iterator[Any]:
        assert self.options.epochs is not None
        return self._trainer.epochs(self.options.epochs, steps=self.options.steps)

    def report(self) -> dict[str, Any]:
        """Print the closing lines, and return the summary."""
        summary = self._trainer.summary
        assert summary is not None
        speed = summary["samples_per_second"]
        self.world.print(f"{summary['steps']} steps at {speed:,.1f} samples/s")
        self.world.print(f"fingerprint {summary['fingerprint']}")
        return summary


def _send_pointwise_to_onednn(model: nn.Module) -> None:
    """On one thread torch keeps small batches' 1x1 convolutions from oneDNN, at twice the time.

    It lets dilated ones through, and dilating a 1x1 kernel does not change what it computes.
    """
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and module.kernel_size == (1, 1):
            module.dilation = (2, 2)


def _strategy(options: Options) -> "instep.AllReduce | instep.DiLoCo":
    if options.sync in (None, "allreduce"):
        if options.sync_every or options.per_host:
            flag = "--sync-every" if options.sync_every else "--per-host"
            raise instep.UsageError(f"{flag} needs --sync local-sgd or --sync diloco.")
        return instep.AllReduce(options.compress)
    if options.exact:
        raise instep.UsageError(
            f"--exact cannot hold with {options.sync}, where the number of workers is part of the "
            "algorithm. Add --sync allreduce, or leave out --exact."
        )
    more: dict[str, Any] = {"compress": options.compress, "per_host": options.per_host}
    if options.sync == "diloco":
        return instep.DiLoCo(options.sync_every or 100, **more)
    return instep.LocalSGD(options.sync_every or "epoch", **more)
