"""What runs in the processes that the server forks."""

import ast
import atexit
import ctypes
import gc
import io
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, NoReturn

import cloudpickle

from instep.errors import InstepError, JobFailed, Verdict, WorkerError
from instep.launcher import debugger
from instep.tracebacks import describe


class Failure(NamedTuple):
    text: str
    #: The class of an InstepError, for the launcher to raise again.
    kind: type[InstepError] | None
    #: Set where the watchdog ended this worker, for a failure that may be another's.
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Script:
    """A file or a module, run as Python itself would run it."""

    name: str
    arguments: tuple[str, ...]
    is_module: bool = False

    def imports_torch_first(self) -> bool:
        """Whether none of the user's code runs before torch loads, and reads its variables."""
        # A module within a package is never found so, and its `__init__` runs first.
        path = Path(f"{self.name}.py" if self.is_module else self.name)
        root = path.resolve().parent
        with suppress(OSError, SyntaxError, ValueError):
            for statement in ast.parse(path.read_bytes()).body:
                match statement:
                    case ast.Expr(ast.Constant()):
                        continue
                    case ast.Import([ast.alias(name), *_]) | ast.ImportFrom(str(name), level=0):
                        package = name.partition(".")[0]
                        if not any((root / f"{package}{e}").exists() for e in ("", ".py")):
                            if package.startswith("torch"):
                                return True
                            continue
                break
        return False

    def __call__(self) -> None:
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, str(Path(self.name).resolve().parent))
            runpy.run_path(self.name, run_name="__main__")


@dataclass(frozen=True)
class Worker:
    #: A callable, pickled by cloudpickle, so that it is only loaded in the worker.
    target: bytes
    environment: dict[str, str]
    folder: str = field(default_factory=os.getcwd)
    path: list[str] | None = None

    def __call__(self, stdin: int, stdout: int, stderr: int, reports: int, *debugging: int) -> None:
        for number, file in enumerate((stdin, stdout, stderr)):
            os.dup2(file, number)
            os.close(file)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        sys.path[:] = self.path or sys.path
        # Else every worker and every attempt would go on from the server's generators.
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
            sys.modules["numpy"].random.seed()
        for file in (reports, *debugging):
            os.set_inheritable(file, False)
        if "PYTHONBREAKPOINT" not in os.environ:
            sys.breakpointhook = partial(debugger.set_trace, *debugging)
        launcher, worker = Connection(reports, readable=False), os.getpid()

        def report(kind: type, error: BaseException, trace: TracebackType | None) -> None:
            if os.getpid() != worker:
                sys.__excepthook__(kind, error, trace)
                return
            own = issubclass(kind, InstepError) and kind.__module__ == InstepError.__module__
            failure = Failure(describe(error), kind if own else None)
            if isinstance(error, JobFailed):
                failure = Failure(error.verdict.text, WorkerError, error.verdict)
            with suppress(OSError):
                launcher.send(failure)

        sys.excepthook = report
        try:
            result = cloudpickle.loads(self.target)()
            if result is not None and self.environment["RANK"] == "0":
                launcher.send(cloudpickle.dumps(result))
            status = 0
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            if status:
                sys.last_value = stop
            if not isinstance(stop.code, int | None):
                sys.excepthook(InstepError, InstepError(str(stop.code)), None)
        except BaseException as error:
            status = 130 if isinstance(error, KeyboardInterrupt) else 1
            sys.last_value = error  # As Python tells the exit handlers.
            sys.excepthook(type(error), error, error.__traceback__)
        _exit(status)


def _exit(status: int) -> NoReturn:
    """All that Python does at exit, but for taking torch's modules apart, which takes a second."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    gc.collect()
    unclosed = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase)]
    for file in (*unclosed, sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            file.flush()
    ctypes.CDLL(None).fflush(None)
    os._exit(status)


def serve_store(clients: int, listener: int) -> None:
    """The job's store. It is a process of its own so that it outlives any worker."""
    _kept_alive = import_module("instep.comm.joining.master").serve(
        socket.socket(fileno=listener), clients
    )
    while True:
        signal.pause()
