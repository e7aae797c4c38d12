"""The command `instep`."""

import os
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click

from instep.cli.launching import POSITIVE, LaunchFlags, launch_options, start
from instep.cli.results import predict, report
from instep.cli.train import train
from instep.comm import watchdog
from instep.errors import InstepError, UsageError, notice
from instep.launcher.worker import Script
from instep.topology import detect


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="instep")
def instep() -> None:
    """Data-parallel PyTorch training whose result does not depend on the number of workers."""


@instep.command(context_settings={"allow_interspersed_args": False})
@launch_options
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def run(launch: LaunchFlags, is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT on several workers. All that follows it is the script's own."""
    if is_module:
        top = script.partition(".")[0]
        if not (top and (find_spec(top) or Path(top).is_dir() or Path(f"{top}.py").exists())):
            raise UsageError(f"There is no module {script!r} here or among the installed ones.")
    elif not Path(script).exists():
        raise UsageError(f"There is no file {script!r}. For a module, put -m before its name.")
    start(launch, Script(script, arguments, is_module))


@instep.command()
@launch_options
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="[default: cuda if there is one]"
)
@click.option(
    "--timeout",
    type=POSITIVE,
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the other workers.",
)
def doctor(launch: LaunchFlags, device: str | None, timeout: int) -> None:
    """Check that the workers can meet and add, and measure the links. Any launcher will do."""
    start(launch, partial(_examine, device, timeout), device)


def _examine(device: str | None, timeout: int) -> None:
    import_module("instep.doctor").examine(device, timeout)


for command in (train, predict, report):
    instep.add_command(command)


def main() -> None:
    try:
        instep(prog_name="instep")
    except InstepError as error:
        if watchdog.reports_errors():
            raise
        # Under another launcher every worker finds the same mistake, and rank 0 reports it.
        if isinstance(error, UsageError) and _rank():
            time.sleep(2)
        notice(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _rank() -> int:
    try:
        return detect(os.environ).rank
    except UsageError:
        return 0
