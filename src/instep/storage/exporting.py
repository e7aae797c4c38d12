"""Writing a model's weights to one file, whose suffix picks the format."""

from collections.abc import Callable, Collection, Mapping
from typing import IO, Any

import torch

from instep.errors import UsageError
from instep.storage import locations, tensor_files
from instep.storage.folder import Folder
from instep.storage.tensor_files import TensorType

#: A state dict in which a `TensorType` stands for each tensor that is not in memory yet.
Described = Mapping[str, Any]
Fetch = Callable[[str], torch.Tensor]


def only(state: Mapping[str, Any], trained: Collection[str]) -> dict[str, Any]:
    # torch's AveragedModel holds its model as "module".
    if not (
        found := {
            name: value
            for name, value in state.items()
            if name.removeprefix("module.") in trained or name in trained
        }
    ):
        raise UsageError("None of these weights has been trained, so there is nothing to export.")
    return found


def order(name: str, described: Described) -> list[str]:
    """The names for which `write` calls `fetch`, in that order."""
    types = {key: value for key, value in described.items() if isinstance(value, TensorType)}
    return list(tensor_files.widest_first(types) if _is_safetensors(name) else types)


def to_location(location: locations.Location, described: Described, fetch: Fetch) -> None:
    where, name = locations.split(location)
    if name.endswith((".json", ".jsonl", ".html")):  # It could be one of a run's own files.
        raise UsageError(f"{name} is no name for weights. End it in .pt or .safetensors.")
    (folder := locations.open_folder(where)).create()
    write(folder, name, described, fetch)


def write(folder: Folder, name: str, described: Described, fetch: Fetch) -> None:
    with folder.writing(name) as file:
        if _is_safetensors(name):
            _write_safetensors(file, described, fetch)
        elif unread := order(name, described):
            tensor_files.write_torch(file, described, map(fetch, unread))
        else:
            tensor_files.save_torch(file, dict(described))


def _is_safetensors(name: str) -> bool:
    return name.lower().endswith(".safetensors")


def _write_safetensors(file: IO[bytes], described: Described, fetch: Fetch) -> None:
    types = {}
    for name, value in described.items():
        if not isinstance(value, TensorType) and not tensor_files.is_storable(value):
            kind = type(value).__name__
            if isinstance(value, torch.Tensor):
                kind = f"{value.layout} tensor of {value.dtype}"
            raise UsageError(f"safetensors cannot hold {name}, a {kind}. Export to a .pt file.")
        types[name] = value if isinstance(value, TensorType) else TensorType.of(value)
    types = tensor_files.widest_first(types)
    tensors = (fetch(k) if isinstance(described[k], TensorType) else described[k] for k in types)
    tensor_files.write_safetensors(file, types, tensors)
