"""Keeps a script that is being verified from changing the user's files."""

import builtins
import io
import os
import shutil
from functools import wraps
from pathlib import Path
from typing import Any

_COPIED_UP_TO, _MOST_ENTRIES, _DEEPEST = 1 << 20, 200, 3


def mirror(folder: Path, scratch: Path) -> Path:
    """A stand-in for `folder`, in which relative paths lead to the same data but to no run."""
    mirrored = inside(folder, scratch)
    mirrored.mkdir(parents=True)
    for parent, child in zip(folder.parents, (folder, *folder.parents), strict=False):
        for entry in _entries(parent):
            if entry != child and entry != scratch:
                inside(entry, scratch).symlink_to(entry)
    _fill(folder, mirrored, scratch, _DEEPEST)
    return mirrored


def inside(path: Path, scratch: Path) -> Path:
    return scratch / "files" / path.relative_to(path.anchor)


def is_run(path: Path) -> bool:
    return os.path.exists(path / "run.json")


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else []


def _fill(folder: Path, mirrored: Path, scratch: Path, depth: int) -> None:
    for entry in _entries(folder) if not is_run(folder) or depth == _DEEPEST else ():
        target = mirrored / entry.name
        is_small_folder = entry.is_dir() and depth and len(_entries(entry)) <= _MOST_ENTRIES
        if entry == scratch:
            continue
        if is_small_folder and not entry.name.startswith(".") and not entry.is_symlink():
            target.mkdir()
            _fill(entry, target, scratch, depth - 1)
        elif (
            entry.is_file() and entry.stat().st_size <= _COPIED_UP_TO and os.access(entry, os.R_OK)
        ):
            shutil.copyfile(entry, target)
        else:
            target.symlink_to(entry)


def redirect_writes(scratch: Path, run_dir: str | os.PathLike[str] | None) -> None:
    """From now on `open` and `torch.save` write into `scratch`, and read back from there."""
    import torch

    run = None if run_dir is None else Path(os.path.realpath(run_dir))
    if run and run.is_relative_to(scratch):
        run.mkdir(parents=True, exist_ok=True)  # The script counts on its Trainer to make it.

    def redirected(path: Any, writes: bool) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        real = Path(os.path.realpath(path))
        if real.is_relative_to(scratch) or real.parts[1:2] in [("dev",), ("proc",), ("sys",)]:
            return path
        copy = scratch / "written" / real.relative_to(real.anchor)
        # A file that does not exist yet may be renamed next, as a cache's is.
        is_new = not real.exists() and real.parent.exists()
        if writes and (not is_new or (run and real.is_relative_to(run))):
            copy.parent.mkdir(parents=True, exist_ok=True)
            return copy
        return copy if copy.exists() else path

    plain_open, plain_save = builtins.open, torch.save

    @wraps(plain_open)
    def opening(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        return plain_open(
            redirected(file, bool(set(mode) & set("wax"))), mode, *arguments, **options
        )

    @wraps(plain_save)
    def saving(obj: Any, f: Any, *arguments: Any, **options: Any) -> None:
        plain_save(obj, redirected(f, writes=True), *arguments, **options)

    builtins.open = io.open = opening  # type: ignore[assignment]
    torch.save = saving  # type: ignore[assignment]
