"""A worker's part of a snapshot: its state as JSON, and its pieces of the tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from instep.base.state import Snapshot
from instep.checkpoint import pieces
from instep.checkpoint.encoding import Encoder
from instep.checkpoint.manifest import checksum
from instep.checkpoint.pieces import Piece
from instep.checkpoint.staging import Staging
from instep.storage import tensor_files
from instep.storage.tensor_files import TensorType
from instep.tensors import shards

SHARED, OWN = "shared", "own"
#: A document's entry for each tensor, by name.
Table = dict[str, dict[str, Any]]


@dataclass
class Rows:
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
    """A snapshot as JSON documents, and the rows of its tensors that this worker will write."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._encoders = {SHARED: Encoder("The run's state"), OWN: Encoder("A worker's state")}
        self.states = {
            SHARED: self._encoders[SHARED].encode(snapshot.shared),
            OWN: self._encoders[OWN].encode(snapshot.own),
        }
        self.tables: dict[str, Table] = {}
        for document, encoder in self._encoders.items():
            self.tables[document] = {name: _entry(each) for name, each in encoder.tensors.items()}
        shared = self._encoders[SHARED]
        self._alike = {
            name: TensorType.of(tensor)
            for name, tensor in shared.tensors.items()
            if shared.sections[name] in snapshot.alike and not shards.is_shard(tensor)
        }
        #: If it is equal on all workers, they can divide the tensors that are alike.
        self.alike_checksum = checksum(repr(self._alike).encode())
        self.held: list[Rows] = []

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
                is_divided = document == SHARED and name in alike
                spans = mine[name] if is_divided else pieces.cut(whole, held)
                if document == SHARED and rank and not is_divided and not is_shard:
                    continue
                section = OWN if document == OWN else encoder.sections[name]
                for rows in spans:
                    first = rows.start - held.start
                    data = (values[first : first + len(rows)] if values.ndim else values).detach()
                    type_, alone = pieces.type_of(whole, rows), not is_divided and not is_shard
                    self.held.append(Rows(document, name, section, rows, type_, data, alone))
        if staging:
            _copy(self.held, staging)
        # The live tensors, and any copies that the parts made, are not needed any more.
        self._encoders, self.snapshot.shared, self.snapshot.own = {}, {}, {}


def _entry(tensor: torch.Tensor) -> dict[str, Any]:
    entry = {"dtype": tensor_files.DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape)}
    marks = {"sharded": shards.is_shard(tensor), "gpu": not tensor.is_cpu}
    return entry | {mark: True for mark in marks if marks[mark]} | {"pieces": []}


def _copy(held: Sequence[Rows], staging: Staging) -> None:
    """Tied weights are copied once."""
    same: dict[Any, tuple[torch.Tensor, list[Rows]]] = {}
    for rows in held:
        data = rows.data
        assert data is not None
        key = data.data_ptr(), rows.type, data.stride(), data.is_conj(), data.is_neg()
        same.setdefault(key, (data, []))[1].append(rows)
    copies = staging.copies([data for data, _ in same.values()])
    for (_, users), copy in zip(same.values(), copies, strict=True):
        for rows in users:
            rows.data = copy
