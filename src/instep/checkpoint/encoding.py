"""State as JSON, with its tensors set aside by name. docs/format.md lists the tags."""

import base64
import math
import pickle
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
import torch
from torch import nn

from instep.errors import CheckpointError, UsageError
from instep.storage import tensor_files
from instep.storage.tensor_files import TensorType
from instep.tensors import shards

_AS_THEY_ARE = {str, int, bool, type(None)}
_MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered", Counter: "$counter"}
_MAPPING_TYPES = {tag: kind for kind, tag in _MAPPINGS.items()}


class Encoder:
    """`what` names the state in the error for a value that cannot be saved."""

    def __init__(self, what: str) -> None:
        self._what = what
        #: Each by the path at which it was met, and the first key of that path.
        self.tensors: dict[str, torch.Tensor] = {}
        self.sections: dict[str, str] = {}

    def encode(self, state: dict[str, Any]) -> dict[str, Any]:
        encoded = {}
        for self._section, value in state.items():
            self._names: dict[int, str] = {}
            try:
                encoded[self._section] = self._encode(value, self._section)
            except RecursionError:
                raise self._refusal("a container that holds itself") from None
        return encoded

    def _encode(self, value: Any, path: str) -> Any:
        # A schedule that uses np.cos leaves NumPy's scalars in the optimizer.
        value = value.item() if isinstance(value, np.generic) else value
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, tuple):
            items = list(value)
            if not set(map(type, items)) <= _AS_THEY_ARE:
                items = [self._encode(item, f"{path}/{i}") for i, item in enumerate(items)]
            return items if kind is list else {"$tuple": items}
        if kind in _MAPPINGS and all(map(_is_simple, value)):
            return self._encode_mapping(value, path)
        if kind is float:
            return {"$float": repr(value)}
        if kind is bytes:
            return {"$bytes": base64.b64encode(value).decode()}
        if kind is set and all(map(_is_simple, value)):
            return {"$set": [self._encode(item, path) for item in value]}
        if shards.is_distributed(value) and type(shards.local(value)) is not torch.Tensor:
            raise UsageError(
                f"{self._what} holds shards of a {type(shards.local(value)).__name__}, whose rows "
                "cannot be saved apart. Use a plain optimizer for a sharded model."
            )
        is_ordinary = kind in (torch.Tensor, nn.Parameter) or shards.is_distributed(value)
        if is_ordinary and tensor_files.is_storable(value):
            return self._encode_tensor(value, path)
        return {"$torch": self._add(self._serialized(value), path)}

    def _encode_mapping(self, value: Any, path: str) -> Any:
        items = {key: self._encode(item, f"{path}/{key}") for key, item in value.items()}
        if type(value) is dict and all(type(k) is str and not k.startswith("$") for k in items):
            return items
        pairs = [[self._encode(key, path), item] for key, item in items.items()]
        # A module's state dict has its versions as an attribute.
        attributes = getattr(value, "__dict__", None)
        more = {"attributes": self._encode(attributes, path)} if attributes else {}
        return {_MAPPINGS[type(value)]: pairs, **more}

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = self._add(tensor, path)
        marks = {"parameter": isinstance(tensor, nn.Parameter), "trained": tensor.requires_grad}
        return {"$tensor": self._names[id(tensor)]} | {k: True for k in marks if marks[k]}

    def _add(self, tensor: torch.Tensor, path: str) -> str:
        name = path.encode(errors="replace").decode()
        while name in self.tensors:
            name += "'"
        self.tensors[name], self.sections[name] = tensor, self._section
        return name

    def _serialized(self, value: Any) -> torch.Tensor:
        """For the rare kinds, such as a sparse tensor, that torch loads without running code."""
        try:
            torch.save(value, stream := BytesIO())
            stream.seek(0)
            unsafe = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(stream))
            if not unsafe:  # So that what cannot come back is refused at the first save.
                load_torch(stream.getvalue(), torch.device("cpu"), self._what)
        except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
            unsafe = f"something that cannot be saved ({error})"
        if unsafe:
            raise self._refusal(unsafe)
        return torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)

    def _refusal(self, held: str) -> UsageError:
        return UsageError(
            f"{self._what} holds {held}, which could not be loaded without running code. Keep to "
            "tensors, numbers, strings, and lists and dicts of them."
        )


def _is_simple(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_simple, key))
    return type(key) in (*_AS_THEY_ARE, float, bytes) or isinstance(key, np.generic)


