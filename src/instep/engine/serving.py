"""For a whole model whose passes may call a sharded one, such as a teacher."""

from collections.abc import Sequence

from instep.engine.hooks import Hook, Pass
from instep.parallel.sharded.exchange import exchanges


class ServingShards(Hook):
    """A worker with fewer micro-batches goes on sending its shards until the others are done."""

    def begin(self, this: Pass) -> bool:
        exchanges[0].open(())
        return True

    def end_micro_batches(self) -> Sequence[int]:
        exchanges[0].close(failed=True)
        return ()
