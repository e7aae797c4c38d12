"""What differs between the CPU and a GPU. Only the CPU's side of this file has ever run."""

from collections.abc import Callable
from typing import Any

import torch

CPU = torch.device("cpu")


def gpu_uuids() -> list[str]:
    return [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]


def processor_name(device: torch.device) -> str:
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_name(device) if on_gpu else torch.backends.cpu.get_cpu_capability()


def default_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def memory_report(device: torch.device) -> dict[str, int]:
    on_gpu = device.type == "cuda"
    return {"peak_gpu_memory": torch.cuda.max_memory_allocated(device)} if on_gpu else {}


def to_device(value: Any, device: torch.device) -> Any:
    if not isinstance(value, torch.Tensor):
        return value.to(device)
    # From pinned memory the copy does not wait for the work that the device has queued.
    return (value if value.is_cuda else value.pin_memory()).to(device, non_blocking=True)


def seconds_of(work: Callable[[], None], device: torch.device) -> float | None:
    """Run `work`. A GPU times it, as the host's clock would include the work queued before it."""
    if device.type != "cuda":
        work()
        return None
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def graphed(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """On a GPU, `function` as a CUDA graph, whose results the next call overwrites."""
    return _CudaGraph(function) if device.type == "cuda" else function


class _CudaGraph:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._inputs = [each.clone() for each in inputs]
            # Capturing computes nothing. Other threads go on pinning batches meanwhile.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        for place, each in zip(self._inputs, inputs, strict=True):
            place.copy_(each)
        self._graph.replay()
        return self._outputs
