"""The commands that list a run's checkpoints, and go back to, fork or export one."""

import time
from typing import Any

import click

import instep
from instep.cli.launching import option

_WHICH = 'A step, "best", or a name from `instep checkpoints`.  [default: the newest]'


@click.command()
@click.argument("run_dir")
@option("--quick", bool, None, "Do not read their files, and so miss most damage.")
def checkpoints(run_dir: str, quick: bool) -> None:
    """List the checkpoints of the run in RUN_DIR, a folder or a URL."""
    run = instep.SavedRun(run_dir)
    if not (found := run.checkpoints(verify=not quick)):
        raise instep.UsageError(f"{run.location} has no checkpoint.")
    print(f"{'step':>9}  {'workers':>7}  {'MB':>9}  {'saved':<19}  name")
    for each in found:
        saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(each.time)) if each.time else "-"
        columns = f"{each.steps:>9}  {each.workers or '-':>7}  {each.bytes / 1e6:>9,.1f}"
        print(f"{columns}  {saved:<19}  {each.path.rpartition('/')[2]}{_remark(each)}")


def _remark(checkpoint: Any) -> str:
    if (best := checkpoint.best) and checkpoint.status != "damaged":
        return f"  best: {best['metric']!r} is {best['value']:.6g} at step {best['steps']}"
    return "" if checkpoint.status == "current" else f"  {checkpoint.status}"


@click.command()
@click.argument("run_dir")
@click.argument("checkpoint")
def rewind(run_dir: str, checkpoint: str) -> None:
    """Have the run go on from CHECKPOINT: a step, "best" or a name. The later ones stay."""
    run = instep.SavedRun(run_dir)
    chosen = run.checkpoint(checkpoint)
    run.rewind(chosen)
    print(f"The next resume of {run.location} starts from step {chosen.steps}.")


@click.command()
@click.argument("run_dir")
@click.argument("new_run_dir")
@option("--checkpoint", str, "WHICH", _WHICH)
def fork(run_dir: str, new_run_dir: str, checkpoint: str | None) -> None:
    """Make a new run in NEW_RUN_DIR, which goes on from one of RUN_DIR's checkpoints."""
    new = instep.SavedRun(run_dir).fork(new_run_dir, checkpoint)
    print(f"A run in {new.location} starts from step {new.checkpoint().steps}.")


@click.command()
@click.argument("run_dir")
@click.argument("file")
@option("--checkpoint", str, "WHICH", _WHICH)
@option("--trained-only", bool, None, "Leave out what the run has not changed.")
def export(run_dir: str, file: str, checkpoint: str | None, trained_only: bool) -> None:
    """Write a checkpoint's weights to FILE: .safetensors, .pt, or a folder for from_pretrained."""
    if checkpoint is None and (file == "best" or file.isdigit()):
        raise instep.UsageError(
            f"{file} would be a new folder. A checkpoint is chosen with --checkpoint {file}."
        )
    instep.SavedRun(run_dir).export(file, checkpoint, trained_only=trained_only)
    print(file)
