"""What a trainer shows and writes: progress, logs, checkpoints and results."""

import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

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
    ) -> None:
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
            self.meter.resume(progress["totals"])
            self._world.note(f"resuming at step {position.steps} from {checkpoint.path}")
            before, now = checkpoint.manifest["arithmetic"], self._world.arithmetic()
            if self._world.exact and before != now:
                self._world.note(
                    f"the run computed with {before} and now does with {now}, so its bits will "
                    "differ from an unbroken run's."
                )
        self.folder.begin(self.journal.open_row["step"] if position else None, description)
        return position

    def open(self) -> None:
        """Local."""
        self.summary = None
        if self.folder:
            self.folder.hold()

    def start(self, position: Position, epochs: int, total_steps: int | None, shows: bool) -> None:
        """Local."""
        if self.folder:
            hosts = len(self._world.hosts)
            self.folder.add_event(
                "start", step=position.steps, workers=self._world.size, hosts=hosts
            )
        if shows and self._world.is_main:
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

    def evaluated(self, means: Mapping[str, float]) -> None:
        """Local."""
        self.journal.record_evaluation(means)
        self.write_if_idle()
        self.set_metrics(dict(means))

    def set_metrics(self, metrics: dict[str, Any]) -> None:
        """Local."""
        self.metrics = metrics
        if self.summary is not None:
            self.summary["metrics"] = metrics
            if self.folder:
                self.folder.write_json("summary.json", self.summary)

    def write_if_idle(self) -> None:
        """After the loop no tick will come. Local."""
        if self.summary is not None:
            self.journal.write(sync=True)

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
            with suppress(OSError, ValueError, LookupError):
                before = json.loads((folder.path / "summary.json").read_bytes())
                same = all(before[key] == summary[key] for key in ("steps", "fingerprint"))
                if same and (folder.path / "model.pt").exists():
                    return dict(before)
            self.journal.write(sync=True)
            plain = weights.plain_state_dict(model)
            files.replace(folder.path / "model.pt", files.tensor_bytes(plain))
            folder.write_json("summary.json", summary)
            folder.add_event("end", step=position.steps, workers=workers)
            return summary

        self.summary = folder.together("finish", write)[0]
