"""Finding the newest whole checkpoint on any of the job's disks, and reading a worker's part."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import or_
from typing import Any, TypeVar

from instep.base.state import Restored, Selector
from instep.checkpoint import encoding, format1, manifest
from instep.checkpoint.catalog import DATA, Catalog, Entry, Listing
from instep.checkpoint.manifest import CHECKPOINTS, MISSING, Damaged
from instep.checkpoint.reading import Reader, WorkerStates
from instep.comm.collectives.failures import on_all
from instep.device import CPU
from instep.errors import CheckpointError
from instep.storage.run_folder import RunFolder
from instep.world import World

T = TypeVar("T")


class Resume:
    """Every worker must make the same calls. No part has loaded until all has been checked."""

    def __init__(self, world: World, folder: RunFolder, catalog: Catalog) -> None:
        self._world, self._folder, self._catalog = world, folder, catalog
        by_rank = folder.on_writers("resuming", catalog.list)
        self._listings = {rank: seen for rank, seen in enumerate(by_rank) if seen}
        self.rewinds = max((seen.rewinds for seen in self._listings.values()), key=len)
        #: The files on each disk, by its writer's rank.
        self._held = {
            rank: {f"{CHECKPOINTS}/{name}" for name in seen.sizes}
            for rank, seen in self._listings.items()
        }
        self.last_serial = max(seen.last_serial for seen in self._listings.values())
        #: The table of shared tensors of the checkpoint that was read.
        self.table: dict[str, Any] = {}

    def on_this_disk(self) -> set[str]:
        return self._on_disk(self._folder.disk[0])

    def _on_disk(self, writer: int) -> set[str]:
        return {name.removeprefix(f"{CHECKPOINTS}/") for name in self._held[writer]}

    def newest_whole(self, selectors: Sequence[Selector]) -> Restored | None:
        """None for a new run."""
        everything = {entry for seen in self._listings.values() for entry in seen.entries}
        first: Damaged | None = None
        for entry in Listing(sorted(everything, reverse=True), self.rewinds, {}).current:
            damages = []
            for _ in self._listings:  # Another disk may have a whole copy of a damaged file.
                try:
                    restored = self._read(entry, selectors)
                except Damaged as damage:
                    damages.append(damage)
                else:
                    self._catch_up(entry)
                    if self.rewinds and self.rewinds[-1][:2] == (entry.serial, self.last_serial):
                        restored.shared["finished"] = False  # It was chosen to go on from.
                    return restored
            where, first = self._catalog.where(entry), first or damages[0]
            self._world.note(
                f"the checkpoint {where} is damaged ({damages[0]}); trying the one before it."
            )
            self._catalog.damaged.append(entry)
        self._require_new(first)
        return None

    def _require_new(self, damage: Damaged | None) -> None:
        folder = self._folder
        if any(seen.entries or seen.rewinds for seen in self._listings.values()):
            hint = ""
            if damage and damage.args[1] == MISSING and len(self._world.hosts) > 1:
                hint = " Without a shared disk, a sharded run needs the disks of all its hosts."
            raise CheckpointError(
                f"No checkpoint in {folder.location}/{CHECKPOINTS} is whole.{hint} Restore one "
                "from a backup, or give another folder to start afresh."
            )

        def has_results() -> bool:
            own = map(folder.files.free_name, ("model.pt", "summary.json"))
            return any(folder.files.size(name) is not None for name in own)

        if any(folder.on_writers("resuming", has_results)):
            raise CheckpointError(
                f"{folder.location} holds a run's results but no checkpoint to go on from. Give "
                "another folder, so that they are not overwritten."
            )

    def _catch_up(self, entry: Entry) -> None:
        listings, rank = self._listings, self._world.rank
        self._folder.choose_newest(
            {r: (entry in s.entries, len(s.rewinds), s.last_serial) for r, s in listings.items()}
        )
        self._complete_commit(entry)
        behind = [writer for writer, seen in listings.items() if seen.rewinds != self.rewinds]
        if behind:
            write = self._catalog.set_rewinds
            self._on_each(lambda: write(self.rewinds) if rank in behind else None)

    def _complete_commit(self, entry: Entry) -> None:
        """After a kill between two disks' commits. A disk prunes the files that it sees unnamed."""
        name, stem = f"{entry.name}/{manifest.NAME}", f"{DATA}/{entry.serial:06d}-"
        held = {writer: seen.sizes for writer, seen in self._listings.items()}
        late = [w for w in held if name not in held[w] and any(f.startswith(stem) for f in held[w])]
        if late:
            files, rank = self._folder.files, self._world.rank
            holder = next(writer for writer in held if name in held[writer])
            data = files.read(f"{CHECKPOINTS}/{name}") if rank == holder else None
            data = self._world.group.broadcast("resuming", data, holder)
            commit = partial(files.add_folder, f"{CHECKPOINTS}/{entry.name}", manifest.NAME, data)
            self._on_each(lambda: commit() if rank in late else None)

    def _read(self, entry: Entry, selectors: Sequence[Selector]) -> Restored:
        world, files, where = self._world, self._folder.files, self._catalog.where(entry)
        name = f"{CHECKPOINTS}/{entry.name}/{manifest.NAME}"
        holders = [writer for writer, held in self._held.items() if name in held]
        if not holders:
            raise Damaged(f"{entry.name}/{manifest.NAME}", MISSING)
        opened = self._on_each(lambda: self._open(entry) if world.rank == holders[0] else None)
        described, best, contents = world.group.broadcast("resuming", opened, holders[0])

        def select(shared: dict[str, Any], workers: Sequence[dict[str, Any]]) -> Restored:
            resized = len(workers) != world.size
            own = dict(workers[0 if resized else world.rank])
            run = self._folder.location
            restored = Restored(run, where, described, shared, own, resized, workers, best)
            for selector in selectors:
                selector.select(restored)
            return replace(restored, workers=())

        if contents is not None:  # Format 1, which every worker now has whole.
            return self._on_each(lambda: select(contents.shared(world.device), contents.workers()))
        reader = Reader(files, described, where)
        self._fetch([described["shared"], *described["own"]])
        restored = self._on_each(lambda: select(self._shared_state(reader), WorkerStates(reader)))
        self._fill(reader, restored)
        return restored

    def _shared_state(self, reader: Reader) -> dict[str, Any]:
        document = reader.document(reader.manifest["shared"])
        self.table = document["tensors"]
        return encoding.decode(document)

    def _open(self, entry: Entry) -> tuple[dict[str, Any], Any, format1.Contents | None]:
        catalog, listing = self._catalog, self._listings[self._world.rank]
        contents = None
        if f"{entry.name}/{format1.FILES[0]}" in listing.sizes:
            contents = format1.read(self._folder.files, entry.name)
        described = catalog.read_manifest(entry)
        if described["format"] == 1 and contents is None:
            raise Damaged(f"{entry.name}/{format1.FILES[0]}", MISSING)
        bests = catalog.bests(listing._replace(rewinds=self.rewinds), entry)
        return described, [catalog.manifest(each)["best"] for each in bests], contents

    def _fill(self, reader: Reader, restored: Restored) -> None:
        anywhere = {name for writer in self._held for name in self._on_disk(writer)}
        states = [(restored.shared, self._world.device), (restored.own, CPU)]
        plans = self._on_each(
            lambda: [
                reader.plan(encoding.stored_in(state), self.on_this_disk(), anywhere)
                for state, _ in states
            ]
        )
        self._fetch([file for plan in plans for file in plan])
        pairs = list(zip(states, plans, strict=True))
        self._on_each(lambda: [reader.fill(state, plan, device) for (state, device), plan in pairs])

    def _fetch(self, files: list[str]) -> None:
        """Copy to this worker's disk those that only another one has."""
        if len(self._held) == 1:
            return
        group, folder = self._world.group, self._folder
        with group.calls("resuming"):
            mine = {f"{CHECKPOINTS}/{file}" for file in files}
            names = group.among(folder.disk).combine("resuming", mine, or_)
        held = self._held[folder.disk[0]]
        before = set(held)
        folder.copy_between_disks(group, names, held)
        for writer, gained in enumerate(folder.on_writers("resuming", lambda: held - before)):
            if gained:
                self._held[writer] |= gained

    def _on_each(self, action: Callable[[], T]) -> T:
        """This worker's result. Damage that any worker finds is raised on all."""
        results = []

        def attempt() -> Damaged | None:
            try:
                results.append(action())
            except Damaged as damage:
                return damage
            return None

        damages = on_all(self._world.group, "resuming", attempt)
        for disk in self._folder.disks:
            found = (damages[rank] for rank in disk)
            self._held[disk[0]] -= {f"{CHECKPOINTS}/{each.file}" for each in found if each}
        if damage := next(filter(None, damages), None):
            raise damage
        return results[0]
