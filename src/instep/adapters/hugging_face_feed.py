"""What the loop of transformers' `Trainer` gets in place of a loader and its batches."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher

import instep


class Feed:
    """Stands for a loader. The loop gets a `Place` for each of its batches."""

    def __init__(self, trainer: Any, loader: Any, micro_batches: int) -> None:
        self._loader, self._prepared, self.skipped = loader, trainer.instep, 0
        self._epoch: int | None = None
        plain = getattr(loader, "base_dataloader", loader)
        start = getattr(plain, "worker_init_fn", None)
        if isinstance(start, partial) and "rank" in start.keywords:  # It seeds a stream's draws.
            plain.worker_init_fn = partial(start, rank=0)
        self.dealer = instep.Dealer(trainer.instep.steps, plain, micro_batches)
        #: The epoch and the batch from which a resume would go on.
        self._epochs_before, self.place = 0, (0, 0)
        self.reduce_logits = trainer.preprocess_logits_for_metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        # The trainer's loop sets the epoch first. A callback that reads the loader does not.
        if self._epoch is None:
            return iter(self._loader)
        restored = self._prepared.restored if self is self._prepared.feed else None
        start, self.skipped, state = self.skipped, 0, None
        if restored:
            self._prepared.restored = None
            # The trainer takes a stream for one endless epoch, also where it has started again.
            if start and not _has_length(self._loader):
                self._epochs_before, start = restored["epoch"] - self._epoch, restored["batches"]
            state = restored["dealer"] if start else None
        epoch, self._epoch = self._epochs_before + self._epoch, None
        if hasattr(self._loader, "set_epoch") and self is self._prepared.feed:
            self._loader.set_epoch(epoch)
        # An evaluation reads all batches, and a sampler may give more than its length.
        stop = None if self is self._prepared.feed else sys.maxsize
        return self._places(self.dealer.epoch(epoch, start=start, stop=stop, state=state))

    def _places(self, steps: Iterator[Any]) -> Iterator["Place"]:
        is_accelerates = hasattr(self._loader, "begin")
        if is_accelerates:
            self._loader.begin()
        try:
            for step in steps:
                shared: dict[str, Any] = {}
                for number in range(len(step)):
                    yield Place(self, step, number, shared)
        finally:
            if is_accelerates:
                self._loader.end()

    def tell_accelerate(self, step: Any, is_at_end: bool) -> None:
        """At a loader's end, `gather_for_metrics` cuts its result to the last batch's samples."""
        if hasattr(self._loader, "begin"):
            self._loader.end_of_dataloader = is_at_end
            if isinstance(self._loader, DataLoaderDispatcher):
                self._loader.remainder = step.sizes[-1] if is_at_end else -1


class Place(dict[str, Any]):
    """Stands for a micro-batch, and has the few inputs that the loop itself looks at."""

    def __init__(self, feed: Feed, step: Any, number: int, shared: dict[str, Any]) -> None:
        super().__init__(samples=torch.empty(step.sizes[number] or 0, 0))
        self.feed, self.step, self.number, self.shared = feed, step, number, shared
        self.operations = 0


def _has_length(loader: Any) -> bool:
    with suppress(TypeError):
        return len(loader) >= 0
    return False
