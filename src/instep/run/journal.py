"""`metrics.jsonl`: one row for each step, however often the run was killed.

A step's row stays open until the next step begins, to take what is logged and evaluated after
it, and a checkpoint holds that open row. Writing always replaces any rows from the same step
on, which are what a killed attempt left. Rows hold no times, so in exact mode the file is the
same on any number of workers.
"""

import json
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from instep.run import files

Row = dict[str, Any]
Sums = Mapping[str, tuple[float, float]]
Tracker = Callable[[Row], None]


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
    # In a fixed order, since the order of arrival depends on when the replicas last met.
    first = {name: row[name] for name in ("step", "epoch", "loss") if name in row}
    return files.json_bytes(first | dict(sorted(row.items())))


class Journal:
    """Every worker keeps one. Only those with a `path` write."""

    def __init__(self, path: Path | None, trackers: Sequence[Tracker] = ()) -> None:
        self._path, self._trackers = path, trackers
        self._rows: list[Row] = [{"step": 0}]
        #: This replica's sums of the passes whose means are not known yet.
        self._unsettled: list[tuple[Row, Sums]] = []
        self._unwritten = False

    @property
    def open_row(self) -> Row:
        return self._rows[-1]

    def resume(self, row: Row) -> None:
        self._rows = [row]

    def begin(self, step: int, epoch: int) -> None:
        """Open a step's row, unless it is open."""
        if self.open_row["step"] != step:
            self._rows.append({"step": step, "epoch": epoch})

    def record(self, values: Mapping[str, Any]) -> None:
        self.open_row.update(values)
        self._unwritten = True

    def as_evaluation(self, means: Mapping[str, float]) -> Row:
        """Under "eval/", or for a step's second evaluation "eval2/", and so on."""
        taken = {key.partition("/")[0] for key in self.open_row if "/" in key}
        names = (f"eval{number if number > 1 else ''}" for number in range(1, len(taken) + 2))
        prefix = next(name for name in names if name not in taken)
        return {f"{prefix}/{name}": value for name, value in means.items()}

    def add_pass(self, sums: Sums) -> None:
        self._unsettled.append((self.open_row, sums))

    def unsettled(self) -> list[Sums]:
        return [sums for _, sums in self._unsettled]

    def settle(self, replicas: Sequence[Sequence[Sums]]) -> None:
        """Turn every replica's `unsettled()` into the means over all of them."""
        for (row, _), *passes in zip(self._unsettled, *replicas, strict=True):
            merged = dict(passes[0])
            for sums in passes[1:]:
                for name, (total, count) in sums.items():
                    before = merged.get(name, (0.0, 0.0))
                    merged[name] = before[0] + total, before[1] + count
            for name, (total, count) in merged.items():
                if count:
                    row[name] = total / count
            self._unwritten = True
        self._unsettled = []

    def write(self, sync: bool = False) -> None:
        """Bring the file up to date, as far as the means are known."""
        if self._unsettled or not self._unwritten:
            return
        rows = [row for row in self._rows if len(row) > 1]
        closed, self._rows, self._unwritten = self._rows[:-1], self._rows[-1:], False
        for tracker in self._trackers:
            for row in rows if sync else closed:
                tracker(dict(row))
            if sync and hasattr(tracker, "flush"):
                tracker.flush()
        if self._path is None or not rows:
            return
        with files.writing(self._path), self._path.open("ab") as log:
            log.truncate(length_before(self._path, rows[0]["step"]))
            log.write(b"".join(map(_line, rows)))
            if sync:
                log.flush()
                os.fsync(log.fileno())
