"""Work that needs a pass's sums on the host, put off so that a device never stands idle."""

from collections import deque
from collections.abc import Callable


class DeferredWork:
    """The next pass runs it once its own work is queued. So does any call that reads the run."""

    def __init__(self) -> None:
        self._actions: deque[Callable[[], None]] = deque()

    def __bool__(self) -> bool:
        return bool(self._actions)

    def add(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def catch_up(self) -> None:
        """The actions after one that raises are still run."""
        if self._actions:
            try:
                self._actions.popleft()()
            finally:
                self.catch_up()
