"""Reading format 2: only the rows that are asked for, each checked against its checksum."""

import json
import threading
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from instep.checkpoint import encoding, pieces
from instep.checkpoint.encoding import Stored
from instep.checkpoint.manifest import CHANGED, CHECKPOINTS, MISSING, Damaged, checksum
from instep.storage import tensor_files
from instep.storage.folder import Folder
from instep.tensors import shards
from instep.tensors.memory import host_memory, raw

_THREADS = 4


class _Read(NamedTuple):
    """One piece, and the rows of a tensor that it helps to fill."""

    piece: dict[str, Any]
    stored: Stored
    rows: range


class Reader:
    def __init__(self, folder: Folder, manifest: dict[str, Any], where: str) -> None:
        self._folder, self.manifest, self._where = folder, manifest, where
        self._documents: list[dict[str, Any]] = []

    def document(self, file: str) -> dict[str, Any]:
        data = self._folder.read(f"{CHECKPOINTS}/{file}")
        if data is None or checksum(data) != self.manifest["files"][file]["xxh128"]:
            raise Damaged(file, MISSING if data is None else CHANGED)
        return json.loads(data)

    def plan(
        self, wanted: Iterable[Stored], near: Container[str] = (), far: Container[str] = ()
    ) -> dict[str, list[_Read]]:
        """What to read from each file. Of a piece's copies, one in `near` is best, then `far`."""
        reads = defaultdict(list)
        for stored in dict.fromkeys(wanted):
            rows = _rows(stored)
            if not rows or not stored.type.nbytes:
                continue
            # Each disk has cut a replicated tensor alike, so its pieces can stand in for another's.
            by_distance = sorted(
                stored.entry["pieces"], key=lambda p: (p["file"] not in near, p["file"] not in far)
            )
            chosen = pieces.covering([range(*piece["rows"]) for piece in by_distance], rows)
            if chosen is None:
                raise Damaged(self.manifest["shared"], f"lacks rows of {stored.tag}")
            for index in chosen:
                reads[by_distance[index]["file"]].append(_Read(by_distance[index], stored, rows))
        return reads

    def fill(self, state: Any, reads: dict[str, list[_Read]], device: torch.device) -> Any:
        """`state`, with the value of each `Stored` in it. `reads` is the plan for those."""
        tensors = _Tensors()
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(lambda file: self._read(file, reads[file], tensors), reads))
        values = {
            each: each.value(tensors.of(each), device, self._where)
            for each in encoding.stored_in(state)
        }
        return encoding.replace_leaves(
            state, lambda leaf: values[leaf] if isinstance(leaf, Stored) else leaf
        )

    def value(self, state: Any, near: Container[str]) -> Any:
        """A part of the state, whole and on the CPU."""
        return self.fill(state, self.plan(encoding.stored_in(state), near), torch.device("cpu"))

    def verify(
        self,
        files: Container[str],
        keys: Container[str] | None = None,
        whole: set[Any] | None = None,
    ) -> None:
        """Check the pieces in those files, or those with these keys, with one in memory at a time.

        `whole` has the pieces that need no reading, and gains those that were read.
        """
        whole = set() if whole is None else whole
        self._documents = self._documents or list(
            map(self.document, [self.manifest["shared"], *self.manifest["own"]])
        )
        for name, entry in (each for found in self._documents for each in found["tensors"].items()):
            for piece in (each for each in entry["pieces"] if each["file"] in files):
                place = piece["file"], piece["key"], piece["xxh128"]
                if place not in whole and (keys is None or piece["key"] in keys):
                    rows, stored = range(*piece["rows"]), Stored(entry, {"$tensor": name})
                    tensors = _Tensors()
                    tensors.made[stored] = host_memory(*pieces.type_of(stored.type, rows))
                    self._read(piece["file"], [_Read(piece, stored, rows)], tensors)
                    whole.add(place)

    def _read(self, file: str, reads: Sequence[_Read], tensors: "_Tensors") -> None:
        name, stated = f"{CHECKPOINTS}/{file}", self.manifest["files"][file]
        size, header = self._folder.size(name), bytearray(stated["header_bytes"])
        is_there = size == stated["bytes"] and self._folder.read_into(
            name, [(0, memoryview(header))]
        )
        if not is_there or checksum(header) != stated["xxh128"]:
            raise Damaged(file, MISSING if size is None else CHANGED)
        offsets = tensor_files.offsets_in(bytes(header))
        reads = self._map(file, reads, offsets, tensors)
        buffers = [_buffer(read, tensors.of(read.stored)) for read in reads]
        spans = [
            (offsets[read.piece["key"]], raw(buffer))
            for read, buffer in zip(reads, buffers, strict=True)
        ]
        if not self._folder.read_into(name, spans):
            raise Damaged(file, MISSING)
        for read, buffer, (_, data) in zip(reads, buffers, spans, strict=True):
            if checksum(data) != read.piece["xxh128"]:
                raise Damaged(file, CHANGED)
            start, stop = read.piece["rows"]
            if start < read.rows.start or read.rows.stop < stop:
                low, high = max(start, read.rows.start), min(stop, read.rows.stop)
                into = tensors.of(read.stored)[low - read.rows.start : high - read.rows.start]
                into.copy_(buffer[low - start : high - start])

    def _map(
        self, file: str, reads: Sequence[_Read], offsets: dict[str, int], tensors: "_Tensors"
    ) -> list[_Read]:
        """Take the tensors that lie whole in this file as they are. Returns the other reads."""
        by_tensor = defaultdict(list)
        for read in reads:
            by_tensor[read.stored].append(read)
        wanted = [each for each in by_tensor if each.is_copied and each.like is None]
        memory = self._folder.mapped(f"{CHECKPOINTS}/{file}") if wanted else None
        for stored in wanted if memory else ():
            ends = [offsets[by_tensor[stored][0].piece["key"]]]
            for piece, _, _ in by_tensor[stored]:
                if offsets[piece["key"]] == ends[-1]:
                    ends.append(
                        ends[-1] + pieces.type_of(stored.type, range(*piece["rows"])).nbytes
                    )
            if memory and ends[-1] - ends[0] == stored.type.nbytes:
                for read, (start, stop) in zip(by_tensor.pop(stored), pairwise(ends), strict=True):
                    if checksum(memory[start:stop]) != read.piece["xxh128"]:
                        raise Damaged(file, CHANGED)
                whole = torch.frombuffer(memory[ends[0] : ends[-1]], dtype=stored.type.dtype)
                tensors.made[stored] = whole.view(stored.shape)
        return [read for left in by_tensor.values() for read in left]


class _Tensors:
    """The memory for each, made by whichever thread first needs it."""

    def __init__(self) -> None:
        self.made: dict[Stored, torch.Tensor] = {}
        self._locks: dict[Stored, threading.Lock] = {}

    def of(self, stored: Stored) -> torch.Tensor:
        with self._locks.setdefault(stored, threading.Lock()):
            if stored not in self.made:
                self.made[stored] = host_memory(*pieces.type_of(stored.type, _rows(stored)))
        return self.made[stored]


def _rows(stored: Stored) -> range:
    if stored.like is None:
        return pieces.all_rows(stored.shape)
    return shards.rows(stored.like, stored.shape[0])


def _buffer(read: _Read, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's own memory, unless the piece has rows that are not wanted."""
    start, stop = read.piece["rows"]
    if start < read.rows.start or read.rows.stop < stop:
        return host_memory(*pieces.type_of(read.stored.type, range(start, stop)))
    return tensor[start - read.rows.start : stop - read.rows.start] if tensor.ndim else tensor


class WorkerStates(Sequence[dict[str, Any]]):
    """Each is read when it is asked for."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._files = reader, reader.manifest["own"]

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, rank: Any) -> Any:
        return encoding.decode(self._reader.document(self._files[rank]))
