"""The first values of a model that is about to be sharded: from a file, or by initialising it.

Each worker keeps only its own rows of a sharded parameter, so the model is never whole in memory.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from instep import internals
from instep.base import rng
from instep.errors import DataError, UsageError, name_some
from instep.parallel.sharded.conversion import converted, read_generation_config
from instep.tensors.weights import live_state_dict, plain_name
from instep.world import World

#: A tensor's rows on this worker, or None where it is to be whole.
Rows = Callable[[torch.Tensor], range | None]
Values = dict[torch.Tensor, torch.Tensor]

# A level that torch's `checkpoint_wrapper` adds to names, and leaves out of the state dict.
_CHECKPOINTED = "_checkpoint_wrapped_module."
_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def names_of(model: nn.Module) -> dict[torch.Tensor, list[str]]:
    """Every parameter and buffer. A tied one has several names."""
    found: dict[torch.Tensor, list[str]] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            found.setdefault(tensor, []).append(plain_name(name).replace(_CHECKPOINTED, ""))
    return found


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Change its device and memory, but not the object, which tied modules share."""
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, value)


def _own(whole: Any, rows: range | None) -> Any:
    return whole if rows is None else whole[rows.start : rows.stop]


def read(world: World, model: nn.Module, weights: str | os.PathLike[str], rows: Rows) -> Values:
    files, saved = _files_by_key(Path(weights).expanduser()), set(live_state_dict(model))
    stored = {t: names for t, names in names_of(model).items() if saved.intersection(names)}
    by_name = {name: tensor for tensor, names in stored.items() for name in names}

    def from_file(key: str) -> torch.Tensor:
        # Opened for each tensor, since what was read through a file's mapping stays resident.
        with _opened(files[key]) as file:
            value = file.get_tensor(key)
        if value.itemsize == 1 and value.is_floating_point():
            raise _quantised(weights, key)
        return value

    is_transformers = internals.transformers_initialiser(model) is not None
    plain = (([key], {key: from_file(key)}) for key in files if key in by_name)
    values, unused = Values(), dict(files)
    for keys, found in converted(model, files, from_file) if is_transformers else plain:
        for name, value in found.items():
            tensor = by_name[name]
            if value.is_floating_point() != tensor.is_floating_point() and tensor.requires_grad:
                raise _quantised(weights, keys[0])
            if value.shape != tensor.shape:
                raise UsageError(
                    f"{name} has the shape {list(tensor.shape)} in the model, but "
                    f"{list(value.shape)} in {files[keys[0]]}. Make the model with the "
                    "configuration of those weights."
                )
            own = _own(value, rows(tensor)).to(world.device, tensor.dtype, copy=True)
            if not torch.equal(values.setdefault(tensor, own), own) and len(stored[tensor]) > 1:
                raise UsageError(
                    f"The model ties {name_some(stored[tensor])}, which differ in {weights}. Set "
                    "tie_word_embeddings=False in its configuration."
                )
        for key in keys:
            del unused[key]
    missing = [(names[0], tensor) for tensor, names in stored.items() if tensor not in values]
    empty = [name for name, tensor in missing if tensor.is_meta]
    if empty or not values:
        raise UsageError(
            f"{weights} has no {name_some(empty or [name for name, _ in missing])}. "
            + (f"Its {name_some(unused)} fit no name in the model. " if unused else "")
            + "For weights under other names, load the model in the usual way, and shard it "
            "without `weights`. Make a new head off the meta device, and add adapters after shard."
        )
    layers = {key.rpartition(".")[0] for key in files if key not in unused and "." in key}
    beside = [key for key in unused if key.rpartition(".")[0] in layers]
    # Older checkpoints hold tables of positions, which today's layers work out.
    if beside := [key for key in beside if not key.endswith(("_ids", "_index"))]:
        raise UsageError(
            f"{weights} has {name_some(beside)}, which the model's layers of those names lack. "
            "Make the model with the configuration of those weights, or load it in the usual way "
            "and shard it without `weights`."
        )
    if is_transformers:
        read_generation_config(model, Path(weights).expanduser())
    if missing:
        world.note(
            f"{weights} has no {name_some(n for n, _ in missing)}, so that keeps its values."
        )
    if unused:
        world.note(f"the model has no place for {name_some(unused)} of {weights}.")
    return values


