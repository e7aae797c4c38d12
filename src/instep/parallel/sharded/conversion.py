"""From the keys of a Hugging Face checkpoint to a model's own, by transformers' own rules."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from instep.extras import require_recent

Read = Callable[[str], torch.Tensor]


def converted(model: Any, keys: Iterable[str], read: Read) -> Iterator[tuple[list[str], Any]]:
    """Each group of the file's keys with the model's tensors that it gives, a group at a time."""
    require_recent("transformers")
    loading = import_module("transformers.core_model_loading")
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    own, prefix = model.state_dict(), model.base_model_prefix
    groups: dict[str, tuple[list[str], Any]] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name not in own:
            continue
        if pattern is None:
            yield [key], {name: read(key)}
            continue
        sources, converter = groups.setdefault(name, ([], copy.deepcopy(by_pattern[pattern])))
        sources.append(key)
        converter.add_tensor(name, key, pattern, partial(read, key))
    for name, (sources, converter) in groups.items():
        made = converter.convert(name, model=model, config=model.config)
        yield sources, {k: v[0] if isinstance(v, list) else v for k, v in made.items()}


def read_generation_config(model: Any, folder: Path) -> None:
    """It has a chat model's stop tokens. One that the script has changed stays."""
    if model.can_generate() and (folder / "generation_config.json").is_file():
        kind = type(model.generation_config)
        if model.generation_config == kind.from_model_config(model.config):
            model.generation_config = kind.from_pretrained(folder)
