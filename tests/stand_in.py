"""A stand-in for a GPU: a device that torch takes for an accelerator, and that computes on the CPU.

As on a GPU, mixing its tensors with the CPU's raises, NumPy cannot see them, and it has a generator
and a collective backend of its own. It notes each time that a real host would wait for it. It
cannot show races between streams, NCCL or CUDA graphs.

`install` cannot be undone, so only workers call it. Its tensors are plain ones, whose memory comes
from the CPU through DLPack.
"""

import ctypes
import os
import threading
import time
import traceback
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
#: The line of each wait so far.
waits = []
#: Events from before this time count as passed. A test sets it at each step.
caught_up_to = 0.0
#: No event that is recorded after this time is ever passed.
stuck_from = float("inf")

_ATEN = torch.ops.aten
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_KEY, _EXTENSION_DEVICE = "PrivateUse1", 12
_ONLY_METADATA = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real"]
_ONLY_METADATA += ["view_as_complex", "set_.source_Storage_storage_offset", "set_.source_Tensor"]
_NARROW, _WIDE = ["linear", "conv2d", "matmul"], ["cross_entropy_loss", "mse_loss"]
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_generator, _libraries = torch.Generator(), []

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(tensor):
    if not tensor.numel():  # It would have no memory, and so no device.
        return _on_device(tensor.new_empty(1)).as_strided(tensor.shape, tensor.stride())
    memory = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    capsule = torch.utils.dlpack.to_dlpack(memory.view(tensor.dtype))
    ctypes.c_int.from_address(_pointer_of(capsule, b"dltensor") + 8).value = _EXTENSION_DEVICE
    whole = torch.utils.dlpack.from_dlpack(capsule)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def _on_cpu(tensor):
    """The same memory, for as long as `tensor` lives."""
    storage, cpu = tensor.untyped_storage(), torch.device("cpu")
    memory = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), cpu, storage.nbytes()
    )
    shape = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=cpu).set_(memory, *shape)


def _wait():
    frames = (each for each in reversed(traceback.extract_stack()) if each.filename != __file__)
    frame = next(each for each in frames if f"{os.sep}torch{os.sep}" not in each.filename)
    waits.append(f"{os.path.basename(frame.filename)}: {frame.line}")


def _run(operator, *args, **kwargs):
    """Any operator, through its CPU kernel."""
    try:
        return _run_on_aliases(given := {}, operator, args, kwargs)
    finally:
        given.clear()  # A cycle of closures has it, and would keep the tensors and their graph.


