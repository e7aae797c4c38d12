"""Ends the loops that a script has left open, and saves their last steps, when it exits."""

import atexit
import os
import sys
from collections.abc import Callable

_unfinished: dict[str | int, Callable[[bool], None]] = {}
_process: int | None = None


def watch(key: str | int, finish: Callable[[bool], None]) -> None:
    """Have `finish` called at exit, with whether the script ended without an exception."""
    global _process
    if _process != os.getpid():
        _process = os.getpid()
        # After `init`'s handler, so that it runs while the workers are still connected.
        atexit.register(_finish_all)
    _unfinished[key] = finish


def forget(key: str | int) -> None:
    _unfinished.pop(key, None)


def _finish_all() -> None:
    failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for finish in list(_unfinished.values()) if _process == os.getpid() else ():
        try:
            finish(not failed)
        except Exception as error:  # An exit handler's exception would leave the status at 0.
            sys.excepthook(type(error), error, error.__traceback__)
            sys.stdout.flush()
            os._exit(1)
