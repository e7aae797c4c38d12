"""Writing format 2. `Draft` takes a worker's part of a snapshot, and `Writer` commits the parts."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from instep import shards
from instep.checkpoint import manifest, pieces
from instep.checkpoint.catalog import DATA, Catalog
from instep.checkpoint.encoding import Encoder
from instep.checkpoint.keep import Keep
from instep.checkpoint.manifest import CHECKPOINTS, checksum
from instep.checkpoint.parts import Snapshot
from instep.checkpoint.pieces import Piece, Place
from instep.checkpoint.staging import Staging
from instep.comm.group import Group
from instep.errors import CheckpointError, UsageError
from instep.memory import raw
from instep.storage import tensor_files
from instep.storage.run_folder import RunFolder, on_all
from instep.storage.tensor_files import TensorType

_SHARED, _OWN = "shared", "own"
#: A document's entry for each tensor, by name.
Table = dict[str, dict[str, Any]]
#: The manifest's entry for each file, by name.
Files = dict[str, dict[str, Any]]


@dataclass
class _Rows:
    """A piece that this worker holds."""

    document: str
    name: str
    section: str
    rows: range
    type: TensorType
    data: torch.Tensor | None
    #: No worker of another disk has it, and a resume there would need it.
    is_for_all_disks: bool
    checksum: str = ""

    @property
    def piece(self) -> Piece:
        key = f"{self.document}/{self.name}[{self.rows.start}:{self.rows.stop}]"
        identity = pieces.identity(self.checksum, self.type)
        return Piece(identity, key, self.section, self.type.nbytes)


class Draft:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._encoders = {_SHARED: Encoder("The run's state"), _OWN: Encoder("A worker's state")}
        self.states = {
            _SHARED: self._encoders[_SHARED].encode(snapshot.shared),
            _OWN: self._encoders[_OWN].encode(snapshot.own),
        }
        self.tables: dict[str, Table] = {}
        for document, encoder in self._encoders.items():
            self.tables[document] = {name: _entry(each) for name, each in encoder.tensors.items()}
        shared = self._encoders[_SHARED]
        self._alike = {
            name: TensorType.of(tensor)
            for name, tensor in shared.tensors.items()
            if shared.sections[name] in snapshot.alike and not shards.is_shard(tensor)
        }
        #: If it is equal on all workers, they can divide the tensors that are alike.
        self.outline = checksum(repr(self._alike).encode())
        self.held: list[_Rows] = []

    def take(self, rank: int, disk: list[int], divides: bool, staging: Staging | None) -> None:
        """Keep this worker's rows. As a copy in `staging`, so that training may go on."""
        alike = self._alike if divides else {}
        cuts = [(k, r) for k, t in alike.items() for r in pieces.cut(t, pieces.all_rows(t.shape))]
        sizes = [pieces.type_of(alike[name], rows).nbytes for name, rows in cuts]
        mine = defaultdict(list)
        for (name, rows), owner in zip(cuts, pieces.owners(sizes, len(disk)), strict=True):
            if disk[owner] == rank:
                mine[name].append(rows)
        for document, encoder in self._encoders.items():
            for name, tensor in encoder.tensors.items():
                whole, is_shard = TensorType.of(tensor), shards.is_shard(tensor)
                held = (
                    shards.rows(tensor, len(tensor)) if is_shard else pieces.all_rows(whole.shape)
                )
                values = shards.local(tensor) if is_shard else shards.whole(tensor, "checkpoint")
                assert values is not None
                is_divided = document == _SHARED and name in alike
                spans = mine[name] if is_divided else pieces.cut(whole, held)
                if document == _SHARED and rank and not is_divided and not is_shard:
                    continue
                section = _OWN if document == _OWN else encoder.sections[name]
                for rows in spans:
                    first = rows.start - held.start
                    data = (values[first : first + len(rows)] if values.ndim else values).detach()
                    type_, alone = pieces.type_of(whole, rows), not is_divided and not is_shard
                    self.held.append(_Rows(document, name, section, rows, type_, data, alone))
        if staging:
            _copy(self.held, staging)
        # The live tensors, and any copies that the parts made, are not needed any more.
        self._encoders, self.snapshot.shared, self.snapshot.own = {}, {}, {}


