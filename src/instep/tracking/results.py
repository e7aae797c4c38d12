"""What a run writes at its start and its end: `run.json`, `model.pt` and `summary.json`."""

import json
from contextlib import suppress
from functools import partial
from io import BytesIO
from typing import Any

import torch
from torch import nn

from instep.base.state import Restored, Snapshot
from instep.storage import exporting, files, locations
from instep.storage.run_folder import RunFolder
from instep.tensors import weights
from instep.tracking.export import export
from instep.tracking.meter import Meter
from instep.tracking.metrics_log import MetricsLog
from instep.world import World


class Results:
    """Every worker must make the same calls, except those marked local."""

    def __init__(
        self, world: World, model: nn.Module, folder: RunFolder, log: MetricsLog, meter: Meter
    ) -> None:
        self._world, self._model, self._folder = world, model, folder
        self._log, self._meter = log, meter
        #: The last evaluation's values.
        self.metrics: dict[str, Any] = {}
        #: What `summary.json` holds, once the run has ended.
        self.summary: dict[str, Any] | None = None
        self._overrides: list[dict[str, Any]] = []
        self._unlogged_changes: list[dict[str, Any]] = []
        self._earlier_warnings: dict[str, str] = {}
        self._has_exported = False

    def note_export(self, path: locations.Location) -> None:
        """The weights that a loop puts into `model.pt`, such as its best, stay there. Local."""
        where, name = locations.split(path)
        if name == "model.pt" and self._folder.is_given and self.summary is None:
            self._has_exported |= locations.open_folder(where).location == self._folder.location

    def describe_run(self, description: dict[str, Any], resumed: bool, steps: int) -> None:
        def write() -> None:
            if not resumed and (name := self._log.set_aside()):
                self._world.note(
                    "an earlier attempt ended before its first checkpoint, so this one starts "
                    f"from step 0. Its log is now {name}."
                )
            for change in self._unlogged_changes:
                self._folder.add_event("override", **change)
            before = self._folder.files.read("run.json") if resumed else None
            if before is None or self._unlogged_changes:
                # Without that key, the folder may hold instep's files from before they had marks.
                marks = {"marks": True} if before is None or b'"marks"' in before else {}
                self._folder.write("run.json", files.json_bytes(description | marks, indent=2))

        for change in self._unlogged_changes:
            change["step"] = steps
            self._world.note("from here on {what} is {now}, in place of {before}.".format(**change))
        self._overrides += self._unlogged_changes
        self._folder.on_writers("resuming", write)

    def record_override(self, what: str, before: Any, now: Any) -> None:
        """A setting that this resume changes on purpose. Local."""
        self._unlogged_changes.append({"what": what, "before": before, "now": now})

    def reopen(self) -> None:
        """The run goes on. Local."""
        self.summary = None

    def set_metrics(self, metrics: dict[str, Any]) -> None:
        """Local."""
        self.metrics = metrics
        if self.summary is not None:
            self.summary |= {"metrics": metrics, "warnings": list(self._warnings().values())}
            self._folder.write(self._name("summary.json"), files.json_bytes(self.summary, indent=2))

    def finish(self, steps: int) -> None:
        """Write `model.pt` and `summary.json`, unless they are those of this very model."""
        samples, seconds = self._meter.totals()
        workers = self._world.group.gather("finish", self._meter.report())
        self.summary = summary = {
            "steps": steps,
            "workers": self._world.size,
            "fingerprint": weights.fingerprint(self._model),
            "samples_per_second": samples / seconds if seconds else 0.0,
            "metrics": self.metrics,
            "samples": samples,
            "seconds": seconds,
            "bytes_sent": sum(worker["bytes_sent"] for worker in workers),
            "waiting_share": self._meter.waiting_share(),
            "by_worker": workers,
            "warnings": list(self._warnings().values()),
            "overrides": self._overrides,
        }

        def earlier() -> dict[str, Any] | None:
            self._log.write(sync=True)
            before = self._summary_at(steps)
            return (
                before if before and before.get("fingerprint") == summary["fingerprint"] else None
            )

        def conclude() -> None:
            if is_new:
                folder.write(self._name("summary.json"), files.json_bytes(summary, indent=2))
                folder.add_event("end", step=steps, workers=workers)
            folder.upload_logs()

        folder = self._folder
        before = folder.on_writers("finish", earlier)
        is_new = folder.is_writer and not before[self._world.rank]
        if folder.is_given and not all(before[disk[0]] for disk in folder.disks):
            write = (
                partial(exporting.write, folder.files, self._name("model.pt")) if is_new else None
            )
            export(self._world, "finish", weights.live_state_dict(self._model), "model.pt", write)
        folder.on_writers("finish", conclude)
        self.summary = before[0] or summary
        self._log.write(sync=True)  # For the trackers of a run that has no folder.

    def weights_at(self, steps: int) -> dict[str, Any] | None:
        """What `model.pt` holds, if an earlier attempt ended at this step."""
        found = None
        if self._world.is_main and self._summary_at(steps):
            found = torch.load(
                BytesIO(self._folder.files.read(self._name("model.pt")) or b""), weights_only=True
            )
        return self._world.group.broadcast("finish", found)

    def _name(self, usual: str) -> str:
        """The script may have put a file of its own there."""
        name = "model.instep.pt" if usual == "model.pt" and self._has_exported else usual
        name = self._folder.files.free_name(name) if self._folder.is_writer else usual
        if name != usual:
            self._world.warn(usual, f"the run's {usual} is the script's, so instep's is {name}.")
        return name

    def _warnings(self) -> dict[str, str]:
        return self._earlier_warnings | self._world.warnings

    def _summary_at(self, steps: int) -> dict[str, Any] | None:
        with suppress(ValueError, LookupError, TypeError):
            summary = json.loads(self._folder.files.read(self._name("summary.json")) or b"")
            if (
                summary["steps"] == steps
                and self._folder.files.size(self._name("model.pt")) is not None
            ):
                return dict(summary)
        return None

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared |= {"metrics": self.metrics, "warnings": self._warnings()}
        snapshot.shared |= {"overrides": self._overrides, "has_exported": self._has_exported}

    def load(self, restored: Restored) -> None:
        self.metrics, self._overrides = (
            restored.shared["metrics"],
            restored.shared.get("overrides", []),
        )
        self._earlier_warnings = restored.shared.get("warnings", {})
        self._has_exported = restored.shared.get("has_exported", False)
