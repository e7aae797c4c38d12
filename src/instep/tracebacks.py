"""Finding the user's own lines in a stack, so that a failure reads as one short message."""

import linecache
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

from instep.errors import InstepError

_PACKAGE = str(Path(__file__).parent)
_JOBS = str(Path(_PACKAGE, "jobs"))
_STANDARD = ("<frozen", "<string>", sysconfig.get_path("stdlib"))
_MOST_FRAMES = 7


def _is_users(filename: str) -> bool:
    if filename.startswith(_JOBS):
        return True
    return not filename.startswith((_PACKAGE, *_STANDARD)) and "-packages/" not in filename


def user_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, as 'train.py:42 (its text)'."""
    stack = [(f.f_code.co_filename, number) for f, number in traceback.walk_stack(frame)]
    for filename, number in [place for place in stack if _is_users(place[0])] or stack:
        text = linecache.getline(filename, number or 0).strip()
        return f"{Path(filename).name}:{number}" + (f" ({text[:80]})" if text else "")
    return "an unknown line"


def describe(error: BaseException) -> str:
    """A traceback cut down to the user's frames and the one that raised.

    The library's own errors keep no frame but the user's line: their message is the explanation.
    """
    if isinstance(error, InstepError):
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if _is_users(f.filename) and not f.filename.startswith(_JOBS)]
        return str(error) + (f"\n  at {own[-1].filename}:{own[-1].lineno}" if own else "")
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        kept = [f for f in link.stack[:-1] if _is_users(f.filename)] + link.stack[-1:]
        link.stack = traceback.StackSummary.from_list(kept[-_MOST_FRAMES:])
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip()
