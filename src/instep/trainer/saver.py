"""Gives the parts to the checkpoint store, and knows what the last checkpoint lacks."""

from collections.abc import Sequence
from dataclasses import dataclass

from instep.checkpoint.parts import CheckpointStore, Part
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
    step: Step
    requests: Requests
    monitor: Monitor
    resumability: Resumability

    def load(self, loop: Part) -> bool:
        resumed = self.store.load([*self.parts, loop])
        self.has_unsaved_work, self._saved_steps = not resumed, self.step.count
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
        if not self._has_checked_schedulers and self.has_unsaved_steps:
            self._check_schedulers()

    def note_pause(self) -> None:
        if self.has_unsaved_steps:
            self._when_paused = self.resumability.checksums()

    def save(self, loop: Part) -> None:
        if not self._has_checked_schedulers and self.folder.is_given:
            self._check_schedulers()
        with self.requests.saving(self.step.count):
            with self.monitor.meter.paused("saving"):
                self.store.save([*self.parts, loop])
            self.monitor.saved(self.step.count)
        self.has_unsaved_work, self._saved_steps = False, self.step.count

    def save_at_exit(self, loop: Part) -> None:
        """Keep the steps of a loop that was left by `break`, or never read to its end."""
        if not self.has_unsaved_steps:
            return
        changed = "the model" in self.resumability.changed_since(self._when_paused)
        if any(self.world.group.gather("the end of the script", changed, unlimited=True)):
            self.world.warn(
                "unsaved",
                f"the steps after step {self._saved_steps} are not saved, since the script changed "
                "the model after it left the loop. Call trainer.save() or trainer.finish() first.",
            )
        elif self.store.lock_if_unchanged():
            self.save(loop)

    def _check_schedulers(self) -> None:
        self._has_checked_schedulers = True
        self.resumability.check_schedulers()
