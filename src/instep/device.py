"""The one module that knows what differs between the CPU and an accelerator.

Its accelerator side has run only on the tests' stand-in device. What `torch.accelerator` lacks
comes from the device's own module, where that has it: Apple's has no streams, for one.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

CPU = torch.device("cpu")
_BUILT_IN_KINDS = ("cpu", "cuda", "xpu", "mps")
# These copy to and from page-locked memory while the host goes on.
_PINNING_KINDS = ("cuda", "xpu")


def default_kind() -> str:
    """Apple's GPU only on request: it has no float64, and a Mac has just one for all workers."""
    found = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if found is None or found.type == "mps" else found.type


def count() -> int:
    """The accelerators that a worker takes by default."""
    return 0 if default_kind() == "cpu" else torch.accelerator.device_count()


def kinds() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN_KINDS, default_kind()]))


def identities(kind: str) -> list[str]:
    """For each visible device of that kind, a name that no other on this machine has."""
    module = torch.get_device_module(kind)
    indices = range(0 if kind == "cpu" or not module.is_available() else module.device_count())
    return [str(getattr(_properties(kind, index), "uuid", index)) for index in indices]


def _properties(kind: str, index: int) -> Any:
    describe = getattr(torch.get_device_module(kind), "get_device_properties", None)
    return describe and describe(index)


def select(kind: str, index: int) -> torch.device:
    if torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def backend_for(kind: str) -> str | None:
    """The one that moves tensors between such devices without the host, if there is one."""
    backend = dist.Backend.default_device_backend_map.get(kind)
    return backend if backend and backend != "gloo" and dist.is_backend_available(backend) else None


def processor_name(device: torch.device) -> str:
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability()
    return getattr(_properties(device.type, device.index), "name", device.type)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class Generator(Protocol):
    def manual_seed(self, seed: int, /) -> Any: ...

    def get_state(self) -> torch.Tensor: ...

    def set_state(self, state: torch.Tensor, /) -> Any: ...


class _ModuleGenerator:
    def __init__(self, module: Any) -> None:
        self.manual_seed = module.manual_seed
        self.get_state, self.set_state = module.get_rng_state, module.set_rng_state


def default_generators(device: torch.device) -> list[Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device)
    if own := getattr(module, "default_generators", None):
        return [torch.default_generator, own[device.index]]
    others = [_ModuleGenerator(module)] if hasattr(module, "get_rng_state") else []
    return [torch.default_generator, *others]


def free_memory(device: torch.device) -> int:
    """0 where the device does not say."""
    ask = getattr(torch.get_device_module(device), "mem_get_info", None)
    return ask(device)[0] if ask else 0


def memory_report(device: torch.device) -> dict[str, int]:
    ask = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    return {"peak_gpu_memory": ask(device)} if ask else {}


def pins_memory(device: torch.device) -> bool:
    return device.type in _PINNING_KINDS


def to_device(value: Any, device: torch.device) -> Any:
    """The copy does not wait for the work that the device has queued."""
    if not isinstance(value, torch.Tensor):
        return value.to(device)
    if value.is_cpu and pins_memory(device) and value.layout == torch.strided:
        # An expanded tensor cannot be pinned as it is.
        value = (value.contiguous() if 0 in value.stride() else value).pin_memory()
    return value.to(device, non_blocking=True)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        Mark(device).wait()


class Mark:
    """A place in the work that the host has queued for a device. Any thread may ask of it."""

    def __init__(self, device: torch.device) -> None:
        module = torch.get_device_module(device)
        make = None if device.type == "cpu" else getattr(module, "Event", None)
        self.event, self.time = make and make(enable_timing=True), time.perf_counter()
        if self.event:
            with on_current_stream(device)():  # It need not be this thread's current device.
                self.event.record()

    def is_passed(self) -> bool:
        return self.event is None or bool(self.event.query())

    def wait(self) -> None:
        if self.event:
            self.event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """By the device's clock. Both must be passed."""
        if self.event and earlier.event:
            return float(earlier.event.elapsed_time(self.event)) / 1000
        return self.time - earlier.time


class Readback:
    """A tensor's values as they are now, on their way to the host. Only `value` waits."""

    def __init__(self, tensor: torch.Tensor) -> None:
        is_pinned = pins_memory(tensor.device)
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=is_pinned)
        self._copy.copy_(tensor.detach(), non_blocking=True)
        self.mark = Mark(tensor.device)

    def value(self) -> Any:
        self.mark.wait()
        return self._copy.tolist()


class SideStream:
    """Queues work beside the device's current stream, after all that is on that one so far.

    The work's own tensors are made and freed on this stream. Those that it is given must outlive
    `wait`.
    """

    overlaps = True

    def __init__(self, device: torch.device) -> None:
        self._module, self._device = torch.get_device_module(device), device
        self._stream = self._module.Stream(device, priority=-1)

    def submit(self, work: Callable[[], None]) -> None:
        self._stream.wait_stream(self._module.current_stream(self._device))
        with self._module.stream(self._stream):
            work()

    def wait(self) -> None:
        """The device waits, and the host does not."""
        self._module.current_stream(self._device).wait_stream(self._stream)


def on_current_stream(device: torch.device) -> Callable[[], AbstractContextManager[Any]]:
    """Gives blocks that queue their work on the stream that is the current one now."""
    module = torch.get_device_module(device)
    if device.type == "cpu" or not hasattr(module, "stream"):
        return nullcontext
    return partial(module.stream, module.current_stream(device))


def gradient_nodes(parameters: Iterable[torch.Tensor]) -> list[Any]:
    """Hold these for a pass, and all gradient hooks run on the stream that is current now.

    Otherwise each runs on the stream on which the model first used its parameter. They must not be
    held for longer, since each knows its parameter's shape, which a script may change.
    """
    trained = (each for each in parameters if each.requires_grad and not each.is_cpu)
    return list(map(torch.autograd.graph.get_gradient_edge, trained))


def graphed(
    function: Callable[..., Any], device: torch.device, constants: Sequence[torch.Tensor]
) -> Callable[..., Any]:
    """With CUDA, `function` as a graph, whose results the next call overwrites."""
    return _CudaGraph(function, constants) if device.type == "cuda" else function


class _CudaGraph:
    def __init__(self, function: Callable[..., Any], constants: Sequence[torch.Tensor]) -> None:
        self._function, self._constants = function, constants
        self._addresses: list[int] | None = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        # A graph holds addresses, and an assignment to a parameter's `.data` changes one.
        if (addresses := [each.data_ptr() for each in self._constants]) != self._addresses:
            self._addresses, self._graph = None, torch.cuda.CUDAGraph()
            self._inputs = [each.clone() for each in inputs]
            try:
                # Capturing computes nothing. Other threads go on pinning batches meanwhile.
                with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                    self._outputs = self._function(*self._inputs)
            except RuntimeError as error:
                error.add_note("This pass could not be made a CUDA graph. Leave out `capture`.")
                raise
            self._addresses = addresses
        for place, each in zip(self._inputs, inputs, strict=True):
            place.copy_(each)
        self._graph.replay()
        return self._outputs
