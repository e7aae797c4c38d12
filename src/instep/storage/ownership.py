"""The one rule for files: instep replaces or removes only what it wrote.

Each kind of file is known by a mark or by its form, so the rule holds in a folder that was copied
and needs no record of its own. A file that is not known is somebody else's.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from instep.errors import CheckpointError
from instep.storage.folder import Data, Folder, Lock, Span

#: A safetensors file has it in its metadata, a zip file as its comment, and a page in its head.
MARK = "written by instep"
#: Another program's JSON file ends in this, since it could carry a key into files of its own.
BLANK_MARK = b"\n \t \t\t \n"
_ENDS = 512
_PIECES = re.compile(
    r"checkpoints/data/\.?\d{6,}-[0-9a-f]{8}-(shared|worker(-\d+)+)\.(json|safetensors)"
    r"(\.(instep-)?partial)?"
)
_A_CHECKPOINT = re.compile(r"checkpoints/\d{6,}-step-\d+(\.damaged)?")
_IN_A_CHECKPOINT = re.compile(rf"{_A_CHECKPOINT.pattern}/(.+)")
_FORMAT_1 = ("SHA256SUMS", "shared.pt", "workers.pt")
_RUN_FILES = ("run.json", "metrics.jsonl", "timeline.jsonl", "checkpoints/rewinds.json")


class NotOurs(CheckpointError):
    """A file that instep did not write is in the way."""


class OwnedFolder:
    """A `Folder` whose every write and removal keeps the rule, and a lease if it has one."""

    def __init__(self, plain: Folder) -> None:
        #: For the user's own files.
        self.plain, self.location, self.is_local = plain, plain.location, plain.is_local
        self._lock = plain.lock()

    def is_free(self, name: str) -> bool:
        """Whether there is no such file, or one that instep wrote."""
        if _PIECES.fullmatch(name) or (size := self.plain.size(name)) is None:
            return True
        if name.startswith("checkpoints/data/"):  # Such as the user's copy of a piece.
            return False
        if _A_CHECKPOINT.fullmatch(name):  # Only as a folder that has lost all its files.
            return f"{name.partition('/')[2]}/" in self.plain.sizes("checkpoints")
        if inner := _IN_A_CHECKPOINT.fullmatch(name):
            head = self._ends(f"{name.removesuffix(inner[2])}manifest.json")[0]
            is_manifest = bool(re.search(rb'"xxh128"|"instep"|"facts"|"disks"|"parts"', head))
            return is_manifest and inner[2] in ("manifest.json", *_FORMAT_1)
        head, tail = self._ends(name, size)
        if MARK.encode() in head + tail or tail.endswith(BLANK_MARK):
            return True
        if name.endswith(".jsonl"):
            is_a_log = re.match(rb'\{"(step|event)": |\0|$', head) is not None
            return is_a_log and self._holds_a_run()
        if name.endswith(".json"):
            return self._is_ours(name)
        # Before there were marks, torch's files had this root, and safetensors this header.
        is_unmarked = b"archive/data.pkl" in head or b'{"__metadata__":{"format":"pt"},' in head
        described = self._json("run.json") if is_unmarked or b"model/data.pkl" in head else {}
        is_streamed = (
            b"model/data.pkl" in head and b"model/version" in tail and b".data/" not in tail
        )
        return (is_unmarked or is_streamed) and "settings" in described and "marks" not in described

    def free_name(self, name: str) -> str:
        """`name`, or where a file of somebody else's has it, one beside it."""
        stem, _, suffix = name.rpartition(".")
        return name if self.is_free(name) else self.free_name(f"{stem}.instep.{suffix}")

    def require_room_for_a_run(self) -> None:
        for name in _RUN_FILES:
            self.require_free(name)

    def _holds_a_run(self) -> bool:
        if self._is_ours("run.json"):
            return True
        return any(
            _PIECES.fullmatch(f"checkpoints/{n}") or n.endswith("/SHA256SUMS")
            for n in self.plain.sizes("checkpoints")
        )

    def _is_ours(self, name: str) -> bool:
        found = self._json(name)
        if isinstance(found, list):  # The rewinds.
            return all(isinstance(each, dict) and {"to", "last"} <= each.keys() for each in found)
        is_run = isinstance(found.get("settings"), dict) and "global_batch" in found["settings"]
        return is_run or {"fingerprint", "samples_per_second"} <= found.keys()

    def _json(self, name: str) -> Any:
        with suppress(ValueError):
            if isinstance(found := json.loads(self.plain.read(name) or b""), dict | list):
                return found
        return {}

    def _ends(self, name: str, size: int | None = None) -> tuple[bytes, bytes]:
        size = (self.plain.size(name) or 0) if size is None else size
        head, tail = (bytearray(min(size, _ENDS)) for _ in range(2))
        if size:
            self.plain.read_into(name, [(0, memoryview(head))])
            self.plain.read_into(name, [(size - len(tail), memoryview(tail))])
        return bytes(head), bytes(tail)

    def require_free(self, name: str) -> None:
        if not self.is_free(name):
            raise NotOurs(
                f"{self.location}/{name} is a file that instep did not write, so it is not "
                "replaced. Move or delete it, or give another place."
            )

    def write(self, name: str, *parts: Data) -> None:
        self.require_free(name)
        self._lock.verify()
        self.plain.write(name, *parts)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        self.require_free(name)
        with self.plain.writing(name) as file:
            yield file
            self._lock.verify()  # The file takes its place only now.

    def add_folder(self, name: str, file: str, data: bytes) -> None:
        self.require_free(f"{name}/{file}")
        self._lock.verify()
        self.plain.add_folder(name, file, data)

    def rename(self, name: str, new_name: str) -> None:
        """What is not instep's stays where it is."""
        self._lock.verify()
        inside = [f"{name}/{each}" for each in self.plain.sizes(name) if not each.endswith("/")]
        if all(map(self.is_free, inside or [name])) and self.plain.size(new_name) is None:
            self.plain.rename(name, new_name)

    def remove(self, names: Sequence[str]) -> None:
        """What is not instep's stays, and so does the folder that holds it."""
        ours = []
        for name in names:
            inside = (
                [] if _PIECES.fullmatch(name) else [f"{name}/{n}" for n in self.plain.sizes(name)]
            )
            free = [each for each in inside or [name] if self.is_free(each)]
            ours += [name] if inside and free == inside else free
        if ours:
            self._lock.verify()
            self.plain.remove(ours)

    def create(self) -> None:
        self.plain.create()

    def read(self, name: str) -> bytes | None:
        return self.plain.read(name)

    def read_into(self, name: str, spans: Sequence[Span]) -> bool:
        return self.plain.read_into(name, spans)

    def mapped(self, name: str) -> memoryview | None:
        return self.plain.mapped(name)

    def size(self, name: str) -> int | None:
        return self.plain.size(name)

    def sizes(self, name: str) -> dict[str, int]:
        return self.plain.sizes(name)

    def lock(self) -> Lock:
        return self._lock
