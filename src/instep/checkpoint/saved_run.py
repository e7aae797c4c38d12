"""`SavedRun`: a run's folder and its checkpoints, from outside the training."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from instep.checkpoint import encoding, format1, history
from instep.checkpoint.catalog import Catalog, Entry, Listing
from instep.checkpoint.history import Which
from instep.checkpoint.manifest import CHECKPOINTS, Damaged
from instep.checkpoint.reading import Reader
from instep.device import CPU
from instep.errors import CheckpointError, UsageError
from instep.storage import exporting
from instep.storage.locations import Location, open_folder
from instep.storage.ownership import OwnedFolder
from instep.storage.pretrained import Pretrained, is_folder


@dataclass(frozen=True)
class Checkpoint:
    """One of a run's checkpoints. It stands for its path wherever one is taken."""

    path: str
    steps: int
    epoch: int | None
    workers: int | None
    #: When it was taken, in seconds since 1970. Format 1 does not say.
    time: float | None
    #: The size of its files, some of which other checkpoints may share.
    bytes: int
    #: For the run's best: the `metric`, its `value`, and the `steps` at which it was evaluated.
    best: dict[str, Any] | None
    #: "current", "abandoned" once the run has gone back to before it, or "damaged".
    status: str

    def __fspath__(self) -> str:
        return self.path


class SavedRun:
    """The run in `run_dir`, which is a path or a URL. All is local, and needs no `init`.

    A checkpoint is chosen by its step, by "best", or as a `Checkpoint`. None is the newest.
    """

    def __init__(self, run_dir: Location) -> None:
        self._folder = open_folder(run_dir)
        self.location = self._folder.location

    def __repr__(self) -> str:
        return f"SavedRun({self.location!r})"

    def read(self, name: str) -> bytes | None:
        """A file of the run, such as "summary.json", or None if it has none."""
        return self._folder.read(name)

    def write(self, name: str, data: bytes) -> None:
        """Add a file of your own to the run, or replace it whole."""
        self._folder.plain.write(name, data)

    def checkpoints(self, *, verify: bool = True) -> list[Checkpoint]:
        """The oldest first. With `verify`, all their files are read, to tell the damaged."""
        catalog, whole = Catalog(self._folder), set[Any]()
        listing = catalog.list()
        best, current, found = catalog.best(listing), set(listing.current), []
        for entry in reversed(listing.entries):
            described = _describe(catalog, listing, entry, entry == best, entry in current)
            try:
                if verify and described.status != "damaged":
                    history.whole_files(self._folder, listing, entry, whole)
            except CheckpointError:
                described = replace(described, status="damaged")
            found.append(described)
        return found

    def checkpoint(self, which: Which | Checkpoint = None) -> Checkpoint:
        name = self._find(which).name
        return next(
            each for each in self.checkpoints(verify=False) if each.path.endswith(f"/{name}")
        )

    def weights(self, which: Which | Checkpoint = None) -> dict[str, Any]:
        """The model's state dict, whole and on the CPU. For "best", the weights as evaluated."""
        with self._opened(which) as (state, value, _):
            return value(state)

    def export(
        self, path: Location, which: Which | Checkpoint = None, *, trained_only: bool = False
    ) -> None:
        """Write those weights as `trainer.export` does, with one tensor in memory at a time."""
        with self._opened(which) as (state, value, shared):
            if is_folder(path):
                if "n_averaged" in state:  # The best weights are an AveragedModel's.
                    state = {key.removeprefix("module."): each for key, each in state.items()}
                types = {
                    key: each.type if _is_unread(each) else each for key, each in state.items()
                }
                folder = Pretrained(shared.get("pretrained", {}), types, trained_only)
                folder.write(path, lambda name: value(state[name]))
                return
            if trained_only and "trained" not in shared:
                raise UsageError(
                    f"This checkpoint of {self.location} does not record what was trained."
                )
            state = exporting.only(state, shared["trained"]) if trained_only else state
            described = {k: v.type if _is_unread(v) else value(v) for k, v in state.items()}
            exporting.to_location(path, described, lambda name: value(state[name]))

    def rewind(self, which: Which | Checkpoint) -> None:
        """Have the next resume start from that checkpoint. The later ones stay, as abandoned."""
        entry = self._find(which)
        with _locked(self._folder):
            history.rewind(self._folder, entry)

    def fork(self, run_dir: Location, which: Which | Checkpoint = None) -> "SavedRun":
        """Make a new run in `run_dir`, which goes on from that checkpoint."""
        entry, new = self._find(which), open_folder(run_dir)
        if Catalog(new).list().entries or (
            new.size("summary.json") and new.is_free("summary.json")
        ):
            raise UsageError(f"{new.location} holds a run already. Give a new folder.")
        new.create()
        with _locked(new):
            history.fork(self._folder, entry, new)
        return SavedRun(run_dir)

    def _find(self, which: Which | Checkpoint) -> Entry:
        catalog = Catalog(self._folder)
        which = which.path.rpartition("/")[2] if isinstance(which, Checkpoint) else which
        return history.find(self._folder, catalog, catalog.list(), which)

    @contextmanager
    def _opened(
        self, which: Which | Checkpoint
    ) -> Iterator[tuple[dict[str, Any], Callable[[Any], Any], dict[str, Any]]]:
        """The state dict with its tensors unread, what reads a part of it, and all shared state."""
        entry, catalog = self._find(which), Catalog(self._folder)
        try:
            described, value = catalog.read_manifest(entry), lambda part: part
            if described["format"] == 1:
                shared = format1.read(self._folder, entry.name).shared(CPU)
            else:
                reader = Reader(self._folder, described, catalog.where(entry))
                shared = encoding.decode(reader.document(described["shared"]))
                present = catalog.data_sizes()
                value = lambda part: reader.value(part, present)  # noqa: E731
            is_best = which == "best" or (isinstance(which, Checkpoint) and which.best)
            yield shared["evaluated" if is_best else "model"], value, shared
        except Damaged as damage:
            raise CheckpointError(
                f"The checkpoint {catalog.where(entry)} is damaged ({damage}). Choose another."
            ) from None


def _is_unread(value: Any) -> bool:
    return isinstance(value, encoding.Stored) and "$tensor" in value.tag


def locate(checkpoint: Location, which: Which) -> tuple[OwnedFolder, Entry]:
    """From the path of a checkpoint, or of a run and `which` of its own."""
    run, found, name = os.fspath(checkpoint).rstrip("/").rpartition(f"/{CHECKPOINTS}/")
    is_checkpoint = found and "-step-" in name and "/" not in name
    folder = open_folder(run if is_checkpoint else checkpoint)
    catalog = Catalog(folder)
    return folder, history.find(folder, catalog, catalog.list(), name if is_checkpoint else which)


@contextmanager
def _locked(folder: OwnedFolder) -> Iterator[None]:
    if not (lock := folder.lock()).acquire():
        raise CheckpointError(f"A job is running in {folder.location}. Stop it first.")
    try:
        yield
    finally:
        lock.release()


def _describe(
    catalog: Catalog, listing: Listing, entry: Entry, is_best: bool, is_current: bool
) -> Checkpoint:
    found = catalog.manifest(entry)
    files = [*found.get("files", ()), *(f"{entry.name}/{each}" for each in format1.FILES)]
    status = "current" if is_current else "abandoned"
    return Checkpoint(
        catalog.where(entry),
        entry.steps,
        found.get("epoch"),
        found.get("workers"),
        found.get("time"),
        sum(listing.sizes.get(file, 0) for file in files),
        found["best"] if is_best else None,
        "damaged" if entry.is_damaged or not found else status,
    )
