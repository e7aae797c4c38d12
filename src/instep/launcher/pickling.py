"""Copying a function to the workers so that their tracebacks still show its file and lines."""

import linecache
import marshal
from importlib import import_module
from io import BytesIO
from types import CodeType, ModuleType
from typing import Any

import cloudpickle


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
