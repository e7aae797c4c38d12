"""What a pass does for the sharded models that it may call."""

from collections.abc import Sequence

from torch import nn

from instep.base.generators import objects_in
from instep.comm.collectives.group import Group
from instep.engine.collectives import OnCollective
from instep.engine.hooks import Hook, Pass
from instep.parallel.sharded.exchange import exchanges
from instep.tensors.shards import UNITS


class ServingShards(Hook):
    """For a whole model with a sharded teacher: an idle worker goes on sending its shards."""

    def __init__(self, has_replicas: bool) -> None:
        self._has_replicas = has_replicas

    def begin(self, this: Pass) -> bool:
        # Replicas must not meet at every step for a model that their loss does not use.
        if not exchanges or (self._has_replicas and not _holds_shards(this.loss_fn)):
            return False
        exchanges[0].open(())
        return True

    def end_micro_batches(self) -> Sequence[int]:
        exchanges[0].close(failed=True)
        return ()


class ExpectingGathers(Hook):
    """Lets the workers gather without asking, once a pass has made no collective call of its own.

    In such a call one worker could wait for another, which waits for a unit that was not expected.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._is_watched, self._has_calls = group, False, False

    def begin(self, this: Pass) -> bool:
        self._has_calls |= this.exchanges
        exchanges[0].may_expect = self._is_watched and not self._has_calls
        self._mode = None if self._is_watched else OnCollective(self._note).__enter__()
        return True

    def _note(self, _: str) -> None:
        self._has_calls |= not self._group.calls.current.name  # Otherwise it is instep's own.

    def end_micro_batches(self) -> Sequence[int]:
        if self._mode:
            self._mode.__exit__(None, None, None)
        self._is_watched, exchanges[0].may_expect = True, False
        return ()


def _holds_shards(function: object) -> bool:
    return any(isinstance(each, nn.Module) and UNITS in vars(each) for each in objects_in(function))
