"""`instep train`: the flags of the built-in jobs."""

import math
import secrets
import time
from functools import partial
from pathlib import Path
from typing import Any

import click

from instep import jobs
from instep.cli.launching import POSITIVE, Command, LaunchFlags, launch_options, start, with_options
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


def _option(*names: str, help: str, **settings: Any) -> Command:
    if isinstance(kind := settings.get("type"), list):
        settings["type"] = click.Choice(kind)
    return click.option(*names, help=help, **settings)


_training_options = with_options(
    _option("--data", type=_PATH, metavar="DIR", help="Where the data is."),
    _option(
        "--out",
        type=_PATH,
        metavar="RUN_DIR",
        help="The run's folder, resumed if it has a checkpoint.  [default: a new one in runs/]",
    ),
    _option("--epochs", "--nepochs", type=POSITIVE, metavar="E", help="Epochs in all."),
    _option("--steps", type=POSITIVE, metavar="S", help="Stop after this many steps in all."),
    _option("--lr", type=_Finite(min=0, min_open=True), metavar="RATE", help="The learning rate."),
    _option("--momentum", type=_Finite(0, 1, max_open=True), metavar="M", help="The momentum."),
    _option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, metavar="N", help="The seed."),
    _option("--global-batch", type=POSITIVE, metavar="G", help="Samples a step, over all workers."),
    _option(
        "--batch-size",
        "--batch_size",
        type=POSITIVE,
        metavar="B",
        help="Samples a step on each worker: G = B x workers.",
    ),
    _option(
        "--micro-batch", type=POSITIVE, metavar="M", help="The most samples in a forward pass."
    ),
    _option("--exact", is_flag=True, help="The same bits on any number of workers."),
    _option("--sync", type=["allreduce", "local-sgd", "diloco"], help="How workers agree."),
    _option("--sync-every", callback=_sync_every, metavar="N|epoch", help="The length of a round."),
    _option("--per-host", is_flag=True, help="Hosts are the replicas, and all-reduce within."),
    _option("--compress", type=["bf16", "int8"], help="Send fewer bytes, for a slow link."),
    _option("--precision", type=["fp32", "bf16", "fp16"], default="fp32", help="Mixed precision."),
    _option("--compile", is_flag=True, help="Use torch.compile."),
    _option(
        "--capture/--no-capture",
        default=None,
        help="Replay recorded passes; on a GPU as CUDA graphs.  [default: small jobs on the CPU]",
    ),
    _option("--progress/--no-progress", default=True, help="Show progress."),
    _option("--tensorboard", is_flag=True, help="Also log for TensorBoard, in the run's folder."),
    _option("--device", type=["cpu", "cuda"], help="[default: cuda where there is a GPU]"),
    _option("--checkpoint-every", type=POSITIVE, metavar="STEPS", help="[default: about a minute]"),
    _option(
        "--world_size",
        "--world-size",
        type=POSITIVE,
        metavar="N",
        help="The number of workers, checked against the launcher's.",
    ),
)


@click.group()
def train() -> None:
    """Train a built-in job. Under torchrun, mpirun or srun this is a worker, and starts none."""


def _add_job(name: str, summary: str, *own_options: Command) -> None:
    @train.command(name, help=summary)
    @launch_options
    @_training_options
    @with_options(*own_options)
    def command(launch: LaunchFlags, world_size: int | None, **values: Any) -> None:
        if values["global_batch"] and values["batch_size"]:
            raise UsageError("--global-batch and --batch-size say the same thing. Give one.")
        if launch.gpus:
            values["device"] = values["device"] or "cuda"
        # Named here, so that every restart of this command finds the same folder.
        new_folder = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
        if values["out"] is None and ":" in (launch.nodes or ""):
            raise UsageError("Hosts that leave and join need --out, the same on every host.")
        options = Options(job=name, new_folder=new_folder, **values)
        start(launch, partial(jobs.train, options), options.device, world_size)


_skip_unreadable = _option("--skip-unreadable", is_flag=True, help="Leave out unreadable images.")

_add_job("toy", "A small regression on generated data.")
_add_job("mnist", "A small ConvNet on MNIST or Fashion-MNIST, by local SGD.")
_add_job("cifar10", "LeNet on CIFAR-10.")
_add_job(
    "inception",
    "Inception v3 on noise, to measure speed and memory, or on a folder of images.",
    _option("--samples", type=POSITIVE, metavar="N", help="Noise images.  [default: 10000]"),
    _skip_unreadable,
)
_add_job(
    "images",
    "A classifier from the folder of images in --data, with a sub-folder a class.",
    _option(
        "--model",
        default="resnet18",
        show_default=True,
        metavar="NAME",
        help="One of torchvision's classifiers, or timm/NAME.",
    ),
    _option("--pretrained", is_flag=True, help="Start from the model's published weights."),
    _option(
        "--image-size",
        type=click.IntRange(8, 4096),
        metavar="PIXELS",
        help="The side of the model's input.  [default: the model's own, mostly 224]",
    ),
    _skip_unreadable,
)
