"""What a trainer shows and writes: progress, logs, checkpoints and results."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

import instep
from instep import weights
from instep.comm.group import first_difference
from instep.errors import CheckpointError
from instep.run import files
from instep.run.folder import RunFolder
from instep.run.journal import Journal, Tracker
from instep.run.progress import Progress
from instep.trainer.meter import Meter
from instep.trainer.state import Position, State

_TICK_SECONDS = 0.25
# Speed is noted each second at first, and then at gaps that grow with the run's age.
_SPEED_GAP = 1 / 200
# A run says once that it mostly waits, when it has trained for this long.
_SECONDS_TO_JUDGE = 20


class Recorder:
    """Every worker must make the same calls, except those marked local."""

    def __init__(
        self,
        state: State,
        run_dir: str | os.PathLike[str] | None,
        facts: dict[str, Any],
        trackers: Sequence[Tracker],
        shows_progress: bool,
    ) -> None:
        self._shows_progress = shows_progress and state.world.is_main
        self._state, self._world = state, state.world
        self._facts = json.loads(json.dumps(facts))
        self.folder = None if run_dir is None else RunFolder(self._world, run_dir)
        self.journal = Journal(
            self.folder.log_path if self.folder else None, trackers if self._world.is_main else ()
        )
        self.meter = Meter(self._world)
        self.metrics: dict[str, float] = {}
        #: What `summary.json` holds, once the run has ended.
        self.summary: dict[str, Any] | None = None
        self.looping = False
        #: What a script logs ahead of its loop is in the log already, from the first attempt.
        self._repeating = False
        self._progress: Progress | None = None
        self._began = self._next_tick = self._next_speed = time.monotonic()
        self._may_advise = self._world.is_main and self._world.size > 1

    def resume(self, description: dict[str, Any]) -> Position | None:
        """Restore the newest checkpoint, if there is one, and make the folder ready."""
        if self.folder is None:
            return None
        checkpoint, position = self.folder.newest(), None
        if checkpoint is not None:
            if found := first_difference(checkpoint.manifest["facts"], self._facts):
                raise CheckpointError(
                    f"{self.folder.path} holds another run: {found[0]} was {found[1]} and is now "
                    f"{found[2]}. Change that back, or give this run a folder of its own."
                )
            progress = self._state.restore(checkpoint)
            position, self.metrics = Position(**progress["position"]), progress["metrics"]
            self.journal.resume(progress["row"])
            self._repeating = True
            self.meter.resume(progress["totals"])
            self._world.note(f"resuming at step {position.steps} from {checkpoint.path}")
            resized = checkpoint.manifest["workers"] != self._world.size
            if resized and self._facts["sharded"] and position.batch:
                position.batch = 0
                self._world.note(
                    "a sharded stream splits otherwise on this many workers, so the epoch starts "
                    "again, and some of its samples are seen twice."
                )
            before, now = checkpoint.manifest["arithmetic"], self._world.arithmetic()
            if self._world.exact and before != now:
                self._world.note(
                    f"the run computed with {before} and now does with {now}, so its bits will "
                    "differ from an unbroken run's."
                )
        self.folder.begin(self.journal.open_row["step"] if position else None, description)
        return position

    @contextmanager
    def loop(self, position: Position) -> Iterator[None]:
        """The folder is locked while the user's loop runs. Local."""
        if self.folder:
            self.folder.hold()
        self.summary, self.looping, self._repeating = None, True, False
        try:
            yield
        finally:
            self.looping = False
            self.close(position)
            if self.folder:
                self.folder.release()

    def start(self, position: Position, epochs: int, total_steps: int | None) -> None:
        """Local."""
        if self.folder:
            hosts = len(self._world.hosts)
            self.folder.add_event(
                "start", step=position.steps, workers=self._world.size, hosts=hosts
            )
        if self._shows_progress:
            self._progress = Progress(total_steps, epochs, position.steps)
        self.meter.start()

    def tick(self, position: Position, last: bool = False) -> None:
        """Show and write what has happened, a few times a second. Local."""
        now = time.monotonic()
        if now < self._next_tick and not last:
            return
        self._next_tick = now + _TICK_SECONDS
        self.journal.write()
        if not (recent := self.meter.recent()):
            return
        if self._progress:
            self._progress.show(position.epoch, position.steps, *recent)
        if self.folder and (now >= self._next_speed or last):
            self._next_speed = now + max(1, (now - self._began) * _SPEED_GAP)
            self.folder.add_event("speed", step=position.steps, samples_per_second=recent[1])
        if self._may_advise and self.meter.spent["training"] > _SECONDS_TO_JUDGE:
            self._advise()

    def _advise(self) -> None:
        if (share := self.meter.waiting_share()) > 0.5:
            self._may_advise = False
            self._world.note(
                f"worker 0 spends {share:.0%} of its time waiting for the others. Over a slow "
                "link, try LocalSGD, DiLoCo or compress=, or a larger global batch; "
                "`instep doctor` measures the link."
            )

    def close(self, position: Position) -> None:
        """Stop the clock and the progress bar. Local."""
        # This also runs after a failed write, whose error must not be replaced by its echo.
        with suppress(CheckpointError):
            self.tick(position, last=True)
        self.meter.stop()
        if self._progress:
            self._progress.close()
        self._progress = None

    def settle_losses(self, call: str) -> None:
        """Turn the replicas' own losses into the job's."""
        mine, replicas = self.journal.unsettled(), self._state.replicas
        if replicas.number == 1:
            self.journal.settle([mine])
        elif mine:
            gathered = self._world.group.gather(call, mine if replicas.group.index == 0 else None)
            self.journal.settle([theirs for theirs in gathered if theirs])

    def log(self, values: Mapping[str, Any]) -> None:
        """Local."""
        if self._repeating:
            return
        self.journal.record(values)
        if not self.looping or self.summary is not None:  # No tick will come.
            self.journal.write(sync=True)

    def evaluated(self, means: Mapping[str, float]) -> None:
        """Local."""
        self.log(self.journal.as_evaluation(means))
        if not self._repeating:
            self.set_metrics(dict(means))

    def set_metrics(self, metrics: dict[str, Any]) -> None:
        """Local."""
        self.metrics = metrics
        if self.summary is not None:
            self.summary["metrics"] = metrics
            if self.folder:
                self.folder.write_json("summary.json", self.summary)

    def save(self, position: Position) -> None:
        if self.folder is None:
            return
        with self.meter.aside("saving"):
            self.settle_losses("checkpoint")
            progress: dict[str, Any] = {"position": vars(position), "metrics": self.metrics}
            progress |= {"row": self.journal.open_row, "totals": self.meter.totals()}
            capture = self._state.capture(progress, writes=self.folder.keeps)

            def contents() -> tuple[dict[str, Any], dict[str, bytes]]:
                parts = capture.parts(self._state.model)
                self.journal.write(sync=True)
                return {
                    "instep": instep.__version__,
                    "steps": position.steps,
                    "epoch": position.epoch,
                    "workers": self._world.size,
                    "replicas": self._state.replicas.number,
                    "arithmetic": self._world.arithmetic(),
                    "parts": list(parts),
                    "facts": self._facts,
                }, parts

            self.folder.save(contents)
        workers = self._world.group.gather("checkpoint", self.meter.report())
        self.folder.add_event("checkpoint", step=position.steps, workers=workers)

    def conclude(self, position: Position) -> None:
        """Write `model.pt` and `summary.json`, unless they are those of this very model."""
        self.settle_losses("finish")
        if self._state.round_dropped:
            self._adopt_result(position.steps)
        model, (samples, seconds) = self._state.model, self.meter.totals()
        workers = self._world.group.gather("finish", self.meter.report())
        self.summary = {
            "steps": position.steps,
            "workers": self._world.size,
            "fingerprint": weights.fingerprint(model),
            "samples_per_second": samples / seconds if seconds else 0.0,
            "metrics": self.metrics,
            "samples": samples,
            "seconds": seconds,
            "bytes_sent": sum(worker["bytes_sent"] for worker in workers),
            "waiting_share": self.meter.waiting_share(),
            "by_worker": workers,
        }
        folder, summary = self.folder, self.summary
        if folder is None:
            self.journal.write(sync=True)
            return

        def write() -> dict[str, Any]:
            before = folder.result_at(position.steps)
            if before and before.get("fingerprint") == summary["fingerprint"]:
                return before
            self.journal.write(sync=True)
            plain = weights.plain_state_dict(model)
            files.replace(folder.path / "model.pt", files.tensor_bytes(plain))
            folder.write_json("summary.json", summary)
            folder.add_event("end", step=position.steps, workers=workers)
            return summary

        self.summary = folder.together("finish", write)[0]

    def _adopt_result(self, steps: int) -> None:
        """A run that had ended took an outer step which its last checkpoint does not hold."""
        assert self.folder is not None
        result = None
        if self._world.is_main and self.folder.result_at(steps):
            result = torch.load(self.folder.path / "model.pt", weights_only=True)
        if result := self._world.group.broadcast("finish", result):
            weights.load_plain_state_dict(self._state.model, result)
