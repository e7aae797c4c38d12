"""Gives the parts to the checkpoint store, and knows what the last checkpoint lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import or_

from instep.checkpoint.best import Best
from instep.checkpoint.parts import CheckpointStore, Part, Selector
from instep.errors import InstepError
from instep.internals import stage
from instep.parallel.requests import Requests
from instep.step.step import Step
from instep.storage.run_folder import RunFolder
from instep.tracking.monitor import Monitor
from instep.trainer.resumability import Resumability
from instep.world import World


@dataclass
class Saver:
    """Every worker must make the same calls. Each takes the loop, which is the last part."""

    world: World
    folder: RunFolder
    store: CheckpointStore
    #: In the order in which they save and load.
    parts: Sequence[Part]
    selectors: Sequence[Selector]
    best: Best
    step: Step
    requests: Requests
    monitor: Monitor
    resumability: Resumability

    def load(self, loop: Part) -> bool:
        resumed = self.store.load([*self.parts, loop], self.selectors)
        self.has_unsaved_work, self._saved_steps = not resumed, self.step.count
        self._committed_steps = self._saved_steps
        self._when_paused: dict[str, int] = {}
        self._has_checked_schedulers = False
        self.requests.schedule.saved(self.step.count, seconds_taken=0)
        return resumed

    @property
    def has_unsaved_steps(self) -> bool:
        return self.folder.is_given and self.step.count != self._saved_steps

    def note_progress(self) -> None:
        self.has_unsaved_work = True
        self.world.job.idle.progress += 1
        self.best.note_progress(self.step.count)
        if not self._has_checked_schedulers and self.has_unsaved_steps:
            self._check_schedulers()
            self.store.expect(self.resumability.trained_state())  # The optimizers have theirs now.

    def note_pause(self) -> None:
        """Local. The loop is left, so nothing may still be writing."""
        try:
            self.wait()
            self.folder.upload_logs()
        except InstepError as error:  # It must not replace an exception, and `break` lets none out.
            self.world.note(f"the last checkpoint or the logs are not written. {error}")
        except RuntimeError:  # A worker has died, which the watchdog reports.
            pass
        if self.has_unsaved_steps or self.best.is_wanted:
            self._when_paused = self.resumability.checksums()

    def wait(self) -> None:
        """Local. Raises the failure of a write in the background."""
        try:
            with self.monitor.meter.paused("saving"):
                self.store.wait()
        except Exception:
            self.has_unsaved_work, self._saved_steps = True, self._committed_steps
            raise
        self._committed_steps = self._saved_steps

    def save(self, loop: Part, wait: bool = True) -> None:
        if not self._has_checked_schedulers and self.folder.is_given:
            self._check_schedulers()
        self.best.note_progress(self.step.count)
        with self.requests.saving(self.step.count):
            self.wait()
            with stage("save"), self.monitor.meter.paused("saving"):
                self.store.save([*self.parts, loop], wait)
        self.has_unsaved_work, self._saved_steps = False, self.step.count
        if wait:
            self._committed_steps = self._saved_steps

    def model_changed_since_pause(self, call: str) -> bool:
        before = self._when_paused
        changed = bool(before) and "the model" in self.resumability.changed_since(before)
        return bool(self.world.group.combine(call, changed, or_, unlimited=True))

    def save_at_exit(self, loop: Part) -> None:
        """Keep the steps of a loop that was left by `break`, or never read to its end."""
        if not self.has_unsaved_steps:
            return
        if self.model_changed_since_pause("the end of the script"):
            self.world.warn(
                "unsaved",
                f"the steps after step {self._saved_steps} are not saved, since the script changed "
                "the model after it left the loop. Call trainer.save() or trainer.finish() first.",
            )
        elif self.store.lock_if_unchanged():
            self.save_outside_loop(loop)

    def save_outside_loop(self, loop: Part) -> None:
        self.folder.on_writers("checkpoint", self.folder.lock)
        try:
            self.save(loop)
            self.folder.on_writers("checkpoint", self.folder.upload_logs)
        finally:
            self.folder.unlock()

    def _check_schedulers(self) -> None:
        self._has_checked_schedulers = True
        self.resumability.check_schedulers()
