"""Where a run's logs are appended to. For an object store that is a local copy."""

import json
import mmap
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from instep.errors import CheckpointError
from instep.storage import files
from instep.storage.ownership import OwnedFolder

METRICS, TIMELINE = "metrics.jsonl", "timeline.jsonl"
_UPLOAD_SECONDS = 60


def length_before(log: bytes | mmap.mmap, step: int) -> int:
    """How many of a metrics log's bytes are whole rows of earlier steps. It reads from the end."""
    end = log.rfind(b"\n") + 1
    while end:
        start = log.rfind(b"\n", 0, end - 1) + 1
        with suppress(ValueError, LookupError, TypeError):
            if json.loads(log[start:end])["step"] < step:
                break
        end = start
    return end


class Logs:
    def __init__(self, folder: OwnedFolder) -> None:
        self._folder = folder
        self._copy = None if folder.is_local else tempfile.TemporaryDirectory(prefix="instep-")
        self.path = Path(self._copy.name if self._copy else folder.location)
        self._uploaded: dict[Path, tuple[int, int]] = {}
        self._turn, self._due = threading.Lock(), time.monotonic() + _UPLOAD_SECONDS

    def download(self) -> None:
        for name in (METRICS, TIMELINE) if self._copy else ():
            if (data := self._folder.read(name)) is not None:
                self.replace(name, data)
                self._uploaded[self.path / name] = _stamp(self.path / name)

    def replace(self, name: str, data: bytes) -> None:
        with files.replacing(self.path / name) as file:
            file.write(data)

    def add_event(self, event: str, **details: object) -> None:
        """Append to the timeline, which has what differs between attempts."""
        line = files.json_bytes({"event": event, "time": time.time(), **details})
        files.append_line(self.path / TIMELINE, line)

    def upload(self) -> None:
        if not self._copy:
            return
        with self._turn:
            for path in sorted(self.path.rglob("[!.]*")):
                if path.is_file() and self._uploaded.get(path) != (stamp := _stamp(path)):
                    name = path.relative_to(self.path).as_posix()
                    self._folder.lock().verify()
                    # TensorBoard's files have names of their own, and grow.
                    (self._folder.plain if "/" in name else self._folder).write(
                        name, path.read_bytes()
                    )
                    self._uploaded[path] = stamp
            self._due = time.monotonic() + _UPLOAD_SECONDS

    def upload_if_due(self) -> None:
        """In the background, so that a report is current also between checkpoints."""

        def upload() -> None:
            with suppress(CheckpointError):  # The next save reports it.
                self.upload()

        if self._copy and time.monotonic() >= self._due and not self._turn.locked():
            self._due = time.monotonic() + _UPLOAD_SECONDS
            threading.Thread(target=upload, name="instep-logs", daemon=True).start()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