def _entry(tensor: torch.Tensor) -> dict[str, Any]:
    entry = {"dtype": tensor_files.DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
    marks = {"sharded": shards.is_shard(tensor), "gpu": not tensor.is_cpu}
    return entry | {mark: True for mark in marks if marks[mark]} | {"pieces": []}


def _copy(held: Sequence[_Rows], staging: Staging) -> None:
    """Tied weights are copied once."""
    same: dict[Any, tuple[torch.Tensor, list[_Rows]]] = {}
    for rows in held:
        data = rows.data
        assert data is not None
        key = data.data_ptr(), rows.type, data.stride(), data.is_conj(), data.is_neg()
        same.setdefault(key, (data, []))[1].append(rows)
    copies = staging.tensors([TensorType.of(data) for data, _ in same.values()])
    for (data, users), copy in zip(same.values(), copies, strict=True):
        copy.copy_(data)
        for rows in users:
            rows.data = copy


class _Written(NamedTuple):
    """What a worker tells the others once its files are on its disk."""

    files: Files
    own_document: str
    shared_pieces: list[tuple[str, dict[str, Any]]]
    for_all_disks: set[str]
    report: dict[str, Any]


class Writer:
    """It may run in the background, so it talks through a group of its own."""

    def __init__(self, group: Group, folder: RunFolder, catalog: Catalog, keep: Keep) -> None:
        self._group, self._folder, self._catalog, self._keep = group, folder, catalog, keep
        #: The last checkpoint's pieces on this disk, and its files.
        self._places: dict[str, Place] = {}
        self._files: Files = {}

    def remember(self, table: Table, files: Files, on_this_disk: set[str]) -> None:
        """The checkpoint that was resumed from, whose unchanged tensors need no writing."""
        self._files = files
        for entry in table.values():
            whole = TensorType(tensor_files.DTYPES[entry["dtype"]], tuple(entry["shape"]))
            for piece in (each for each in entry["pieces"] if each["file"] in on_this_disk):
                type_ = pieces.type_of(whole, range(*piece["rows"]))
                place = Place(piece["file"], piece["key"])
                self._places[pieces.identity(piece["xxh128"], type_)] = place

    def write(self, draft: Draft, name: str, stem: str) -> None:
        """Every worker must call it. `stem` begins the names of the new files."""
        folder, group = self._folder, self._group
        listed, present = zip(*self._on_all(lambda: self._list(draft)), strict=True)
        by_rank = {rank: listed[rank] for rank in folder.disk}
        places, new = pieces.lay_out(by_rank, self._places, present[folder.disk[0]], stem)
        try:
            written = self._on_all(lambda: self._write_files(draft, places, new[group.index], stem))
            if len(folder.disks) > 1:
                wanted = {f"{CHECKPOINTS}/{f}" for each in written for f in each.for_all_disks}
                held = {
                    disk[0]: {f"{CHECKPOINTS}/{f}" for r in disk for f in written[r].files}
                    | {f"{CHECKPOINTS}/{f}" for f in present[disk[0]]}
                    for disk in folder.disks
                }
                folder.copy_between_disks(group, dict.fromkeys(held, wanted), held)
            table = _joined(draft.tables[_SHARED], written) if group.index == 0 else {}
            shared = _document(draft.states[_SHARED], table) if group.index == 0 else None
            described = draft.snapshot.manifest
            if len(folder.disks) > 1:
                described, shared = group.broadcast("checkpoint", (described, shared))
            self._on_writers(lambda: self._commit(name, stem, described, shared, written))
        except CheckpointError:
            self._on_writers(lambda: self._catalog.discard(stem, name))
            raise
        self._places, self._files = places, _files_of(written)
        # Only now that every disk has this one.
        self._on_writers(lambda: self._catalog.prune(self._keep))

    def _on_all(self, action: Any) -> list[Any]:
        return on_all(self._group, "checkpoint", action)

    def _on_writers(self, action: Any) -> None:
        self._on_all(lambda: action() if self._folder.is_writer else None)

    def _list(self, draft: Draft) -> tuple[list[Piece], dict[str, int]]:
        for rows in draft.held:
            assert rows.data is not None
            rows.checksum = checksum(raw(rows.data))
        present = {}
        if self._folder.is_writer:
            self._folder.verify_lock()
            sizes = self._catalog.data_sizes()
            present = {
                f: sizes[f] for f, was in self._files.items() if sizes.get(f) == was["bytes"]
            }
        return [rows.piece for rows in draft.held], present

    def _write_files(
        self, draft: Draft, places: dict[str, Place], new: dict[str, list[Piece]], stem: str
    ) -> _Written:
        files: Files = {}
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
            if rows.document == _OWN:
                draft.tables[_OWN][rows.name]["pieces"].append(piece)
            else:
                shared_pieces.append((rows.name, piece))
            if file in self._files:
                files[file] = self._files[file]
            if rows.is_for_all_disks:
                for_all.add(file)
        files[own] = self._write_document(own, _document(draft.states[_OWN], draft.tables[_OWN]))
        return _Written(files, own, shared_pieces, for_all | {own}, draft.snapshot.report)

    def _write_tensors(self, file: str, held: dict[str, _Rows]) -> dict[str, Any]:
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
        self, name: str, stem: str, described: dict[str, Any], shared: Any, written: list[_Written]
    ) -> None:
        folder, document = self._folder, f"{stem}-shared.json"
        if isinstance(shared, UsageError):
            raise shared
        files = _files_of(written)
        files[document] = self._write_document(document, shared)
        sizes = self._catalog.data_sizes()
        for rank in folder.disk:
            if lost := [f for f in written[rank].files if sizes.get(f) != files[f]["bytes"]]:
                raise CheckpointError(
                    f"Worker {rank} wrote {folder.location}/{CHECKPOINTS}/{lost[0]}, and worker "
                    f"{folder.disk[0]} does not find it. It was deleted, or they do not share "
                    "that folder."
                )
        folder.upload_logs()
        folder.verify_lock()
        own = [each.own_document for each in written]
        data = manifest.encode({**described, "shared": document, "own": own, "files": files})
        folder.files.add_folder(f"{CHECKPOINTS}/{name}", manifest.NAME, data)
        reports = [each.report for each in written]
        folder.add_event("checkpoint", step=described["steps"], workers=reports)


def new_stem(serial: int, token: str) -> str:
    """With a token, no file of another attempt can be taken for one of this."""
    return f"{DATA}/{serial:06d}-{token}"


def _files_of(written: list[_Written]) -> Files:
    return {file: stated for each in written for file, stated in each.files.items()}


def _joined(table: Table, written: list[_Written]) -> Table | UsageError:
    for name, piece in (each for theirs in written for each in theirs.shared_pieces):
        if name in table:
            table[name]["pieces"].append(piece)
    for name, entry in table.items():
        unique = {(*each["rows"], each["file"]): each for each in entry["pieces"]}
        entry["pieces"] = list(unique.values())
        spans = [range(*each["rows"]) for each in entry["pieces"]]
        if all(entry["shape"]) and pieces.covering(spans, pieces.all_rows(entry["shape"])) is None:
            return UsageError(
                f"{name} is a shard that only some workers hold, so no checkpoint can have it "
                "whole. Copy a sharded model's tensors on every worker, not under "
                "`if world.is_main`."
            )
    return table


def _document(state: Any, table: Table | UsageError) -> Any:
    if isinstance(table, UsageError):
        return table
    return json.dumps({"state": state, "tensors": table}, separators=(",", ":")).encode()
