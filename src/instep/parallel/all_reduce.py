"""The default strategy: the job is one replica, whose workers add their gradients at each step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from instep.parallel import drift
from instep.parallel.flat import Layout
from instep.parallel.flat_reducers import BucketReducer, CompressedReducer, TreeReducer
from instep.parallel.reducer import BufferSizes, Reducer
from instep.parallel.replica import Replica
from instep.parallel.strategy import OnSums, Strategy
from instep.parallel.sync import AllReduce
from instep.world import World


class AllReduceStrategy(Strategy):
    def __init__(self, world: World, replica: Replica, on_sums: OnSums, sync: AllReduce) -> None:
        super().__init__(world, replica, on_sums)
        self._sync = sync

    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer:
        layout = Layout(parameters, *buffers, self._replica.sparse_parameters(), self._sync.dtype)
        if self._world.exact:
            return TreeReducer(self.group, layout, self.deals_in_turn)
        if self._sync.compress and not self.group.singleton:
            return CompressedReducer(self.group, layout, self._sync.compress)
        return BucketReducer(self.group, layout)

    def averaged(self, call: str) -> AbstractContextManager[None]:
        self.deferred.catch_up()
        drift.require_one_model(self.group, self._replica.model, call)
        return nullcontext()
