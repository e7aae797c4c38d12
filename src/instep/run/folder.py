"""A run's folder, on however many disks the job has.

On each disk one worker, its keeper, holds the lock and writes. So hosts need no shared disk, and
where they have one, only worker 0 touches it.
"""

import json
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import filelock

from instep.errors import CheckpointError, InstepError
from instep.run import files, journal
from instep.run.checkpoint import Checkpoint, Shelf
from instep.world import World

T = TypeVar("T")

# The loader processes of a job that was just killed may hold its lock a moment longer.
_LOCK_SECONDS = 2


class RunFolder:
    """Every worker must make the same calls, except those marked local."""

    def __init__(self, world: World, path: str | os.PathLike[str]) -> None:
        self._world, self.path = world, Path(path).expanduser().absolute()
        self._shelf = Shelf(self.path / "checkpoints")
        self._log = self.path / "metrics.jsonl"
        self._serial = 0
        self._lock: filelock.BaseFileLock | None = None
        self.keeps = world.is_main
        token = self.together("opening the run's folder", self._claim)[0]
        if len(world.hosts) > 1:
            self.keeps = world.local_rank == 0
            self.together("opening the run's folder", lambda: self._claim_own_disk(token))

    @property
    def log_path(self) -> Path | None:
        return self._log if self.keeps else None

    def together(self, call: str, action: Callable[[], T]) -> list[T | None]:
        """Run `action` on the keepers. If it fails on one, every worker raises its error."""
        outcome: Any = None
        try:
            outcome = action() if self.keeps else None
        except InstepError as error:
            outcome = error
        return self._world.group.gather_or_raise(call, outcome)

    def _claim(self) -> str:
        self.hold()
        token = secrets.token_hex(8)
        if len(self._world.hosts) > 1:
            files.replace(self.path / ".job", token.encode())
        return token

    def _claim_own_disk(self, token: str | None) -> None:
        # Either sign of a shared disk can fail alone: a cache may hide the token, and some
        # cluster file systems lock within a host only.
        mark = self.path / ".job"
        if not self._world.is_main:
            self.keeps = not (mark.exists() and mark.read_text() == token) and self._acquire()

    def _acquire(self) -> bool:
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # One lock for the process, so that a notebook can make its trainer again.
            self._lock = filelock.FileLock(
                self.path.resolve() / ".lock", thread_local=False, is_singleton=True
            )
            try:
                self._lock.acquire(timeout=_LOCK_SECONDS)
            except filelock.Timeout:
                return False
        return True

    def hold(self) -> None:
        """Local."""
        if self.keeps and not self._acquire():
            raise CheckpointError(
                f"Another job is running in {self.path}. Wait for it or stop it, or give this "
                "one a folder of its own."
            )

    def release(self) -> None:
        """Local."""
        if self._lock is not None:
            self._lock.release(force=True)

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint on any disk, or None for a new run. It writes nothing."""
        mine: Checkpoint | None = None

        def look() -> tuple[int, int, bool]:
            nonlocal mine
            mine = self._shelf.newest_whole()
            finished = any((self.path / name).exists() for name in ("model.pt", "summary.json"))
            return mine.manifest["steps"] if mine else -1, self._shelf.last_serial(), finished

        disks = {rank: seen for rank, seen in enumerate(self.together("resuming", look)) if seen}
        self._serial = max(serial for _, serial, _ in disks.values())
        self._source = max(disks, key=lambda rank: disks[rank][:2])
        self._behind = [rank for rank in disks if disks[rank][:2] != disks[self._source][:2]]
        if disks[self._source][0] >= 0:
            return self._world.group.broadcast("resuming", mine, self._source)
        if self._serial:
            raise CheckpointError(
                f"No checkpoint in {self.path / 'checkpoints'} is whole. Restore one from a "
                "backup, or give another folder to start afresh."
            )
        if any(finished for _, _, finished in disks.values()):
            raise CheckpointError(
                f"{self.path} holds a run's results but no checkpoint to go on from. Give "
                "another folder, so that they are not overwritten."
            )
        return None

    def begin(self, step: int | None, description: dict[str, Any]) -> None:
        """Make every disk ready for a run that resumes at `step`, or with None, is new."""
        log = None
        if step is not None and self._behind:
            if self._world.rank == self._source and self._log.exists():
                log = self._log.read_bytes()[: journal.length_before(self._log, step)]
            log = self._world.group.broadcast("resuming", log, self._source)

        def prepare() -> None:
            if log is not None and self._world.rank in self._behind:
                files.replace(self._log, log)
            if step is None and self._log.exists():
                self._set_log_aside()
            if step is None or not (self.path / "run.json").exists():
                self.write_json("run.json", description)

        self.together("resuming", prepare)

    def _set_log_aside(self) -> None:
        names = (self.path / f"metrics-abandoned-{number}.jsonl" for number in count(1))
        aside = next(name for name in names if not name.exists())
        with files.writing(aside):
            self._log.rename(aside)
        self._world.note(
            f"an earlier attempt ended before its first checkpoint, so this one starts from step "
            f"0. Its log is now {aside.name}."
        )

    def save(self, contents: Callable[[], tuple[dict[str, Any], dict[str, bytes]]]) -> None:
        """Add a checkpoint on every disk. `contents` gives its manifest and parts."""
        self._serial += 1
        self.together("checkpoint", lambda: self._shelf.add(self._serial, *contents()))

    def result_at(self, steps: int) -> dict[str, Any] | None:
        """The summary, if it and `model.pt` were written at this step. Local."""
        with suppress(OSError, ValueError, LookupError):
            summary = json.loads((self.path / "summary.json").read_bytes())
            if summary["steps"] == steps and (self.path / "model.pt").exists():
                return dict(summary)
        return None

    def write_json(self, name: str, value: Any) -> None:
        """Local."""
        if self.keeps:
            files.replace(self.path / name, files.json_bytes(value, indent=2))

    def add_event(self, event: str, **details: Any) -> None:
        """Append to `timeline.jsonl`, which has what differs between attempts. Local."""
        if self.keeps:
            path = self.path / "timeline.jsonl"
            with files.writing(path), path.open("ab") as timeline:
                timeline.write(files.json_bytes({"event": event, "time": time.time(), **details}))
