"""The command `instep`."""

import csv
import os
import sys
import time
from contextlib import closing
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import click

from instep import __version__
from instep.cli.checkpoints import checkpoints, export, fork, rewind
from instep.cli.launching import DEVICES, POSITIVE, LaunchFlags, launch_options, option, start
from instep.cli.train import train
from instep.comm.watchdog import thread as watchdog
from instep.errors import DataError, InstepError, UsageError, notice
from instep.jobs.common.text import as_cell, printable
from instep.launcher.limits import check_room
from instep.launcher.server import Server
from instep.launcher.worker import Script
from instep.topology.launchers import by_launcher
from instep.verify import command as verifying
from instep.verify.sandbox import Scratch


@click.group(
    commands=[train, checkpoints, rewind, fork, export],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__)
def instep() -> None:
    """Data-parallel PyTorch training whose result does not depend on the number of workers."""


@instep.command(context_settings={"allow_interspersed_args": False})
@launch_options
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def run(launch: LaunchFlags, is_module: bool, script: str, arguments: tuple[str, ...]) -> None:
    """Run SCRIPT on several workers. All that follows it is the script's own."""
    start(launch, _script(script, arguments, is_module))


@instep.command(context_settings={"allow_interspersed_args": False})
@option("-w --workers", POSITIVE, "N", "The workers to compare with one.  [default: 2]", default=2)
@option("--steps", click.IntRange(min=2), "S", "The steps of each run.  [default: 8]", default=8)
@option("--unprotected", bool, None, "Let the script change your files.")
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def verify(
    workers: int,
    steps: int,
    unprotected: bool,
    is_module: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Say whether splitting SCRIPT, or stopping and resuming it, changes what it computes."""
    target = _script(script, arguments, is_module)
    check_room(workers)
    with closing(Scratch()) as scratch:
        if not unprotected and not scratch.confine():
            _ask_to_run_unprotected()
        with closing(Server(warm=target.imports_torch_first())) as server:
            sys.exit(0 if verifying.verify(server, target, scratch, workers, steps) else 1)


def _ask_to_run_unprotected() -> None:
    risk = (
        "This system allows no mount namespace, so verify cannot protect your files: the script "
        "will run several times, and what it writes, renames or removes will be real."
    )
    if not (sys.stdin.isatty() and click.confirm(f"{risk} Run it?", err=True)):
        raise UsageError(f"{risk} To run it all the same, pass --unprotected.")


def _script(script: str, arguments: tuple[str, ...], is_module: bool) -> Script:
    if is_module:
        top = script.partition(".")[0]
        if not (top and (find_spec(top) or Path(top).is_dir() or Path(f"{top}.py").exists())):
            raise UsageError(f"There is no module {script!r} here or among the installed ones.")
    elif not Path(script).exists():
        raise UsageError(f"There is no file {script!r}. For a module, put -m before its name.")
    return Script(script, arguments, is_module)


@instep.command()
@launch_options
@option("--device", DEVICES, None, "[default: a GPU where there is one]")
@option("--timeout", POSITIVE, "SECONDS", "The wait for the others.  [default: 60]", default=60)
def doctor(launch: LaunchFlags, device: str | None, timeout: int) -> None:
    """Check that the workers can meet and train, and measure the links. Any launcher will do."""
    start(launch, partial(_examine, device, timeout), device)


def _examine(device: str | None, timeout: int) -> None:
    import_module("instep.doctor.examine").examine(device, timeout)


@instep.command()
@click.argument("run_dir")
@click.argument("images", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV in place of a table.")
def predict(run_dir: str, images: tuple[Path, ...], as_csv: bool) -> None:
    """Classify IMAGES, which are files or folders, with the model of an image job's run."""
    table, done, failed = csv.writer(sys.stdout, lineterminator="\n"), 0, 0
    for found in import_module("instep.jobs.images.predict").predict(run_dir, images):
        if isinstance(found, DataError):
            notice(printable(str(found)))
            failed += 1
            continue
        if as_csv:
            table.writerows([["file", "class", "probability"]] * (not done))
            table.writerow([as_cell(found.path), as_cell(found.name), f"{found.probability:.4f}"])
        else:
            if not done:
                print(f"{'probability':>11}  {'class':<20}  file")
            name, path = printable(found.name), printable(found.path)
            print(f"{found.probability:11.1%}  {name:<20}  {path}")
        done += 1
    if not done and not failed:
        raise DataError(f"There is no image in {', '.join(map(str, images))}.")
    sys.exit(1 if failed else 0)


@instep.command()
@click.argument("run_dirs", nargs=-1, required=True, metavar="RUN_DIR...")
def report(run_dirs: tuple[str, ...]) -> None:
    """Write report.html into the first RUN_DIR. Several runs are compared in one page."""
    print(import_module("instep.report.page").write(run_dirs))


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
        return by_launcher(os.environ).rank
    except UsageError:
        return 0
