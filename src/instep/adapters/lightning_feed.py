"""What Lightning's loops get in place of a loader."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import chain
from operator import call
from typing import TYPE_CHECKING, Any

import torch

import instep
from instep.adapters.steps import fresh

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class Feed:
    """Stands for a loader. The loop gets its batches only where a hook may look at them."""

    def __init__(self, strategy: Any, loader: Any, trains: bool) -> None:
        self.loader, self._strategy, self._trains = loader, strategy, trains
        steps, trainer = strategy.steps, strategy.trainer
        size = (lambda: trainer.accumulate_grad_batches) if trains else steps.evaluated_at_once
        # Lightning would set this later, when the dealer has made its own loader.
        seeds_processes = os.environ.get("PL_SEED_WORKERS") == "1"
        if seeds_processes and getattr(loader, "worker_init_fn", 0) is None:
            seeding = import_module(strategy.pl.seed_everything.__module__)
            loader.worker_init_fn = partial(seeding.pl_worker_init_function, rank=0)
        self.dealer = instep.Dealer(steps, loader, size)

    def __getattr__(self, name: str) -> Any:
        if name in ("loader", "state_dict", "load_state_dict"):  # The dealer keeps the place.
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        trainer, restored = self._strategy.trainer, self._strategy.restored
        #: For each batch that the loop has fetched and not yet begun, its step and number.
        self.places: deque[tuple[Any, int]] = deque()
        if not self._trains:
            return self._batches(
                self.dealer.epoch(self._strategy.evaluations * (trainer.state.fn != "fit"))
            )
        epoch, start, state = restored or (trainer.current_epoch, 0, None)
        if restored and hasattr(sampler := getattr(self.loader, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        steps = partial(self.dealer.epoch, epoch, start=start, stop=self._stop(), state=state)
        # On its way back into an epoch Lightning draws, so the generators are set after that.
        return self._batches(chain.from_iterable(map(call, [steps])) if restored else steps())

    def _stop(self) -> int | None:
        limit = self._strategy.trainer.limit_train_batches
        with suppress(TypeError):
            return min(limit, len(self)) if isinstance(limit, int) else int(limit * len(self))
        return limit if isinstance(limit, int) else None

    def _batches(self, steps: Iterator[Any]) -> Iterator[Any]:
        for step in steps:
            every: dict[int, Any] = {}
            if self._strategy.shows_batches:  # A copy, since a hook may change it.
                for theirs in self._strategy.world.gather(fresh(step.own)):
                    every |= theirs
            for number in range(len(step)):
                self.places.append((step, number))
                yield every[number] if every else torch.empty(step.sizes[number] or 1, 0)


def _plain(name: str) -> property:
    def get(trainer: Any) -> Any:
        found = getattr(super(ShowingPlainLoaders, trainer), name)
        if isinstance(found, dict):
            return {key: getattr(each, "loader", each) for key, each in found.items()}
        if isinstance(found, list | tuple):
            return [getattr(each, "loader", each) for each in found]
        return found.loader if isinstance(found, Feed) else found

    return property(get)


class ShowingPlainLoaders(_Base):
    """A callback that reads one of the trainer's loaders gets the script's own."""

    train_dataloader, val_dataloaders = _plain("train_dataloader"), _plain("val_dataloaders")
    test_dataloaders, predict_dataloaders = (
        _plain("test_dataloaders"),
        _plain("predict_dataloaders"),
    )

    def feeds(self) -> list[Feed]:
        """Those of the loop that is running."""
        stage = "test" if self.testing else "predict" if self.predicting else "val"
        name = "train_dataloader" if self.training else f"{stage}_dataloaders"
        return self.strategy.pl.utilities.CombinedLoader(getattr(super(), name)).flattened
