"""`breakpoint()` in a worker, all of which share the launcher's terminal."""

import fcntl
import os
import pdb
import sys
from typing import Any


class _WorkerPdb(pdb.Pdb):
    """Workers that stop together take turns at the prompt."""

    turns = -1

    def interaction(self, *arguments: Any) -> None:
        fcntl.lockf(self.turns, fcntl.LOCK_EX)
        super().interaction(*arguments)

    def set_continue(self) -> None:
        super().set_continue()
        fcntl.lockf(self.turns, fcntl.LOCK_UN)


def set_trace(terminal: int, turns: int, *_: Any, **__: Any) -> None:
    """`terminal` is the launcher's input, and `turns` a file that all of its workers have open."""
    os.dup2(terminal, 0)
    debugger = _WorkerPdb(nosigint=True)
    debugger.turns, debugger.prompt = turns, f"(worker {os.environ['RANK']}) "
    debugger.set_trace(sys._getframe(1))
