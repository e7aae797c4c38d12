"""The checkpoints in one folder: which there are, which the run descends from, and which can go."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from instep.checkpoint import format1, manifest
from instep.checkpoint.keep import Keep, contest
from instep.checkpoint.manifest import CHECKPOINTS, Damaged
from instep.errors import CheckpointError
from instep.storage import files
from instep.storage.folder import Folder

DATA = "data"
# Up to so many checkpoints, a save lists the whole folder.
_FEW = 50
_REWINDS = "rewinds.json"
_NAME = re.compile(r"(\d{6,})-step-(\d+)(\.damaged)?")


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
    #: The highest serial number in any folder's name.
    highest: int = 0

    @property
    def current(self) -> list[Entry]:
        return [e for e in self.entries if not e.is_damaged and is_current(e.serial, self.rewinds)]

    @property
    def last_serial(self) -> int:
        return max([self.highest, *(r.last for r in self.rewinds)])


def superfluous(
    current: Sequence[Entry], last: Callable[[Entry], float], protected: Iterable[Entry]
) -> list[Entry]:
    """Of `current`, which has the newest first. Each stays while it is among its own `last`.

    Only a step's newest counts among those.
    """
    newest = sorted({entry.steps: entry for entry in reversed(current)}.values(), reverse=True)
    kept = {*(entry for place, entry in enumerate(newest) if place < last(entry)), *protected}
    return [entry for entry in current if entry not in kept]


class Catalog:
    """Only the holder of the run's lock may call the methods that change it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._manifests: dict[str, dict[str, Any]] = {}
        #: Those that a resume found damaged. The next save marks them.
        self.damaged: list[Entry] = []
        #: From the last pruning: those that may yet go, and how many checkpoints name each file.
        self._in_doubt: Sequence[Entry] | None = None
        self._uses: Counter[str] = Counter()

    def where(self, entry: Entry) -> str:
        return f"{self._folder.location}/{CHECKPOINTS}/{entry.name}"

    def list(self) -> Listing:
        sizes, entries, highest = self._folder.sizes(CHECKPOINTS), [], 0
        held = defaultdict(set)
        for folder, _, file in (name.partition("/") for name in sizes):
            held[folder].add(file)
        for name in filter(None, map(_NAME.fullmatch, held)):
            highest = max(highest, int(name[1]))
            if held[name[0]] & {"", *format1.FILES}:  # Otherwise it has the user's files alone.
                entries.append(Entry(int(name[2]), int(name[1]), name[0]))
        entries.sort(key=lambda entry: -entry.serial)
        return Listing(entries, self._rewinds(entries) if _REWINDS in sizes else [], sizes, highest)

    def data_sizes(self, wanted: Collection[str] | None = None) -> dict[str, int]:
        """Of at least the `wanted` files that there are."""
        if wanted is not None and len(self._manifests) > _FEW:
            found = {file: self._folder.size(f"{CHECKPOINTS}/{file}") for file in wanted}
            return {file: size for file, size in found.items() if size is not None}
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

    def bests(self, listing: Listing, upto: Entry | None = None) -> Sequence[Entry]:
        """For each metric the best checkpoint, as of the newest or of `upto`. The latest is first.

        A checkpoint is marked only if it beats the earlier ones, so the newest mark counts. After
        going back, the best of that time may be pruned, and then the one that beat it counts.
        """
        current = [each for each in listing.current if upto is None or each.serial <= upto.serial]
        marks = {
            e: self.manifest(e)["best"]
            for e in listing.entries
            if not e.is_damaged and e not in self.damaged and "best" in self.manifest(e)
        }
        found: dict[tuple[str, str], Entry] = {}
        if current and (due := self.manifest(current[0]).get("best_so_far")):
            alike = [each for each in marks if contest(marks[each]) == contest(due)]
            alike = [each for each in alike if marks[each] == due] or alike
            sign = 1 if due["goal"] == "lowest" else -1
            if alike:
                found[contest(due)] = min(alike, key=lambda each: sign * marks[each]["value"])
        for entry in (each for each in current if each in marks):
            found.setdefault(contest(marks[entry]), entry)
        return [*found.values()]

    def best(self, listing: Listing) -> Entry | None:
        return next(iter(self.bests(listing)), None)

    def set_rewinds(self, rewinds: Sequence[Rewind]) -> None:
        data = files.json_bytes([each._asdict() for each in rewinds], indent=2)
        self._folder.write(f"{CHECKPOINTS}/{_REWINDS}", data)

    def _rewinds(self, entries: Sequence[Entry]) -> Any:
        data = self._folder.read(f"{CHECKPOINTS}/{_REWINDS}")
        try:
            return [Rewind(**each) for each in json.loads(data or b"")]
        except (ValueError, TypeError) as error:
            if not entries:  # It is somebody else's file, in a folder that holds no run.
                return []
            raise CheckpointError(
                f"{self._folder.location}/{CHECKPOINTS}/{_REWINDS} is damaged ({error}). Delete "
                "it to go on from the newest checkpoint."
            ) from None

    def prune(self, keep: Keep, newest: Entry) -> None:
        """Remove the checkpoints that are not kept, and then every file that no other one names.

        Among many checkpoints, it looks only at those that the last call left in doubt.
        """
        if len(self._manifests) > _FEW and self._in_doubt is not None and not self.damaged:
            self._prune_recent(keep, newest, self._in_doubt)
            return
        listing = self.list()
        for name in (f"{CHECKPOINTS}/{e.name}" for e in self.damaged if e in listing.entries):
            self._folder.rename(name, f"{name}.damaged")
            listing = self.list()
        # One that the resume passed over stays damaged, even where it could not be renamed.
        current = [
            each for each in listing.current if each not in self.damaged and self.manifest(each)
        ]
        targets = {each.to for each in listing.rewinds if each.log}
        pinned = {e.steps: e for e in reversed(current) if self.manifest(e).get("pinned")}
        for_good = {*pinned.values(), *(entry for entry in current if entry.serial in targets)}
        gone = superfluous(current, partial(self._last, keep), [*for_good, *self.bests(listing)])
        self._folder.remove([f"{CHECKPOINTS}/{entry.name}" for entry in gone])
        left = {entry: self.manifest(entry) for entry in listing.entries if entry not in gone}
        self._manifests = {entry.name: found for entry, found in left.items() if found}
        self._uses = Counter(file for found in left.values() for file in found.get("files", ()))
        self._in_doubt = [each for each in current if each in left]
        self._for_good, self.damaged = for_good, [e for e in self.damaged if e in left]
        # What a damaged manifest names is not known, so its own files stay.
        unknown = tuple(f"{DATA}/{entry.serial:06d}-" for entry in left if not left[entry])
        loose = [f for f in listing.sizes if f.startswith(f"{DATA}/") and not f.endswith("/")]
        loose = [file for file in loose if file not in self._uses and not file.startswith(unknown)]
        self._folder.remove([f"{CHECKPOINTS}/{file}" for file in loose])

    def _prune_recent(self, keep: Keep, newest: Entry, earlier: Sequence[Entry]) -> None:
        self._uses.update([*self.manifest(newest).get("files", ())])
        if self.manifest(newest).get("pinned"):
            self._for_good = {e for e in self._for_good if e.steps != newest.steps} | {newest}
        lasts = {each: self._last(keep, each) for each in (newest, *earlier)}
        reach = max([1, *(each for each in lasts.values() if each < math.inf)])
        # Past the reach of any count, one that stays for good needs no more looking at.
        current = [
            each
            for place, each in enumerate(lasts)
            if place <= reach
            or "best" in self.manifest(each)
            or not (each in self._for_good or lasts[each] == math.inf)
        ]
        bests = self.bests(Listing(current, [], {}))
        gone = superfluous(
            current, lasts.__getitem__, [*self._for_good.intersection(current), *bests]
        )
        self._in_doubt = [each for each in current if each not in gone]
        self._folder.remove([f"{CHECKPOINTS}/{entry.name}" for entry in gone])
        files = [file for each in gone for file in self._manifests.pop(each.name).get("files", ())]
        self._uses.subtract(files)
        self._folder.remove(
            [f"{CHECKPOINTS}/{file}" for file in set(files) if self._uses[file] <= 0]
        )

    def _last(self, keep: Keep, entry: Entry) -> float:
        """What the launch that wrote it promised, or this one if that is more. All, if unknown."""
        return max(keep.last or math.inf, self.manifest(entry).get("keep_last") or math.inf)

    def discard(self, stem: str, name: str) -> None:
        """Free the room that a failed save took. A store that is away is left to the next save."""
        with suppress(CheckpointError):
            if self._folder.is_local and not self._folder.sizes(f"{CHECKPOINTS}/{name}"):
                own = [file for file in self.data_sizes() if file.startswith(stem)]
                self._folder.remove([f"{CHECKPOINTS}/{file}" for file in own])
