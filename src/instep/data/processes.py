"""Loading ahead in torch's loader processes.

A DataError comes back as a value: torch would put a whole traceback into its message.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from instep import hardware
from instep.errors import DataError


class _Calls(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self._load = load

    def __getitem__(self, planned: Any) -> Any:
        try:
            return self._load(planned)
        except DataError as error:
            return DataError(str(error))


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
        collate_fn=_unchanged,
        worker_init_fn=_start_loader_process,
        multiprocessing_context="fork" if hardware.LINUX else None,
        pin_memory=device.type == "cuda",
        # Without its own, a DataLoader draws a seed from the user's generator.
        generator=torch.Generator(),
    ):
        if isinstance(loaded, DataError):
            raise loaded
        yield loaded


def _unchanged(batch: Any) -> Any:
    return batch


def _start_loader_process(_: int) -> None:
    """Outlive a signal to the whole job, since the worker needs data for one more step."""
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
