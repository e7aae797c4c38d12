"""The checkpoint stores: one for a run's folder, and one for a run that has none."""

from collections.abc import Sequence
from typing import Any

from instep.checkpoint import format1
from instep.checkpoint.parts import CheckpointStore, Part, Restored, Snapshot
from instep.errors import CheckpointError, InstepError, MismatchError
from instep.storage.run_folder import RunFolder
from instep.world import World


def make_store(world: World, folder: RunFolder) -> CheckpointStore:
    return DiskStore(world, folder) if folder.is_given else NoStore()


class NoStore:
    def save(self, parts: Sequence[Part]) -> None:
        pass

    def load(self, parts: Sequence[Part]) -> bool:
        return False

    def lock_if_unchanged(self) -> bool:
        return False


class DiskStore:
    """The writer of each disk gathers all workers' state, and writes a whole checkpoint."""

    def __init__(self, world: World, folder: RunFolder) -> None:
        self._world, self._folder = world, folder
        self._directory = format1.Directory(folder.path / "checkpoints")
        self._serial = 0

    def save(self, parts: Sequence[Part]) -> None:
        snapshot = Snapshot(keeps_shared=self._folder.is_writer)
        own: dict[str, Any] | InstepError = snapshot.own
        for part in parts:  # All of them even after an error, since a part may be a collective.
            try:
                part.save(snapshot)
            except MismatchError:  # Every worker has it already, and some are in another call.
                raise
            except InstepError as error:
                own = own if isinstance(own, InstepError) else error
        workers = self._world.group.gather_or_raise("checkpoint", own)
        self._serial += 1
        add = self._directory.add
        self._folder.on_writers("checkpoint", lambda: add(self._serial, snapshot, workers))

    def load(self, parts: Sequence[Part]) -> bool:
        checkpoint, world = self._newest(), self._world
        if checkpoint is None:
            return False
        shared, workers = checkpoint.decode(world.device)
        resized = len(workers) != world.size
        own = workers[0 if resized else world.rank]
        restored = Restored(checkpoint.path, checkpoint.manifest, shared, own, resized, workers)
        for part in parts:
            part.load(restored)
        return True

    def lock_if_unchanged(self) -> bool:
        def is_ours() -> bool:
            exists = (self._folder.path / "run.json").exists()
            return (
                exists and self._folder.try_lock() and self._directory.last_serial() <= self._serial
            )

        return False not in self._folder.on_writers("the end of the script", is_ours)

    def _newest(self) -> format1.Checkpoint | None:
        """The newest whole checkpoint on any disk, or None for a new run. It writes nothing."""
        folder = self._folder
        mine: format1.Checkpoint | None = None

        def look() -> tuple[int, int, bool]:
            nonlocal mine
            mine = self._directory.newest_whole()
            finished = any((folder.path / name).exists() for name in ("model.pt", "summary.json"))
            return mine.manifest["steps"] if mine else -1, self._directory.last_serial(), finished

        by_rank = folder.on_writers("resuming", look)
        disks = {rank: seen for rank, seen in enumerate(by_rank) if seen}
        self._serial = max(serial for _, serial, _ in disks.values())
        newest = folder.choose_newest({rank: seen[:2] for rank, seen in disks.items()})
        if disks[newest][0] >= 0:
            return self._world.group.broadcast("resuming", mine, newest)
        if self._serial:
            raise CheckpointError(
                f"No checkpoint in {folder.path / 'checkpoints'} is whole. Restore one from a "
                "backup, or give another folder to start afresh."
            )
        if any(finished for _, _, finished in disks.values()):
            raise CheckpointError(
                f"{folder.path} holds a run's results but no checkpoint to go on from. Give "
                "another folder, so that they are not overwritten."
            )
        return None
