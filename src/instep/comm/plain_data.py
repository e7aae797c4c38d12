"""Unpickling that runs none of the sender's code, for hosts that share no secret."""

import dataclasses
import pickle
import sys
from collections.abc import Collection
from io import BytesIO
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from instep.comm.secret import VARIABLE
from instep.errors import UsageError
from instep.tensors.memory import raw

_SMALL_BYTES = 1 << 16
_NUMBERS_AND_TEXT = bool, int, float, complex, str, bytearray
_CONTAINERS = tuple, list, dict, set, frozenset, range, slice
_HARMLESS = {
    "builtins": {each.__name__ for each in (*_NUMBERS_AND_TEXT, *_CONTAINERS)},
    "collections": {"Counter", "OrderedDict", "defaultdict", "deque"},
    PosixPath.__module__: {"PosixPath", "PurePosixPath"},
    "datetime": {"datetime", "timedelta", "timezone"},
    "fractions": {"Fraction"},
    "PIL.Image": {"Image"},
    "PIL.PngImagePlugin": {"iTXt"},
    "PIL.TiffImagePlugin": {"IFDRational"},
    "tokenizers": {"Encoding"},
    "torch": {"Size", "device"},
    "torch._utils": {
        "_rebuild_meta_tensor_no_storage",
        "_rebuild_parameter",
        "_rebuild_tensor_v2",
        "_rebuild_tensor_v3",
    },
    "torch.storage": {"UntypedStorage"},
    __name__: {"_load_array", "_load_sparse", "_load_tensor"},
}
_OF_TRANSFORMERS = {"BatchEncoding", "BatchFeature", "ModelOutput"}


def load_plain_data(data: bytes | memoryview, records: Collection[type] = ()) -> Any:
    """Numbers, text, containers, tensors, images, errors, and instep's own or these `records`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch.storage", "_load_from_bytes"):
                return lambda saved: torch.load(BytesIO(saved), weights_only=True)
            if module.startswith("PIL.") and name.endswith("ImageFile"):
                module, name = "PIL.Image", "Image"  # A format's own class opens files.
            found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
            is_listed = name in _HARMLESS.get(module, ()) or any(found is r for r in records)
            if is_listed or _is_harmless(found):
                return super().find_class(module, name)
            raise UsageError(
                f"Another worker has sent a {module}.{name}. The hosts share no secret, so only "
                f"plain data and tensors are accepted. Set {VARIABLE} to the same random text on "
                "every host, or send plain data."
            )

    return Unpickler(BytesIO(data)).load()


def _is_harmless(found: Any) -> bool:
    if not isinstance(found, type):
        return isinstance(found, torch.dtype)
    package = found.__module__.partition(".")[0]
    if issubclass(found, Exception):
        return package in ("builtins", "instep")
    if package == "transformers":
        return any(base.__name__ in _OF_TRANSFORMERS for base in found.__mro__)
    is_record = issubclass(found, tuple) or dataclasses.is_dataclass(found)
    return package == "instep" and is_record and "__call__" not in dir(found)


def reduce_tensor(value: Any) -> Any:
    """torch's own way takes ten times as long for a small tensor, and sends all that it views."""
    if type(value) is not torch.Tensor or value.requires_grad or vars(value):
        return NotImplemented
    if value.is_sparse:
        rows = value.coalesce()
        return _load_sparse, (rows.indices(), rows.values(), tuple(rows.shape))
    is_dense = value.layout is torch.strided and not (value.is_quantized or value.is_nested)
    if not is_dense or value.is_meta or not 0 < value.nbytes < _SMALL_BYTES:
        return NotImplemented
    if not value.is_contiguous() and value.permute(value.dim_order()).is_contiguous():
        return NotImplemented  # Its layout decides a kernel's bits.
    return _load_tensor, (bytearray(raw(value)), value.dtype, tuple(value.shape))


def _load_tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()


def _load_sparse(indices: torch.Tensor, values: torch.Tensor, shape: Any) -> torch.Tensor:
    """torch's own way checks no index, and keeps each tensor until the next `torch.load`."""
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=True)


def reduce_array(value: Any) -> Any:
    """NumPy's own pickles can hold pointers. Its file format, without objects, cannot."""
    is_plain = type(value) is np.ndarray or isinstance(value, np.generic)
    if not is_plain or value.dtype.hasobject:
        return NotImplemented
    np.save(saved := BytesIO(), value)
    return _load_array, (saved.getvalue(), isinstance(value, np.generic))


def _load_array(saved: bytes, is_scalar: bool) -> Any:
    array = np.lib.format.read_array(BytesIO(saved), allow_pickle=False)
    return array[()] if is_scalar else array
