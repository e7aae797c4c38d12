"""The file that commits a checkpoint, and the checksums that lead from it to every byte."""

import json
from contextlib import suppress
from typing import Any

import xxhash

from instep.errors import CheckpointError
from instep.storage import files
from instep.storage.folder import Data

FORMAT = 2
NAME = "manifest.json"
#: The folder of all checkpoints. A manifest names its files from there.
CHECKPOINTS = "checkpoints"
_UNSET = "0" * 32


class Damaged(CheckpointError):
    """Takes a file's name from `checkpoints/`, and what is wrong with the file."""

    @property
    def file(self) -> str:
        return self.args[0]

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]} {self.args[1]}"


MISSING, CHANGED = "is missing", "does not match its checksum"


def checksum(data: Data) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def encode(manifest: dict[str, Any]) -> bytes:
    """Its own checksum is taken while zeros stand in that field."""
    data = files.json_bytes({"format": FORMAT, "xxh128": _UNSET, **manifest}, indent=2)
    return data.replace(_UNSET.encode(), checksum(data).encode(), 1)


def decode(data: bytes | None, name: str, where: str) -> dict[str, Any]:
    """Of the checkpoint `name`, in any format. Format 1's checksum is in another file."""
    if data is None:
        raise Damaged(f"{name}/{NAME}", MISSING)
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        manifest = json.loads(data)
        if manifest["format"] > FORMAT:
            raise CheckpointError(
                f"{where} has format version {manifest['format']}, and this instep reads up to "
                f"{FORMAT}. Upgrade instep."
            )
        if manifest["format"] == 1 and "parts" in manifest:
            return dict(manifest)
        stated = manifest["xxh128"]
        if checksum(data.replace(stated.encode(), _UNSET.encode(), 1)) == stated:
            return dict(manifest)
    raise Damaged(f"{name}/{NAME}", CHANGED)
