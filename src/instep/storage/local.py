"""A folder on a file system."""

import errno
import fcntl
import mmap
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakValueDictionary

from instep.storage import files
from instep.storage.folder import Data, Lock, Span
from instep.storage.lease import Lease

# The loader processes of a job that was just killed may hold its lock a moment longer.
_LOCK_SECONDS = 2
# The last is the kernel's own ENOTSUPP, which Cray's DVS lets out.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
_HIDDEN = ".instep-partial"

# One lock for the process, so that a notebook can make its trainer again.
_locks: WeakValueDictionary[str, "_Flock"] = WeakValueDictionary()


class LocalFolder:
    is_local = True

    def __init__(self, path: Path) -> None:
        self._path, self.location = path, str(path)

    def create(self) -> None:
        with files.write_errors(self._path):
            self._path.mkdir(parents=True, exist_ok=True)

    def read(self, name: str) -> bytes | None:
        with files.read_errors(self._path / name), suppress(FileNotFoundError, NotADirectoryError):
            return (self._path / name).read_bytes()
        return None

    def read_into(self, name: str, spans: Sequence[Span]) -> bool:
        path = self._path / name
        with files.read_errors(path), suppress(FileNotFoundError), path.open("rb") as file:
            return all(file.seek(at) == at and file.readinto(to) == len(to) for at, to in spans)
        return False

    def mapped(self, name: str) -> memoryview | None:
        with suppress(OSError, ValueError), (self._path / name).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return None

    def size(self, name: str) -> int | None:
        with files.read_errors(self._path / name), suppress(FileNotFoundError, NotADirectoryError):
            return (self._path / name).stat().st_size
        return None

    def sizes(self, name: str) -> dict[str, int]:
        found, top = dict[str, int](), self._path / name
        with files.read_errors(top), suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(top)):
                if entry.is_dir():
                    inner = self.sizes(f"{name}/{entry.name}") or {"": 0}
                    found |= {f"{entry.name}/{key}": size for key, size in inner.items()}
                elif (size := self.size(f"{name}/{entry.name}")) is not None:
                    found[entry.name] = size
        return found

    def write(self, name: str, *parts: Data) -> None:
        with self.writing(name) as file:
            file.writelines(parts)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with files.write_errors(self._path / name):
            for parent in reversed(Path(name).parents[:-1]):
                with suppress(FileExistsError):
                    (self._path / parent).mkdir()
                    files.sync_folder((self._path / parent).parent)
        with files.replacing(self._path / name) as file:
            yield file

    def add_folder(self, name: str, file: str, data: bytes) -> None:
        hidden = str(Path(name).with_name(_HIDDEN))
        try:
            self.remove([hidden])
            self.write(f"{hidden}/{file}", data)
            self.rename(hidden, name)
        finally:
            shutil.rmtree(self._path / hidden, ignore_errors=True)

    def rename(self, name: str, new_name: str) -> None:
        with files.write_errors(self._path / new_name):
            (self._path / name).rename(self._path / new_name)
            files.sync_folder((self._path / new_name).parent)

    def remove(self, names: Sequence[str]) -> None:
        for path in (self._path / name for name in names):
            with files.write_errors(path), suppress(FileNotFoundError):
                if not path.is_dir():
                    path.unlink()
                    continue
                # Renamed first, so that it is never seen half deleted.
                # Under a name of its own, since NFS keeps a file that is still open in its folder.
                for old in path.parent.glob(f"{_HIDDEN}-*"):
                    shutil.rmtree(old, ignore_errors=True)
                hidden = path.with_name(f"{_HIDDEN}-{secrets.token_hex(4)}")
                shutil.rmtree(path.rename(hidden), ignore_errors=True)

    def lock(self) -> Lock:
        return _locks.setdefault(os.path.realpath(self._path), _Flock(self, self._path / ".lock"))


class _Flock:
    """The kernel's lock. Where the file system has none, as on some Lustre mounts, a lease."""

    def __init__(self, folder: LocalFolder, path: Path) -> None:
        self._path, self._lease = path, Lease(folder)
        self._file: IO[bytes] | None = None

    def acquire(self) -> bool:
        if self._file is not None and self._path.exists():
            return True
        with files.write_errors(self._path.parent):
            file, deadline = self._path.open("ab"), time.monotonic() + _LOCK_SECONDS
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._file = file
                    return True
                except OSError as error:
                    if isinstance(error, BlockingIOError) and time.monotonic() < deadline:
                        time.sleep(0.05)
                        continue
                    file.close()
                    if error.errno in _NO_FLOCK:
                        return self._lease.acquire()
                    if isinstance(error, BlockingIOError):
                        return False
                    raise

    def verify(self) -> None:
        self._lease.verify()

    def release(self) -> None:
        self._lease.release()
        if self._file is not None:
            fcntl.flock(self._file, fcntl.LOCK_UN)  # A loader process has the descriptor too.
            self._file.close()
            self._file = None
