"""Writing format 2. Each worker writes its draft, and the writer of each disk commits them.

A *disk* is the workers that see the same run folder, and its *writer* is the first of them.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from operator import or_
from typing import Any, NamedTuple, TypeVar

from instep.checkpoint import manifest, pieces
from instep.checkpoint.catalog import DATA, Catalog, Entry
from instep.checkpoint.draft import OWN, SHARED, Draft, Rows, Table
from instep.checkpoint.keep import Keep
from instep.checkpoint.manifest import CHECKPOINTS, checksum
from instep.checkpoint.pieces import Piece, Place
from instep.checkpoint.reading import Reader
from instep.comm.collectives.failures import each_on_its_own
from instep.comm.collectives.group import Group
from instep.errors import CheckpointError, UsageError
from instep.storage import tensor_files
from instep.storage.run_folder import RunFolder
from instep.storage.tensor_files import TensorType
from instep.tensors.memory import raw

T = TypeVar("T")
#: The manifest's entry for each file, by name.
Files = dict[str, dict[str, Any]]

_CALL = "checkpoint"
# The timeline has every worker's report up to this many, and beyond that the busiest workers'.
_MOST_REPORTS = 64
_READ_AGAIN_BYTES = 2 << 30


class _Task(NamedTuple):
    """What a disk's writer tells each of its workers."""

    #: Of that worker's pieces, by identity.
    places: dict[str, Place]
    new: dict[str, list[Piece]]
    #: The last checkpoint's files that serve it again.
    kept: Files


class _Written(NamedTuple):
    """What a worker tells the writers once its files are on its disk."""

    files: Files
    own_document: str
    shared_pieces: list[tuple[str, dict[str, Any]]]
    for_all_disks: set[str]
    report: dict[str, Any]


