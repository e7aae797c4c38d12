"""The loop over epochs and batches, and what happens between two steps."""

import sys
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from instep.checkpoint.parts import Restored, Snapshot
from instep.data.loader import Loader
from instep.data.plan import LocalBatch
from instep.data.source import Source
from instep.errors import InstepError
from instep.internals import stage
from instep.parallel.backlog import Backlog
from instep.parallel.requests import Requests, exit_status
from instep.parallel.strategy import Strategy
from instep.step.step import Step
from instep.storage.run_folder import RunFolder
from instep.tracebacks import is_in_a_for_statement
from instep.tracking.monitor import Monitor
from instep.tracking.results import Results
from instep.trainer import at_exit
from instep.trainer.handles import Batch, Epoch
from instep.trainer.saver import Saver
from instep.world import World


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
    saver: Saver
    monitor: Monitor
    results: Results
    backlog: Backlog

    def __post_init__(self) -> None:
        #: The batch that the user holds.
        self.batch: Batch | None = None
        #: The script is ahead of its loop after a resume, so what it logs is in the log already.
        self.repeats_start = False
        #: Whether the epoch's batch loop has begun, in this attempt or an earlier one.
        self._epoch, self._opened, self._finished = 0, False, False
        self._limit: int | None = None
        self.is_inside = self._exhausted = self._has_skipped = self._is_read_by_next = False
        self._exit_key = self.folder.location if self.folder.is_given else id(self)
        at_exit.forget(self._exit_key)  # An earlier trainer must not save over this one.

    @property
    def is_training(self) -> bool:
        return self.is_inside and self.results.summary is None

    def resume(self) -> bool:
        """Load the newest checkpoint, or else start a new run. Returns whether it resumed."""
        self.repeats_start = self.saver.load(self)
        if not self.repeats_start:
            self.strategy.start()
        return self.repeats_start

    def epochs(self, n: int, limit: int | None) -> Iterator[Epoch]:
        # Weak, since Python tells of a `break` by dropping the last reference.
        self._running: Callable[[], Generator[Any, None, None] | None]
        self._running = weakref.ref(epochs := self._epochs(n, limit))
        return epochs

    def batches(self, limit: int) -> Iterator[Batch]:
        def of_all_epochs() -> Generator[Batch, None, None]:
            with closing(self._epochs(sys.maxsize, limit)) as epochs:
                for epoch in epochs:
                    for batch in epoch:  # noqa: UP028 (`yield from` would close the epoch first)
                        yield batch

        self._running = weakref.ref(batches := of_all_epochs())
        return batches

    def _epochs(self, n: int, limit: int | None) -> Generator[Epoch, None, None]:
        self._limit = limit
        if self.repeats_start and (self._epoch >= n or self._must_end()):
            self._note_nothing_left()
        with (
            self._entered(),
            self.requests.catching_signals(),
            self.world.job.idle.watching(self.world.warn),
        ):
            if self._epoch < n and not self._must_end():
                self.monitor.start(self.step.count, n, self._total_steps(n))
                if self.saver.has_unsaved_steps and self.requests.schedule.is_due_at(
                    self.step.count
                ):
                    self.saver.save(self, wait=False)  # A `break` came first.
            while self._epoch < n and not self._must_end():
                self._exhausted = False
                self._before_top = self.saver.resumability.checksums() if self._opened else None
                try:
                    with closing(self._batches()) as batches:
                        self._handle = Epoch(self._epoch, self._opened, batches)
                        yield self._handle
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
                self._end_run(saves=self.requests.user_awaits_save or self.saver.has_unsaved_work)
            self._exit_if_signalled(self.requests.due_at_end())

    def may_keep_evaluation(self) -> bool:
        """Not once the script has put other weights in: a checkpoint would replace the run's."""
        if not self.saver.best.is_wanted or not self.folder.is_given or self.repeats_start:
            return False
        return self.is_inside or not self.saver.model_changed_since_pause("evaluate")

    def ask_to_save(self) -> None:
        holds_untrained = self.batch is not None and not self.step.has_updated
        # A loop that is read with `next` may never advance again.
        if not self.is_inside:
            self.saver.save_outside_loop(self)
            return
        if self._finished or (self._is_read_by_next and not holds_untrained):
            self.saver.save(self)
        self.requests.ask_to_save(by_user=True)

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            self._end_run(saves=True)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        self.folder.lock()
        self.results.reopen()
        self.is_inside, self.repeats_start = True, False
        at_exit.watch(self._exit_key, self._at_exit)
        try:
            yield
        finally:
            self.is_inside = False
            self.monitor.stop(self._epoch, self.step.count)
            self.saver.note_pause()
            self.folder.unlock()
            if not self.saver.has_unsaved_steps:
                at_exit.forget(self._exit_key)

    def _batches(self) -> Generator[Batch, None, None]:
        self._is_read_by_next = not is_in_a_for_statement(sys._getframe(1))
        if self._before_top and not self._handle.was_asked_if_resumed:
            self.saver.resumability.check_top_of_epoch(self._before_top, self._epoch)
        self._opened = True
        self.strategy.end_round_if_due(self._epoch, self.step.count)  # If a `break` put it off.
        if digest := self.source.begin(self._epoch):
            # Replicas compare it once, since later it would be a wait inside their round.
            group = self.strategy.replica if self.step.count else self.world.group
            group.require_same("a new epoch", {"the sampler's order": digest[:8]})
        with closing(self.source.batches()) as batches:
            while local_batch := self._load(batches):
                self.step.begin(self._epoch, local_batch)
                self.saver.note_progress()
                self.batch = Batch(local_batch, self.source)
                yield self.batch
                self.batch = None
                if self._finished:
                    return
                # The step has called this already, unless more updates might have followed.
                self.strategy.end_round_if_due(self._epoch, self.step.count)
                if ends := self._must_end():
                    # Saved before the epoch's closing code runs, since the epoch may go on later.
                    self.requests.ask_to_save(by_user=False)
                self._between_steps()
                if ends:
                    return
        self.backlog.catch_up()
        self.strategy.end_round_if_due(self._epoch, self.step.count, ends_epoch=True)
        self._exhausted = True

    def _load(self, batches: Iterator[LocalBatch]) -> LocalBatch | None:
        self.monitor.meter.begin_loading()
        with stage("load"):
            batch = next(batches, None)
        self.monitor.meter.end_loading()
        return batch

    def _between_steps(self) -> None:
        """Save here and not in the step, or the user's scheduler would be one step behind."""
        self.monitor.tick(self._epoch, self.step.count)
        if requests := self.requests.due(self.step.count):
            self.saver.save(self, wait=exit_status(requests) is not None)
            self._exit_if_signalled(requests)

    def _pause(self) -> None:
        """The user has left the loop, by `break` or by an exception. Python does not say which."""
        untrained, self.batch = self.batch is not None and not self.step.has_updated, None
        if untrained:
            self.source.put_back()
        if self._exhausted:
            self._next_epoch()  # Or its closing code would run a second time.
        try:
            self.backlog.catch_up()
        except InstepError as error:  # Python lets no exception out of a `break`.
            self.world.warn("last step", str(error))
        if self.requests.user_awaits_save and not untrained:
            try:
                self.saver.save(self)
            except InstepError as error:
                self.world.note(f"the checkpoint that was asked for is not written. {error}")

    def _at_exit(self, succeeded: bool) -> None:
        if not succeeded:
            self.requests.cancel_users_save()
        if running := self._running():
            running.close()
        if succeeded:
            self.saver.save_at_exit(self)

    def _next_epoch(self) -> None:
        self._epoch, self._opened = self._epoch + 1, False
        self.source.next_epoch()
        self.saver.note_progress()

    def _note_skipping(self) -> None:
        if not self._exhausted and not self._has_skipped:
            self._has_skipped = True
            self.world.note(
                f"the loop left epoch {self._epoch} early, so its other batches are skipped. To "
                "pause, leave both loops; to end the run, call trainer.finish()."
            )

    def _note_nothing_left(self) -> None:
        more = "finish() has ended it, so" if self._finished else "Ask for more epochs or steps, or"
        self.world.note(
            f"the run is already at step {self.step.count}, and this loop has nothing left to "
            f"train. {more} use another folder for a new run."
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

    def _end_run(self, saves: bool) -> None:
        self.backlog.catch_up()
        self.monitor.stop(self._epoch, self.step.count)
        # Saved before the replicas agree, so that a run that is extended goes on with its round.
        if saves:
            self.saver.save(self)
        self.saver.wait()
        self.saver.best.check_was_measured()
        self.strategy.finish(lambda: self.results.weights_at(self.step.count))
        self.results.finish(self.step.count)

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared |= {"epoch": self._epoch, "opened": self._opened}
        snapshot.shared["finished"] = self._finished

    def load(self, restored: Restored) -> None:
        shared = restored.shared
        self._epoch, self._finished = shared["epoch"], shared["finished"]
        self._opened = shared.get("opened", shared["batch"] > 0)
