"""`launch`, and copying a function to the workers so that tracebacks still show its lines."""

import atexit
import linecache
import marshal
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from io import BytesIO
from types import CodeType, ModuleType
from typing import Any, TypeVar

import cloudpickle

from instep.errors import UsageError, whole_number
from instep.launcher.limits import check_room
from instep.launcher.server import Server
from instep.launcher.supervisor import Plan, supervise
from instep.topology.launchers import by_launcher, platform_of

T = TypeVar("T")

# Kept warm, so that only the first launch waits for torch's import.
_server: Server | None = None


def launch(fn: Callable[..., T], *args: Any, workers: int = 2) -> T:
    """Run `fn(*args)` on `workers` local workers, and return worker 0's result.

    `fn` calls `instep.init`. It and its arguments may be defined in a notebook cell: they are
    copied into fresh processes, which share nothing with this one. If a worker fails, all end,
    and the cause is raised here as an `InstepError`.
    """
    global _server
    plan = Plan(whole_number("workers", workers))
    if (platform := platform_of(os.environ)) and platform.most_hosts > 1:
        raise UsageError(
            f"{platform.source} says that this is one of {platform.most_hosts} hosts or workers, "
            "so launch would start a separate job in each. Start the script with `instep run`."
        )
    if (outer := by_launcher(os.environ)).size > 1:
        raise UsageError(
            f"This process is already one of {outer.size} workers, so launch would start a "
            "separate job in each. Call the function directly, or start the script with python."
        )
    check_room(plan.workers)
    try:
        target = pickled(partial(fn, *args))
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        raise UsageError(
            f"launch cannot copy the function and its arguments to the workers: {error}. "
            "Make that object inside the function."
        ) from None
    if _server is None:
        _server = Server()
        atexit.register(_server.close)
    _server.start_if_ended()
    outcome = supervise(_server, plan, target, path=sys.path)
    if outcome.error is not None:
        raise outcome.error
    if outcome.status:
        raise KeyboardInterrupt if outcome.status == 130 else SystemExit(outcome.status)
    return None if outcome.result is None else cloudpickle.loads(outcome.result)  # type: ignore[return-value]


class _Pickler(cloudpickle.Pickler):
    """cloudpickle may drop file names, and a notebook cell's text is in no file."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        # cloudpickle refuses a module that has a class of its own, as torch.backends.cudnn has.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return import_module, (value.__name__,)
        return super().reducer_override(value)


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def pickled(value: Any) -> bytes:
    _Pickler(stream := BytesIO()).dump(value)
    return stream.getvalue()
