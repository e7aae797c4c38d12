"""Checkpoints on one disk. docs/checkpoints.md describes the format."""

import hashlib
import json
import pickle
import re
import shutil
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from instep.errors import CheckpointError, notice
from instep.run import files

FORMAT = 1
KEPT = 3
_CPU = torch.device("cpu")
_NAME = re.compile(r"(\d+)-step-(\d+)(\.damaged)?")
_MANIFEST, _SUMS = "manifest.json", "SHA256SUMS"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's bytes, which matched their checksums."""

    path: Path
    manifest: dict[str, Any]
    parts: dict[str, bytes]

    def load(self, name: str, device: torch.device = _CPU) -> Any:
        """One part, read without running its code. What was on a GPU goes to `device`."""

        def place(storage: Any, saved_on: str) -> Any:
            return storage if saved_on == "cpu" else storage.to(device=device)

        try:
            return torch.load(BytesIO(self.parts[name]), map_location=place, weights_only=True)
        except torch.OutOfMemoryError:
            raise
        except (pickle.UnpicklingError, RuntimeError, EOFError):
            raise CheckpointError(
                f"{self.path / name} holds more than tensors and plain values, so it is refused; "
                "none of its code has run. instep did not write it: remove that checkpoint."
            ) from None


class _Damaged(Exception):
    pass


class Shelf:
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

    def add(self, serial: int, manifest: dict[str, Any], parts: dict[str, bytes]) -> None:
        """Write under a hidden name, sync, and rename. Only then do older ones go."""
        path = self._path / f"{serial:06d}-step-{manifest['steps']}"
        partial = self._path / ".partial"
        parts = {_MANIFEST: files.json_bytes({"format": FORMAT, **manifest}, indent=2), **parts}
        sums = "".join(f"{_digest(data)}  {name}\n" for name, data in parts.items())
        with files.writing(path):
            try:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
                for name, data in (parts | {_SUMS: sums.encode()}).items():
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
        parts = {name.decode(): (path / name.decode()).read_bytes() for _, name in listed}
    except FileNotFoundError as error:
        raise _Damaged(f"{Path(error.filename).name} is missing") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from None
    for digest, name in listed:
        if _digest(parts[name.decode()]) != digest.decode():
            raise _Damaged(f"{name.decode()} does not match its checksum")
    if _MANIFEST not in parts:
        raise _Damaged(f"{_SUMS} is incomplete")
    manifest = json.loads(parts.pop(_MANIFEST))
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{path} has format version {manifest['format']}, and this instep reads up to "
            f"{FORMAT}. Upgrade instep."
        )
    if set(parts) != set(manifest["parts"]):
        raise _Damaged(f"{_SUMS} is incomplete")
    return Checkpoint(path, manifest, parts)
