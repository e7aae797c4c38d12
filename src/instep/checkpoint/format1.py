"""Reading checkpoint format 1: two files of `torch.save`, which hold everything."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import torch

from instep.checkpoint import manifest
from instep.checkpoint.encoding import load_torch
from instep.checkpoint.manifest import CHANGED, CHECKPOINTS, MISSING, Damaged
from instep.device import CPU
from instep.storage.folder import Folder

_SUMS, _SHARED, _WORKERS = "SHA256SUMS", "shared.pt", "workers.pt"
FILES = (_SUMS, _SHARED, _WORKERS, manifest.NAME)


@dataclass(frozen=True)
class Contents:
    """A checkpoint's bytes, which matched their checksums."""

    where: str
    files: dict[str, bytes]

    def shared(self, device: torch.device) -> dict[str, Any]:
        shared = load_torch(self.files[_SHARED], device, f"{self.where}/{_SHARED}")
        progress = shared.pop("progress")
        return shared | progress.pop("position") | progress

    def workers(self) -> list[dict[str, Any]]:
        return load_torch(self.files[_WORKERS], CPU, f"{self.where}/{_WORKERS}")


def read(folder: Folder, name: str) -> Contents:
    files = {}
    for file in FILES:
        if (data := folder.read(f"{CHECKPOINTS}/{name}/{file}")) is None:
            raise Damaged(f"{name}/{file}", MISSING)
        files[file] = data
    listed = re.findall(rb"^([0-9a-f]{64})  ([\w.-]+)\s*$", files[_SUMS], re.M)
    sums = {file.decode(): digest.decode() for digest, file in listed}
    for file in FILES[1:]:
        if file not in sums:
            raise Damaged(f"{name}/{_SUMS}", "is incomplete")
        if hashlib.sha256(files[file]).hexdigest() != sums[file]:
            raise Damaged(f"{name}/{file}", CHANGED)
    return Contents(f"{folder.location}/{CHECKPOINTS}/{name}", files)
