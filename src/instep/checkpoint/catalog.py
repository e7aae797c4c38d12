"""The checkpoints in one folder: which there are, which the run descends from, and which can go."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from instep.checkpoint import manifest
from instep.checkpoint.keep import Keep
from instep.checkpoint.manifest import CHECKPOINTS, Damaged
from instep.errors import CheckpointError
from instep.storage import files
from instep.storage.folder import Folder

DATA = "data"
_REWINDS = "rewinds.json"
_NAME = re.compile(r"(\d+)-step-(\d+)(\.damaged)?")


class Entry(NamedTuple):
    """A checkpoint, as far as its folder's name tells. The newer of two sorts last."""

    steps: int
    serial: int
    name: str

    @property
    def is_damaged(self) -> bool:
        return self.name.endswith(".damaged")


def name_of(serial: int, steps: int) -> str:
    return f"{serial:06d}-step-{steps}"


class Rewind(NamedTuple):
    """The run went back to the checkpoint `to`, when its highest serial number was `last`."""

    to: int
    last: int
    #: The copy of the metrics log from before. The start of a fork has none.
    log: str | None
    #: The `rewind_to` of the script that did it.
    asked: int | str | None = None


def is_current(serial: int, rewinds: Sequence[Rewind]) -> bool:
    """Whether the run as it goes on descends from that checkpoint. If not, it is abandoned."""
    newest: float = math.inf
    for rewind in reversed(rewinds):
        if rewind.last < newest:
            if serial > rewind.last:
                break
            newest = rewind.to
    return serial <= newest


class Listing(NamedTuple):
    #: The newest first.
    entries: list[Entry]
    rewinds: list[Rewind]
    #: Of every file, by its name from `checkpoints/`.
    sizes: dict[str, int]

    @property
    def current(self) -> list[Entry]:
        return [e for e in self.entries if not e.is_damaged and is_current(e.serial, self.rewinds)]

    @property
    def last_serial(self) -> int:
        """0 where no checkpoint was ever completed."""
        return max([0, *(e.serial for e in self.entries), *(r.last for r in self.rewinds)])


def superfluous(
    current: Sequence[Entry], last: int | None, protected: Iterable[Entry]
) -> list[Entry]:
    """Of `current`, which has the newest first. Only a step's newest counts among the `last`."""
    newest = {entry.steps: entry for entry in reversed(current)}
    kept = {*sorted(newest.values(), reverse=True)[:last], *protected}
    return [entry for entry in current if entry not in kept]


class Catalog:
    """Only the holder of the run's lock may call the methods that change it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._manifests: dict[str, dict[str, Any]] = {}
        #: Those that a resume found damaged. The next save marks them.
        self.damaged: list[Entry] = []

    def where(self, entry: Entry) -> str:
        return f"{self._folder.location}/{CHECKPOINTS}/{entry.name}"

    def list(self) -> Listing:
        sizes = self._folder.sizes(CHECKPOINTS)
        names = (_NAME.fullmatch(each) for each in {name.partition("/")[0] for name in sizes})
        entries = [Entry(int(name[2]), int(name[1]), name[0]) for name in names if name]
        entries.sort(key=lambda entry: -entry.serial)
        return Listing(entries, self._rewinds() if _REWINDS in sizes else [], sizes)

    def data_sizes(self) -> dict[str, int]:
        sizes = self._folder.sizes(f"{CHECKPOINTS}/{DATA}")
        return {f"{DATA}/{name}": size for name, size in sizes.items()}

    def read_manifest(self, entry: Entry) -> dict[str, Any]:
        data = self._folder.read(f"{CHECKPOINTS}/{entry.name}/{manifest.NAME}")
        return manifest.decode(data, entry.name, self.where(entry))

    def manifest(self, entry: Entry) -> dict[str, Any]:
        """Empty if it is damaged."""
        if entry.name not in self._manifests:
            with suppress(Damaged):
                self._manifests[entry.name] = self.read_manifest(entry)
        return self._manifests.get(entry.name, {})

    def best(self, current: Sequence[Entry]) -> Entry | None:
        """A checkpoint is marked only if it beats the earlier ones, so the newest mark counts."""
        return next((entry for entry in current if "best" in self.manifest(entry)), None)

    def set_rewinds(self, rewinds: Sequence[Rewind]) -> None:
        data = files.json_bytes([each._asdict() for each in rewinds], indent=2)
        self._folder.write(f"{CHECKPOINTS}/{_REWINDS}", data)

    def _rewinds(self) -> Any:
        data = self._folder.read(f"{CHECKPOINTS}/{_REWINDS}")
        try:
            return [Rewind(**each) for each in json.loads(data or b"")]
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"{self._folder.location}/{CHECKPOINTS}/{_REWINDS} is damaged ({error}). Delete "
                "it to go on from the newest checkpoint."
            ) from None

    def prune(self, keep: Keep) -> None:
        """Remove the checkpoints that are not kept, and then every file that no other one names."""
        listing = self.list()
        if marked := [entry for entry in self.damaged if entry in listing.entries]:
            for entry in marked:
                name = f"{CHECKPOINTS}/{entry.name}"
                self._folder.rename(name, f"{name}.damaged")
            listing = self.list()
        current, targets = listing.current, {each.to for each in listing.rewinds if each.log}
        pinned = {e.steps: e for e in reversed(current) if self.manifest(e).get("pinned")}
        protected = [*pinned.values(), *(entry for entry in current if entry.serial in targets)]
        gone = superfluous(current, keep.last, filter(None, [*protected, self.best(current)]))
        self._folder.remove([f"{CHECKPOINTS}/{entry.name}" for entry in gone])
        left = {entry: self.manifest(entry) for entry in listing.entries if entry not in gone}
        self._manifests = {entry.name: found for entry, found in left.items() if found}
        named = {file for found in left.values() for file in found.get("files", ())}
        # What a damaged manifest names is not known, so its own files stay.
        unknown = tuple(f"{DATA}/{entry.serial:06d}-" for entry in left if not left[entry])
        loose = [f for f in listing.sizes if f.startswith(f"{DATA}/") and f != f"{DATA}/"]
        loose = [file for file in loose if file not in named and not file.startswith(unknown)]
        self._folder.remove([f"{CHECKPOINTS}/{file}" for file in loose])

    def discard(self, stem: str, name: str) -> None:
        """Free the room that a failed save took. A store that is away is left to the next save."""
        with suppress(CheckpointError):
            if self._folder.is_local and not self._folder.sizes(f"{CHECKPOINTS}/{name}"):
                own = [file for file in self.data_sizes() if file.startswith(stem)]
                self._folder.remove([f"{CHECKPOINTS}/{file}" for file in own])