class DraftWriter:
    """Each worker has one. It may run in the background, so it talks in a group of its own."""

    def __init__(self, group: Group, folder: RunFolder, catalog: Catalog, keep: Keep) -> None:
        self._group, self._folder, self._catalog, self._keep = group, folder, catalog, keep
        #: On a disk's writer: the last checkpoint's pieces there, and its files.
        self._places: dict[str, Place] = {}
        self._files: Files = {}
        self._last: dict[str, Any] = {}
        #: When each of those files was last read and found whole, by the count of saves.
        self._read_at: dict[str, int] = {}
        self._saves = 0

    def remember(self, table: Table, described: dict[str, Any], on_this_disk: set[str]) -> None:
        """The checkpoint that was resumed from, whose unchanged tensors need no writing."""
        self._files, self._last = described.get("files", {}), described
        for entry in table.values():
            whole = TensorType(tensor_files.DTYPES[entry["dtype"]], tuple(entry["shape"]))
            for piece in (each for each in entry["pieces"] if each["file"] in on_this_disk):
                type_ = pieces.type_of(whole, range(*piece["rows"]))
                place = Place(piece["file"], piece["key"])
                self._places[pieces.identity(piece["xxh128"], type_)] = place

    def write(self, draft: Draft, entry: Entry, stem: str) -> None:
        """Every worker must call it. `stem` begins the names of the new files.

        1. Each worker hashes its pieces, and its disk's writer says which are not there yet.
        2. Each writes those, and its own document.
        3. The writers add the manifest, which commits the checkpoint, and then prune.
        """
        folder, on_disk, name = self._folder, self._group.among(self._folder.disk), entry.name
        listed, present = self._on_each(lambda: self._hash_pieces(draft))
        places: dict[str, Place] = {}
        by_rank: dict[int, _Written] = {}

        def lay_out(by_worker: list[list[Piece]]) -> list[_Task]:
            theirs = dict(zip(folder.disk, by_worker, strict=True))
            for file in self._damaged(
                {p.identity: p.nbytes for each in by_worker for p in each}, present
            ):
                del present[file]
            found, new = pieces.lay_out(theirs, self._places, present, stem)
            places.update(found)
            own = [{piece.identity: found[piece.identity] for piece in each} for each in by_worker]
            kept = [{f: self._files[f] for f, _ in each.values() if f in present} for each in own]
            return list(map(_Task, own, new.values(), kept))

        task = on_disk.through_first(_CALL, listed, lay_out)
        try:
            mine = self._on_each(lambda: self._write_files(draft, task, stem))
            on_disk.through_first(
                _CALL, mine, lambda all_: by_rank.update(zip(folder.disk, all_, strict=True))
            )
            if len(folder.disks) > 1:
                self._share_between_disks(by_rank, present)
            written = [by_rank[rank] for rank in sorted(by_rank)]
            first = self._on_each(lambda: self._describe(draft, written))
            if len(folder.disks) > 1 and folder.is_writer:
                first = self._writers().broadcast(_CALL, first)
            self._on_writers(lambda: self._commit(name, stem, first[0], first[1], written))
        except (CheckpointError, UsageError):
            self._on_writers(lambda: self._catalog.discard(stem, name))
            raise
        self._places, self._files = places, _files_of(written)
        # Only now that every disk has this one.
        self._on_writers(lambda: self._catalog.prune(self._keep, entry))

    def _damaged(self, wanted: dict[str, int], present: dict[str, int]) -> list[str]:
        """Of the files that this save would use again, those that no longer hold their pieces.

        A large frozen model's are read in turn, the one that has waited longest first.
        """
        reused: dict[str, dict[str, int]] = defaultdict(dict)
        for identity, size in wanted.items():
            if (place := self._places.get(identity)) and place.file in present:
                reused[place.file][place.key] = size
        self._saves, damaged = self._saves + 1, []
        self._read_at = {file: self._read_at.get(file, 0) for file in reused}
        reader, room = (
            Reader(self._folder.files, self._last, self._folder.location),
            _READ_AGAIN_BYTES,
        )
        for file in sorted(reused, key=self._read_at.__getitem__):
            if room > 0:
                room, self._read_at[file] = room - sum(reused[file].values()), self._saves
                try:
                    reader.verify([file], reused[file])
                except CheckpointError:
                    damaged.append(file)
        return damaged

    def _on_each(self, action: Callable[[], T]) -> T:
        return each_on_its_own(self._group, _CALL, action)

    def _on_writers(self, action: Callable[[], None]) -> None:
        self._on_each(lambda: action() if self._folder.is_writer else None)

    def _writers(self) -> Group:
        return self._group.among([disk[0] for disk in self._folder.disks])

    def _share_between_disks(self, by_rank: dict[int, _Written], present: dict[str, int]) -> None:
        """Afterwards a writer knows of all workers' files, and has those that a resume needs."""
        held = {*present, *_files_of(list(by_rank.values()))}
        if self._folder.is_writer:
            by_rank |= self._writers().combine(_CALL, by_rank, or_)
        wanted = {file for each in by_rank.values() for file in each.for_all_disks}
        paths = [{f"{CHECKPOINTS}/{file}" for file in files} for files in (wanted, held)]
        self._folder.copy_between_disks(self._group, *paths)

    def _describe(self, draft: Draft, written: list[_Written]) -> Any:
        """On worker 0, the manifest's values and the shared document."""
        if self._group.index:
            return None
        table = _joined(draft.tables[SHARED], written)
        return draft.snapshot.manifest, _document(draft.states[SHARED], table)

    def _hash_pieces(self, draft: Draft) -> tuple[list[Piece], dict[str, int]]:
        """This worker's pieces, and on a writer the sizes of the last checkpoint's files."""
        for rows in draft.held:
            assert rows.data is not None
            rows.checksum = checksum(raw(rows.data))
        present = {}
        if self._folder.is_writer:
            self._folder.verify_lock()
            sizes = self._catalog.data_sizes(self._files)
            present = {
                f: sizes[f] for f, was in self._files.items() if sizes.get(f) == was["bytes"]
            }
        return [rows.piece for rows in draft.held], present

    def _write_files(self, draft: Draft, task: _Task, stem: str) -> _Written:
        places, new, files = task.places, task.new, dict(task.kept)
        by_key = {rows.piece.key: rows for rows in draft.held}
        for key in by_key.keys() - {piece.key for listed in new.values() for piece in listed}:
            by_key[key].data = None
        for file, listed in new.items():
            files[file] = self._write_tensors(file, {each.key: by_key[each.key] for each in listed})
        own, shared_pieces, for_all = f"{stem}-worker-{self._group.index}.json", [], set()
        for rows in draft.held:
            file, key = places[rows.piece.identity]
            piece = {"rows": [rows.rows.start, rows.rows.stop], "file": file, "key": key}
            piece["xxh128"] = rows.checksum
            if rows.document == OWN:
                draft.tables[OWN][rows.name]["pieces"].append(piece)
            else:
                shared_pieces.append((rows.name, piece))
            if rows.is_for_all_disks:
                for_all.add(file)
        files[own] = self._write_document(own, _document(draft.states[OWN], draft.tables[OWN]))
        return _Written(files, own, shared_pieces, for_all | {own}, draft.snapshot.report)

    def _write_tensors(self, file: str, held: dict[str, Rows]) -> dict[str, Any]:
        types = tensor_files.widest_first({key: rows.type for key, rows in held.items()})
        header, parts = tensor_files.safetensors_header(types), []
        for rows in (held[key] for key in types):
            assert rows.data is not None
            parts.append(raw(rows.data))
            rows.data = None
        self._folder.files.write(f"{CHECKPOINTS}/{file}", header, *parts)
        size = len(header) + sum(map(len, parts))
        return {"bytes": size, "header_bytes": len(header), "xxh128": checksum(header)}

    def _write_document(self, file: str, data: bytes) -> dict[str, Any]:
        self._folder.files.write(f"{CHECKPOINTS}/{file}", data)
        return {"bytes": len(data), "xxh128": checksum(data)}

    def _commit(
        self,
        name: str,
        stem: str,
        described: dict[str, Any],
        shared: bytes,
        written: list[_Written],
    ) -> None:
        folder, document = self._folder, f"{stem}-shared.json"
        files = _files_of(written)
        files[document] = self._write_document(document, shared)
        sizes = self._catalog.data_sizes(files)
        for rank in folder.disk:
            if lost := [f for f in written[rank].files if sizes.get(f) != files[f]["bytes"]]:
                raise CheckpointError(
                    f"Worker {rank} wrote {folder.location}/{CHECKPOINTS}/{lost[0]}, and worker "
                    f"{folder.disk[0]} does not find it. It was deleted, or they do not share "
                    "that folder."
                )
        folder.upload_logs()
        own = [each.own_document for each in written]
        whole = {**described, "shared": document, "own": own, "files": files}
        # From here on the checkpoint counts.
        folder.files.add_folder(f"{CHECKPOINTS}/{name}", manifest.NAME, manifest.encode(whole))
        self._last = whole
        reports: list[dict[str, Any]] = [
            each.report | {"rank": rank} for rank, each in enumerate(written)
        ]
        if len(reports) > _MOST_REPORTS:
            reports = sorted(reports, key=lambda each: each["seconds"]["waiting"])[:_MOST_REPORTS]
        folder.add_event("checkpoint", step=described["steps"], workers=reports)


def new_stem(serial: int, token: str) -> str:
    """With a token, no file of another attempt can be taken for one of this."""
    return f"{DATA}/{serial:06d}-{token}"


def _files_of(written: list[_Written]) -> Files:
    return {file: stated for each in written for file, stated in each.files.items()}


def _joined(table: Table, written: list[_Written]) -> Table:
    for name, piece in (each for theirs in written for each in theirs.shared_pieces):
        if name in table:
            table[name]["pieces"].append(piece)
    for name, entry in table.items():
        unique = {(*each["rows"], each["file"]): each for each in entry["pieces"]}
        entry["pieces"] = list(unique.values())
        spans = [range(*each["rows"]) for each in entry["pieces"]]
        if all(entry["shape"]) and pieces.covering(spans, pieces.all_rows(entry["shape"])) is None:
            raise UsageError(
                f"{name} is a shard that only some workers hold, so no checkpoint can have it "
                "whole. Copy a sharded model's tensors on every worker, not under "
                "`if world.is_main`."
            )
    return table


def _document(state: Any, table: Table) -> bytes:
    return json.dumps({"state": state, "tensors": table}, separators=(",", ":")).encode()
