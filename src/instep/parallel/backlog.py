"""What is done with a pass's numbers, where reading them at once would leave the device idle."""

from collections import deque
from collections.abc import Callable


class Backlog:
    """The next pass works it off once its own work is queued. So does whatever looks at the run."""

    def __init__(self) -> None:
        self._actions: deque[Callable[[], None]] = deque()

    def add(self, action: Callable[[], None]) -> None:
        self._actions.append(action)

    def catch_up(self) -> None:
        """The actions after one that raises are still run."""
        if self._actions:
            try:
                self._actions.popleft()()
            finally:
                self.catch_up()
