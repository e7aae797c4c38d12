"""What the engine tells the owner of the loop, who may keep a log, and asks of it."""

from instep.base.means import Sums
from instep.parallel.reducer import PassId

#: The bits that are the listener's, of those that travel with a gradient. The next is the engine's.
REQUESTS, HAS_CARRIED = 0b0111, 0b1000


class Listener:
    """Each pass gets `on_pass` at once, and later `on_outcome` and `on_sums`, in the passes' order.

    On a device those two come a pass later. Under local SGD `on_sums` comes at the round's end.
    """

    def requests(self) -> int:
        """Bits that this worker sends along with its gradient."""
        return 0

    def on_requests(self, requests: int) -> None:
        """Those of the replica's workers, or-ed together."""

    def on_pass(self, step: int, pass_id: PassId) -> None: ...

    def on_outcome(self, step: int, pass_id: PassId, loss: float, count: float, ok: bool) -> None:
        """The replica's loss. Unless it is `ok`, its update is skipped."""

    def on_sums(self, sums: Sums) -> None:
        """All that `loss_fn` returned, over the whole job."""

    def on_step(self) -> None:
        """A step has made its first update."""
