"""`launch`: workers from a script or a notebook."""

import atexit
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from instep.errors import UsageError, whole_number
from instep.launcher.pickling import pickled
from instep.launcher.server import Server
from instep.launcher.supervisor import Plan, supervise
from instep.topology import detect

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
    if (outer := detect(os.environ)).size > 1:
        raise UsageError(
            f"This process is already one of {outer.size} workers, so launch would start a "
            "separate job in each. Call the function directly, or start the script with python."
        )
    try:
        target = pickled(partial(fn, *args))
    except Exception as error:  # Pickling runs the objects' own code, which may raise anything.
        raise UsageError(
            f"launch cannot copy the function and its arguments to the workers: {error}. "
            "Make that object inside the function."
        ) from None
    if _server is None or not _server.alive:
        _server = Server()
        atexit.register(_server.close)
    outcome = supervise(_server, plan, target, path=sys.path)
    if outcome.error is not None:
        raise outcome.error
    if outcome.status:
        raise KeyboardInterrupt if outcome.status == 130 else SystemExit(outcome.status)
    return None if outcome.result is None else cloudpickle.loads(outcome.result)  # type: ignore[return-value]
