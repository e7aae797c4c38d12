"""The loop over epochs and batches, and what happens between two steps."""

import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn

from instep.base import rng
from instep.base.batches import LocalBatch
from instep.base.state import Restored, Snapshot
from instep.errors import InstepError
from instep.internals import stage
from instep.tensors import weights
from instep.trainer import at_exit
from instep.trainer.handles import Batch, Epoch
from instep.trainer.requests import exit_status
from instep.trainer.run import Run

# The places of the code above and below an epoch's batch loop, as a batch's number is its own.
_TOP, _BOTTOM = -1, -2


class Loop:
    """Owns the epoch's number, and decides when to save and when to stop."""

    def __init__(self, run: Run) -> None:
        self.run, self.world, self.source = run, run.world, run.source
        self._position, self._strategy = run.engine.parts.position, run.engine.parts.strategy
        #: The batch that the user holds.
        self.batch: Batch | None = None
        #: The script is ahead of its loop after a resume, so what it logs is in the log already.
        self.repeats_start = False
        #: `_opened`: the epoch's batch loop has begun, in this attempt or an earlier one.
        self._epoch, self._opened, self._finished = 0, False, False
        self._limit: int | None = None
        self._generators_at_top: dict[str, Any] | None = None
        self._exhausted = self._has_skipped = self._has_left = False
        #: What leaving the loop must undo, while the script is inside it.
        self._inside: ExitStack | None = None
        #: The epoch whose code the script is running.
        self._current: Epoch | None = None
        self._exit_key = run.folder.location if run.folder.is_given else id(self)
        at_exit.forget(self._exit_key)  # An earlier trainer must not save over this one.
        self._position.begin(0, _TOP)
        self._position.seek(0)

    @property
    def is_inside(self) -> bool:
        return self._inside is not None

    @property
    def is_training(self) -> bool:
        return self.is_inside and self.run.results.summary is None

    @property
    def _holds_untrained_batch(self) -> bool:
        return self.batch is not None and not self._position.has_updated

    def batches(self, limit: int) -> Iterator[Batch]:
        with closing(self.epochs(sys.maxsize, limit)) as epochs:
            for epoch in epochs:
                for batch in epoch:  # noqa: UP028 (`yield from` would close the epoch first)
                    yield batch

    def epochs(self, n: int, limit: int | None) -> Generator[Epoch, None, None]:
        run, position, self._limit = self.run, self._position, limit
        if (is_resumed := self.repeats_start) and (self._epoch >= n or self._must_end()):
            self._note_nothing_left()
        # At a `break` Python closes this generator. Otherwise the script's exit closes the block.
        with self._enter():
            if self._epoch < n and not self._must_end():
                run.monitor.start(position.steps, n, self._total_steps(n))
                if run.saver.has_unsaved_steps and run.requests.schedule.is_due_at(position.steps):
                    run.saver.save(wait=False)  # A `break` came first.
            while self._epoch < n and not self._must_end():
                self._exhausted = False
                position.begin(self._epoch, _TOP)
                undo = run.resumability.before_top() if is_resumed and self._opened else None
                if undo and self._generators_at_top:  # So that code draws what it drew then.
                    rng.set_state(self._generators_at_top, self.world.device)
                self._generators_at_top = rng.get_state(self.world.device)
                epoch, is_resumed = Epoch(self._epoch, self._opened, self._batches, undo), False
                self._current = epoch
                yield epoch
                self._current = None
                epoch.close()
                self.batch = None
                if self._must_end():
                    break
                self._note_skipping()
                self._strategy.end_round_if_due(position.steps, ends_epoch=True)
                self._next_epoch()
                if self._epoch < n:
                    self._between_steps()
            position.begin(self._epoch, _TOP)
            if run.results.summary is None:
                self._end_run(saves=run.requests.user_awaits_save or run.saver.has_unsaved_work)
            self._exit_if_signalled(run.requests.due_at_end())

    def may_keep_evaluation(self) -> bool:
        """Not once the script has put other weights in: a checkpoint would replace the run's."""
        if not self.run.best.is_wanted or not self.run.folder.is_given or self.repeats_start:
            return False
        return self.is_inside or not self.run.saver.model_changed_since_pause("evaluate")

    def save_or_request(self, now: bool = False) -> None:
        """`_between_steps` acts on a request, or else `_pause` or the script's exit."""
        if not self.is_inside:
            self.run.saver.save_outside_loop()
        elif now or self._finished:
            self._save_now()
        if self.is_inside and not now:
            self.run.requests.ask_to_save(by_user=True)

    def write(self, action: Callable[[], None]) -> None:
        """Local. Nothing is written to a folder that another job has taken since the loop."""
        if self._has_left and not self.is_inside:
            self.run.saver.write_if_unchanged(action)
        else:
            action()

    def save_before_batch(self) -> None:
        """Keep the last good step, where all workers have just refused this one."""
        is_whole = self._holds_untrained_batch and self._strategy.replicas == 1
        if is_whole and self.run.saver.has_unsaved_steps:
            with suppress(InstepError):  # The refusal is the error to show.
                self._save_now()

    def _save_now(self) -> None:
        is_untrained = self._holds_untrained_batch  # A resume must then give it again.
        self.source.move(-is_untrained)
        try:
            self.run.saver.save()
        finally:
            self.source.move(is_untrained)

    def finish(self) -> None:
        if not self._finished:
            self._finished = True
            with nullcontext() if self.is_inside else self.run.saver.locked():
                self._end_run(saves=True)

    def _enter(self) -> ExitStack:
        self._close()  # An earlier loop that the script has not read to its end.
        run = self.run
        if self._has_left:
            run.saver.lock_again()
        run.folder.lock()
        run.results.reopen()
        self._inside = inside = ExitStack()
        self.repeats_start = False
        at_exit.watch(self._exit_key, self._at_exit)
        inside.callback(self._leave)
        inside.enter_context(run.requests.catching_signals())
        inside.enter_context(self.world.job.idle.watching(self.world.warn))
        inside.callback(self._pause)
        return inside

    def _close(self) -> None:
        if self._inside is not None:
            self._inside.close()

    def _leave(self) -> None:
        run, self._inside, self._has_left = self.run, None, True
        run.monitor.stop(self._epoch, self._position.steps)
        run.saver.note_pause()
        self._position.seek(self._position.steps)
        run.folder.unlock()
        if not run.saver.must_save_at_exit and not self._strategy.deferred:
            at_exit.forget(self._exit_key)

    def _batches(self) -> Generator[Batch, None, None]:
        run, position, self._opened = self.run, self._position, True
        optimizers = run.engine.parts.optimizers
        self._strategy.end_round_if_due(position.steps)  # If a `break` put it off.
        if digest := self.source.begin(self._epoch):
            # Replicas compare it once, since later it would be a wait inside their round.
            group = self._strategy.group if position.steps else self.world.group
            group.require_same("a new epoch", {"the sampler's order": digest[:8]})
        with closing(self.source.batches()) as batches:
            while local := self._load(batches):
                position.begin(self._epoch, local.number)
                run.recorder.samples = local.global_samples, local.samples
                run.saver.note_progress()
                self.batch = Batch(local, self.source)
                yield self.batch
                self.batch = None
                if not position.has_updated and (own := optimizers.stepped_by_script()):
                    position.count_update(own)  # It has called `optimizer.step()` itself.
                if self._finished:
                    return
                # The engine has done this already, unless more updates might have followed.
                self._strategy.end_round_if_due(position.steps)
                if ends := self._must_end():
                    # Saved before the epoch's closing code runs, since the epoch may go on later.
                    run.requests.ask_to_save(by_user=False)
                self._between_steps()
                if ends:
                    return
        position.begin(self._epoch, _BOTTOM)
        self._strategy.deferred.catch_up()
        self._strategy.end_round_if_due(position.steps, ends_epoch=True)
        self._exhausted = True

    def _load(self, batches: Iterator[LocalBatch]) -> LocalBatch | None:
        self.run.meter.begin_loading()
        with stage("load"):
            batch = next(batches, None)
        self.run.meter.end_loading()
        return batch

    def _between_steps(self) -> None:
        """Save here and not in the step, or the user's scheduler would be one step behind."""
        run, steps = self.run, self._position.steps
        run.monitor.tick(self._epoch, steps)
        if requests := run.requests.due(steps):
            run.saver.save(wait=exit_status(requests) is not None)
            self._exit_if_signalled(requests)

    def _pause(self) -> None:
        """The user has left the loop, by `break` or by an exception. Python does not say which."""
        if self._current is None:
            return
        self._current.close()
        self._current = None
        untrained, self.batch = self._holds_untrained_batch, None
        self.source.move(-untrained)
        if self._exhausted:
            self._next_epoch()  # Or its closing code would run a second time.
        try:
            self._strategy.deferred.catch_up()
        except InstepError as error:  # Python lets no exception out of a `break`.
            self._strategy.deferred.add(partial(_raise, error))
            return
        if self.run.requests.user_awaits_save and not untrained:
            try:
                self.run.saver.save()
            except InstepError as error:
                self.world.note(f"the checkpoint that was asked for is not written. {error}")

    def _at_exit(self, succeeded: bool) -> None:
        if not succeeded:
            self.run.requests.user_awaits_save = False
        self._close()
        if succeeded:
            self._strategy.deferred.catch_up()
            self.run.saver.save_at_exit()

    def _next_epoch(self) -> None:
        self._epoch, self._opened = self._epoch + 1, False
        self.source.next_epoch()
        self.run.saver.note_progress()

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
            f"the run is already at step {self._position.steps}, and this loop has nothing left to "
            f"train. {more} use another folder for a new run."
        )

    def _total_steps(self, epochs: int) -> int | None:
        with suppress(TypeError):  # A stream may have no length.
            steps = epochs * len(self.run.loader)
            return steps if self._limit is None else min(steps, self._limit)
        return self._limit

    def _must_end(self) -> bool:
        return self._finished or (self._limit is not None and self._position.steps >= self._limit)

    def _exit_if_signalled(self, requests: int) -> None:
        if status := exit_status(requests):
            self.run.monitor.stop(self._epoch, self._position.steps)
            kept = "It is saved, and the same command goes on from there."
            if not self.run.folder.is_given:
                kept = "Nothing was saved, as there is no run_dir."
            self.world.note(f"stopped by a signal at step {self._position.steps}. {kept}")
            raise SystemExit(status)

    def _end_run(self, saves: bool) -> None:
        self._strategy.deferred.catch_up()
        self.run.monitor.stop(self._epoch, self._position.steps)
        # Saved before the replicas agree, so that a run that is extended goes on with its round.
        if saves:
            self.run.saver.save()
        self.run.saver.wait()
        self.run.engine.finish()
        # A run that had ended took an outer step which its last checkpoint does not hold.
        if self.run.model_state.has_other_replicas and (
            ended := self.run.results.weights_at(self._position.steps)
        ):
            weights.load_plain_state_dict(self.run.engine.model, ended)
        self.run.results.finish(self._position.steps)
        self.run.best.check_was_measured()

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared |= {"epoch": self._epoch, "opened": self._opened}
        snapshot.shared |= {"finished": self._finished, "rng_at_top": self._generators_at_top}

    def load(self, restored: Restored) -> None:
        shared = restored.shared
        self._epoch, self._finished = shared["epoch"], shared["finished"]
        self._opened = shared.get("opened", shared["batch"] > 0)
        self._generators_at_top = shared.get("rng_at_top")


def _raise(error: Exception) -> NoReturn:
    raise error
