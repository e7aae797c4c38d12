"""A warm process from which workers are forked, so that torch is imported once.

It imports and then only forks: it never touches CUDA or starts a thread pool. When the launcher
ends, by whatever cause, the server sees its socket close and kills all that it started.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, wait
from typing import Any

from instep.errors import WorkerError
from instep.topology.hardware import allow_descriptors, die_with_parent

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# The first optimizer imports torch._dynamo, which takes as long as torch itself.
_PRELOADED = ("torch", "torch._dynamo", "instep.trainer.trainer", "instep.launcher.worker")
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from instep.launcher.server import serve; serve(int(sys.argv[1]), *sys.argv[3:])()"
)
# OpenMP reads this as torch is imported. By default its idle threads spin for milliseconds, which
# keeps the thread that they wait for off a core that another program shares.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "1000"}


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


class Server:
    """The launcher's end."""

    def __init__(self, warm: bool = True) -> None:
        """Unless it is `warm`, each worker imports torch itself."""
        self._warm = warm
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        # `python -m` puts the current folder first, which a script's own path would not have.
        paths = json.dumps(sys.path[sys.path[0] in ("", os.getcwd()) :])
        defaults = {} if "OMP_WAIT_POLICY" in os.environ else _SHORT_SPIN
        preloaded = _PRELOADED if self._warm else ()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), paths, *preloaded],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**defaults, **os.environ},
                # Out of the terminal's reach: the launcher decides what Ctrl-C means.
                start_new_session=True,
            )
        self._connection = Connection(os.dup(self._socket.fileno()))

    def start_if_ended(self) -> bool:
        if ended := self._process.poll() is not None:
            self.close()
            self._start()
        return ended

    def describe_end(self) -> str:
        """Call it once the server has ended."""
        status = self._process.wait()
        how = f"was killed by {signal_name(-status)}" if status < 0 else f"exited with {status}"
        which = f"on {socket.gethostname()} (process {self._process.pid})"
        return f"the fork server {which}, which starts the workers, {how}"

    def count_gpus(self) -> int:
        return int(self._ask(None, []))

    def fork(self, task: Callable[..., None], files: Sequence[int]) -> tuple[int, Connection]:
        """Run `task(*files)` in a new process. Returns its id, and where its status will come."""
        reading, writing = os.pipe()
        try:
            return self._ask(task, [writing, *files]), Connection(reading, writable=False)
        finally:
            os.close(writing)

    def _ask(self, task: Callable[..., None] | None, files: Sequence[int]) -> Any:
        try:
            socket.send_fds(self._socket, [b"."], files)
            self._connection.send(task)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            hint = " Check that `python -c 'import torch'` works." * (self._process.wait() > 0)
            raise WorkerError(f"{self.describe_end()}.{hint}") from None
        if isinstance(answer, OSError):
            raise WorkerError(f"This host has no room for another worker: {answer.strerror}.")
        return answer

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # A fork of this process may hold a copy.
        self._socket.close()
        self._connection.close()
        try:
            self._process.wait(timeout=0.5)
        except subprocess.TimeoutExpired:  # It is still importing, and has started nothing.
            self._process.kill()
            self._process.wait()


def serve(descriptor: int, *preloaded: str) -> Callable[[], None]:
    """The server's end. It returns only in a forked process, with what that one is to run."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)  # Slurm signals every process of a job.
    gc.disable()
    for name in preloaded:
        import_module(name)
    # Frozen objects are never traversed, so the workers keep sharing their pages.
    gc.freeze()
    gc.enable()

    launcher = socket.socket(fileno=descriptor)
    connection = Connection(os.dup(descriptor))
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: dict[int, Connection] = {}
    while True:
        if woken in wait([launcher, woken]):
            woken.recv(4096)
            _reap(children)
            continue
        try:
            _, files, _, _ = socket.recv_fds(launcher, 1, 16)
            task = connection.recv()
            if task is None:
                connection.send(_in_a_fork(lambda: import_module("instep.device").count()))
                continue
            allow_descriptors(len(children))
            try:
                pid = os.fork()
            except OSError as error:
                for file in files:
                    os.close(file)
                connection.send(error)
                continue
            if pid:
                children[pid] = Connection(files[0], readable=False)
                for file in files[1:]:
                    os.close(file)
                connection.send(pid)
                continue
        except (EOFError, ConnectionError):
            for pid in children:
                kill_with_children(pid)
            os._exit(0)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (launcher, woken, waker):
            inherited.close()
        for pipe in (connection, *children.values()):
            pipe.close()
        os.close(files[0])
        os.setsid()
        die_with_parent()
        return lambda: task(*files[1:])


def _in_a_fork(count: Callable[[], int]) -> int:
    """Counting GPUs can start CUDA, which no process survives a fork with."""
    if not (pid := os.fork()):
        os._exit(count())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _reap(children: dict[int, Connection]) -> None:
    for pid in list(children):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            if status:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
            with children.pop(pid) as listener, suppress(BrokenPipeError):
                listener.send(os.waitstatus_to_exitcode(status))


def kill_with_children(pid: int) -> None:
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
