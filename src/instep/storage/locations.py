"""From a path or a URL to a `Folder`."""

import os
import re
from importlib import import_module
from pathlib import Path

from instep.errors import UsageError
from instep.storage.folder import Folder
from instep.storage.local import LocalFolder
from instep.storage.ownership import OwnedFolder

Location = str | os.PathLike[str]

# `Path` turns the two slashes of a URL into one.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+):/{1,2}(.*)", re.S)
#: How long a store may be away for a caller that has no timeout of its own.
_PATIENCE_SECONDS = 30


def open_folder(location: Location, timeout: float | None = None) -> OwnedFolder:
    """This makes nothing, but it fails if the store or its bucket is not there.

    A running job gives its `timeout`, and may then use the folder beside the training.
    """
    return OwnedFolder(_plain_folder(os.fspath(location), timeout))


def _plain_folder(text: str, timeout: float | None) -> Folder:
    if "::" in text.partition("://")[0] and "://" in text:
        raise UsageError(f"{text} chains file systems, and a cache would hide what others write.")
    if (url := _URL.fullmatch(text)) is None:
        return LocalFolder(Path(text).expanduser().absolute())
    if url[1] == "file":
        return LocalFolder(Path("/", url[2]))
    # Imported here, since fsspec would slow the start of every local run.
    store = import_module("instep.storage.object_store").ObjectFolder
    return store(f"{url[1].lower()}://{url[2]}", timeout or _PATIENCE_SECONDS, timeout is not None)


def split(location: Location) -> tuple[str, str]:
    """The folder and the name of a file."""
    text = os.fspath(location)
    if _URL.fullmatch(text):
        folder, _, name = text.rpartition("/")
        return folder, name
    return str(Path(text).parent), Path(text).name
