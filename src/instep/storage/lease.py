"""A lock for places that have none: a file that its holder keeps rewriting.

A second job watches the file. If it changes, the holder is alive. If not, the second job takes it
over, and a holder that was only cut off finds that out before it commits anything more.
"""

import json
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from instep.errors import CheckpointError
from instep.storage.folder import Folder

_NAME = ".lease"
RENEW_SECONDS = 3.0
_RENEWALS_TO_MISS = 4


def _process_table() -> str:
    """Equal for two processes only if each can look the other up by its id."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def _process(pid: int) -> list[Any] | None:
    with suppress(psutil.NoSuchProcess):
        if (found := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return [_process_table(), pid, found.name()]
    return None


class Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._me = folder, _process(os.getpid())
        self._released: threading.Event | None = None
        self._turn = threading.Lock()
        #: For good: a lease that is missing was released by the job that took it over.
        self._is_lost = False

    def acquire(self) -> bool:
        self.verify()
        first = self._read()
        if "holder" not in first and self._folder.size(_NAME):
            raise CheckpointError(
                f"{self._folder.location}/{_NAME} is a file that instep did not write, so it is "
                "not replaced. Move or delete it, or give another folder."
            )
        holder = first.get("holder")
        if holder and holder != self._me:
            is_near = holder[0] == _process_table()
            deadline = time.monotonic() + _RENEWALS_TO_MISS * RENEW_SECONDS
            while time.monotonic() < deadline and not (is_near and _process(holder[1]) is None):
                time.sleep(RENEW_SECONDS / 6)
                if not (now := self._read()):
                    break
                if now != first:
                    return False
        self._renew()
        if self._released is None:
            self._released = threading.Event()
            arguments = weakref.ref(self), self._released
            with suppress(RuntimeError):  # Python 3.12 starts no thread for a save at exit.
                threading.Thread(
                    target=_keep, args=arguments, name="instep-lease", daemon=True
                ).start()
        return True

    def verify(self) -> None:
        self._is_lost = self._is_lost or (
            self._released is not None and self._read().get("holder") != self._me
        )
        if self._is_lost:
            raise CheckpointError(
                f"Another job has taken over {self._folder.location}, so this one writes no more "
                "there. Give each job a folder of its own."
            )

    def release(self) -> None:
        if self._released is None:
            return
        self._released.set()
        with self._turn, suppress(CheckpointError):  # It runs out by itself.
            self.verify()
            self._folder.remove([_NAME])
        self._released = None

    def renew_unless(self, released: threading.Event) -> None:
        with self._turn, suppress(CheckpointError):  # The next save reports it.
            self.verify()
            if not released.is_set():
                self._renew()

    def _read(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._folder.read(_NAME) or b"{}"))
        return {}

    def _renew(self) -> None:
        self._folder.write(_NAME, json.dumps({"holder": self._me, "time": time.time()}).encode())


def _keep(reference: "weakref.ref[Lease]", released: threading.Event) -> None:
    while not released.wait(RENEW_SECONDS) and (lease := reference()):
        lease.renew_unless(released)
        del lease
