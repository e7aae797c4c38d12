"""A run's folder, on however many disks the job has.

On each disk one worker, its writer, holds the lock and writes. So hosts need no shared disk, and
where they have one, only worker 0 touches it.
"""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock

from instep.errors import CheckpointError, InstepError
from instep.storage import files
from instep.world import World

T = TypeVar("T")

# The loader processes of a job that was just killed may hold its lock a moment longer.
_LOCK_SECONDS = 2


class RunFolder:
    """Every worker must make the same calls, except those marked local.

    Without a path no worker is a writer, so nothing is locked or written.
    """

    def __init__(self, world: World, path: str | os.PathLike[str] | None) -> None:
        self._world, self.path = world, Path(path or "").expanduser().absolute()
        self.is_given = path is not None
        self.is_writer = self.is_given and world.is_main
        self._lock: filelock.BaseFileLock | None = None
        token = self.on_writers("opening the run's folder", self._claim)[0]
        if self.is_given and len(world.hosts) > 1:
            self.is_writer = world.local_rank == 0
            self.on_writers("opening the run's folder", lambda: self._claim_own_disk(token))

    def on_writers(self, call: str, action: Callable[[], T]) -> list[T | None]:
        """Run `action` on the writers. If it fails on one, every worker raises its error."""
        outcome: Any = None
        try:
            outcome = action() if self.is_writer else None
        except InstepError as error:
            outcome = error
        return self._world.group.gather_or_raise(call, outcome)

    def _claim(self) -> str:
        self.lock()
        token = secrets.token_hex(8)
        if len(self._world.hosts) > 1:
            files.replace(self.path / ".job", token.encode())
        return token

    def _claim_own_disk(self, token: str | None) -> None:
        # Either sign of a shared disk can fail alone: a cache may hide the token, and some
        # cluster file systems lock within a host only.
        mark = self.path / ".job"
        if not self._world.is_main:
            shared = mark.exists() and mark.read_text() == token
            self.is_writer = not shared and self.try_lock()

    def try_lock(self) -> bool:
        """Local."""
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

    def lock(self) -> None:
        """Local."""
        if self.is_writer and not self.try_lock():
            raise CheckpointError(
                f"Another job is running in {self.path}. Wait for it or stop it, or give this "
                "one a folder of its own."
            )

    def unlock(self) -> None:
        """Local."""
        if self._lock is not None:
            self._lock.release(force=True)

    def choose_newest(self, progress: Mapping[int, Any]) -> int:
        """The writer whose disk is furthest on, given a sort key for each writer's rank. Local."""
        self._newest = max(progress, key=progress.__getitem__)
        self._behind = [rank for rank in progress if progress[rank] != progress[self._newest]]
        return self._newest

    def copy_from_newest(self, name: str, read: Callable[[], bytes | None]) -> None:
        """Replace a file on the disks that are behind by what `read` gives on the newest."""
        if self._behind:
            data = read() if self._world.rank == self._newest else None
            data = self._world.group.broadcast("resuming", data, self._newest)
            wanted = data is not None and self._world.rank in self._behind
            self.on_writers("resuming", lambda: self.write(name, data) if wanted else None)

    def write(self, name: str, data: bytes) -> None:
        """Local."""
        if self.is_writer:
            files.replace(self.path / name, data)

    def add_event(self, event: str, **details: Any) -> None:
        """Append to `timeline.jsonl`, which has what differs between attempts. Local."""
        if self.is_writer:
            path = self.path / "timeline.jsonl"
            with files.writing(path), path.open("ab") as timeline:
                timeline.write(files.json_bytes({"event": event, "time": time.time(), **details}))
