"""What a folder for `from_pretrained` holds, as a recipe that needs only the model's state dict."""

import copy
import json
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from torch import nn

from instep.tensors.weights import COMPILED, live_state_dict, plain_name

#: "files" has text by name, and "weights" the weights' file. "tensors" has for each of its keys
#: the state dict's: a "base", and for a merged adapter "a", "b" and perhaps a "magnitude".
Recipe = dict[str, Any]


def recipes(model: nn.Module) -> dict[str, Recipe | str]:
    """For the "whole" model and for an "adapter" alone. Text says why there is none."""
    model = getattr(model, COMPILED, model)
    if hasattr(model, "peft_config") and hasattr(model, "get_base_model"):
        return {"whole": _merged(model), "adapter": _adapter(model)}
    if hasattr(model, "save_pretrained") and hasattr(
        getattr(model, "config", None), "to_json_string"
    ):
        if hasattr(model, "peft_config"):
            return {"whole": "its adapter was added in place. Use peft.get_peft_model"}
        return {"whole": _whole(model, {key: {"base": key} for key in live_state_dict(model)})}
    return {}


def _whole(model: Any, tensors: dict[str, Any]) -> Recipe | str:
    if getattr(model, "is_quantized", False):
        return "its weights are quantised. Export an adapter alone, with trained_only=True"
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    # from_pretrained ties them again, unless both are in the file and differ.
    held = dict(model.named_parameters(remove_duplicate=False))
    for tied, source in getattr(model, "all_tied_weights_keys", {}).items():
        if tied in held and held[tied] is held.get(source):
            tensors.pop(tied, None)
    return {"files": files, "weights": "model", "tensors": tensors}


def _adapter(model: Any) -> Recipe | str:
    if model.active_peft_config.is_prompt_learning:
        return "it learns a prompt. Use its own save_pretrained"
    # peft chooses and renames keys. Stand-ins show which became which.
    marks = {
        key: torch.empty(value.shape, device="meta") for key, value in model.state_dict().items()
    }
    keys, name = {id(mark): plain_name(key) for key, mark in marks.items()}, model.active_adapter
    chosen = import_module("peft").get_peft_model_state_dict(
        model, marks, name, save_embedding_layers=_is_resized(model)
    )
    if not all(id(each) in keys for each in chosen.values()):
        return "peft reshapes this adapter's weights. Use its own save_pretrained"
    settings = model.peft_config[name].to_dict() | {"inference_mode": True}
    if settings["task_type"] is None:  # `AutoPeftModel` then goes by the base's class.
        kind = next(k for k in type(model.get_base_model()).__mro__ if k.__name__[:4] != "FSDP")
        settings["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    text = json.dumps(settings, indent=2, sort_keys=True, default=sorted)
    tensors = {plain_name(key): {"base": keys[id(mark)]} for key, mark in chosen.items()}
    return {"files": {"adapter_config.json": text}, "weights": "adapter_model", "tensors": tensors}


def _is_resized(model: Any) -> bool:
    """Whether its vocabulary is not its base's. peft's own test would ask the hub."""
    with suppress(OSError, ValueError, AttributeError):
        if source := model.config.name_or_path:
            base = type(model.config).from_pretrained(source, local_files_only=True)
            return bool(base.vocab_size != model.config.vocab_size)
    return False


def _merged(model: Any) -> Recipe | str:
    name, base = model.active_adapter, model.get_base_model()
    settings = model.peft_config[name]
    is_unusual = getattr(settings, "target_parameters", None) or getattr(settings, "lora_bias", 0)
    is_unusual = is_unusual or getattr(settings, "trainable_token_indices", None)
    refusal = "only LoRA and DoRA are merged. Export the adapter alone, with trained_only=True"
    if settings.peft_type != "LORA" or is_unusual or len(model.active_adapters) > 1:
        return refusal
    prefix = next(f"{plain_name(path)}." for path, each in model.named_modules() if each is base)
    tensors: dict[str, dict[str, Any]] = {}
    for key in live_state_dict(base):
        if ".lora_" not in key and ".original_module." not in key:
            plain = key.replace(".base_layer.", ".").replace(f".modules_to_save.{name}.", ".")
            tensors[plain] = {"base": prefix + key}
    for path, layer in base.named_modules():
        if not hasattr(layer, "lora_A") or name not in layer.scaling or layer.merged:
            continue
        is_table, at = name in layer.lora_embedding_A, f"{prefix}{plain_name(path)}.lora_"
        merging = tensors.get(f"{plain_name(path)}.weight")
        is_variant = is_table if layer.use_dora[name] else name in layer.lora_variant
        if merging is None or layer.get_base_layer().weight.ndim != 2 or is_variant:
            return refusal
        for part in "ab":
            in_table, in_layer = f"embedding_{part.upper()}.{name}", f"{part.upper()}.{name}.weight"
            merging[part] = at + (in_table if is_table else in_layer)
        merging["scale"] = float(layer.scaling[name])
        merging["transposed"] = is_table or bool(layer.fan_in_fan_out)
        if layer.use_dora[name]:
            merging["magnitude"] = f"{at}magnitude_vector.{name}.weight"
    return _whole(base, tensors)
