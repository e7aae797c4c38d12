"""The loop over epochs and batches, and what happens between two steps."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from instep.data.feed import Feed
from instep.data.sources import Work
from instep.errors import CheckpointError, DataError, InstepError, UsageError
from instep.sync.replicas import OneReplica
from instep.trainer.recorder import Recorder
from instep.trainer.state import Position
from instep.trainer.wishes import SAVE, Wishes, exit_status
from instep.world import World


@dataclass
class Batch:
    """A global batch, to hand to `Trainer.step`. Its samples are spread over the workers."""

    _work: Work = field(repr=False)
    _passes: int = field(default=0, repr=False)
    _updated: set[int] = field(default_factory=set, repr=False)

    def __iter__(self) -> Iterator[Any]:
        raise UsageError("A batch is opaque: pass it to trainer.step, and unpack it in loss_fn.")


@dataclass(frozen=True)
class Epoch:
    """The batches that are left of one epoch."""

    index: int
    _batches: Iterator[Batch] = field(repr=False)

    def __iter__(self) -> Iterator[Batch]:
        return self._batches


class Loop:
    def __init__(
        self,
        world: World,
        feed: Feed,
        replicas: OneReplica,
        wishes: Wishes,
        recorder: Recorder,
        resumed: Position | None,
    ) -> None:
        self._world, self._feed, self._loader = world, feed, feed.loader
        self._replicas, self._wishes, self._recorder = replicas, wishes, recorder
        self.position = resumed or Position(samplers=self._sampler_states())
        #: The batch that the user holds.
        self.batch: Batch | None = None
        self._saved_place = self._place() if resumed else None
        self._limit: int | None = None
        self._exhausted = self._has_skipped = False
        wishes.saved(self.position.steps, 0)

    def epochs(self, n: int, limit: int | None) -> Iterator[Epoch]:
        position, self._limit = self.position, limit
        with self._recorder.loop(position), self._wishes.catching_signals():
            if position.epoch < n and not self._must_end():
                self._recorder.start(position, n, self._total_steps(n))
            while position.epoch < n and not self._must_end():
                self._exhausted = False
                try:
                    with closing(self._batches()) as batches:
                        yield Epoch(position.epoch, batches)
                except GeneratorExit:
                    self._pause()
                    raise
                if self._must_end():
                    break
                self._note_skipping()
                self.batch = None
                self.end_round_if_due(None)
                self._next_epoch()
                if position.epoch < n:
                    self._pass_boundary()
            if self._recorder.summary is None:
                self._conclude(saves=self._wishes.insisted or self._place() != self._saved_place)
            self._exit_if_signalled(self._wishes.settle())

    def ask_to_save(self) -> None:
        if self._recorder.looping:
            self._wishes.agreed |= SAVE
            self._wishes.insisted = True
        else:
            self._save()

    def finish(self) -> None:
        if not self.position.finished:
            self.position.finished = True
            self._conclude(saves=True)

    def end_round_if_due(self, steps: int | None) -> None:
        if self._replicas.is_due(steps):
            call = f"averaging (epoch {self.position.epoch}, step {self.position.steps})"
            self._recorder.settle_losses(call)
            self._replicas.agree(call)

    def _batches(self) -> Generator[Batch, None, None]:
        position, meter = self.position, self._recorder.meter
        began = time.perf_counter()
        for generator, state in zip(self._loader.generators(), position.samplers, strict=False):
            generator.set_state(state)
        order = self._feed.order(position.epoch)
        if order is not None and order.digest is not None:
            self._check_order(order.digest)
        with closing(self._feed.batches(position.epoch, order, position.batch)) as works:
            for work in works:
                meter.loading += time.perf_counter() - began
                position.batch, self.batch = work.number + 1, Batch(work)
                yield self.batch
                self.batch = None
                if position.finished:
                    return
                self.end_round_if_due(position.steps)
                if ends := self._must_end():
                    # Saved before the epoch's closing code runs, since the epoch may go on later.
                    self._wishes.agreed |= SAVE
                self._pass_boundary()
                if ends:
                    return
                began = time.perf_counter()
        if position.batch == 0:
            raise DataError(
                f"Epoch {position.epoch} has no batch. A stream or sampler must start afresh each "
                "time it is iterated, and with drop_last give at least one whole batch."
            )
        self.end_round_if_due(None)
        self._exhausted = True

    def _pause(self) -> None:
        """The user has left the loop, by `break` or by an exception."""
        untrained, self.batch = self.batch is not None and not self.batch._updated, None
        if untrained:
            self.position.batch -= 1
        if self._exhausted:
            self._next_epoch()  # Or its closing code would run a second time.
        if self._wishes.insisted and not untrained:
            try:
                self._save()
            except InstepError as error:  # Python lets no exception out of a `break`.
                self._world.note(f"the checkpoint that was asked for is not written. {error}")

    def _next_epoch(self) -> None:
        position = self.position
        position.epoch, position.batch, position.order = position.epoch + 1, 0, None
        position.samplers = self._sampler_states()

    def _note_skipping(self) -> None:
        if not self._exhausted and not self._has_skipped:
            self._has_skipped = True
            self._world.note(
                f"the loop left epoch {self.position.epoch} early, so its other batches are "
                "skipped. To pause, leave both loops; to end the run, call trainer.finish()."
            )

    def _check_order(self, digest: str) -> None:
        if self.position.order not in (None, digest):
            raise CheckpointError(
                f"The sampler's order for epoch {self.position.epoch} is not the one that the "
                "epoch began with. Have it draw from the global generators, or from set_epoch."
            )
        self.position.order = digest
        if self._replicas.number == 1 or self.position.steps == 0:
            self._world.group.require_same("a new epoch", {"the sampler's order": digest[:8]})

    def _total_steps(self, epochs: int) -> int | None:
        with suppress(TypeError):  # A stream may have no length.
            steps = epochs * len(self._loader)
            return steps if self._limit is None else min(steps, self._limit)
        return self._limit

    def _must_end(self) -> bool:
        reached = self._limit is not None and self.position.steps >= self._limit
        return reached or self.position.finished

    def _place(self) -> tuple[int, int, int]:
        return self.position.steps, self.position.epoch, self.position.batch

    def _sampler_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._loader.generators()]

    def _pass_boundary(self) -> None:
        """Save here and not in `step`, or the user's scheduler would be one step behind."""
        self._recorder.tick(self.position)
        if wishes := self._wishes.due(self.position.steps):
            self._save()
            self._exit_if_signalled(wishes)

    def _exit_if_signalled(self, wishes: int) -> None:
        if status := exit_status(wishes):
            self._recorder.close(self.position)
            kept = "It is saved, and the same command goes on from there."
            if self._recorder.folder is None:
                kept = "Nothing was saved, as there is no run_dir."
            self._world.note(f"stopped by a signal at step {self.position.steps}. {kept}")
            raise SystemExit(status)

    def _save(self) -> None:
        began = time.monotonic()
        self._wishes.agreed &= ~SAVE
        self._wishes.insisted = False  # A save that fails is not tried again on the way out.
        self._recorder.save(self.position)
        self._saved_place = self._place()
        self._wishes.saved(self.position.steps, time.monotonic() - began)

    def _conclude(self, saves: bool) -> None:
        self._recorder.close(self.position)
        # Saved before the replicas agree, so that a run that is extended goes on with its round.
        if saves:
            self._save()
        self._replicas.agree("finish")
        self._recorder.conclude(self.position)
