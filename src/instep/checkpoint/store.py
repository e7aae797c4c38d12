"""Saving a run's checkpoints, and loading the newest."""

import secrets
from collections.abc import Iterable, Sequence
from functools import partial

import torch

from instep.base.state import Part, Selector, Snapshot
from instep.checkpoint import background
from instep.checkpoint.catalog import Catalog, Entry, name_of
from instep.checkpoint.draft import Draft
from instep.checkpoint.keep import Keep
from instep.checkpoint.resuming import Resume
from instep.checkpoint.staging import Staging
from instep.checkpoint.writing import DraftWriter, new_stem
from instep.comm.collectives import failures
from instep.errors import InstepError, MismatchError
from instep.storage.run_folder import RunFolder
from instep.storage.tensor_files import is_storable
from instep.tensors import shards
from instep.world import World


class CheckpointStore:
    """Each worker writes its own part, and the writer of each disk then commits the checkpoint.

    Every worker must call `save` and `load`, and their errors are on all. For a run with no folder
    it does nothing.
    """

    def __init__(self, world: World, folder: RunFolder, keep: Keep) -> None:
        self._world, self._folder, self._keep = world, folder, keep
        self._catalog = Catalog(folder.files)
        self._writer = DraftWriter(world.group.for_background(), folder, self._catalog, keep)
        self._job: background.BackgroundJob | None = None
        self._serial, self.seconds_writing, self._staging = 0, 0.0, Staging(world.device)

    @property
    def is_writing(self) -> bool:
        return self._job is not None and self._job.thread.is_alive()

    @property
    def has_failed(self) -> bool:
        """The next `wait` or `save` will raise."""
        return self._job is not None and self._job.error is not None

    def expect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Local. Most of a checkpoint will be those tensors, so it may get ready for them."""
        if not self._folder.is_given:
            return
        share = 1 / len(self._folder.disk)
        held = [each for each in tensors if is_storable(each)]
        sizes = (shards.local(t).nbytes * (1 if shards.is_shard(t) else share) for t in held)
        self._staging.prepare(int(sum(sizes)))

    def save(self, parts: Sequence[Part], wait: bool) -> None:
        """Add a checkpoint, which counts only once it is whole. It waits for the one before."""
        if not self._folder.is_given:
            return
        self.wait()
        world, error = self._world, None
        snapshot = Snapshot(keeps_shared=world.is_main)
        for part in parts:  # All of them even after an error, since a part may be a collective.
            try:
                part.save(snapshot)
            except MismatchError:  # Every worker has it already, and some are in another call.
                raise
            except InstepError as raised:
                error = error or raised
        try:
            draft = None if error else Draft(snapshot)
        except InstepError as raised:
            draft, error = None, raised
        mine = draft and (draft.alike_checksum, secrets.token_hex(4))
        alike_checksum, token = failures.combine_or_raise(
            world.group, "checkpoint", mine, lambda a, b: a if a[0] == b[0] else (None, a[1]), error
        )
        assert draft is not None
        steps, self._serial = snapshot.shared["steps"], self._serial + 1
        described = {"steps": steps, "epoch": snapshot.shared["epoch"]}
        described["disks"] = len(self._folder.disks)
        snapshot.manifest = (
            described
            | {"pinned": self._keep.pins(steps), "keep_last": self._keep.last}
            | snapshot.manifest
        )
        draft.take(
            world.rank,
            self._folder.disk,
            alike_checksum is not None,
            None if wait else self._staging,
        )
        names = (
            Entry(steps, self._serial, name_of(self._serial, steps)),
            new_stem(self._serial, token),
        )
        write = partial(self._writer.write, draft, *names)
        if not wait:
            self._job = background.BackgroundJob(self._staging.wait, write, self._staging.finish)
            return
        self._staging.release()  # Nothing was copied, since the caller waits.
        with world.group.calls("checkpoint", unlimited=True):
            write()

    def wait(self) -> None:
        """Wait for the background, and raise its failure once. All workers have the same one."""
        with self._world.group.calls("writing a checkpoint", unlimited=True, shared=False):
            background.wait_for_all()
        job, self._job = self._job, None
        if job is not None:
            self.seconds_writing = job.seconds
            if job.error is not None:
                raise job.error

    def load(self, parts: Sequence[Part], selectors: Sequence[Selector]) -> bool:
        """Give the parts the newest whole checkpoint. False if the run is new."""
        if not self._folder.is_given:
            return False
        self.wait()  # An earlier trainer of this process may still be writing here.
        resume = Resume(self._world, self._folder, self._catalog)
        self._serial, restored = resume.last_serial, resume.newest_whole(selectors)
        self._rewinds = len(resume.rewinds)
        self._folder.on_writers("resuming", self._folder.logs.download)
        if restored is None:
            return False
        self._writer.remember(resume.table, restored.manifest, resume.on_this_disk())
        for part in parts:
            part.load(restored)
        return True

    def lock_if_unchanged(self) -> bool:
        """Local. Take the store again. False if it is gone, or another job has used it since."""
        if not self._folder.is_given or not self._folder.is_writer:
            return True
        if self._folder.files.size("run.json") is None or not self._folder.try_lock():
            return False
        listing = self._catalog.list()
        return listing.last_serial <= self._serial and len(listing.rewinds) <= self._rewinds
