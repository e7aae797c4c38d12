"""The loop over epochs and batches, and what happens between two steps."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from instep.checkpoint.parts import CheckpointStore, Part, Restored, Snapshot
from instep.data.loader import Loader
from instep.data.source import Source
from instep.errors import InstepError, UsageError
from instep.parallel.requests import Requests, exit_status
from instep.parallel.strategy import Strategy
from instep.step.step import Step
from instep.storage.run_folder import RunFolder
from instep.tracking.monitor import Monitor
from instep.tracking.results import Results
from instep.world import World


class Batch:
    """A global batch, to hand to `Trainer.step`. Its samples are spread over the workers."""

    def __iter__(self) -> Iterator[Any]:
        raise UsageError("A batch is opaque: pass it to trainer.step, and unpack it in loss_fn.")


@dataclass(frozen=True)
class Epoch:
    """The batches that are left of one epoch."""

    index: int
    _batches: Iterator[Batch] = field(repr=False)

    def __iter__(self) -> Iterator[Batch]:
        return self._batches


@dataclass
class Loop:
    """Owns the epoch's number, and decides when to save and when to stop."""

    world: World
    loader: Loader
    source: Source
    step: Step
    strategy: Strategy
    requests: Requests
    folder: RunFolder
    store: CheckpointStore
    #: The checkpoint's other parts, in the order in which they save and load.
    parts: Sequence[Part]
    monitor: Monitor
    results: Results

    def __post_init__(self) -> None:
        #: The batch that the user holds.
        self.batch: Batch | None = None
        #: The script is ahead of its loop after a resume, so what it logs is in the log already.
        self.repeats_start = False
        self._epoch, self._finished, self._is_saved = 0, False, False
        self._limit: int | None = None
        self._is_inside = self._exhausted = self._has_skipped = False

    @property
    def is_training(self) -> bool:
        return self._is_inside and self.results.summary is None

    def resume(self) -> bool:
        """Load the newest checkpoint, or else start a new run. Returns whether it resumed."""
        self._is_saved = self.repeats_start = self.store.load([*self.parts, self])
        if not self._is_saved:
            self.strategy.start()
        self.requests.schedule.saved(self.step.count, seconds_taken=0)
        return self._is_saved

    def epochs(self, n: int, limit: int | None) -> Iterator[Epoch]:
        self._limit = limit
        with self._entered(), self.requests.catching_signals():
            if self._epoch < n and not self._must_end():
                self.monitor.start(self.step.count, n, self._total_steps(n))
            while self._epoch < n and not self._must_end():
                self._exhausted = False
                try:
                    with closing(self._batches()) as batches:
                        yield Epoch(self._epoch, batches)
                except GeneratorExit:
                    self._pause()
                    raise
                if self._must_end():
                    break
                self._note_skipping()
                self.batch = None
                self.strategy.end_round_if_due(self._epoch, self.step.count, ends_epoch=True)
                self._next_epoch()
                if self._epoch < n:
                    self._between_steps()
            if self.results.summary is None:
                self._end_run(saves=self.requests.user_awaits_save or not self._is_saved)
            self._exit_if_signalled(self.requests.due_at_end())

    def ask_to_save(self) -> None:
        if self._is_inside:
            self.requests.ask_to_save(by_user=True)
        else:
            self._save_checkpoint()

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            self._end_run(saves=True)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        self.folder.lock()
        self.results.reopen()
        self._is_inside, self.repeats_start = True, False
        try:
            yield
        finally:
            self._is_inside = False
            self.monitor.stop(self._epoch, self.step.count)
            self.folder.unlock()

    def _batches(self) -> Generator[Batch, None, None]:
        began = time.perf_counter()
        if digest := self.source.begin(self._epoch):
            # Replicas compare it once, since later it would be a wait inside their round.
            group = self.strategy.replica if self.step.count else self.world.group
            group.require_same("a new epoch", {"the sampler's order": digest[:8]})
        with closing(self.source.batches()) as batches:
            for local_batch in batches:
                self.monitor.meter.add_loading(time.perf_counter() - began)
                self.step.begin(self._epoch, local_batch)
                self.batch, self._is_saved = Batch(), False
                yield self.batch
                self.batch = None
                if self._finished:
                    return
                # The step has called this already, unless one of the optimizers was left out.
                self.strategy.end_round_if_due(self._epoch, self.step.count)
                if ends := self._must_end():
                    # Saved before the epoch's closing code runs, since the epoch may go on later.
                    self.requests.ask_to_save(by_user=False)
                self._between_steps()
                if ends:
                    return
                began = time.perf_counter()
        self.strategy.end_round_if_due(self._epoch, self.step.count, ends_epoch=True)
        self._exhausted = True

    def _between_steps(self) -> None:
        """Save here and not in the step, or the user's scheduler would be one step behind."""
        self.monitor.tick(self._epoch, self.step.count)
        if requests := self.requests.due(self.step.count):
            self._save_checkpoint()
            self._exit_if_signalled(requests)

    def _pause(self) -> None:
        """The user has left the loop, by `break` or by an exception."""
        untrained, self.batch = self.batch is not None and not self.step.has_updated, None
        if untrained:
            self.source.put_back()
        if self._exhausted:
            self._next_epoch()  # Or its closing code would run a second time.
        if self.requests.user_awaits_save and not untrained:
            try:
                self._save_checkpoint()
            except InstepError as error:  # Python lets no exception out of a `break`.
                self.world.note(f"the checkpoint that was asked for is not written. {error}")

    def _next_epoch(self) -> None:
        self._epoch, self._is_saved = self._epoch + 1, False
        self.source.next_epoch()

    def _note_skipping(self) -> None:
        if not self._exhausted and not self._has_skipped:
            self._has_skipped = True
            self.world.note(
                f"the loop left epoch {self._epoch} early, so its other batches are skipped. To "
                "pause, leave both loops; to end the run, call trainer.finish()."
            )

    def _total_steps(self, epochs: int) -> int | None:
        with suppress(TypeError):  # A stream may have no length.
            steps = epochs * len(self.loader)
            return steps if self._limit is None else min(steps, self._limit)
        return self._limit

    def _must_end(self) -> bool:
        return self._finished or (self._limit is not None and self.step.count >= self._limit)

    def _exit_if_signalled(self, requests: int) -> None:
        if status := exit_status(requests):
            self.monitor.stop(self._epoch, self.step.count)
            kept = "It is saved, and the same command goes on from there."
            if not self.folder.is_given:
                kept = "Nothing was saved, as there is no run_dir."
            self.world.note(f"stopped by a signal at step {self.step.count}. {kept}")
            raise SystemExit(status)

    def _save_checkpoint(self) -> None:
        with self.requests.saving(self.step.count):
            with self.monitor.meter.paused("saving"):
                self.store.save([*self.parts, self])
            self.monitor.saved(self.step.count)
        self._is_saved = True

    def _end_run(self, saves: bool) -> None:
        self.monitor.stop(self._epoch, self.step.count)
        # Saved before the replicas agree, so that a run that is extended goes on with its round.
        if saves:
            self._save_checkpoint()
        self.strategy.finish(lambda: self.results.weights_at(self.step.count))
        self.results.finish(self.step.count)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared |= {"epoch": self._epoch, "finished": self._finished}

    def load(self, restored: Restored) -> None:
        self._epoch, self._finished = restored.shared["epoch"], restored.shared["finished"]
