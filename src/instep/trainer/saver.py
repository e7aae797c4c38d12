"""Gives the parts to the checkpoint store, and knows what the last checkpoint lacks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import or_
from typing import Any

from instep.base.state import Part, Selector
from instep.checkpoint.attributes import Attributes
from instep.checkpoint.best import Best
from instep.checkpoint.store import CheckpointStore
from instep.engine.engine import Engine
from instep.errors import CheckpointError, InstepError, NonFiniteError
from instep.internals import stage
from instep.storage.run_folder import RunFolder
from instep.tracking.meter import Meter
from instep.trainer.forgotten import MovingAverages, Schedulers
from instep.trainer.requests import Requests
from instep.trainer.resumability import Resumability


@dataclass
class Saver:
    """Every worker must make the same calls."""

    engine: Engine
    folder: RunFolder
    store: CheckpointStore
    #: In the order in which they save and load.
    parts: Sequence[Part]
    best: Best
    requests: Requests
    meter: Meter
    resumability: Resumability
    attributes: Attributes
    #: The user's own, by name.
    state: Mapping[str, Any]

    def load(self, selectors: Sequence[Selector]) -> bool:
        self.world = self.engine.world
        resumed = self.store.load(self.parts, selectors)
        self.has_unsaved_work, self._saved_steps = not resumed, self.engine.steps
        self._committed_steps = self._saved_steps
        self._when_paused: dict[str, int] = {}
        self._has_stepped, self._noted_steps = False, self._saved_steps
        replica = self.engine.parts.replica
        self._schedulers = Schedulers(replica.optimizers, self.state)
        self._averages = MovingAverages(replica.optimizers, [replica.model, *self.state.values()])
        self.requests.schedule.saved(self.engine.steps, seconds_taken=0)
        return resumed

    @property
    def has_unsaved_steps(self) -> bool:
        return self.folder.is_given and self.engine.steps != self._saved_steps

    @property
    def must_save_at_exit(self) -> bool:
        return self.has_unsaved_steps or self.requests.user_awaits_save

    def note_progress(self) -> None:
        self.has_unsaved_work = True
        self.world.job.idle.progress += 1
        self.best.note_progress(self.engine.steps)
        if not self._has_stepped and self.has_unsaved_steps:
            self._has_stepped = True
            self._schedulers.check()  # At once, and not at the first checkpoint.
            self.store.expect(self.resumability.trained_state())  # The optimizers have theirs now.
        if self.folder.is_given and self._noted_steps != self.engine.steps:
            self._noted_steps = self.engine.steps
            self.attributes.after_step()
            self._averages.after_step()

    def note_pause(self) -> None:
        """Local. The loop is left, so nothing may still be writing."""
        try:
            self.wait()
            self.folder.upload_logs()
        except InstepError as error:  # It must not replace an exception, and `break` lets none out.
            self.world.note(f"the last checkpoint or the logs are not written. {error}")
        except RuntimeError:  # A worker has died, which the watchdog reports.
            pass
        if self.must_save_at_exit or self.best.is_wanted:
            self._when_paused = self.resumability.checksums()

    def wait(self) -> None:
        """Local. Raises the failure of a write in the background."""
        try:
            with self.meter.paused("saving"):
                self.store.wait()
        except Exception:
            self.has_unsaved_work, self._saved_steps = True, self._committed_steps
            raise
        self._committed_steps = self._saved_steps

    def save(self, wait: bool = True) -> None:
        if self.folder.is_given:
            self._schedulers.check()
            self._averages.check_counts()
        self.best.note_progress(self.engine.steps)
        with self.requests.saving(self.engine.steps):
            self.wait()
            with stage("save"), self.meter.paused("saving"):
                self.store.save(self.parts, wait)
        self.has_unsaved_work, self._saved_steps = False, self.engine.steps
        if wait:
            self._committed_steps = self._saved_steps

    def model_changed_since_pause(self, call: str) -> bool:
        before = self._when_paused
        changed = bool(before) and "the model" in self.resumability.changed_since(before)
        return bool(self.world.group.combine(call, changed, or_, unlimited=True))

    def save_at_exit(self) -> None:
        """Keep the steps of a loop that was left by `break`, or never read to its end."""
        if not self.must_save_at_exit:
            return
        if self.model_changed_since_pause("the end of the script"):
            self.world.warn(
                "unsaved",
                f"the steps after step {self._saved_steps} are not saved, since the script changed "
                "the model after it left the loop. Call trainer.save() or trainer.finish() first.",
            )
        elif self.folder.is_given and self._all_lock():
            try:
                self.save_outside_loop()
            except NonFiniteError as error:  # The script has caught that, and has its own status.
                self.world.note(str(error))

    def save_outside_loop(self) -> None:
        with self.locked():
            self.save()
            self.folder.on_writers("checkpoint", self.folder.upload_logs)

    def _all_lock(self) -> bool:
        return False not in self.folder.on_writers("locking the run", self.store.lock_if_unchanged)

    def lock_again(self) -> None:
        """Outside the loop the folder is not held, and another job may have used it."""
        if self.folder.is_given and not self._all_lock():
            self.folder.unlock()
            raise CheckpointError(self._taken())

    def _taken(self) -> str:
        return (
            f"Another job has used {self.folder.location} since this one left its loop, or it "
            "is gone, so this one writes no more there."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.lock_again()
        try:
            yield
        finally:
            self.folder.unlock()

    def write_if_unchanged(self, write: Callable[[], None]) -> None:
        """Local. For a log's row or a metric that comes after the loop."""
        try:
            if self.store.lock_if_unchanged():
                write()
            else:
                self.world.warn("taken", self._taken())
        finally:
            self.folder.unlock()
