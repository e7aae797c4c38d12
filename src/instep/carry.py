"""State that rows carry from one step to the next, such as an LSTM's hidden state."""

from collections.abc import Callable
from typing import Any

from instep.errors import UsageError

#: Gives the running micro-batch's dict. A step or an evaluation sets it.
current: Callable[[], dict[str, Any]] | None = None


def carried() -> dict[str, Any]:
    """Within `loss_fn`, a dict that holds what this micro-batch left in it at the last step.

        state = instep.carried()
        outputs, state["hidden"] = model(inputs, state.get("hidden"))

    It follows the micro-batch to whichever worker runs it, and is kept in checkpoints. Its tensors
    are detached after each step. It is empty at an epoch's start, and when the batch's size
    changes. In an evaluation it is always empty. Local.
    """
    if current is None:
        raise UsageError("instep.carried() belongs to a micro-batch. Call it within loss_fn.")
    return current()
