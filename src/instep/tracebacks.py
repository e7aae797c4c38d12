"""Finding the user's own lines in a stack, so that a failure reads as one short message."""

import gc
import linecache
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from instep.errors import InstepError, notice

_PACKAGE = str(Path(__file__).parent)
_JOBS = str(Path(_PACKAGE, "jobs"))
_STANDARD = ("<frozen", "<string>", sysconfig.get_path("stdlib"))
_MOST_FRAMES = 7
_UNKNOWN = "an unknown line"
_sampling = threading.Lock()


def is_users(filename: str) -> bool:
    if filename.startswith(_JOBS):
        return True
    return not filename.startswith((_PACKAGE, *_STANDARD)) and "-packages/" not in filename


def user_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, as 'train.py:42 (its text)'."""
    return _users_place(traceback.walk_stack(frame))


def _users_place(frames: Iterable[tuple[FrameType, int]]) -> str:
    stack = [(frame.f_code.co_filename, number) for frame, number in frames]
    for filename, number in [each for each in stack if is_users(each[0])] or stack:
        return place(filename, number or 0)
    return _UNKNOWN


def current_line() -> str:
    return user_line(sys._getframe())


def sample(thread: int) -> tuple[str, bool]:
    """Another thread's `user_line`, and whether a debugger that builds on bdb has stopped it."""
    with _without_collections():
        frame = sys._current_frames().get(thread)
        stack = list(traceback.walk_stack(frame)) if frame else []
    return _users_place(stack), any(each.f_globals.get("__name__") == "bdb" for each, _ in stack)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Python 3.11 may collect garbage while it makes the object for another thread's frame. If a
    finalizer then lets that thread run on, the frame is freed, and the process crashes."""
    with _sampling:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def line_of(function: Any) -> str:
    """Where one of the user's functions returns, as 'train.py:42 (its text)'."""
    for name in ("loss", "func", "__wrapped__", "forward"):  # GlobalLoss, partial, a module.
        function = getattr(function, name) if callable(getattr(function, name, None)) else function
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return _UNKNOWN
    numbers = {number for _, _, number in code.co_lines() if number}
    texts = {number: linecache.getline(code.co_filename, number).strip() for number in numbers}
    returns = [number for number, text in texts.items() if text.startswith("return")]
    return place(code.co_filename, max(returns, default=code.co_firstlineno))


def place(filename: str, number: int) -> str:
    text = linecache.getline(filename, number).strip()
    return f"{Path(filename).name}:{number}" + (
        f" ({text[:80]}{'...' * (len(text) > 80)})" if text else ""
    )


_PEFT_ON_SHARDS = (
    "\npeft has met a sharded weight. To merge an adapter, call trainer.export with a folder. For "
    "DoRA or modules_to_save, call get_peft_model before instep.shard."
)


def describe(error: BaseException) -> str:
    """A traceback cut down to the user's frames and the one that raised.

    The library's own errors keep no frame but the user's line: their message is the explanation.
    """
    if isinstance(error, InstepError):
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if is_users(f.filename) and not f.filename.startswith(_JOBS)]
        return str(error) + (f"\n  at {own[-1].filename}:{own[-1].lineno}" if own else "")
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        kept = [f for f in link.stack[:-1] if is_users(f.filename)] + link.stack[-1:]
        link.stack = traceback.StackSummary.from_list(kept[-_MOST_FRAMES:])
        link = link.__cause__ or link.__context__
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    is_about_shards = "DTensor" in str(error) and any(name.startswith("peft") for name in modules)
    return "".join(summary.format()).rstrip() + _PEFT_ON_SHARDS * is_about_shards


def show_briefly(usual: Callable[..., Any], kind: type, error: BaseException, trace: Any) -> None:
    """For `sys.excepthook`. instep's errors name the user's line, which a traceback would bury."""
    if isinstance(error, InstepError) and usual is sys.__excepthook__:
        notice(describe(error))
    else:
        usual(kind, error, trace)
