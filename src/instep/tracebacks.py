"""Finding the user's own lines in a stack, so that a failure reads as one short message."""

import inspect
import linecache
import opcode
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

from instep.errors import InstepError

_PACKAGE = str(Path(__file__).parent)
_JOBS = str(Path(_PACKAGE, "jobs"))
_STANDARD = ("<frozen", "<string>", sysconfig.get_path("stdlib"))
_MOST_FRAMES = 7
_UNKNOWN = "an unknown line"


def is_users(filename: str) -> bool:
    if filename.startswith(_JOBS):
        return True
    return not filename.startswith((_PACKAGE, *_STANDARD)) and "-packages/" not in filename


def user_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, as 'train.py:42 (its text)'."""
    stack = [(f.f_code.co_filename, number) for f, number in traceback.walk_stack(frame)]
    for filename, number in [each for each in stack if is_users(each[0])] or stack:
        return place(filename, number or 0)
    return _UNKNOWN


def current_line() -> str:
    return user_line(sys._getframe())


def is_in_a_for_statement(frame: FrameType | None) -> bool:
    """Whether the function that asks, through any generators, for the next item is a `for` loop."""
    while frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR:
        frame = frame.f_back
    return frame is None or frame.f_code.co_code[frame.f_lasti] == opcode.opmap["FOR_ITER"]


def sample(thread: int) -> tuple[str, bool]:
    """Another thread's `user_line`, and whether a debugger that builds on bdb has stopped it."""
    if (frame := sys._current_frames().get(thread)) is None:
        return _UNKNOWN, False
    try:
        modules = [each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame)]
        return user_line(frame), "bdb" in modules
    except AttributeError:  # Python 3.11 can give a freed object for a running thread's frame.
        return _UNKNOWN, False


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
    return "".join(summary.format()).rstrip()
