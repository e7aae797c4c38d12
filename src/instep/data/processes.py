"""Loading ahead in torch's loader processes.

A DataError comes back as a value: torch would put a whole traceback into its message.
"""

import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import BytesIO
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from instep.device import pins_memory
from instep.errors import DataError
from instep.tensors.memory import raw
from instep.topology import hardware
from instep.tracebacks import describe

_SMALL = 1 << 17
_is_loader_process = False


class _Calls(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, planned: Any) -> Any:
        try:
            return self._load(planned)
        except DataError as error:
            return DataError(str(error))


def portable(error: Exception) -> Exception:
    """An exception that can leave a loader process, with its traceback as a note."""
    if not _is_loader_process or isinstance(error, DataError):
        return error
    error.add_note(f"It was raised in a loader process:\n{describe(error)}")
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # A class of the script's own need not pickle.
        return DataError(describe(error))


def load_ahead(
    load: Callable[[Any], Any], plans: Iterable[Any], processes: int, device: torch.device
) -> Iterator[Any]:
    """`load` of each plan, in order. With 0 processes it runs here."""
    if not processes:
        yield from map(load, plans)
        return
    for loaded in DataLoader(
        _Calls(load),
        batch_size=None,
        sampler=plans,
        num_workers=processes,
        collate_fn=unchanged,
        worker_init_fn=_start_loader_process,
        multiprocessing_context="fork" if hardware.LINUX else None,
        pin_memory=pins_memory(device),
        # Without its own, a DataLoader draws a seed from the user's generator.
        generator=torch.Generator(),
    ):
        if isinstance(loaded, DataError):
            raise loaded
        yield loaded


class _Inlining(pickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        # Other strides could lead to other kernels than without loader processes.
        is_plain = is_plain and not value.is_nested and value.is_contiguous()
        if is_plain and not value.is_quantized and 0 < value.nbytes < _SMALL:
            return bytes(raw(value)), value.dtype, tuple(value.shape)
        self.shared.append(value)
        return len(self.shared) - 1


class _Restoring(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[torch.Tensor]) -> None:
        super().__init__(BytesIO(data))
        self._shared = shared

    def persistent_load(self, key: Any) -> torch.Tensor:
        if isinstance(key, int):
            return self._shared[key]
        data, dtype, shape = key
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()


def inlined(load: Callable[[Any], Any], planned: Any) -> tuple[bytes, list[torch.Tensor]]:
    """torch sends each tensor as shared memory, which costs more than loading a small one."""
    (pickler := _Inlining(stream := BytesIO())).dump(load(planned))
    return stream.getvalue(), pickler.shared


def unpacked(sent: Sequence[Any]) -> Any:
    """What `inlined` was given to send."""
    return _Restoring(*sent).load()


def unchanged(batch: Any) -> Any:
    return batch


def _start_loader_process(_: int) -> None:
    """Outlive a signal to the whole job, since the worker needs data for one more step."""
    global _is_loader_process
    _is_loader_process = True
    hardware.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if not hardware.LINUX:
        return
    worker = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def end_when_the_worker_asks() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != worker:
            pass
        os._exit(0)

    threading.Thread(target=end_when_the_worker_asks, daemon=True).start()
