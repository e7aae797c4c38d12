"""`rewind_to` and `start_from`: which checkpoint a resume then finds as the newest."""

from collections.abc import Sequence
from contextlib import suppress

from instep.base.state import Restored, Selector
from instep.checkpoint import background, encoding, history
from instep.checkpoint.catalog import Catalog, Entry
from instep.checkpoint.manifest import Damaged
from instep.checkpoint.reading import Reader
from instep.checkpoint.saved_run import locate
from instep.comm.collectives.failures import on_all
from instep.errors import UsageError
from instep.storage.locations import Location
from instep.storage.ownership import OwnedFolder
from instep.storage.run_folder import RunFolder
from instep.world import World


def choose_checkpoint(
    world: World,
    folder: RunFolder,
    checks: Sequence[Selector],
    rewind_to: int | str | None,
    start_from: Location | None,
) -> None:
    """Worker 0 changes its disk, and the resume brings the others up to date.

    Nothing is changed for a checkpoint that one of the resume's `checks` would refuse.
    """
    if rewind_to is None and start_from is None:
        return
    if not folder.is_given:
        raise UsageError("rewind_to and start_from need a run_dir.")
    background.wait_for_all()
    catalog = Catalog(folder.files)
    listings = list(filter(None, folder.on_writers("resuming", catalog.list)))
    is_new = not any(each.entries for each in listings)
    has_rewound = any(rewind.asked == rewind_to for each in listings for rewind in each.rewinds)

    def accepted(files: OwnedFolder, entry: Entry) -> tuple[OwnedFolder, Entry]:
        with suppress(Damaged):  # `history` says so.
            described, where = Catalog(files).read_manifest(entry), Catalog(files).where(entry)
            shared = {}
            if described["format"] > 1:
                shared = encoding.decode(
                    Reader(files, described, where).document(described["shared"])
                )
            for check in checks:
                check.select(Restored(files.location, where, described, shared, {}, False, (), ()))
        return files, entry

    def change() -> None:
        if start_from is not None and is_new:
            if not (folder.files.size("summary.json") and folder.files.is_free("summary.json")):
                history.fork(*accepted(*locate(start_from, rewind_to)), folder.files, rewind_to)
        elif rewind_to is not None and has_rewound:
            world.note(f"rewind_to={rewind_to!r} has acted before. To repeat it: instep rewind")
        elif rewind_to is not None:
            entry = history.find(folder.files, catalog, listings[0], rewind_to)
            history.rewind(*accepted(folder.files, entry), asked=rewind_to)
            world.note(f"going back to step {entry.steps}. The later checkpoints are kept.")

    on_all(world.group, "resuming", lambda: change() if world.is_main else None)
