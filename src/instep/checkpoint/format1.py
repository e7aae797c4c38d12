"""Checkpoint format 1, on one disk. docs/checkpoints.md describes it."""

import hashlib
import json
import pickle
import re
import shutil
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from instep.checkpoint.parts import Snapshot
from instep.device import CPU
from instep.errors import CheckpointError, UsageError, notice
from instep.storage import files

FORMAT = 1
KEPT = 3
_NAME = re.compile(r"(\d+)-step-(\d+)(\.damaged)?")
_MANIFEST, _SUMS, _SHARED, _WORKERS = "manifest.json", "SHA256SUMS", "shared.pt", "workers.pt"
# The shared keys that the file nests under "progress", and under its "position".
_PROGRESS = ("metrics", "row", "totals")
_POSITION = ("steps", "epoch", "batch", "finished", "samplers", "order")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's bytes, which matched their checksums."""

    path: Path
    manifest: dict[str, Any]
    contents: dict[str, bytes]

    def decode(self, device: torch.device) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The shared state, and each worker's own. Shared tensors from a GPU go to `device`."""
        shared = self._load(_SHARED, device)
        progress = shared.pop("progress")
        return shared | progress.pop("position") | progress, self._load(_WORKERS, CPU)

    def _load(self, name: str, device: torch.device) -> Any:
        def place(storage: Any, saved_on: str) -> Any:
            return storage if saved_on == "cpu" else storage.to(device=device)

        try:
            return torch.load(BytesIO(self.contents[name]), map_location=place, weights_only=True)
        except torch.OutOfMemoryError:
            raise
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise CheckpointError(
                f"{self.path / name} holds more than tensors and plain values, so it is refused; "
                "none of its code has run. instep did not write it: remove that checkpoint."
            ) from None


def _encode(snapshot: Snapshot, workers: list[dict[str, Any]]) -> dict[str, bytes]:
    shared = dict(snapshot.shared)
    position = {key: shared.pop(key) for key in _POSITION}
    shared["progress"] = {"position": position} | {key: shared.pop(key) for key in _PROGRESS}
    manifest = {"format": FORMAT, "steps": position["steps"], "epoch": position["epoch"]}
    manifest |= {"parts": [_SHARED, _WORKERS], **snapshot.manifest}
    return {
        _MANIFEST: files.json_bytes(manifest, indent=2),
        _SHARED: serialize(shared, "The run's state"),
        _WORKERS: serialize(workers, "A worker's state"),
    }


def serialize(value: Any, what: str) -> bytes:
    try:
        data = files.tensor_bytes(_plain(value))
        unsafe = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(BytesIO(data)))
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        unsafe = f"something that cannot be saved ({error})"
    if unsafe:
        raise UsageError(
            f"{what} holds {unsafe}, which could not be loaded without running code. Keep to "
            "tensors, numbers, strings, and lists and dicts of them."
        )
    return data


def _plain(value: Any) -> Any:
    """NumPy's scalars as Python's: a schedule that uses np.cos leaves one in the optimizer."""
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value


class _Damaged(Exception):
    """A file of the checkpoint is missing, or does not match its checksum."""


class Directory:
    """The folder `checkpoints/`. Only the holder of the run's lock may change it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._damaged: list[Path] = []

    def _entries(self) -> list[tuple[int, Path]]:
        """Every checkpoint with its serial number, the newest first."""
        found = [(_NAME.fullmatch(entry.name), entry) for entry in self._path.glob("*")]
        return sorted(((int(name[1]), entry) for name, entry in found if name), reverse=True)

    def last_serial(self) -> int:
        """0 where no checkpoint was ever completed."""
        return max((serial for serial, _ in self._entries()), default=0)

    def newest_whole(self) -> Checkpoint | None:
        """This changes nothing on disk."""
        for _, path in self._entries():
            if path.suffix:
                continue
            try:
                return _read(path)
            except _Damaged as damage:
                notice(f"the checkpoint {path} is damaged ({damage}); trying the one before it.")
                self._damaged.append(path)
        return None

    def add(self, serial: int, snapshot: Snapshot, workers: list[dict[str, Any]]) -> None:
        """Write under a hidden name, sync, and rename. Only then do older ones go."""
        path = self._path / f"{serial:06d}-step-{snapshot.shared['steps']}"
        partial = self._path / ".partial"
        contents = _encode(snapshot, workers)
        sums = "".join(f"{_digest(data)}  {name}\n" for name, data in contents.items())
        with files.writing(path):
            try:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                for name, data in (contents | {_SUMS: sums.encode()}).items():
                    files.write_synced(partial / name, data)
                files.sync_folder(partial)
                partial.rename(path)
                files.sync_folder(self._path)
                while self._damaged:
                    damaged = self._damaged.pop()
                    damaged.rename(damaged.with_suffix(".damaged"))
                for old in [entry for _, entry in self._entries() if not entry.suffix][KEPT:]:
                    # Renamed first, so that a half-deleted one never looks like a checkpoint.
                    shutil.rmtree(old.rename(partial), ignore_errors=True)
            finally:
                shutil.rmtree(partial, ignore_errors=True)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read(path: Path) -> Checkpoint:
    try:
        listed = re.findall(rb"^([0-9a-f]{64})  ([\w.-]+)\s*$", (path / _SUMS).read_bytes(), re.M)
        data = {name.decode(): (path / name.decode()).read_bytes() for _, name in listed}
    except FileNotFoundError as error:
        raise _Damaged(f"{Path(error.filename).name} is missing") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from None
    for digest, name in listed:
        if _digest(data[name.decode()]) != digest.decode():
            raise _Damaged(f"{name.decode()} does not match its checksum")
    if _MANIFEST not in data:
        raise _Damaged(f"{_SUMS} is incomplete")
    manifest = json.loads(data.pop(_MANIFEST))
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format version {manifest['format']}, and this instep reads up to "
            f"{FORMAT}. Upgrade instep."
        )
    if set(data) != set(manifest["parts"]):
        raise _Damaged(f"{_SUMS} is incomplete")
    return Checkpoint(path, manifest, data)