def _quantised(weights: Any, key: str) -> UsageError:
    return UsageError(
        f"{weights} is quantised, as {key} shows, and its values mean nothing without their "
        "scales. Use the unquantised checkpoint, or have from_pretrained dequantise it."
    )


def _files_by_key(path: Path) -> dict[str, Path]:
    files = [path]
    if (path / _INDEX).is_file() and not (path / _FILE).is_file():
        try:
            files = [
                path / name
                for name in json.loads((path / _INDEX).read_bytes())["weight_map"].values()
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(f"{path / _INDEX} is no index of weights ({error!r}).") from None
    elif path.is_dir():
        files = [path / _FILE]
    found: dict[str, Path] = {}
    for each in dict.fromkeys(files):
        with _opened(each) as file:
            found |= dict.fromkeys(file.keys(), each)
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise UsageError(
            f"There is no file {path}. weights is a safetensors file, or a Hugging Face folder "
            "with one, as huggingface_hub.snapshot_download(name) returns."
        )
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise DataError(f"{path} is not a whole safetensors file ({error}).") from None


def initialise(
    world: World,
    model: nn.Module,
    units: Mapping[str, Sequence[nn.Module]],
    filled: Values,
    rows: Rows,
) -> Values:
    """Values for the tensors on the meta device that are not `filled`. `units` has their modules.

    One unit at a time is real, and all else is on the meta device, where initialising does nothing.
    As when a model is made, children come first, so that a parent's rule has the last word.
    """
    names, values = names_of(model), {}
    wanted = {tensor for tensor in names if tensor.is_meta and tensor not in filled}
    real = {tensor: tensor.detach() for tensor in names if not tensor.is_meta} if wanted else {}
    paths = {module: name for name, module in model.named_modules()}
    for tensor in real:
        become(tensor, torch.empty_like(tensor, device="meta"))
    for unit, modules in units.items():
        slots = [(m, k) for m in modules for k, t in _own_tensors(m) if t in wanted]
        before = [getattr(*slot) for slot in slots]
        for tensor in dict.fromkeys(before):
            become(
                tensor, torch.full(tensor.shape, _unset(tensor), dtype=tensor.dtype, device="cpu")
            )
        with (forked := rng.ForkedRng(torch.device("cpu"))), torch.no_grad():
            for module in _holders(model, {module for module, _ in slots}):
                forked.seed(world.seed, "initialise", unit, paths[module])
                _reset(model, module, paths[module])
        for slot, tensor in zip(slots, before, strict=True):
            made = getattr(*slot).detach()  # A module may have replaced its buffer.
            if tensor not in values:
                _require_set(made, names[tensor][0])
                values[tensor] = _own(made, rows(tensor)).to(world.device, copy=True)
        for slot, tensor in zip(slots, before, strict=True):
            become(tensor, torch.empty_like(tensor, device="meta"))
            setattr(*slot, tensor)
    for tensor, value in real.items():
        become(tensor, value)
    return values


def _own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _holders(module: nn.Module, owners: set[nn.Module]) -> list[nn.Module]:
    """The owners and all modules around them, children first."""
    inner = [each for child in module.children() for each in _holders(child, owners)]
    return [*dict.fromkeys(inner), module] if inner or module in owners else []


def _reset(model: nn.Module, module: nn.Module, path: str) -> None:
    if reset := internals.reset_method(module):
        reset()
    parts = path.split(".") if path else []
    around = (model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
    if rule := next(filter(None, map(internals.transformers_initialiser, around)), None):
        rule(module)


def _unset(tensor: torch.Tensor) -> Any:
    if tensor.is_floating_point() or tensor.is_complex():
        return math.nan
    return 0 if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max


def _require_set(made: torch.Tensor, name: str) -> None:
    is_float = made.is_floating_point() or made.is_complex()
    unset = made.isnan() if is_float else made == _unset(made)
    # A mask has no value to spare, so one that is all False counts as not set.
    if made.numel() and (unset.all() if made.dtype == torch.bool else unset.any()):
        raise UsageError(
            f"{name} is on the meta device, and nothing gives it a value. Set it in a "
            'reset_parameters() method of its module, or make it with device="cpu".'
        )
