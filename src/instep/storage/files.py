"""Writing files that are whole or absent, whenever the process is killed."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from instep.errors import CheckpointError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal into an error with the path and the cause."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact: "
            "make room or correct the permissions, and run the same command again."
        ) from None


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_synced(partial, data)
            partial.replace(path)
            sync_folder(path.parent)
        finally:
            with suppress(OSError):
                partial.unlink()


def tensor_bytes(value: Any) -> bytes:
    # Through memory, because torch's own writer reports a full disk without its cause.
    stream = BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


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
