"""The default strategy: the job is one replica, whose workers add their gradients at each step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from instep.checkpoint.parts import Restored, Snapshot
from instep.data.plan import LocalBatch
from instep.means import Sums
from instep.parallel import drift
from instep.parallel.backlog import Backlog
from instep.parallel.flat import Layout
from instep.parallel.flat_reducers import BucketReducer, CompressedReducer, TreeReducer
from instep.parallel.reducer import BufferSizes, Reducer
from instep.parallel.replica import ReplicaState
from instep.parallel.strategy import OnSums
from instep.parallel.whole import WholeModel
from instep.world import World


class AllReduceStrategy(WholeModel):
    def __init__(
        self,
        world: World,
        state: ReplicaState,
        on_sums: OnSums,
        backlog: Backlog,
        compress: str | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.replica, self._exact, self._compress = world.group, world.exact, compress
        self._world, self._state, self._on_sums = world, state, on_sums
        self._backlog, self._dtype = backlog, dtype

    def start(self) -> None:
        self._state.broadcast(self.replica)

    def make_reducer(self, parameters: Sequence[torch.Tensor], buffers: BufferSizes) -> Reducer:
        self._state.note_trained(parameters)
        layout = Layout(parameters, *buffers, self._state.sparse_parameters(), self._dtype)
        if self._exact:
            return TreeReducer(self.replica, layout)
        if self._compress and not self.replica.singleton:
            return CompressedReducer(self.replica, layout, self._compress)
        return BucketReducer(self.replica, layout)

    def first_micro_batch(self, batch: LocalBatch) -> int:
        return batch.first

    def end_pass(self, sums: Sums, count: float) -> None:
        self._on_sums(sums)

    def end_failed_pass(self, error: Exception) -> bool:
        return False

    def end_round_if_due(self, epoch: int, steps: int, ends_epoch: bool = False) -> None:
        pass

    def requests_due(self, mine: int, received: int) -> int:
        return received

    def averaged(self, call: str) -> AbstractContextManager[None]:
        self._repair(call)
        return nullcontext()

    def finish(self, final_weights: Callable[[], dict[str, Any] | None]) -> None:
        self._repair("finish")

    def _repair(self, call: str) -> None:
        self._backlog.catch_up()
        drift.repair(self._world, self.replica, self._state.model, call)

    def save(self, snapshot: Snapshot) -> None:
        self._repair("checkpoint")
        snapshot.manifest["replicas"] = 1
        snapshot.shared["round"], snapshot.own["round"] = {}, {}
        self._state.save_shared(snapshot)

    def select(self, restored: Restored) -> None:
        self._state.select(restored)

    def load(self, restored: Restored) -> None:
        self._state.load(restored)
