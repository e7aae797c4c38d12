"""`instep predict` and `instep report`: using a run's folder."""

import csv
import sys
from importlib import import_module
from pathlib import Path

import click

from instep.errors import DataError, notice
from instep.jobs.common.text import as_cell, printable

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("run_dir", type=_FOLDER)
@click.argument("images", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV in place of a table.")
def predict(run_dir: Path, images: tuple[Path, ...], as_csv: bool) -> None:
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
            print(
                f"{found.probability:11.1%}  {printable(found.name):<20}  {printable(found.path)}"
            )
        done += 1
    if not done and not failed:
        raise DataError(f"There is no image in {', '.join(map(str, images))}.")
    sys.exit(1 if failed else 0)


@click.command()
@click.argument("run_dirs", nargs=-1, required=True, type=_FOLDER, metavar="RUN_DIR...")
def report(run_dirs: tuple[Path, ...]) -> None:
    """Write report.html into the first RUN_DIR. Several runs are compared in one page."""
    print(import_module("instep.report.page").write(run_dirs))
