"""`instep train`: the flags of the built-in jobs."""

import math
import os
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from instep import jobs
from instep.cli import launching
from instep.cli.launching import DEVICES, POSITIVE, Command, LaunchFlags, option, with_options
from instep.errors import UsageError
from instep.jobs.common.options import Options

_PATH = click.Path(path_type=Path)


class _Finite(click.FloatRange):
    def convert(self, value: Any, *where: Any) -> Any:
        number = super().convert(value, *where)
        return number if math.isfinite(number) else self.fail(f"{value} is not finite.", *where)


def _sync_every(_: Any, __: Any, text: str | None) -> int | str | None:
    if text is None or text == "epoch":
        return text
    if not text.isdecimal() or int(text) < 1:
        raise click.BadParameter(f'give a number of steps or "epoch", not {text!r}.')
    return int(text)


_OUT = "The run's folder or URL, resumed if it has a checkpoint.  [default: a new one in runs/]"
_CAPTURE = "Replay recorded passes; on a GPU as CUDA graphs.  [default: small jobs on the CPU]"
_WORLD_SIZE = "The number of workers, checked against the launcher's."
_training_options = with_options(
    option("--data", _PATH, "DIR", "Where the data is."),
    option("--out", str, "RUN_DIR", _OUT),
    option("--epochs --nepochs", POSITIVE, "E", "Epochs in all."),
    option("--steps", POSITIVE, "S", "Stop after this many steps in all."),
    option("--lr", _Finite(min=0, min_open=True), "RATE", "The learning rate."),
    option("--momentum", _Finite(0, 1, max_open=True), "M", "The momentum."),
    option("--seed", click.IntRange(0, 2**63 - 1), "N", "The seed.", default=0),
    option("--global-batch", POSITIVE, "G", "Samples a step, over all workers."),
    option("--batch-size --batch_size", POSITIVE, "B", "Samples a worker: G = B x workers."),
    option("--micro-batch", POSITIVE, "M", "The most samples in a forward pass."),
    option("--exact", bool, None, "The same bits on any number of workers."),
    option("--sync", ["allreduce", "local-sgd", "diloco"], None, "How workers agree."),
    option("--sync-every", str, "N|epoch", "The length of a round.", callback=_sync_every),
    option("--per-host", bool, None, "Hosts are the replicas, and all-reduce within."),
    option("--compress", ["bf16", "int8"], None, "Send fewer bytes, for a slow link."),
    option("--precision", ["fp32", "bf16", "fp16"], None, "Mixed precision.", default="fp32"),
    option("--compile", bool, None, "Use torch.compile."),
    option("--capture/--no-capture", bool, None, _CAPTURE, default=None),
    option("--progress/--no-progress", bool, None, "Show progress.", default=True),
    option("--tensorboard", bool, None, "Also log for TensorBoard, in the run's folder."),
    option("--device", DEVICES, None, "[default: a GPU where there is one]"),
    option("--checkpoint-every", POSITIVE, "STEPS", "[default: about a minute]"),
    option("--keep", POSITIVE, "N", "The newest checkpoints to keep.  [default: 3]", default=3),
    option("--keep-every", POSITIVE, "STEPS", "Also keep a checkpoint every so many steps."),
    option("--keep-best", ["loss", "accuracy"], None, "Also keep the best by this, on validation."),
    option("--override-lr", bool, None, "Let a resume take --lr, and not the run's own rate."),
    option("--world_size --world-size", POSITIVE, "N", _WORLD_SIZE),
)


@click.group()
def train() -> None:
    """Train a built-in job. Under torchrun, mpirun or srun this is a worker, and starts none."""


def _add_job(name: str, summary: str, *own_options: Command) -> None:
    @train.command(name, help=summary)
    @launching.launch_options
    @_training_options
    @with_options(*own_options)
    def command(launch: LaunchFlags, world_size: int | None, **values: Any) -> None:
        if values["global_batch"] and values["batch_size"]:
            raise UsageError("--global-batch and --batch-size say the same thing. Give one.")
        # Named here, so that every restart of this command finds the same folder.
        new_folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        plan = launching.make_plan(launch, os.environ, lambda: 1)
        if values["out"] is None and plan and plan.is_elastic:
            raise UsageError("Hosts that leave and join need --out, the same on every host.")
        options = Options(job=name, new_folder=new_folder, **values)
        launching.start(launch, partial(jobs.train, options), options.device, world_size)


_MODEL = "One of torchvision's classifiers, or timm/NAME."
_IMAGE_SIZE = "The side of the model's input.  [default: the model's own, mostly 224]"
_skip_unreadable = option("--skip-unreadable", bool, None, "Leave out unreadable images.")

_add_job("toy", "A small regression on generated data.")
_add_job("mnist", "A small ConvNet on MNIST or Fashion-MNIST, by local SGD.")
_add_job("cifar10", "LeNet on CIFAR-10.")
_add_job(
    "inception",
    "Inception v3 on noise, to measure speed and memory, or on a folder of images.",
    option("--samples", POSITIVE, "N", "Noise images.  [default: 10000]"),
    _skip_unreadable,
)
_add_job(
    "images",
    "A classifier from the folder of images in --data, with a sub-folder a class.",
    option("--model", str, "NAME", _MODEL, default="resnet18", show_default=True),
    option("--pretrained", bool, None, "Start from the model's published weights."),
    option("--image-size", click.IntRange(8, 4096), "PIXELS", _IMAGE_SIZE),
    _skip_unreadable,
)
