"""Writing files that are whole or absent, whenever the process is killed."""

import errno
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from instep.errors import CheckpointError

_MAKE_ROOM = "Make room, and run the same command again."
_REMEDIES = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.EACCES: "Correct the permissions, and run the same command again.",
    errno.ENOENT: "Its folder has been deleted or moved.",
    errno.ENOTDIR: "A part of that path is a file, and not a folder.",
    errno.EEXIST: "A file is there, where a folder must be.",
    errno.ENOSYS: "A mount that cannot rename, as Mountpoint for S3, holds no run. Give its URL.",
    errno.ENAMETOOLONG: "Choose a shorter one.",
}


@contextmanager
def write_errors(path: Path | str) -> Iterator[None]:
    """Turn the system's refusal into an error with the path and the cause."""
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "")
        text = f"Cannot write {path}: {error.strerror or error}. {remedy}"
        raise CheckpointError(text.rstrip()) from None


@contextmanager
def read_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror or error}.") from None


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """What the block writes replaces the file at once, and only if the block succeeds."""
    partial = path.with_name(f".{path.name}.instep-partial")
    with write_errors(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync_folder(path.parent)
        finally:
            with suppress(OSError):
                partial.unlink()


def append_line(path: Path, line: bytes) -> None:
    """A line that a kill has cut short is ended first, so that it spoils no other."""
    with write_errors(path), path.open("a+b") as file:
        size = os.fstat(file.fileno()).st_size
        is_cut = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" + line if is_cut else line)


def json_bytes(value: Any, indent: int | None = None) -> bytes:
    """Strict JSON and a newline. NaN and the infinities become null."""
    return json.dumps(_finite(value), indent=indent).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
