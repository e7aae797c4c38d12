"""A run's folder, on however many disks the job has.

On each disk one worker, its writer, holds the lock and writes the logs and the results. So hosts
need no shared disk. An object store counts as one disk.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import accumulate
from operator import or_
from typing import Any, TypeVar

from instep.comm.collectives.failures import each_on_its_own, on_all
from instep.comm.collectives.group import Group
from instep.errors import CheckpointError
from instep.storage.locations import Location, open_folder
from instep.storage.logs import Logs
from instep.world import World

T = TypeVar("T")

_TOKEN = ".instep-job"
_OPENING = "opening the run's folder"
_COPYING = "copying a checkpoint"
# Small files travel together, up to about this much.
_ROUND_BYTES = 32 << 20
# By location. A notebook may drop an old trainer's loop while its successor is training.
_last_to_lock: dict[str, int] = {}


class RunFolder:
    """Every worker must make the same calls, except those marked local.

    Without a location no worker is a writer, so nothing is locked or written.
    """

    def __init__(self, world: World, location: Location | None) -> None:
        self._world, self.is_given = world, location is not None
        self.is_writer = self.is_given and world.is_main
        #: The ranks on each disk. The first is its writer.
        self.disks = [list(range(world.size))]
        self._newest, self._behind = 0, set[int]()
        on_all(world.group, _OPENING, lambda: self._open(location or ""))
        self.on_writers(_OPENING, self.files.require_room_for_a_run)
        self.on_writers(_OPENING, self.lock)
        if self.is_given and len(world.hosts) > 1 and self.files.is_local:
            self._find_disks()
            self.on_writers(_OPENING, self.files.require_room_for_a_run)
        #: The ranks on this worker's disk.
        self.disk = next(ranks for ranks in self.disks if world.rank in ranks)

    def _open(self, location: Location) -> None:
        self.files = open_folder(location, timeout=self._world.job.timeout)
        self.location, self.logs = self.files.location, Logs(self.files)
        self._lock = self.files.lock()

    def on_writers(self, call: str, action: Callable[[], T]) -> list[T | None]:
        """Run `action` on the writers. If it fails on one, every worker raises its error."""
        return on_all(self._world.group, call, lambda: action() if self.is_writer else None)

    def _find_disks(self) -> None:
        world = self._world

        def leave_token() -> bytes:
            self.files.plain.write(_TOKEN, token := secrets.token_hex(8).encode())
            return token

        def claim() -> bytes | None:
            # Either sign of a shared disk can fail alone: a cache may hide the token, and some
            # cluster file systems lock within a host only.
            if world.local_rank == 0 and not world.is_main and self.files.read(_TOKEN) != first:
                self.is_writer = self.try_lock()
            return first if world.is_main else leave_token() if self.is_writer else None

        first = self.on_writers(_OPENING, leave_token)[0]
        tokens = on_all(world.group, _OPENING, claim)
        writers = {token: rank for rank, token in enumerate(tokens) if token}
        disks: dict[int, list[int]] = {rank: [rank] for rank in writers.values()}
        for rank, seen in enumerate(on_all(world.group, _OPENING, lambda: self.files.read(_TOKEN))):
            if rank not in disks:
                disks[writers.get(seen or b"", 0)].append(rank)
        self.disks = list(disks.values())

    def try_lock(self) -> bool:
        """Local."""
        self.files.create()
        _last_to_lock[self.location] = id(self)
        return self._lock.acquire()

    def lock(self) -> None:
        """Local."""
        if self.is_writer and not self.try_lock():
            raise CheckpointError(
                f"Another job is running in {self.location}. Wait for it or stop it, or give this "
                "one a folder of its own."
            )

    def verify_lock(self) -> None:
        """Local."""
        self._lock.verify()

    def unlock(self) -> None:
        """Local."""
        if self.is_writer and _last_to_lock.get(self.location) == id(self):
            self._lock.release()

    def copy_between_disks(self, group: Group, wanted: Collection[str], held: set[str]) -> None:
        """Give this disk the `wanted` files that it lacks and another has, and add them to `held`.

        Every worker must call it, and only the writers' arguments count.
        """
        writers = group.among([disk[0] for disk in self.disks])

        def copy() -> None:
            if self.is_writer:
                self._copy(writers, set(wanted) - held, held)

        with group.calls(_COPYING, unlimited=True):
            each_on_its_own(group, _COPYING, copy)

    def _copy(self, writers: Group, lacking: set[str], held: set[str]) -> None:
        asked = sorted(writers.combine(_COPYING, lacking, or_) & held)
        offers = on_all(writers, _COPYING, lambda: {name: self.files.size(name) for name in asked})
        sources = {
            name: (index, size)
            for index, theirs in reversed(list(enumerate(offers)))
            for name, size in theirs.items()
            if size is not None
        }
        rounds: dict[int, list[str]] = defaultdict(list)
        for name, end in zip(
            sources, accumulate(size for _, size in sources.values()), strict=True
        ):
            rounds[end // _ROUND_BYTES].append(name)

        def read(names: list[str]) -> dict[str, bytes | None]:
            return {
                name: self.files.read(name) for name in names if sources[name][0] == writers.index
            }

        def write(sent: list[dict[str, bytes | None]]) -> None:
            for name, data in (each for theirs in sent for each in theirs.items()):
                if name in lacking and data is not None:
                    self.files.write(name, data)
                    held.add(name)

        for names in rounds.values():
            sent = on_all(writers, _COPYING, partial(read, names))
            on_all(writers, _COPYING, partial(write, sent))

    def choose_newest(self, progress: Mapping[int, Any]) -> int:
        """The writer whose disk is furthest on, given a sort key for each writer's rank. Local."""
        self._newest = max(progress, key=progress.__getitem__)
        self._behind = {rank for rank in progress if progress[rank] != progress[self._newest]}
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
            self.files.write(name, data)

    def add_event(self, event: str, **details: Any) -> None:
        """Local."""
        if self.is_writer:
            self.logs.add_event(event, **details)

    def upload_logs(self) -> None:
        """Local."""
        if self.is_writer:
            self.logs.upload()
