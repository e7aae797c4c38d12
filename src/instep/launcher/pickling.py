"""Copying a function to the workers so that their tracebacks still show its file and lines."""

import linecache
import marshal
from io import BytesIO
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):
    """cloudpickle may drop file names, and a notebook cell's text is in no file."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        return _load_code, (marshal.dumps(value), linecache.getlines(value.co_filename))


def _load_code(data: bytes, lines: list[str]) -> CodeType:
    code: CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (sum(map(len, lines)), None, lines, code.co_filename)
    return code


def pickled(value: Any) -> bytes:
    _Pickler(stream := BytesIO()).dump(value)
    return stream.getvalue()
