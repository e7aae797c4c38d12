"""Files of tensors, written a tensor at a time. The libraries' own writers need all in memory."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any, NamedTuple

import torch

from instep import internals
from instep.storage.ownership import MARK
from instep.tensors import shards
from instep.tensors.memory import is_wrapper, raw

#: The dtypes of safetensors, by their names there.
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class TensorType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorType":
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def is_storable(value: Any) -> bool:
    """Whether safetensors can hold it."""
    if not isinstance(value, torch.Tensor) or value.is_nested or value.is_meta:
        return False
    is_quantised = is_wrapper(value) and not shards.is_distributed(value)
    return value.layout == torch.strided and value.dtype in DTYPE_NAMES and not is_quantised


def widest_first(types: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """In this order every tensor is aligned, with no gap between two."""
    return dict(sorted(types.items(), key=lambda item: -item[1].dtype.itemsize))


def safetensors_header(types: Mapping[str, TensorType]) -> bytes:
    """What goes before the tensors' bytes, if those follow in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", "origin": MARK}}
    offset = 0
    for name, each in types.items():
        entries[name] = {"dtype": DTYPE_NAMES[each.dtype], "shape": each.shape}
        entries[name]["data_offsets"] = [offset, offset := offset + each.nbytes]
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def offsets_in(header: bytes) -> dict[str, int]:
    """Where in a safetensors file each tensor begins."""
    entries = json.loads(header[8:])
    entries.pop("__metadata__", None)
    return {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def write_safetensors(
    file: IO[bytes], types: Mapping[str, TensorType], tensors: Iterable[torch.Tensor]
) -> None:
    file.write(safetensors_header(types))
    for tensor in tensors:
        file.write(raw(tensor))


def write_torch(file: IO[bytes], state: Mapping[str, Any], tensors: Iterable[torch.Tensor]) -> None:
    """A file for `torch.load`. Each `TensorType` in `state` stands for the next of `tensors`."""
    (pickler := _Pickler(index := BytesIO())).dump(
        {k: _Unread(v) if isinstance(v, TensorType) else v for k, v in state.items()}
    )
    awaited = iter(tensors)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("model/data.pkl", index.getvalue())
        archive.writestr("model/byteorder", "little")
        for number, held in enumerate(pickler.contents):
            with archive.open(f"model/data/{number}", "w", force_zip64=True) as entry:
                entry.write(raw(next(awaited) if held is None else held))
        archive.writestr("model/version", "3\n")
        archive.comment = MARK.encode()


@dataclass(eq=False)
class _Unread:
    type: TensorType


@dataclass(eq=False)
class _Storage:
    number: int
    nbytes: int


class _Pickler(pickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        #: For each storage its tensor, or None for one that is still to come.
        self.contents: list[torch.Tensor | None] = []

    def reducer_override(self, value: Any) -> Any:
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not isinstance(value, _Unread) and (
            not is_dense or value.is_quantized or is_wrapper(value)
        ):
            return NotImplemented
        type_ = TensorType.of(value) if is_dense else value.type
        self.contents.append(value if is_dense else None)
        return internals.pickled_tensor(_Storage(len(self.contents) - 1, type_.nbytes), *type_)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Storage):
            return "storage", torch.UntypedStorage, str(value.number), "cpu", value.nbytes
        return None


def save_torch(file: IO[bytes], value: Any) -> None:
    """`torch.save`, but a write that fails raises its own error, which torch's would replace."""
    try:
        torch.save(value, file)
    except RuntimeError as error:
        raise error.__context__ or error from None
    file.seek(-2, os.SEEK_END)  # The length of the zip file's comment.
    file.write(len(MARK).to_bytes(2, "little") + MARK.encode())
