"""Going back to a checkpoint, and starting a new run from one. The caller holds the lock."""

import json
from contextlib import suppress
from itertools import count
from typing import Any

from instep.checkpoint import format1, manifest
from instep.checkpoint.catalog import Catalog, Entry, Listing, Rewind, is_current
from instep.checkpoint.manifest import CHECKPOINTS, Damaged
from instep.checkpoint.reading import Reader
from instep.errors import CheckpointError, UsageError
from instep.storage.files import json_bytes
from instep.storage.logs import METRICS, Logs, length_before
from instep.storage.ownership import OwnedFolder

#: A step, "best", the name of a checkpoint's folder, or None for the newest.
Which = int | str | None
_ASIDE = ("metrics", "jsonl"), ("summary", "json")


def find(folder: OwnedFolder, catalog: Catalog, listing: Listing, which: Which) -> Entry:
    """Of several at one step, the current one, or else the newest."""
    current = listing.current
    whole = [*current, *(e for e in listing.entries if not e.is_damaged and e not in current)]
    if not whole:
        raise UsageError(f"{folder.location} has no checkpoint.")
    if which == "best":
        if best := catalog.best(listing):
            return best
        raise UsageError(
            f"{folder.location} has no best checkpoint. A run keeps one with "
            'keep=instep.Keep(lowest="loss"), or highest, with a key that evaluate returns.'
        )
    for entry in whole:
        if which is None or str(which) in (str(entry.steps), entry.name):
            return entry
    steps = sorted({entry.steps for entry in whole})
    shown = ", ".join(map(str, steps if len(steps) <= 20 else [*steps[:10], "...", *steps[-10:]]))
    raise UsageError(f"{folder.location} has no checkpoint {which!r}. It has the steps {shown}.")


def rewind(folder: OwnedFolder, entry: Entry, asked: Which = None) -> None:
    """The next resume starts from `entry`. No checkpoint is removed, and none is copied."""
    catalog, logs = Catalog(folder), Logs(folder)
    listing = catalog.list()
    whole_files(folder, listing, entry)
    log = _log_up_to(folder, listing, entry)
    number = next(
        n
        for n in count(1)
        if all(folder.size(f"{each}-abandoned-{n}.{kind}") is None for each, kind in _ASIDE)
    )
    aside = f"metrics-abandoned-{number}.jsonl"
    logs.download()
    before = folder.read(METRICS) or b""
    folder.write(aside, before)
    # The run has not ended any more. A kill after this line only makes it write its results again.
    if folder.size("summary.json") is not None:
        folder.rename("summary.json", f"summary-abandoned-{number}.json")
    catalog.set_rewinds([*listing.rewinds, Rewind(entry.serial, listing.last_serial, aside, asked)])
    logs.replace(METRICS, log)
    reached = max([0, *(each.steps for each in listing.current)])
    logs.add_event("rewind", step=entry.steps, from_step=reached, log=aside)
    logs.upload()


def fork(source: OwnedFolder, entry: Entry, target: OwnedFolder, asked: Which = None) -> None:
    """The new run has copies of the files, so the old one may go on or be deleted."""
    catalog, logs = Catalog(source), Logs(target)
    listing = catalog.list()
    copied = {entry: whole_files(source, listing, entry)}
    # As if the run had gone back to there, so that its best is the one that a rewind would find.
    there = listing._replace(
        rewinds=[*listing.rewinds, Rewind(entry.serial, listing.last_serial, None)]
    )
    for best in catalog.bests(there):
        with suppress(CheckpointError):
            copied.setdefault(best, whole_files(source, listing, best))
    target.require_room_for_a_run()

    def read(name: str) -> bytes:
        if (data := source.read(f"{CHECKPOINTS}/{name}")) is None:
            raise CheckpointError(f"{source.location}/{CHECKPOINTS}/{name} has just been removed.")
        return data

    with suppress(ValueError):  # The resume writes it anew.
        described = json.loads(source.read("run.json") or b"")
        target.write("run.json", json_bytes(described | {"marks": True}, indent=2))
    logs.replace(METRICS, _log_up_to(source, listing, entry))
    logs.add_event("fork", step=entry.steps, source=source.location)
    logs.upload()
    for each, (*files, commit) in copied.items():
        is_format_1 = len(files) == len(format1.FILES) - 1 and files[0].startswith(each.name)
        for name in [*files, commit] if is_format_1 else files:
            target.write(f"{CHECKPOINTS}/{name}", read(name))
        if not is_format_1:
            target.add_folder(f"{CHECKPOINTS}/{each.name}", manifest.NAME, read(commit))
        if each is entry:  # Before any later one is there to be taken for the newest.
            last = max(one.serial for one in copied)
            Catalog(target).set_rewinds([Rewind(entry.serial, last, None, asked)])


def whole_files(
    folder: OwnedFolder, listing: Listing, entry: Entry, whole: set[Any] | None = None
) -> list[str]:
    """Those on this disk, with the manifest last, once they have matched their checksums."""
    catalog = Catalog(folder)
    try:
        if (described := catalog.read_manifest(entry))["format"] == 1:
            format1.read(folder, entry.name)
            return [f"{entry.name}/{name}" for name in format1.FILES]
        is_alone = described.get("disks", 1) == 1
        files = [name for name in described["files"] if is_alone or name in listing.sizes]
        Reader(folder, described, catalog.where(entry)).verify(files, whole=whole)
    except Damaged as damage:
        raise CheckpointError(
            f"The checkpoint {catalog.where(entry)} is damaged ({damage}). Choose another."
        ) from None
    return [*files, f"{entry.name}/{manifest.NAME}"]


def _log_up_to(folder: OwnedFolder, listing: Listing, entry: Entry) -> bytes:
    name = METRICS
    if not is_current(entry.serial, listing.rewinds):
        logs = (each.log for each in listing.rewinds if each.log and each.last >= entry.serial)
        name = next(logs, METRICS)  # A fork has no log of a best that came after its start.
    log = folder.read(name) or b""
    return log[: length_before(log, entry.steps + 1)]
