"""Every private part of torch that a worker uses. docs/architecture.md has what each one gains.

A test fails when torch changes one. The shortcut for SGD has a public fallback.
"""

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.optim import SGD, Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils import worker as loader_process

__all__ = ["BatchNorm", "NormBase", "TorchDispatchMode"]

_NO_STAGE = nullcontext()
_EXTRAS = ("weight_decay", "nesterov", "maximize", "dampening")


def persistent_buffers(module: nn.Module) -> list[str]:
    names = (name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False))
    return [name for name in names if name not in module._non_persistent_buffers_set]


def version(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def stamp_of_shard(shard: Any) -> tuple[Any, Any]:
    """Two objects, of which an assignment to `.data` replaces the first alone."""
    return shard.untyped_storage(), shard._local_tensor


def share_gradient_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    """What `register_hook` has added to one, and adds later, runs for the other too."""
    if source._backward_hooks is not None and source._backward_hooks is not target._backward_hooks:
        target._backward_hooks = source._backward_hooks


def reset_method(module: nn.Module) -> Any:
    """What initialises a module's tensors, or None. torch's attention layers hide theirs."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def transformers_initialiser(model: nn.Module) -> Any:
    """A Hugging Face model's function that initialises one of its modules, or None."""
    return getattr(model, "_init_weights", None) if hasattr(model, "base_model_prefix") else None


def saved(node: Any, name: str) -> Any:
    """What a node of the autograd graph has saved, or None.

    A tensor that activation checkpointing holds is None too: reading it would run the user's code.
    """
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None):
        return None
    return getattr(node, f"_saved_{name}", None)


def pickled_tensor(storage: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Any:
    """How a file of `torch.save` describes a contiguous tensor that fills `storage`."""
    stride = torch.empty(shape, device="meta").stride()
    return torch._utils._rebuild_tensor_v3, (storage, 0, shape, stride, False, OrderedDict(), dtype)


@contextmanager
def outside_loader_process() -> Iterator[None]:
    """Within the block, `get_worker_info()` is None."""
    info, loader_process._worker_info = loader_process._worker_info, None
    try:
        yield
    finally:
        loader_process._worker_info = info


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def add_each(places: list[torch.Tensor], addends: list[torch.Tensor]) -> None:
    """In one call, which on a device is few kernels."""
    torch._foreach_add_(places, addends)


def stage(name: str) -> AbstractContextManager[Any]:
    """A block that `torch.profiler` shows by name. Otherwise it costs next to nothing."""
    is_on = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(f"instep: {name}") if is_on else _NO_STAGE


def compile_in_buckets(function: Callable[..., Any], bucket_bytes: int) -> Callable[..., Any]:
    """`torch.compile`, with the graph split as for DDP, so that gradients come a part at a time."""
    splitter = import_module("torch._dynamo.backends.distributed").DDPOptimizer
    inductor = import_module("torch._dynamo.backends.registry").lookup_backend("inductor")
    return torch.compile(function, backend=splitter(bucket_bytes, inductor).compile_fn)


def replace_cpu_kernels(kernels: Mapping[str, Callable[..., Any]]) -> object:
    """Until the result is dropped. Each is called with torch's own kernel, then the arguments."""
    library, keys = (
        torch.library.Library("aten", "IMPL"),
        torch.DispatchKeySet(torch.DispatchKey.CPU),
    )
    with warnings.catch_warnings(action="ignore"):
        for name, kernel in kernels.items():
            usual = torch.library.get_kernel(f"aten::{name}", "CPU")
            library.impl(
                name, partial(kernel, partial(usual.call_boxed, keys)), "CPU", allow_override=True
            )
    return library


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def optimizer_step(optimizer: Optimizer) -> None:
    """`optimizer.step()`, or for plain SGD the very kernels that it would call."""
    if not (type(optimizer) is SGD and _has_plain_step(optimizer) and _step_sgd(optimizer)):
        groups = _partly_new_groups(optimizer) if type(optimizer) is SGD else []
        for group in groups:
            group["fused"] = False
        try:
            optimizer.step()
        finally:
            for group in groups:
                group["fused"] = True


def _partly_new_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Fused SGD fails where only some parameters have a momentum, as after unfreezing."""

    def is_partly_new(group: dict[str, Any]) -> bool:
        used = (optimizer.state.get(each, {}) for each in group["params"] if each.grad is not None)
        return len({state.get("momentum_buffer") is None for state in used}) > 1

    return [group for group in optimizer.param_groups if group["fused"] and is_partly_new(group)]


def _has_plain_step(optimizer: Optimizer) -> bool:
    """Whether nothing but its class's own `step` would run."""
    own, shared = vars(optimizer), vars(sys.modules[Optimizer.__module__])
    # A registry of hooks that torch has renamed counts as not empty.
    return (
        "found_inf" not in own
        and ("step" not in own or _is_a_schedulers(own["step"]))
        and not own.get("_optimizer_step_pre_hooks", True)
        and not own.get("_optimizer_step_post_hooks", True)
        and not shared.get("_global_optimizer_pre_hooks", True)
        and not shared.get("_global_optimizer_post_hooks", True)
    )


def _is_a_schedulers(step: Any) -> bool:
    # A wrapper of the scheduler's wrapper may have copied its mark, but not its code.
    return hasattr(step, "_wrapped_by_lr_sched") and "lr_scheduler" in step.__code__.co_filename


def _step_sgd(optimizer: Optimizer) -> bool:
    """False, with nothing changed, where the step needs more than the usual kernels."""
    work, state = [], optimizer.state
    for group in optimizer.param_groups:
        extras = not group["fused"] and any(group[name] for name in _EXTRAS)
        if extras or group["differentiable"] or type(group["lr"]) is not float:
            return False
        parameters = [p for p in group["params"] if p.grad is not None]
        velocities = [state[p].get("momentum_buffer") for p in parameters if group["momentum"]]
        if len({p.dtype for p in parameters}) != 1 or any(v is None for v in velocities):
            return False
        work.append((group, parameters, [p.grad for p in parameters], velocities))
    with torch.no_grad():
        for group, parameters, gradients, velocities in work:
            if group["fused"]:
                settings = {name: group[name] for name in ("lr", "momentum", *_EXTRAS)}
                settings["is_first_step"] = False
                torch._fused_sgd_(parameters, gradients, velocities, **settings)
                continue
            if velocities:
                torch._foreach_mul_(velocities, group["momentum"])
                torch._foreach_add_(velocities, gradients)
            torch._foreach_add_(parameters, velocities or gradients, alpha=-group["lr"])
    optimizer._opt_called = True  # type: ignore[attr-defined]  # A scheduler looks for it.
    return True
