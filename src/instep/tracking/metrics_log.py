"""`metrics.jsonl`: one row for each step, however often the run was killed.

A step's row stays open until the next step begins, to take what is logged and evaluated after
it, and a checkpoint holds that open row. Writing always replaces any rows from the same step
on, which are what a killed attempt left. Rows hold no times, so in exact mode the file is the
same on any number of workers.
"""

import json
import mmap
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from instep.checkpoint.parts import Restored, Snapshot
from instep.means import Sums, results
from instep.storage import files
from instep.storage.run_folder import RunFolder

Row = dict[str, Any]
Tracker = Callable[[Row], None]

_NAME = "metrics.jsonl"
# A loss dict's keys that the row needs for itself.
_RENAMED = {name: f"loss_fn/{name}" for name in ("step", "epoch")}


def length_before(path: Path, step: int) -> int:
    """How many of the log's bytes are whole rows of earlier steps. It reads from the end."""
    if not path.exists() or not path.stat().st_size:
        return 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        end = log.rfind(b"\n") + 1
        while end:
            start = log.rfind(b"\n", 0, end - 1) + 1
            with suppress(ValueError, LookupError, TypeError):
                if json.loads(log[start:end])["step"] < step:
                    break
            end = start
    return end


def _line(row: Row) -> bytes:
    # In a fixed order, since the order of arrival depends on when the replicas last averaged.
    first = {name: row[name] for name in ("step", "epoch", "loss") if name in row}
    return files.json_bytes(first | dict(sorted(row.items())))


class MetricsLog:
    """Every worker keeps one, and the folder's writers write it."""

    def __init__(self, folder: RunFolder, trackers: Sequence[Tracker] = ()) -> None:
        self._folder, self._path, self._trackers = folder, folder.path / _NAME, trackers
        #: The rows that may still change in the file. The last is the open one.
        self._rows: list[Row] = [{"step": 0}]
        #: For each pass whose means are not known yet, its row and the suffix of its names.
        self._waiting: deque[tuple[Row, str]] = deque()
        self._unwritten = self._unsynced = False

    def begin_pass(self, step: int, epoch: int, repeat: int) -> None:
        """Open a step's row, unless it is open. `add_means` follows for each pass, in order."""
        if self._rows[-1]["step"] != step:
            self._rows.append({"step": step, "epoch": epoch})
        self._waiting.append((self._rows[-1], f"_{repeat + 1}" if repeat else ""))

    def add_means(self, sums: Sums) -> None:
        row, suffix = self._waiting.popleft()
        for name, value in results(sums).items():
            row[_RENAMED.get(name, name) + suffix] = value
        self._unwritten = True

    def record(self, values: Mapping[str, Any]) -> None:
        self._rows[-1].update(values)
        self._unwritten = True

    def as_evaluation(self, means: Mapping[str, float]) -> Row:
        """Under "eval/", or for a step's second evaluation "eval2/", and so on."""
        taken = {key.partition("/")[0] for key in self._rows[-1] if "/" in key}
        names = (f"eval{number if number > 1 else ''}" for number in range(1, len(taken) + 2))
        prefix = next(name for name in names if name not in taken)
        return {f"{prefix}/{name}": value for name, value in means.items()}

    def write(self, sync: bool = False) -> None:
        """Bring the file up to date, as far as the means are known.

        With `sync` it reaches the disk, and the trackers get the open row too.
        """
        if self._waiting or not (self._unwritten or (sync and self._unsynced)):
            return
        rows = [row for row in self._rows if len(row) > 1]
        self._rows, self._unwritten, self._unsynced = self._rows[-1:], False, not sync
        for tracker in self._trackers:
            for row in rows if sync else rows[:-1]:
                tracker(dict(row))
            if sync and hasattr(tracker, "flush"):
                tracker.flush()
        if not self._folder.is_writer or not rows:
            return
        with files.writing(self._path), self._path.open("ab") as log:
            log.truncate(length_before(self._path, rows[0]["step"]))
            log.write(b"".join(map(_line, rows)))
            if sync:
                log.flush()
                os.fsync(log.fileno())

    def set_aside(self) -> str | None:
        """Rename the log of an attempt that never saved, and return its new name."""
        if not self._path.exists():
            return None
        names = (self._path.with_stem(f"metrics-abandoned-{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        with files.writing(aside):
            return self._path.rename(aside).name

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["row"] = self._rows[-1]
        self.write(sync=True)

    def load(self, restored: Restored) -> None:
        self._rows, path = [restored.shared["row"]], self._path

        def earlier_rows() -> bytes | None:
            length = length_before(path, self._rows[0]["step"])
            return path.read_bytes()[:length] if path.exists() else None

        self._folder.copy_from_newest(_NAME, earlier_rows)