@dataclass(eq=False)
class Stored:
    """A tensor of a checkpoint that has not been read."""

    #: Its entry in the table of tensors, and the tag that refers to it.
    entry: dict[str, Any]
    tag: dict[str, Any]
    #: A shard. If it is set, only this worker's rows are read, and they are cut as that one is.
    like: Any = None
    #: Its value will be copied and dropped, so it may stay in the file's own pages.
    is_copied: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.entry["shape"])

    @property
    def type(self) -> TensorType:
        return TensorType(tensor_files.DTYPES[self.entry["dtype"]], self.shape)

    def value(self, read: torch.Tensor, device: torch.device, where: str) -> Any:
        """What was saved, from the rows that were read. A tensor from a GPU goes to `device`."""
        if "$torch" in self.tag:
            return load_torch(read.numpy().tobytes(), device, where)
        if self.like is not None:
            return shards.from_rows(read, self.shape, self.like)
        read = read.to(device) if self.entry.get("gpu") else read
        trained = self.tag.get("trained", False)
        is_parameter = self.tag.get("parameter")
        return nn.Parameter(read, trained) if is_parameter else read.requires_grad_(trained)


def load_torch(data: bytes, device: torch.device, where: str) -> Any:
    # Not a function, which torch refuses for a tensor subclass. The CPU's tensors stay there.
    places = {
        f"{kind}:{n}": str(device)
        for kind in {device.type, "cuda", "xpu", "mps"}
        for n in range(64)
    }
    try:
        return torch.load(BytesIO(data), map_location=places, weights_only=True)
    except torch.OutOfMemoryError:
        raise
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise CheckpointError(
            f"{where} holds more than tensors and plain values, so it is refused; none of its "
            "code has run. If it has the tensors of a library such as torchao, import that first."
        ) from None


def decode(document: dict[str, Any]) -> dict[str, Any]:
    """The state, with a `Stored` for each tensor."""
    stored: dict[str, Stored] = {}

    def value_of(node: Any) -> Any:
        if type(node) is list:
            return node if set(map(type, node)) <= _AS_THEY_ARE else list(map(value_of, node))
        if type(node) is not dict:
            return node
        tag = next((key for key in node if key.startswith("$")), None)
        if tag is None:
            return {key: value_of(item) for key, item in node.items()}
        if tag in ("$tensor", "$torch"):
            return stored.setdefault(node[tag], Stored(document["tensors"][node[tag]], node))
        if tag in _MAPPING_TYPES:
            mapping = _MAPPING_TYPES[tag]({value_of(k): value_of(v) for k, v in node[tag]})
            if "attributes" in node:
                vars(mapping).update(value_of(node["attributes"]))
            return mapping
        makers: dict[str, Any] = {"$tuple": tuple, "$set": set, "$float": float}
        return (makers | {"$bytes": base64.b64decode})[tag](value_of(node[tag]))

    return value_of(document["state"])


def _items(node: Any) -> Any:
    if type(node) in _MAPPINGS:
        return node.items()
    is_flat = type(node) not in (list, tuple) or set(map(type, node)) <= _AS_THEY_ARE
    return () if is_flat else enumerate(node)


def stored_in(node: Any) -> Iterator[Stored]:
    if isinstance(node, Stored):
        yield node
    for _, item in _items(node):
        yield from stored_in(item)


def replace_leaves(node: Any, replace: Callable[[Any], Any]) -> Any:
    """With `replace` applied to each tensor and `Stored`. Lists and dicts change in place."""
    if isinstance(node, Stored | torch.Tensor):
        return replace(node)
    changed = {key: replace_leaves(item, replace) for key, item in _items(node)}
    if type(node) is tuple:
        return tuple(changed.values()) if changed else node
    for key, item in changed.items():
        node[key] = item
    return node


def cut_like(saved: Any, live: Any) -> Any:
    """`saved`, so that it loads as shards wherever `live` has one of that shape at that place."""
    if shards.is_shard(live):
        fits = isinstance(saved, Stored | torch.Tensor) and saved.shape == live.shape
        return _as_shard(saved, live) if fits else saved
    if not isinstance(live, dict | list | tuple):
        return saved
    places = live if isinstance(live, dict) else dict(enumerate(live))
    changed = {key: cut_like(item, places.get(key)) for key, item in _items(saved)}
    if type(saved) is tuple:
        return tuple(changed.values()) if changed else saved
    for key, item in changed.items():
        saved[key] = item
    return saved


def _as_shard(saved: Stored | torch.Tensor, like: Any) -> Any:
    if isinstance(saved, Stored):
        saved.like = like
        return saved
    return shards.cut_like(saved, like)  # Format 1 has read it whole.
