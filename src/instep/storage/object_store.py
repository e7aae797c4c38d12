"""A folder behind an fsspec URL. It uses no rename, append or lock, which object stores lack."""

import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar

import fsspec

from instep.errors import CheckpointError, UsageError, notice
from instep.extras import require_recent
from instep.storage import files
from instep.storage.client import Client, is_refusal
from instep.storage.folder import Data, Lock, Span
from instep.storage.lease import Lease

T = TypeVar("T")

#: The stores that have buckets and no folders, with the extra that installs each.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}
_PACKAGES = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs"}
_LONGEST_PAUSE = 8.0
_LARGEST_GAP = 1 << 16


class ObjectFolder:
    """A request that fails is made again for `patience` seconds, unless it was refused."""

    is_local = False

    def __init__(self, url: str, patience: float, beside_training: bool) -> None:
        self.location, protocol = url.rstrip("/"), url.partition("://")[0]
        require_recent(_PACKAGES.get(_EXTRAS.get(protocol, ""), "fsspec"))
        try:
            self._store, root = fsspec.core.url_to_fs(self.location, use_listings_cache=False)
        except ImportError as error:
            extra = _EXTRAS.get(protocol)
            remedy = f"Install instep's extra `{extra}`" if extra else str(error)
            raise UsageError(f"The package for {protocol}:// is missing. {remedy}.") from None
        except ValueError as error:
            raise UsageError(f"{url} cannot be opened: {error}.") from None
        self._root, self._has_buckets = root.rstrip("/"), protocol in _EXTRAS
        if beside_training and self._has_buckets:
            self._store = Client(self._store)
        # s3fs would otherwise hold 500 MB of a large file at a time.
        self._upload_options = {"max_concurrency": 1} if _EXTRAS.get(protocol) == "s3" else {}
        self._lease = Lease(self)
        # A store that cannot be reached at the start is more likely a wrong address.
        self._patience, self._is_away = 0.0, False
        if self._has_buckets:
            self._request("reach", "", self._require_bucket)
        self._patience = patience

    def _require_bucket(self) -> None:
        # Some stores would make the bucket, and so hide a mistyped name.
        bucket = self._root.partition("/")[0]
        try:
            self._store.info(bucket)
        except FileNotFoundError:
            raise CheckpointError(
                f"{self.location} is in the bucket {bucket!r}, which does not exist. Make it first."
            ) from None
        except Exception as error:
            # Keys may be limited to a prefix. The next request will tell.
            if not is_refusal(error):
                raise

    def _request(self, verb: str, name: str, request: Callable[[], T]) -> T:
        began, pause = time.monotonic(), 0.25
        while True:
            try:
                with _keeping_random_state():
                    result = request()
                self._is_away = False
                return result
            except CheckpointError:
                raise
            except Exception as error:  # Each store's client has classes of its own.
                waited = time.monotonic() - began
                if is_refusal(error) or waited >= self._patience:
                    raise self._error(verb, name, error) from None
                if not self._is_away:
                    self._is_away = True
                    notice(
                        f"{self.location} does not answer ({error}). instep keeps trying for "
                        f"{self._patience:.0f} s."
                    )
            time.sleep(pause)
            if verb in ("write", "remove") and name != ".lease":  # It may have run out meanwhile.
                self._lease.verify()
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _error(self, verb: str, name: str, error: Exception) -> CheckpointError:
        remedy = "Check the store's address and keys, and run the same command again."
        if is_refusal(error):
            remedy = "The store refuses these keys. Correct them, or what they are allowed."
        place = f"{self.location}/{name}".rstrip("/")
        cause = str(error).rstrip(".") or type(error).__name__
        return CheckpointError(f"Cannot {verb} {place}: {cause}. {remedy}")

    def _unless_missing(self, verb: str, name: str, call: Callable[[str], T]) -> T | None:
        def request() -> T | None:
            with suppress(FileNotFoundError):
                return call(f"{self._root}/{name}")
            return None

        return self._request(verb, name, request)

    def _path_to_write(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if not self._has_buckets:
            self._store.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path

    def create(self) -> None:
        pass

    def read(self, name: str) -> bytes | None:
        return self._unless_missing("read", name, self._store.cat_file)

    def read_into(self, name: str, spans: Sequence[Span]) -> bool:
        runs: list[list[Span]] = []  # Neighbours share a request.
        for span in sorted(spans, key=lambda span: span[0]):
            if not runs or span[0] > _end(runs[-1]) + _LARGEST_GAP:
                runs.append([])
            runs[-1].append(span)
        for run in runs:
            start, end = run[0][0], _end(run)
            fetch = partial(self._store.cat_file, start=start, end=end)
            data = memoryview(self._unless_missing("read", name, fetch) or b"")
            if len(data) != end - start:
                return False
            for offset, into in run:
                into[:] = data[offset - start : offset - start + len(into)]
        return True

    def mapped(self, name: str) -> None:
        return None

    def size(self, name: str) -> int | None:
        return self._unless_missing("read", name, self._store.size)

    def sizes(self, name: str) -> dict[str, int]:
        found: Any = self._unless_missing(
            "list", f"{name}/", partial(self._store.find, detail=True)
        )
        start = f"{self._root}/{name}/"
        # adlfs gives a list for a file, and a store may match a name's beginning alone.
        listed = found.items() if isinstance(found, dict) else ()
        return {
            path.removeprefix(start): info["size"]
            for path, info in listed
            if path.startswith(start) and path != start
        }

    def write(self, name: str, *parts: Data) -> None:
        data = b"".join(parts)
        self._request("write", name, lambda: self._store.pipe_file(self._path_to_write(name), data))

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        # Through a local file, so that the upload can be tried again.
        with files.write_errors(f"a local copy of {name}"), tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            put = partial(self._store.put_file, file.name, **self._upload_options)
            self._request("write", name, lambda: put(self._path_to_write(name)))

    def add_folder(self, name: str, file: str, data: bytes) -> None:
        self.write(f"{name}/{file}", data)

    def rename(self, name: str, new_name: str) -> None:
        for inner in [f"/{each}" for each in self.sizes(name)] or [""]:
            if (data := self.read(name + inner)) is not None:
                self.write(new_name + inner, data)
        self.remove([name])

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            for inner in [f"/{each}" for each in self.sizes(name)] or [""]:
                self._unless_missing("remove", name + inner, self._store.rm_file)

    def lock(self) -> Lock:
        return self._lease


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """For a client in this process, while the script waits for it."""
    state = random.getstate() if threading.current_thread() is threading.main_thread() else None
    try:
        yield
    finally:
        if state is not None:
            random.setstate(state)


def _end(run: Sequence[Span]) -> int:
    return max(offset + len(into) for offset, into in run)
