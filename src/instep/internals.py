"""The private parts of torch that instep uses. docs/architecture.md has what each one gains.

A test fails when torch changes one.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.data._utils import worker as loader_process

__all__ = ["BatchNorm", "NormBase", "TorchDispatchMode"]

_NO_STAGE = nullcontext()
_NARROW_FLOAT = torch.zeros((), dtype=torch.float16, device="cpu")
_NARROW_INTEGER = torch.zeros((), dtype=torch.int8, device="cpu")


def persistent_buffers(module: nn.Module) -> list[str]:
    names = (name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False))
    return [name for name in names if name not in module._non_persistent_buffers_set]


def is_all_in_state_dict(module: nn.Module) -> bool:
    """Whether that has all the module's own tensors."""

    def holds(value: Any) -> bool:
        items = value.values() if type(value) is dict else value
        items = islice(items, 8) if type(value) in (dict, list, tuple) else [value]
        return any(hasattr(type(each), "__array__") for each in items)

    own = (value for key, value in vars(module).items() if key not in ("_parameters", "_buffers"))
    return not module._non_persistent_buffers_set and not any(map(holds, own))


def hide_sharding(module: nn.Module) -> None:
    """transformers' `generate` would all-reduce at each token, which an idle worker never joins."""
    vars(module)["_is_fsdp_managed_module"] = False


def version(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def before_reading_a_shard(resolve: Callable[[Any], torch.Tensor]) -> None:
    """From now on `item()`, `float()` and `if` read what `resolve` makes of a `DTensor`."""
    handlers = import_module("torch.distributed.tensor").DTensor._op_dispatcher._custom_op_handlers
    handlers[torch.ops.aten._local_scalar_dense.default] = lambda _, given, __: resolve(
        *given
    ).item()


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
    value = getattr(node, f"_saved_{name}", None)
    if type(value) is not torch.Tensor or value.ndim or name not in ("self", "other"):
        return value
    # An operand that was a Python number comes as a tensor that promotes no other's type.
    with outside_dispatch_modes() if is_recorded() else nullcontext():
        narrow = _NARROW_FLOAT if value.is_floating_point() else _NARROW_INTEGER
        is_number = (
            value.is_cpu
            and value.itemsize == 8
            and torch.result_type(value, narrow) == narrow.dtype
        )
        return value.item() if is_number else value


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


def has_scheduler(optimizer: Optimizer) -> bool:
    """Whether one of torch's schedulers has wrapped its `step`, as all but one kind do."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def is_recorded() -> bool:
    """Whether a dispatch mode, such as `capture`'s, sees the operators that run now."""
    return bool(torch._C._len_torch_dispatch_stack())


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def add_each(places: list[torch.Tensor], addends: list[torch.Tensor]) -> None:
    """In one call, which on a device is few kernels."""
    torch._foreach_add_(places, addends)


def stage(name: str) -> AbstractContextManager[Any]:
    """A block that `torch.profiler` shows by name. Otherwise it costs next to nothing."""
    is_on = torch.autograd.profiler._is_profiler_enabled
    return torch.profiler.record_function(f"instep: {name}") if is_on else _NO_STAGE


def compiler_backend(bucket_bytes: int | None) -> Callable[..., Any]:
    """Inductor. With buckets it splits graphs as for DDP, so gradients come a part at a time."""
    inductor = import_module("torch._dynamo.backends.registry").lookup_backend("inductor")
    splitter = import_module("torch._dynamo.backends.distributed").DDPOptimizer
    return inductor if bucket_bytes is None else splitter(bucket_bytes, inductor).compile_fn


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


def collectives_so_far() -> int:
    """Of torch's default process group, which instep's own passes do not use. 0 if unknown."""
    try:
        return int(torch.distributed.group.WORLD._get_sequence_number_for_group())  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return 0
