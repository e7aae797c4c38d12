"""What a stream's files are, so that a resume notices if they have changed."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import import_module
from itertools import takewhile
from typing import Any

import xxhash

from instep.errors import name_some

# Parquet's footer and gzip's checksum are at the end. Reading all would take as long as an epoch.
_END_BYTES = 1 << 16
_THREADS = 16


def describe(paths: Sequence[str]) -> dict[str, list[Any]]:
    """Each file's size and a checksum of both its ends, or None where those cannot be had.

    The names leave out the folder that all are in, so that it may move.
    """
    paths = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(short_names(paths), threads.map(_measure, paths), strict=True))


def short_names(paths: Sequence[str]) -> list[str]:
    plain = [_outermost(path) for path in paths]
    folders = zip(*(path.split("/")[:-1] for path in plain), strict=False)
    start = sum(len(names[0]) + 1 for names in takewhile(lambda n: len(set(n)) == 1, folders))
    # Several files may be within one archive.
    is_clear = len(set(plain)) == len(set(paths))
    return [each[start:] for each in plain] if is_clear else list(paths)


def _outermost(path: str) -> str:
    """Of one of fsspec's chains, such as "gzip://rows::/data/rows.gz"."""
    return path.rpartition("::")[2].removeprefix("file://")


def _measure(path: str) -> list[Any]:
    path = _outermost(path)
    with suppress(Exception):  # Reading it will tell what is wrong, and in which lane.
        if "://" in path:
            store, name = import_module("fsspec").url_to_fs(path)
            return [store.size(name), None]
        with open(path, "rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(_END_BYTES)
            file.seek(max(len(start), size - _END_BYTES))
            return [size, xxhash.xxh3_64_hexdigest(start + file.read())]
    return [None, None]


def difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """Between two surveys of one source."""
    old, new = before["files"], now["files"]
    if not old.keys() & new.keys():  # A file in another folder has lengthened every name.
        old, new = _by_last_part(old), _by_last_part(new)
    changes = {
        "added": [name for name in new if name not in old],
        "removed": [
            n for n in old if n not in new or (new[n][0] is None and old[n][1] is not None)
        ],
        "changed": [
            name
            for name in old.keys() & new.keys()
            if any(a != b and None not in (a, b) for a, b in zip(old[name], new[name], strict=True))
        ],
    }
    found = [f"{name_some(sorted(names))} {what}" for what, names in changes.items() if names]
    if not found and (list(old) != list(new) or len(before["weights"]) != len(now["weights"])):
        return "their order or their number of parts changed"
    return "; ".join(found) or None


def _by_last_part(files: dict[str, Any]) -> dict[str, Any]:
    return {name.rpartition("/")[2]: facts for name, facts in files.items()}