def _run_on_aliases(given, operator, args, kwargs):
    is_indexing = "index" in operator.__name__ and "select" not in operator.__name__

    def unwrap(value, is_index=False):
        if isinstance(value, list | tuple):
            return [unwrap(each, is_indexing) for each in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cpu:
            if value.ndim and not is_index:
                raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
            return value
        alias = _on_cpu(value) if value.numel() else torch.empty(value.shape, dtype=value.dtype)
        given[id(alias)] = alias, value
        return alias

    def wrap(value):
        if isinstance(value, list | tuple):
            return type(value)(map(wrap, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in given:
            return _on_device(value)
        if (original := given[id(value)][1]).shape != value.shape:  # An `out` that was resized.
            original.set_(_on_device(value))
        elif value.data_ptr() != original.data_ptr():
            _copy(value, original, non_blocking=True)
        return original

    args, kwargs = [unwrap(a) for a in args], {k: unwrap(v) for k, v in kwargs.items()}
    if "bitwise" in operator.__name__ and "Tensor" in operator.__name__:  # As in `mask | False`.
        args = [torch.tensor(a) if isinstance(a, bool) else a for a in args]
    if "out" in kwargs and id(kwargs["out"]) in given:  # A kernel may resize it on the way.
        original, kwargs["out"] = given[id(kwargs["out"])][1], kwargs["out"].clone()
        given[id(kwargs["out"])] = kwargs["out"], original
    if _WAITING_TAGS.intersection(operator.tags) and not is_indexing:
        _wait()
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return wrap(operator(*args, **kwargs))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(_generator.get_state())
        result = operator(*args, **kwargs)
        _generator.set_state(torch.default_generator.get_state())
    return wrap(result)


def _copy(source, target, non_blocking=False):
    if not non_blocking and source.is_cpu != target.is_cpu:
        _wait()
    if target.numel():
        plain = (each if each.is_cpu else _on_cpu(each) for each in (target, source))
        next(plain).copy_(next(plain))
    return target


def _resize(tensor, size, memory_format=None):
    if tensor.shape != torch.Size(size):
        tensor.set_(tensor.new_empty(size))
    return tensor


class Event:
    def __init__(self, enable_timing=False):
        self.time = 0.0

    def record(self, stream=None):
        self.time = time.perf_counter()

    def query(self):
        return self.time < stuck_from

    def synchronize(self):
        if self.time > caught_up_to:
            _wait()
        if not self.query():
            threading.Event().wait()

    def elapsed_time(self, later):
        return (later.time - self.time) * 1e3


class Stream:
    def __init__(self, *_, **__):
        pass

    def wait_stream(self, _):
        pass

    wait_event = wait_stream

    def record_event(self):
        (event := Event()).record()
        return event


class _Module:
    """What `torch.cuda` is to a GPU."""

    Event = Event
    Stream = current_stream = Stream
    manual_seed = manual_seed_all = staticmethod(_generator.manual_seed)

    def __init__(self, shared):
        self._uuid = "shared" if shared else f"of {os.getpid()}"

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def get_device_properties(self, index):
        return SimpleNamespace(name="a stand-in device", uuid=self._uuid)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def mem_get_info(self, device):
        return 1 << 30, 1 << 30

    def stream(self, _):
        return nullcontext()


def _collective(operator, *args):
    """gloo moves the memory, and the call returns once it has, but for a send or a receive."""
    plain = [torch.utils._pytree.tree_map_only(torch.Tensor, _on_cpu, each) for each in args]
    result = operator(*plain)
    return (args[0], result[1]) if isinstance(result, tuple) else result


def _autocast(operator, is_narrow, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME) if is_narrow else torch.float32

    def cast(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(dtype) if is_float and value.dtype != torch.float64 else value

    with torch.autocast(NAME, enabled=False):
        return operator(*map(cast, args), **kwargs)


def _gloo(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def install(shared=False):
    """With `shared`, all workers see one device, and otherwise each its own."""
    if _libraries:
        return
    _setup_privateuseone_for_python_backend(NAME, _Module(shared))
    torch.autograd.set_multithreading_enabled(False)
    # A module keeps its parameter objects on the way to a GPU. For this device it must be told to.
    torch.__future__.set_swap_module_params_on_conversion(True)
    every, aten, c10d = (torch.library.Library(name, "IMPL") for name in ("_", "aten", "c10d"))
    _libraries.extend([every, aten, c10d])
    every.fallback(_run, _KEY)
    for name in _ONLY_METADATA:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(_ATEN, packet), overload or "default")
        aten.impl(name, partial(operator.redispatch, _CPU_KEYS), _KEY)
    aten.impl("_copy_from", _copy, _KEY)
    aten.impl("resize_", _resize, _KEY)
    for operator in (_ATEN.convolution.default, _ATEN.convolution_backward.default):
        aten.impl(operator, partial(_run, operator), _KEY)
    every.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")
    for name in (*_NARROW, *_WIDE):
        kernel = partial(_autocast, getattr(_ATEN, name).default, name in _NARROW)
        aten.impl(name, kernel, f"Autocast{_KEY}")
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    # Memory from DLPack cannot be resized, so a sharded model's gathered parameters keep theirs.
    _fsdp_param.free_storage = _fsdp_param.alloc_storage = lambda _: None
    torch.accelerator.current_stream = Stream
    dist.Backend.register_backend(f"{NAME}_ccl", _gloo, devices=[NAME, "cpu"])
    with warnings.catch_warnings(action="ignore"):
        for name in (
            "allreduce_",
            "_allgather_base_",
            "allgather_",
            "broadcast_",
            "send",
            "recv_",
            "_reduce_scatter_base_",
        ):
            operator = getattr(torch.ops.c10d, name).default
            c10d.impl(name, partial(_collective, operator), _KEY, allow_override=True)
