"""`metrics.jsonl`: one row for each step, however often the run was killed.

A step's row stays open until the next step begins, to take what is logged and evaluated after
it, and a checkpoint holds that open row. Writing always replaces any rows from the same step
on, which are what a killed attempt left. Rows hold no times, so in exact mode the file is the
same on any number of workers.
"""

import mmap
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from instep.base.means import Sums, results
from instep.base.state import Restored, Snapshot
from instep.device import Readback
from instep.errors import name_some
from instep.storage import files
from instep.storage.logs import METRICS, length_before
from instep.storage.ownership import NotOurs
from instep.storage.run_folder import RunFolder
from instep.world import World

Row = dict[str, Any]
Tracker = Callable[[Row], None]

_STEP = re.compile(rb'^\{"step": ?(\d+)\b[^\0\n]*\}\r?$', re.M)
_FOREIGN = re.compile(rb'^\{"(?!step")[^\0\n]*\}$', re.M)
# A loss dict's keys that the row needs for itself.
_RENAMED = {name: f"loss_fn/{name}" for name in ("step", "epoch")}


@contextmanager
def _mapped(path: Path) -> Iterator[bytes | mmap.mmap]:
    if not path.exists() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as log:
        yield log


def missing_steps(log: bytes | mmap.mmap, before: int) -> list[range]:
    gaps, expected = [], 1
    for step in [*sorted(set(map(int, _STEP.findall(log)))), before]:
        if min(step, before) > expected:
            gaps.append(range(expected, min(step, before)))
        expected = max(expected, step + 1)
    return gaps


def _line(row: Row) -> bytes:
    # In a fixed order, since the order of arrival depends on when the replicas last averaged.
    first = {name: row[name] for name in ("step", "epoch", "loss") if name in row}
    return files.json_bytes(first | dict(sorted(row.items())))


class MetricsLog:
    """Every worker keeps one, and the folder's writers write it."""

    def __init__(self, world: World, folder: RunFolder, trackers: Sequence[Tracker] = ()) -> None:
        self._world, self._folder, self._trackers = world, folder, trackers
        self._path = folder.logs.path / METRICS
        #: The rows that may still change in the file. The last is the open one.
        self._rows: list[Row] = [{"step": 0}]
        #: For each pass whose means are not known yet, its row and the suffix of its names.
        self._waiting: deque[tuple[Row, str]] = deque()
        self._unwritten = self._unsynced = False
        #: The file's size when it was last written or taken over.
        self._size = sys.maxsize

    def begin_pass(self, step: int, epoch: int, repeat: int) -> None:
        """Open a step's row, unless it is open. `add_means` follows for each pass, in order."""
        if self._rows[-1]["step"] != step:
            self._rows.append({"step": step, "epoch": epoch})
        self._waiting.append((self._rows[-1], f"_{repeat + 1}" if repeat else ""))

    def mark_skipped(self, step: int) -> None:
        """Before that pass's `add_means`."""
        next(row for row, _ in self._waiting if row["step"] == step)["skipped"] = True

    def add_means(self, sums: Sums) -> None:
        row, suffix = self._waiting.popleft()
        for name, value in results(sums).items():
            row[_RENAMED.get(name, name) + suffix] = value
        self._unwritten = True

    def record(self, values: Mapping[str, Any]) -> None:
        self._rows[-1].update(values)
        self._unwritten = True

    def as_evaluation(self, means: Mapping[str, Any]) -> Row:
        """Under "eval/", or for a step's second evaluation "eval2/", and so on."""
        taken = {key.partition("/")[0] for key in self._rows[-1] if "/" in key}
        names = (f"eval{number if number > 1 else ''}" for number in range(1, len(taken) + 2))
        prefix = next(name for name in names if name not in taken)
        return {f"{prefix}/{name}": value for name, value in means.items()}

    def write(self, sync: bool = False) -> None:
        """Bring the file up to date, as far as the means are known.

        With `sync` it reaches the disk, and the trackers get the open row too.
        """
        if not (self._unwritten or (sync and self._unsynced)):
            return
        ready = list(takewhile(partial(self._complete, waits=sync), self._rows))
        rows, has_open_row = [row for row in ready if len(row) > 1], len(ready) == len(self._rows)
        self._rows = self._rows[len(ready) - has_open_row :]
        self._unwritten, self._unsynced = not has_open_row, not sync
        for tracker in self._trackers:
            for row in rows if sync or not has_open_row else rows[:-1]:
                tracker(dict(row))
            if sync and hasattr(tracker, "flush"):
                tracker.flush()
        if not self._folder.is_writer or not rows:
            return
        if self._folder.files.is_local:
            self._folder.verify_lock()
        with files.write_errors(self._path), self._path.open("ab") as log:
            with _mapped(self._path) as written:
                length = length_before(written, rows[0]["step"])
                if len(written) > self._size or _FOREIGN.search(written, length):
                    raise NotOurs(
                        f"Something else has added rows to {self._path}, which is the run's log. "
                        "Move them to a file of your own, or call trainer.log()."
                    )
            self._size = sys.maxsize  # In case the write fails halfway.
            log.truncate(length)
            self._size = length + log.write(b"".join(map(_line, rows)))
            if sync:
                log.flush()
                os.fsync(log.fileno())

    def _complete(self, row: Row, waits: bool) -> bool:
        """Whether all its values are known. Those that have come from a device are put in."""
        if self._waiting and row is self._waiting[0][0]:
            return False
        for name, value in row.items():
            if isinstance(value, Readback):
                if not waits and not value.mark.is_passed():
                    return False
                row[name] = value.value()
        return True

    def set_aside(self) -> str | None:
        """Rename the log of an attempt that never saved, and return its new name."""
        self._size = 0
        if not self._path.exists():
            return None
        names = (f"metrics-abandoned-{number}.jsonl" for number in count(1))
        aside = next(name for name in names if self._folder.files.size(name) is None)
        self._folder.files.rename(METRICS, aside)
        if not self._folder.files.is_local:
            self._path.unlink(missing_ok=True)
        return aside

    def save(self, snapshot: Snapshot) -> None:
        snapshot.shared["row"] = self._rows[-1]
        self.write(sync=True)

    def load(self, restored: Restored) -> None:
        self._rows, step = [restored.shared["row"]], restored.shared["row"]["step"]

        def earlier_rows() -> bytes | None:
            with _mapped(self._path) as log:
                return log[: length_before(log, step)] if self._path.exists() else None

        self._folder.copy_from_newest(METRICS, earlier_rows)
        self._size = self._path.stat().st_size if self._path.exists() else 0
        with _mapped(self._path) if self._world.is_main else nullcontext(b"") as log:
            gaps = self._world.group.broadcast("resuming", missing_steps(log, step)[:100])
        if gaps:
            spans = (f"{gap[0]} to {gap[-1]}" if len(gap) > 1 else str(gap[0]) for gap in gaps)
            self._world.warn(
                "missing rows",
                f"{restored.run}/{METRICS} has lost the rows of steps {name_some(spans)}. The "
                "training is not affected, but the report will lack them.",
            )
