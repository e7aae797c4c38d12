"""An object store's client, in a process of its own.

Clients draw from Python's global `random`, for their retries. From a thread beside the training,
that would change what the script and its seeded passes draw.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from instep.errors import CheckpointError

_AT_ONCE = 6
_START = "import sys; sys.path[:] = {}; from instep.storage.client import serve; serve({})"


class Client:
    """It has the methods of the file system `store`. The process ends with this object."""

    def __init__(self, store: Any) -> None:
        near, far = zip(*(Pipe() for _ in range(_AT_ONCE)), strict=True)
        numbers = [each.fileno() for each in far]
        command = [sys.executable, "-c", _START.format(sys.path, numbers)]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=numbers, start_new_session=True
        )
        self._idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        for ours, theirs in zip(near, far, strict=True):
            theirs.close()
            self._idle.put(ours)
        near[0].send(store)
        # Not at exit, where a last checkpoint may need it. It ends when its connections close.
        weakref.finalize(self, _end, process, os.getpid()).atexit = False

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        connection = self._idle.get()
        try:
            connection.send((method, arguments, options))
            result, error = connection.recv()
        except (EOFError, OSError):
            self._idle.put(connection)
            raise CheckpointError("The process that talks to the object store has died.") from None
        self._idle.put(connection)  # Not after an interrupt, since the answer is still to come.
        if error is not None:
            raise error
        return result


def is_refusal(error: BaseException) -> bool:
    """Whether the store has refused the keys, for which only s3fs raises `PermissionError`."""
    status = getattr(error, "code", None) or getattr(error, "status_code", None)
    is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
    cause = error.__cause__
    return (
        isinstance(error, PermissionError)
        or status in (401, 403)
        or is_forbidden
        or bool(cause and is_refusal(cause))
    )


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()


def serve(descriptors: list[int]) -> None:
    # A signal to the whole job asks for a checkpoint, which needs this process.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    first, *others = list[Connection](map(Connection, descriptors))
    store = first.recv()
    for connection in others:
        threading.Thread(target=_answer, args=(store, connection), daemon=True).start()
    _answer(store, first)


def _answer(store: Any, connection: Connection) -> None:
    try:
        while True:
            connection.send(_outcome(store, *connection.recv()))
    finally:
        os._exit(0)


def _outcome(store: Any, method: str, arguments: Any, options: Any) -> tuple[Any, OSError | None]:
    try:
        return getattr(store, method)(*arguments, **options), None
    except Exception as error:  # As one of Python's own, since the client's may not unpickle.
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
        kind = PermissionError if is_refusal(error) else kind
        return None, kind(str(error) or type(error).__name__)
