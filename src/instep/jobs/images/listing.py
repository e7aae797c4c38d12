"""A folder of images with a sub-folder a class: what is in it, and whether it is readable."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

import instep
from instep.jobs.images import decoding

HELD_OUT = 0.1
_VALIDATION = ("val", "valid", "validation", "test")
_SYSTEM = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_SYSTEM |= {"thumbs.db", "desktop.ini"}
_NAMED_AT_MOST = 10
_FILES_AT_ONCE = 256


@dataclass(eq=False)
class Split:
    """Paths and labels in three arrays, which stay small and which forked loaders share."""

    _text: bytearray = field(default_factory=bytearray)
    _ends: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def add(self, paths: list[str], label: int) -> None:
        encoded = list(map(os.fsencode, paths))
        ends = len(self._text) + np.cumsum(list(map(len, encoded)), dtype=np.int64)
        self._text += b"".join(encoded)
        self._ends = np.concatenate([self._ends, ends])
        self.labels = np.concatenate([self.labels, np.full(len(paths), label)])

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, index: int) -> str:
        """Relative to the folder, which may lie elsewhere on another host."""
        return os.fsdecode(bytes(self._text[self._ends[index] : self._ends[index + 1]]))

    def digest(self) -> str:
        return hashlib.sha256(self._text + self.labels.tobytes()).hexdigest()[:16]


@dataclass
class Listing:
    root: Path
    classes: list[str]
    train: Split = field(default_factory=Split)
    validation: Split = field(default_factory=Split)
    notes: list[str] = field(default_factory=list)

    def digest(self) -> str:
        return f"{self.train.digest()}-{self.validation.digest()}"


def shared_listing(world: instep.World, root: Path, skip_unreadable: bool) -> Listing:
    """One worker of each host checks that host's copy. Every worker must call it."""
    root, listing = root.expanduser(), None
    outcome: str | instep.DataError | None = None
    world.note(f"checking the images in {root}.")
    with world.main_first():
        if world.local_rank == 0:
            try:
                listing = list_folder(root, skip_unreadable, int(world.cores * world.local_size))
                outcome = listing.digest()
            except instep.DataError as error:
                outcome = error
    outcomes = [each for each in world.gather(outcome) if each]
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    if len(set(outcomes)) > 1:
        raise instep.DataError(f"The hosts have different images in {root}. Copy it again.")
    shared = world.broadcast(listing)
    assert shared is not None
    shared.root = root
    for note in shared.notes:
        world.note(note)
    return shared


def list_folder(root: Path, skip_unreadable: bool = False, cores: int = 1) -> Listing:
    if not root.is_dir():
        raise instep.DataError(f"{root} is not a folder. Give one with a sub-folder a class.")
    train, validation = _splits(root)
    listing, check = Listing(root, sorted(train)), _Check(root, cores)
    for label, name in enumerate(listing.classes):
        paths = check.images(train[name])
        held = check.images(validation[name]) if validation else _held_out(paths)
        listing.train.add(paths if validation else sorted(set(paths) - set(held), key=_key), label)
        listing.validation.add(held, label)
    listing.notes = check.report(skip_unreadable)
    if not len(listing.validation):
        raise instep.DataError(f"Each class in {root} has one image, so none can be held out.")
    if not validation:
        listing.notes.append(f"{HELD_OUT:.0%} of each class is held out for validation.")
    return listing


def files_under(folder: str | Path, above: frozenset[str] = frozenset()) -> Iterator[str]:
    """In an order that no file system changes. Links are followed, but not round a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from files_under(entry.path, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path


def _key(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems together with it."""
    return unicodedata.normalize("NFC", name)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        found = list(os.scandir(folder))
    except OSError as error:
        raise instep.DataError(f"Cannot list {folder}: {error.strerror}.") from None
    kept = (e for e in found if not e.name.startswith(".") and e.name.lower() not in _SYSTEM)
    return sorted(kept, key=lambda entry: _key(entry.name))


