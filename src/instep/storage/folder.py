"""The little that a run needs of a place for files, so that an object store can be one."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import IO, Protocol

#: The bytes of a file, or a part of them.
Data = bytes | bytearray | memoryview
#: An offset in a file, and the memory to fill from there.
Span = tuple[int, memoryview]


class Lock(Protocol):
    """Keeps two jobs from writing to one folder. It does not outlive its holder."""

    def acquire(self) -> bool:
        """False if another job holds it. The holder's process may acquire it again."""

    def verify(self) -> None:
        """Raise if another job has taken it over."""

    def release(self) -> None: ...


class Folder(Protocol):
    """Names are relative, with "/". Any thread may call. A failure is a `CheckpointError`."""

    #: An absolute path or a URL.
    location: str
    is_local: bool

    def create(self) -> None:
        """Make the folder. No other method does, so that one that was deleted is noticed."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def read_into(self, name: str, spans: Sequence[Span]) -> bool:
        """False if the file is missing or too short."""

    def mapped(self, name: str) -> memoryview | None:
        """A file as memory that is read on use, if this kind of folder can do that."""

    def size(self, name: str) -> int | None: ...

    def sizes(self, name: str) -> dict[str, int]:
        """Every file below the sub-folder `name`. An empty folder comes with a closing "/"."""

    def write(self, name: str, *parts: Data) -> None:
        """Replace a file whole."""

    def writing(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """The same for a file that need not fit in memory."""

    def add_folder(self, name: str, file: str, data: bytes) -> None:
        """Make a sub-folder that never exists without its one file."""

    def rename(self, name: str, new_name: str) -> None: ...

    def remove(self, names: Sequence[str]) -> None:
        """Files, or sub-folders with all that they hold. Missing ones are no error."""

    def lock(self) -> Lock: ...
