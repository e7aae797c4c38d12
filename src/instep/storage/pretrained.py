"""Writing a folder that `from_pretrained` loads, with one tensor in memory at a time."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from instep.errors import UsageError
from instep.storage import locations, tensor_files
from instep.storage.ownership import BLANK_MARK
from instep.storage.tensor_files import TensorType
from instep.tensors.pretrained import Recipe

_FILE_BYTES = 4 << 30
_PARTS = ("base", "a", "b", "magnitude")
#: What `from_pretrained` looks for. One that is left from another export could win.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "adapter_config.json")


def is_folder(location: locations.Location) -> bool:
    text = os.fspath(location)
    # "llama-3.2-1b" has no suffix.
    return os.path.isdir(text) or not re.search(r"\.[A-Za-z]\w*$", text)


class Pretrained:
    """`state` is the state dict, or the types of its tensors."""

    def __init__(self, recipes: Mapping[str, Any], state: Mapping[str, Any], adapter: bool) -> None:
        recipe: Recipe | str = recipes.get("adapter" if adapter else "whole") or (
            "it has no PEFT adapter" if recipes else "it is no transformers or PEFT model"
        )
        if isinstance(recipe, str):
            raise UsageError(
                f"The model cannot be exported to a folder: {recipe}. A file's name ends in .pt or "
                ".safetensors. The command chooses a checkpoint with --checkpoint."
            )
        self._recipe, self._tensors = recipe, recipe["tensors"]
        if lacking := [
            each["base"] for each in self._tensors.values() if each["base"] not in state
        ]:
            raise UsageError(
                f"These weights are another model's, without {lacking[0]}. Export a file."
            )
        for key in (each["base"] for each in self._tensors.values()):
            if not isinstance(state[key], TensorType) and not tensor_files.is_storable(state[key]):
                raise UsageError(
                    f"safetensors cannot hold {key}, which may be quantised. Export to a .pt file."
                )
        files: list[dict[str, TensorType]] = [{}]
        size = 0
        for key, parts in self._tensors.items():
            each = TensorType(state[parts["base"]].dtype, tuple(state[parts["base"]].shape))
            # peft reads only one file.
            if size and size + each.nbytes > _FILE_BYTES and not adapter:
                files, size = [*files, {}], 0
            files[-1][key], size = each, size + each.nbytes
        numbers = [
            f"-{n:05}-of-{len(files):05}" * (len(files) > 1) for n in range(1, len(files) + 1)
        ]
        self._files = {
            f"{recipe['weights']}{number}.safetensors": tensor_files.widest_first(types)
            for number, types in zip(numbers, files, strict=True)
        }

    def order(self) -> list[str]:
        """The keys for which `write` calls `fetch`."""
        written = (self._tensors[key] for types in self._files.values() for key in types)
        return [parts[part] for parts in written for part in _PARTS if part in parts]

    def write(self, location: locations.Location, fetch: Callable[[str], torch.Tensor]) -> None:
        texts = dict(self._recipe["files"])
        if len(self._files) > 1:
            places = {key: name for name, types in self._files.items() for key in types}
            size = sum(each.nbytes for types in self._files.values() for each in types.values())
            index = {"metadata": {"total_size": size}, "weight_map": places}
            texts[_ENTRIES[1]] = json.dumps(index, indent=2)
        (folder := locations.open_folder(location)).create()
        for name in (*_ENTRIES, *texts, *self._files):
            folder.require_free(name)
        other_kind = _ENTRIES[:2] if _ENTRIES[2] in texts else _ENTRIES[2:]
        if there := [name for name in other_kind if folder.size(name) is not None]:
            raise UsageError(
                f"{folder.location} has {there[0]}, and from_pretrained cannot tell a model from "
                "an adapter beside it. Give each a folder of its own."
            )
        if _ENTRIES[1] in texts:  # Or after a kill it would name old files beside new ones.
            folder.remove([_ENTRIES[1]])
        for name, types in self._files.items():
            with folder.writing(name) as file:
                made = (_merged(self._tensors[key], fetch) for key in types)
                tensor_files.write_safetensors(file, types, made)
        for name, text in texts.items():
            folder.write(name, text.encode() + BLANK_MARK)
        stale = (name for name in _ENTRIES if name not in texts and name not in self._files)
        folder.remove([name for name in stale if folder.size(name) is not None])


def _merged(parts: Mapping[str, Any], fetch: Callable[[str], torch.Tensor]) -> torch.Tensor:
    base, *adapter = (fetch(parts[part]).detach() for part in _PARTS if part in parts)
    if not adapter:
        return base
    wide = torch.promote_types(base.dtype, torch.float32)
    a, b, *magnitude = (each.to(base.device, wide) for each in adapter)
    merged = torch.addmm(
        (base.T if parts["transposed"] else base).to(wide), b, a, alpha=parts["scale"]
    )
    if magnitude:
        merged *= (magnitude[0] / merged.norm(dim=1))[:, None]
    return (merged.T if parts["transposed"] else merged).to(base.dtype).contiguous()