def _folders(folder: Path) -> dict[str, Path]:
    found = [(_key(entry.name), Path(entry.path)) for entry in _entries(folder) if entry.is_dir()]
    if len(dict(found)) < len(found):
        raise instep.DataError(f"Two folders in {folder} have the same name. Merge them.")
    return dict(found)


def _splits(root: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """The class folders for training, and any for validation."""
    train, validation, place = _folders(root), {}, root
    top = {name.lower(): path for name, path in train.items()}
    others = [top[name] for name in _VALIDATION if name in top]
    # Beside `car` and `plane`, `train` is a class.
    if "train" in top and (others or len(top) == 1):
        train, place = _folders(top["train"]), top["train"]
        # A `test` with no class folders has no labels.
        validation = next(filter(None, map(_folders, others)), {})
    if len(train) < 2:
        found = f"one class ({next(iter(train))})" if train else "no sub-folders"
        raise instep.DataError(
            f"{place} has {found}. A classifier needs two or more, each a sub-folder of images."
        )
    for name in sorted(set(train) ^ set(validation) if validation else []):
        has = train.get(name) or validation[name]
        lacks = next(iter(validation.values())).parent if name in train else place
        raise instep.DataError(
            f"The class {name} is in {has.parent} but not in {lacks}. Give both the same classes."
        )
    return train, validation


def _held_out(paths: list[str]) -> list[str]:
    """By a hash of the name, so that neither the seed nor a burst of like photos decides."""
    count = min(len(paths) - 1, max(1, round(len(paths) * HELD_OUT)))
    by_hash = sorted(paths, key=lambda path: hashlib.sha256(os.fsencode(_key(path))).digest())
    return sorted(by_hash[:count], key=_key)


class _Check:
    """Decodes every file, since one that is cut short has a sound header."""

    def __init__(self, root: Path, cores: int) -> None:
        self._root, self._threads = root, max(1, min(8, cores))
        self._problems: list[str] = []
        self._others: list[str] = []
        self._empty: list[Path] = []

    def images(self, folder: Path) -> list[str]:
        found, prefix = [], len(os.path.join(folder, ""))
        relative = os.path.join(folder.relative_to(self._root), "")
        files = files_under(folder)
        chunks = iter(lambda: list(islice(files, _FILES_AT_ONCE)), [])
        with ThreadPoolExecutor(self._threads) as pool:
            for path, problem in (pair for pairs in pool.map(_try, chunks) for pair in pairs):
                if problem is None:
                    found.append(relative + path[prefix:])
                elif decoding.is_named_as_an_image(path):
                    self._problems.append(problem)
                else:
                    self._others.append(path)
        if not found:
            self._empty.append(folder)
        return found

    def report(self, skip_unreadable: bool) -> list[str]:
        notes, count = [], len(self._problems)
        more = [f"and {count - _NAMED_AT_MOST:,} more"] * (count > _NAMED_AT_MOST)
        named = "\n  ".join(["", *self._problems[:_NAMED_AT_MOST], *more])
        images = f"{count:,} unreadable image{'s' * (count > 1)}"
        if count and not skip_unreadable:
            raise instep.DataError(
                f"There {'are' if count > 1 else 'is'} {images}:{named}\n"
                "Replace, convert or shrink such files, or pass --skip-unreadable."
            )
        if self._empty:
            raise instep.DataError(
                f"The class folder {self._empty[0]} has no image. Fill it or remove it."
            )
        if count:
            notes.append(f"skipping {images}:{named}")
        if self._others:
            notes.append(
                f"files that are no images are passed over: {len(self._others):,}, such as "
                f"{self._others[0]}."
            )
        return notes


def _try(paths: Iterable[str]) -> list[tuple[str, str | None]]:
    outcomes: list[tuple[str, str | None]] = []
    for path in paths:
        try:
            decoding.read(path, 32)
            outcomes.append((path, None))
        except instep.DataError as error:
            outcomes.append((path, str(error)))
    return outcomes
